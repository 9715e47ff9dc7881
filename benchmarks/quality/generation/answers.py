"""Do our measures find wrong answers and unfamiliar text better than a model's own probabilities?"""

import random
from collections import defaultdict

import torch
from sklearn.metrics import roc_auc_score

import uqkernels as uq
from benchmarks.models.test_language import MODELS, transformers
from benchmarks.quality import report
from benchmarks.quality.data import read_words
from benchmarks.quality.generation import questions

LENGTH, PASSAGES, DRAWS, NEW_TOKENS = 16, 16, 8, 4
CLASSES = {"likelihood": "classification"}


def predictors(model, train, validation, seed):
    """Both are fitted and calibrated on Wikipedia's text, and see none of the questions."""
    train, validation = (
        [{"input_ids": x, "labels": x} for x in ids.split(16)] for ids in (train, validation)
    )
    last = uq.LinearizedPosterior.fit(model, train, seed=seed, **CLASSES)
    names = [name for name, x in model.named_parameters() if x.dim() == 2 and ".layers." in name]
    options = {"subset": names, "num_samples": 1, "prior_precision": 1e4, "seed": seed}
    blocks = uq.DiagonalPosterior.fit_laplace(model, train, **options, **CLASSES).compress()
    each = uq.Predictor(model, last), uq.Predictor(model, blocks, num_samples=DRAWS, seed=seed, **CLASSES)
    return dict(zip(("last layer", "all blocks"), (x.calibrate(validation) for x in each), strict=True))


def own_measures(model, ids, mask, labels):
    """For each sequence, the largest surprise and entropy among its labelled tokens."""
    positions = (mask.cumsum(1) - 1).clamp_min(0)
    log_probs = model(ids, attention_mask=mask, position_ids=positions).logits[:, :-1].log_softmax(-1)
    surprise, counts = -log_probs.gather(2, ids[:, 1:, None])[..., 0], labels[:, 1:] != -100
    return {
        "the model's probability": (surprise * counts).sum(1),
        "the model's entropy": (-(log_probs.exp() * log_probs).sum(-1) * counts).sum(1),
    }


def wrong_answers(model, tokenizer, found, pairs):
    """Each measure is summed over as many of the model's own tokens as the right answer has."""
    batch = tokenizer([prompt for prompt, _ in pairs], padding=True, return_tensors="pt")
    lengths = torch.tensor([len(tokenizer(answer).input_ids) for _, answer in pairs]).clamp_max(NEW_TOKENS)
    counts, measures = torch.arange(NEW_TOKENS) < lengths[:, None], {}
    for name, predictor in found.items():
        out = uq.generate(predictor, **batch, max_new_tokens=NEW_TOKENS, eos_token_id=())
        measures[f"mutual information, {name}"] = (out.mutual_information * counts).sum(1)
    texts = tokenizer.batch_decode(out.tokens)
    is_wrong = [
        not text.startswith(tokenizer.decode(tokenizer(x).input_ids[:NEW_TOKENS]))
        for text, (_, x) in zip(texts, pairs, strict=True)
    ]
    mask = torch.cat([batch.attention_mask, torch.ones_like(out.tokens)], 1)
    labels = torch.cat([torch.full_like(batch.input_ids, -100), out.tokens.where(counts, -100)], 1)
    measures["variance of the score, all blocks"] = uq.score(
        found["all blocks"], out.sequences, mask, labels=labels
    ).var
    return is_wrong, own_measures(model, out.sequences, mask, labels) | measures


def of_text(model, found, ids):
    measures = {
        f"mutual information, {k}": x(ids).mutual_information()[:, :-1].sum(1) for k, x in found.items()
    }
    measures["variance of the score, all blocks"] = uq.score(found["all blocks"], ids, labels=ids).var
    return own_measures(model, ids, torch.ones_like(ids), ids) | measures


@torch.no_grad()
def main(argv=None):
    args = report.parser(__doc__, seeds=3).parse_args(argv)
    model = transformers.AutoModelForCausalLM.from_pretrained(MODELS["SmolLM2"], dtype=torch.float32).eval()
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODELS["SmolLM2"], padding_side="left")
    words = [x for x in read_words(args.data / "wikitext2_valid.txt", 1) if x not in ("<unk>", "<eos>")]
    results, errors = defaultdict(lambda: defaultdict(list)), defaultdict(list)

    def encoded(texts):
        return torch.tensor([tokenizer(text).input_ids[:LENGTH] for text in texts])

    for seed in range(args.seeds):
        starts = random.Random(seed).sample(range(0, len(words) - LENGTH, LENGTH), 6 * PASSAGES)
        texts = [" ".join(words[n : n + LENGTH]) for n in starts]
        test, validation, train = encoded(texts).split([PASSAGES, PASSAGES, 4 * PASSAGES])
        found = predictors(model, train, validation, seed)
        for task, pairs in {
            "capitals": questions.capitals(),
            "products": questions.arithmetic(32, seed),
        }.items():
            is_wrong, measures = wrong_answers(model, tokenizer, found, pairs)
            errors[task].append(sum(is_wrong) / len(pairs))
            for name, x in measures.items():
                results[name][f"wrong {task}"].append(roc_auc_score(is_wrong, x))
        familiar = of_text(model, found, test)
        for kind, others in questions.unfamiliar(texts[:PASSAGES], seed).items():
            for name, x in of_text(model, found, encoded(others)).items():
                truth = [False] * PASSAGES + [True] * PASSAGES
                results[name][kind].append(roc_auc_score(truth, torch.cat([familiar[name], x])))
        rows = [[name, *(report.spread(x, 2) for x in by_task.values())] for name, by_task in results.items()]
        print(f"After seed {seed}:", report.table(["AUROC", *results[name]], rows), sep="\n", flush=True)
    print("Share of wrong answers:", {task: report.spread(x, 2) for task, x in errors.items()})


if __name__ == "__main__":
    main()

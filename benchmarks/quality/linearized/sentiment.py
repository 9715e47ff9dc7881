"""Sentiment with DistilGPT2: the last layer beside all 82 million weights. Only the head is trained."""

from collections import defaultdict

import torch
import torch.nn.functional as F
import transformers

import uqkernels as uq
from benchmarks.quality import report
from benchmarks.quality.linearized import models
from benchmarks.quality.linearized.scores import binary_scores, rows_of
from uqkernels.baselines import MCDropout, MeanNetwork, TemperatureScaling

NAME = "distilbert/distilgpt2"
SIZES, LONGEST = (256, 96, 192), 20


def task(folder, seed, sizes=SIZES):
    """The model, with one logit, and its training, validation and test batches."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(NAME, pad_token="<|endoftext|>")
    options = {"num_labels": 1, "pad_token_id": tokenizer.pad_token_id, "use_cache": False}
    model = transformers.AutoModelForSequenceClassification.from_pretrained(NAME, **options).eval()
    sets = models.sentences(folder / "sst2_train.tsv", tokenizer, sizes, seed, longest=LONGEST)
    return model, [[(inputs, y[:, None].float()) for inputs, y in each] for each in sets]


def train_head(model, train, validation):
    """Logistic regression on the last token's features, with the weight decay of least validation loss."""

    @torch.no_grad()
    def features(loader):
        rows = [
            model.transformer(**x).last_hidden_state[torch.arange(len(y)), x["attention_mask"].sum(1) - 1]
            for x, y in loader
        ]
        return torch.cat(rows).double(), torch.cat([y for _, y in loader]).double()

    (x, y), held_out = features(train), features(validation)

    def solved(decay):
        weight = x.new_zeros(x.shape[1], 1)
        for _ in range(12):  # Newton's method.
            p = (x @ weight).sigmoid()
            hessian = x.T @ (p * (1 - p) * x) + decay * torch.eye(len(weight))
            weight -= torch.linalg.solve(hessian, x.T @ (p - y) + decay * weight)
        return weight

    def loss(weight):
        return F.binary_cross_entropy_with_logits(held_out[0] @ weight, held_out[1])

    model.score.weight.data.copy_(min(map(solved, (1, 3, 10, 30, 100)), key=loss).T)


def run(folder, seed):
    model, (train, validation, test) = task(folder, seed)
    train_head(model, train, validation)
    options = {"likelihood": "multilabel"}
    yield "the model alone", binary_scores(MeanNetwork(model, **options), test)
    yield (
        "temperature scaling",
        binary_scores(TemperatureScaling(model, **options).calibrate(validation), test),
    )
    for name, subset in ("last layer", "last_layer"), ("whole network", "all"):
        posterior = uq.LinearizedPosterior.fit(model, train, subset=subset, solver="direct", **options)
        yield name, binary_scores(uq.Predictor(model, posterior).calibrate(validation), test)
    yield (
        "MC dropout, 4 passes",
        binary_scores(MCDropout(model, num_samples=4, **options).calibrate(validation), test),
    )


def main(argv=None):
    args = report.parser(__doc__, seeds=3).parse_args(argv)
    results = defaultdict(list)
    for seed in range(args.seeds):
        for name, scores in run(args.data, seed):
            results[name].append(scores)
            print(seed, name, scores, flush=True)
    keys = ("accuracy", "NLL", "ECE", "VARROC, errors")
    print(report.table(["Method", *keys], rows_of(results, keys)))


if __name__ == "__main__":
    main()

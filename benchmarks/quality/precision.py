"""How far products in 8 bits move the error bars of pretrained models, for each instruction set."""

from functools import partial

import torch
import transformers

import uqkernels as uq
from benchmarks.quality import fidelity, report
from uqkernels.backends import int8
from uqkernels.backends.cpu import native

METHODS = {"margin": {}, "adjoint": {"top_k": 1}, "moments": {}, "tangents": {}}


def distilbert(data):
    task = fidelity.sentences(data, 16)
    return task.model, task.batches[0], None


def next_word(name, data):
    """The tied head would hold nearly all of its variance, and is left certain."""
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    model.lm_head.requires_grad_(False)
    words = (data / "wikitext2_valid.txt").read_text("utf-8").split()
    texts = [" ".join(words[start : start + 32]) for start in range(0, 40_000, 10_000)]
    ids = transformers.AutoTokenizer.from_pretrained(name)(texts, truncation=True, max_length=32).input_ids
    batch = {"input_ids": torch.tensor(ids), "use_cache": False, "logits_to_keep": 1}
    return model, batch, lambda result: result.logits[:, 0]


def resnet(data):
    task = fidelity.images(data, 8)
    return task.model, task.batches[0], None


def vision_transformer(name, data):
    """DINOv2 has no head, and gets a random one."""
    torch.manual_seed(0)
    model = transformers.AutoModelForImageClassification.from_pretrained(name)
    return model, {"pixel_values": fidelity.photographs(data, 4, 224)[0]}, None


MODELS = {
    "DistilBERT": distilbert,
    "GPT-2": partial(next_word, "openai-community/gpt2"),
    "SmolLM2": partial(next_word, "HuggingFaceTB/SmolLM2-135M-Instruct"),
    "ResNet-50": resnet,
    "ViT-B": partial(vision_transformer, "google/vit-base-patch16-224"),
    "DINOv2": partial(vision_transformer, "facebook/dinov2-small"),
}
# AVX-512 without VNNI rounds as AVX2 does.
INSTRUCTION_SETS = [name for name in int8.INSTRUCTION_SETS if name in native.INSTRUCTION_SETS]


def posteriors(model, batch, output):
    """On the trainable matrices. The Laplace fit sees this very batch, so its variances span many orders."""
    relative = uq.DiagonalPosterior.relative(model, 0.02).variances
    names = [name for name in relative if model.get_parameter(name).requires_grad]
    yield "relative", uq.DiagonalPosterior({name: relative[name] for name in names})
    labels = uq.baselines.MeanNetwork(model, output=output)(**batch).mean.argmax(1)
    options = {"output": output, "subset": names, "num_samples": 1, "prior_precision": 1}
    fitted = uq.DiagonalPosterior.fit_laplace(
        model, [(batch, labels)], likelihood="classification", **options
    )
    yield "Laplace", uq.DiagonalPosterior({name: 1e-6 * x for name, x in fitted.variances.items()})


def ratios(model, posterior, batch, output, method):
    """For each instruction set, the least and the greatest of the sd over those of "full"."""

    def sd(precision):
        options = {
            "likelihood": "classification",
            "output": output,
            "precision": precision,
            **METHODS[method],
        }
        var = uq.Predictor(model, posterior, method, **options)(**batch).var
        return var[~var.isnan()].sqrt()

    # "full" draws other tangents. The reference draws the same ones as "fast", and rounds nothing.
    with uq.use_backend("reference" if method == "tangents" else "cpu"):
        full, before = sd("fast" if method == "tangents" else "full"), native.instruction_set
    for native.instruction_set in INSTRUCTION_SETS:
        yield "{:.3f} to {:.3f}".format(*(sd("fast") / full).aminmax())
    native.instruction_set = before


@torch.no_grad()
def main(argv=None):
    parser = report.parser(__doc__, seeds=1)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS), help="those to run")
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=list(METHODS), help="those to run")
    args = parser.parse_args(argv)
    print(report.table(["Model", "Posterior", "Method", *INSTRUCTION_SETS], []))
    for name in args.models:
        model, batch, output = MODELS[name](args.data)
        for kind, posterior in posteriors(model.eval(), batch, output):
            for method in args.methods:
                cells = name, kind, f'`"{method}"`', *ratios(model, posterior, batch, output, method)
                print("|", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()

"""How well each method's error bars agree with Monte Carlo, on two pretrained models.

    python -m benchmarks.quality.fidelity --data DATA          # agreement
    python -m benchmarks.quality.fidelity --data DATA --cost   # time, in ordinary passes

DATA holds sst2_validation.tsv (sentence, tab, label) and cifar10_test10k_jpeg.npz. Every linear and
convolution weight has a standard deviation of `--scale` times its size. Each batch gets draws of its own, so
that the sampling error of a run is not shared by all its examples.
"""

import argparse
import io
import statistics
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import transformers
from PIL import Image
from torch.utils.benchmark import Timer
from tqdm import tqdm

from uqkernels import DiagonalPosterior, Predictor
from uqkernels.audit import rank_correlation

BATCH = 16
IMAGE_SIZE = 96


class Task(NamedTuple):
    """One number per example: the `output`, or where that has many classes, the predicted class's."""

    title: str
    model: torch.nn.Module
    batches: list[dict[str, torch.Tensor]]
    output: Any
    scale: float


class Method(NamedTuple):
    name: str
    num_samples: int | None = None
    is_compressed: bool = False

    def __str__(self):
        samples = f", {self.num_samples} samples" if self.num_samples else ""
        return self.name + samples + ", rank one" * self.is_compressed


METHODS = [
    Method("margin"),
    Method("moments"),
    Method("adjoint"),
    Method("adjoint", is_compressed=True),
    Method("tangents", 8),
    Method("mc", 4),
    Method("mc", 8),
    Method("mc", 32),
]


def margin(result):
    return result.logits[:, 1:] - result.logits[:, :1]


def sentences(data, count=64):
    name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    rows = [line.split("\t") for line in (data / "sst2_validation.tsv").read_text("utf-8").splitlines()]
    texts = [text for text, label in rows if label in ("0", "1")][:count]
    texts.sort(key=lambda text: len(tokenizer.tokenize(text)))  # Sentences of one length need no padding.
    batches = [
        dict(tokenizer(texts[i : i + BATCH], padding=True, return_tensors="pt", return_token_type_ids=False))
        for i in range(0, count, BATCH)
    ]
    model = transformers.AutoModelForSequenceClassification.from_pretrained(name)
    return Task(f"DistilBERT, {count} SST-2 sentences, logit margin", model, batches, margin, 0.05)


def photographs(data, count, size=IMAGE_SIZE):
    """Random CIFAR-10 images, enlarged, and their labels."""
    stored = np.load(data / "cifar10_test10k_jpeg.npz")
    jpeg, offsets = stored["jpeg"], stored["offsets"]
    chosen = np.random.default_rng(0).choice(len(offsets) - 1, count, replace=False)
    decoded = (Image.open(io.BytesIO(jpeg[offsets[i] : offsets[i + 1]].tobytes())) for i in chosen)
    pixels = np.stack([x.convert("RGB").resize((size, size), Image.BICUBIC) for x in decoded])
    # The channel statistics of ImageNet, on which the model was trained.
    x = (torch.from_numpy(pixels) / 255 - torch.tensor([0.485, 0.456, 0.406])) / torch.tensor(
        [0.229, 0.224, 0.225]
    )
    return x.permute(0, 3, 1, 2).contiguous(), torch.from_numpy(stored["y"][chosen]).long()


def images(data, count=32):
    batches = [{"pixel_values": part} for part in photographs(data, count)[0].split(BATCH)]
    model = transformers.AutoModelForImageClassification.from_pretrained("microsoft/resnet-50")
    title = f"ResNet-50, {count} CIFAR-10 images at {IMAGE_SIZE} pixels, logit of the predicted class"
    # At 0.05 its logits have an sd of 3 to 10, far outside the range in which it is linear.
    return Task(title, model, batches, lambda result: result.logits, 0.002)


TASKS = {"distilbert": sentences, "resnet": images}


def predictor(task, posterior, method, seed=0):
    if method.name == "margin":  # What "auto" takes for the logits, with its one direction after calibration.
        return Predictor(task.model, posterior, "margin", likelihood="classification", directions=1)
    return Predictor(
        task.model,
        posterior.compress() if method.is_compressed else posterior,
        method.name,
        output=task.output,
        num_samples=method.num_samples,
        seed=seed,
        top_k=1 if method.name == "adjoint" else None,
    )


def agreement(task, posterior, passes, seeds):
    """Rows of a table. A random method shows its mean over the seeds, with the lowest and the highest."""
    classes = [task.output(task.model(**batch)).argmax(1, keepdim=True) for batch in task.batches]
    yardstick = Method("mc", passes)
    runs = [yardstick, yardstick, *(m for m in METHODS for _ in range(seeds if m.num_samples else 1))]
    found = []
    with tqdm(total=sum(m.num_samples or 2 for m in runs) * len(classes), desc=task.title[:10]) as bar:
        for run, method in enumerate(runs):
            variances = []
            for i, (batch, index) in enumerate(zip(task.batches, classes, strict=True)):
                prediction = predictor(task, posterior, method, seed=run * len(classes) + i)(**batch)
                var = prediction.var
                if method.name == "margin" and task.output is margin:
                    var = var.sum(1, keepdim=True) - 2 * prediction.cov[:, 0, 1:]
                variances.append(var.gather(1, index).flatten())
                bar.update(method.num_samples or 2)
            found.append(torch.cat(variances).sqrt())

    first, second, *others = found
    truth = ((first**2 + second**2) / 2).sqrt()
    yield f"Against both Monte Carlo runs together, whose sd is {truth.min():.3f} to {truth.max():.3f}.\n"
    yield "| Method | Rank correlation | Median sd ratio | Range of sd ratios |\n|---|---|---|---|"
    for method in METHODS:
        yield row(method, [x for x, own in zip(others, runs[2:], strict=True) if own == method], truth)
    yield row(f"mc, {passes} samples, against a second run", [first], second)


def row(name, results, truth):
    def summary(values):
        spread = f" ({min(values):.2f} to {max(values):.2f})" if len(values) > 1 else ""
        return f"{statistics.mean(values):.2f}{spread}"

    ranks, ratios = [rank_correlation(x, truth) for x in results], torch.stack(results) / truth
    medians = ratios.quantile(0.5, dim=1).tolist()
    return f"| {name} | {summary(ranks)} | {summary(medians)} | {ratios.min():.2f} to {ratios.max():.2f} |"


def cost(task, posterior):
    batch = task.batches[len(task.batches) // 2]

    def seconds(func):
        timer = Timer(
            "func(**batch)", globals={"func": func, "batch": batch}, num_threads=torch.get_num_threads()
        )
        return timer.timeit(1).median  # After two calls to warm up.

    yield f"One batch of shape {tuple(next(iter(batch.values())).shape)}.\n"
    yield "| Method | Cost in ordinary passes |\n|---|---|"
    for method in METHODS:
        before, own, after = map(seconds, (task.model, predictor(task, posterior, method), task.model))
        yield f"| {method} | {own / min(before, after):.1f} |"


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--models", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--scale", type=float, help="default: 0.05 for DistilBERT, 0.002 for ResNet")
    parser.add_argument("--passes", type=int, default=64, help="of each of the two Monte Carlo runs")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--cost", action="store_true")
    options = parser.parse_args()
    torch.set_grad_enabled(False)
    for name in options.models:
        task = TASKS[name](options.data)
        scale = options.scale or task.scale
        posterior = DiagonalPosterior.relative(task.model, scale)
        rows = (
            cost(task, posterior)
            if options.cost
            else agreement(task, posterior, options.passes, options.seeds)
        )
        print(f"\n{task.title}, scale {scale}", *rows, sep="\n", flush=True)


if __name__ == "__main__":
    main()

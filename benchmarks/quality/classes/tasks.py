"""Classifiers with a posterior beyond their last layer. Each function yields a `Task` for each seed."""

import functools
from argparse import Namespace
from collections import Counter
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

import uqkernels as uq
from benchmarks.quality.cvp.cache import cached
from benchmarks.quality.data import read_images, read_words

CLASSES = {"likelihood": "classification"}
TRAINING, EPOCHS, HELD_OUT = 6000, 4, 64
GARMENTS, PHOTOGRAPHS, CONTEXTS = 500, 32, 100
WORDS, VOCABULARY = 60_000, 1000
TRANSFORMER, PIXELS, PROBED, FITTED, TESTED = "facebook/dinov2-small", 98, 1000, 200, 80


class Task(NamedTuple):
    """`train` and `held_out` are loaders. The exact covariance is taken `batch` examples at a time."""

    model: nn.Module
    posterior: uq.DiagonalPosterior
    train: list | None
    held_out: list
    test: torch.Tensor
    unfamiliar: torch.Tensor | None
    batch: int


def batches(x, y, size):
    return list(zip(x.split(size), y.split(size), strict=True))


def trained(model, loader):
    optimizer = torch.optim.AdamW(model.parameters(), 3e-3)
    for inputs, labels in loader * EPOCHS:
        optimizer.zero_grad()
        F.cross_entropy(model(inputs), labels).backward()
        optimizer.step()
    return model.eval()


def grey(path, count):
    x, y = map(torch.from_numpy, read_images(path, count))
    return x[:, None] / 255, y


def digits(data, count):
    return grey(data / "mnist_test10k.npz", count)[0][:count]


def small(name, data, out, seeds):
    """The networks of the CVP experiment, with the posteriors that IVON trained."""
    from benchmarks.quality.cvp import tasks  # It needs transformers and IVON.

    x, y = grey(data / "fashion_mnist_test10k.npz", sum(tasks.IMAGES))
    rows = np.random.default_rng(0).permutation(len(x))[: tasks.IMAGES[0]]  # Those that they are trained on.
    train = batches((x[rows] - 0.29) / 0.35, y[rows], 250)
    for seed in range(seeds):
        task = tasks.images(name, seed, Namespace(data=data, out=out, epochs=20))
        ((held_out,), labels), test = task.validation[0], torch.cat([x for (x,), _ in task.test])
        others = (digits(data, GARMENTS) - 0.29) / 0.35
        held_out = [(held_out[:HELD_OUT], labels[:HELD_OUT])]
        yield Task(task.model, task.posterior, train, held_out, test[:GARMENTS], others, 100)


def garments(data, out, seeds):
    """A small convolutional network, with a Laplace posterior over every parameter."""
    x, y = grey(data / "fashion_mnist_test10k.npz", TRAINING + HELD_OUT + GARMENTS)
    for seed in range(seeds):
        torch.manual_seed(seed)
        sizes = TRAINING, HELD_OUT, GARMENTS
        train, held_out, test = torch.randperm(len(x))[: sum(sizes)].split(sizes)
        train, held_out = (batches(x[rows] - 0.3, y[rows], 64) for rows in (train, held_out))
        features = nn.Conv2d(1, 8, 3, 2, 1), nn.GELU(), nn.Conv2d(8, 16, 3, 2, 1), nn.GELU(), nn.Flatten()
        model = trained(nn.Sequential(*features, nn.Linear(784, 64), nn.GELU(), nn.Linear(64, 10)), train)
        posterior = uq.DiagonalPosterior.fit_laplace(model, train, num_samples=16, **CLASSES)
        yield Task(model, posterior, train, held_out, x[test] - 0.3, digits(data, GARMENTS) - 0.3, 100)


def words(data, out, seeds):
    """The next word from the two before it, where no class is likely. Rare words share the last class."""
    text = read_words(data / "wikitext2_valid.txt", 2 * WORDS)
    common = {word: i for i, (word, _) in enumerate(Counter(text[:WORDS]).most_common(VOCABULARY - 1))}
    rows = torch.tensor([common.get(word, VOCABULARY - 1) for word in text]).unfold(0, 3, 1)
    for seed in range(seeds):
        torch.manual_seed(seed)
        train, later = rows[torch.randperm(WORDS)], rows[WORDS:].unique(dim=0)
        held_out, test = later[torch.randperm(len(later))].tensor_split([HELD_OUT])
        train, held_out = (batches(x[:, :2], x[:, 2], 256) for x in (train, held_out))
        hidden = nn.Embedding(VOCABULARY, 32), nn.Flatten(), nn.Linear(64, 64), nn.GELU()
        model = trained(nn.Sequential(*hidden, nn.Linear(64, VOCABULARY)), train)
        posterior = uq.DiagonalPosterior.fit_laplace(model, train, num_samples=1, **CLASSES)
        others = torch.randint(VOCABULARY, (CONTEXTS, 2))
        yield Task(model, posterior, train[:20], held_out, test[:CONTEXTS, :2], others, 1)


def resnet50(data, out, seeds):
    """A probe of the last block and the classifier, on other photographs for each seed."""
    from benchmarks.quality.fidelity import images  # It needs transformers.

    task = images(data, seeds * (HELD_OUT + PHOTOGRAPHS))
    variances = uq.DiagonalPosterior.relative(task.model, 0.05).variances
    kept = {key: x for key, x in variances.items() if "stages.3.layers.2" in key or "classifier" in key}
    for x in torch.cat([batch["pixel_values"] for batch in task.batches]).chunk(seeds):
        with torch.no_grad():
            held_out = batches(x[:HELD_OUT], task.model(x[:HELD_OUT]).logits.argmax(1), 16)
        yield Task(task.model, uq.DiagonalPosterior(kept).compress(), None, held_out, x[HELD_OUT:], None, 1)


class Probed(nn.Module):
    def __init__(self, backbone):
        super().__init__()
        self.backbone, self.head = backbone, nn.Linear(backbone.config.hidden_size, 10)

    def features(self, x):
        return self.backbone(x).pooler_output

    def forward(self, x):
        return self.head(self.features(x))


def transformer(data, out, seeds):
    """A pretrained ViT with a head trained on CIFAR-10, and a Laplace posterior over its blocks and head."""
    import transformers

    from benchmarks.quality.fidelity import photographs

    backbone, folder = transformers.AutoModel.from_pretrained(TRANSFORMER), out / "cache" / "transformer"
    x, y = photographs(data, PROBED + seeds * (HELD_OUT + TESTED), PIXELS)
    others = F.interpolate((digits(data, TESTED) - 0.45) / 0.225, PIXELS, mode="bicubic").expand(
        -1, 3, -1, -1
    )
    for seed, rows in enumerate(torch.arange(PROBED, len(x)).chunk(seeds)):
        torch.manual_seed(seed)
        model, order = Probed(backbone).eval(), torch.randperm(PROBED)
        encode = torch.no_grad()(
            lambda m=model: torch.cat([m.features(part) for part in x[:PROBED].split(20)])
        )
        trained(model.head, batches(cached(folder / "features.pt", encode)[order], y[order], 32))
        train = batches(x[order[:FITTED]], y[order[:FITTED]], 20)
        options = {"num_samples": 1, "subset": ["backbone.encoder", "head"], **CLASSES}
        posterior = uq.DiagonalPosterior.fit_laplace(model, train, **options)
        held_out = batches(x[rows[:HELD_OUT]], y[rows[:HELD_OUT]], 16)
        yield Task(model, posterior, train, held_out, x[rows[HELD_OUT:]], others, 8)


# With factors on the variances. At a hundredth of a Laplace posterior's, the softmax is nearly linear.
TASKS = {
    "vit": (functools.partial(small, "vit"), (1,)),
    "resnet": (functools.partial(small, "resnet"), (1,)),
    "transformer": (transformer, (1,)),
    "garments": (garments, (1, 0.01)),
    "resnet50": (resnet50, (1,)),
    "words": (words, (1, 0.01)),
}

"""The pairs on which the score was chosen. They share no model and no familiar data with the reported."""

import torch
import torch.nn.functional as F
from sklearn import datasets
from torch import nn

from benchmarks.quality.classes.tasks import grey
from benchmarks.quality.cvp.cache import cached
from benchmarks.quality.data import read_uci
from benchmarks.quality.novelty.tasks import (
    LATER,
    ROWS,
    UNFAMILIAR,
    Task,
    cifar,
    perceptron,
    split,
    standardized,
    trained,
)

PHOTOGRAPHS, GARMENTS = 800, 2000


@torch.no_grad()
def image_features(data):
    import transformers

    x, y = cifar(data, 3 * (PHOTOGRAPHS + LATER), 64)
    familiar, others = x[y >= 5][: PHOTOGRAPHS + LATER], x[y < 5][:UNFAMILIAR]
    noisy = x[y >= 5][-UNFAMILIAR:]
    images = {"familiar": familiar, "other classes": others, "noisy": noisy + 0.3 * torch.randn_like(noisy)}
    network = transformers.AutoModel.from_pretrained("microsoft/resnet-50")
    features = {
        name: torch.cat([network(x).pooler_output.flatten(1) for x in each.split(50)])
        for name, each in images.items()
    }
    return features, y[y >= 5][: len(familiar)] - 5


def photographs(data, cache):
    features, y = cached(cache / "resnet.pt", lambda: image_features(data))
    train, later = split(features.pop("familiar"), y, PHOTOGRAPHS)
    return Task(trained(train, nn.Linear(train[0].shape[1], 5)), train, later, features)


def garments(data, cache):
    x, y = grey(data / "fashion_mnist_test10k.npz", 2 * (GARMENTS + LATER))
    x, digits = (F.avg_pool2d(z, 2).flatten(1) for z in (x, grey(data / "mnist_test10k.npz", 1)[0]))
    train, later = split(x[y < 5], y[y < 5], GARMENTS)
    unfamiliar = {
        "other classes": x[y >= 5][:UNFAMILIAR],
        "MNIST": digits[:UNFAMILIAR],
        "upside down": later[0].flip(1),
    }
    return Task(perceptron(train, 5), train, later, unfamiliar)


def small_digits(data, cache):
    x, y = map(torch.tensor, datasets.load_digits(return_X_y=True))
    x = x.float() / 16
    train, later = split(x[y < 6], y[y < 6], 500)
    unfamiliar = {"other classes": x[y >= 6], "noisy": later[0] + 0.25 * torch.randn_like(later[0])}
    return Task(perceptron(train, 6), train, later, unfamiliar)


def buildings(data, cache):
    """Two classes: whether a building takes more energy than the median."""
    x, y = (torch.tensor(z).float() for z in read_uci(data / "uci_energy.npz", 1)[:2])
    train, later = split(standardized(x, x), (y > y.median()).long(), ROWS)
    rows = later[0]
    unfamiliar = {
        "noisy": rows + 0.5 * torch.randn_like(rows),
        "a column shifted": rows + 3 * torch.eye(8)[1],
    }
    return Task(perceptron(train, 2), train, later, unfamiliar)


def arm(data, cache):
    x, y = (torch.tensor(z).float() for z in read_uci(data / "uci_kin8nm.npz", 1)[:2])
    is_low = x[:, 2] < 0
    x, y = standardized(x, x[is_low]), standardized(y, y)[:, None]
    train, later = split(x[is_low], y[is_low], 1000)
    unfamiliar = {"a joint turned further": x[~is_low][:UNFAMILIAR], "larger angles": 1.5 * later[0]}
    return Task(perceptron(train, 1), train, later, unfamiliar)


def wave(data, cache):
    x = 4 * torch.rand(ROWS + LATER, 1) - 2
    train, later = split(x, (2 * x).sin() + 0.1 * torch.randn_like(x), ROWS)
    return Task(perceptron(train, 1), train, later, {"out of range": 2 + torch.rand(UNFAMILIAR, 1)})


TUNING = {
    "resnet": ("ResNet-50, CIFAR-10", photographs),
    "garments": ("MLP, Fashion-MNIST", garments),
    "small_digits": ("MLP, small digits", small_digits),
    "buildings": ("MLP, energy", buildings),
    "arm": ("MLP, kin8nm", arm),
    "wave": ("MLP, a wave", wave),
}

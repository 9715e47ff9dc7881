"""Whole models with their products in 8 bits, against the same models in float64."""

import copy

import pytest
import torch
from torch import nn

import uqkernels as uq
from uqkernels.backends import int8

pytestmark = pytest.mark.skipif(not int8.kernels(), reason="This CPU has no fast products of bytes.")
CLASSES = {"likelihood": "classification"}


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(256, 4, 512, batch_first=True) for _ in range(2)
        )
        self.head = nn.Linear(256, 7)

    def forward(self, x):
        for block in self.blocks:
            x = block(x)
        return self.head(x.mean(1))


def encoder():
    x = torch.randn(4, 64, 256)
    x[..., 3] += 30  # An outlying channel, as pretrained Transformers have.
    return Encoder().eval(), x


def convolutions():
    layers = (
        nn.Conv2d(3, 128, 3),
        nn.ReLU(),
        nn.Conv2d(128, 256, 1),
        nn.ReLU(),
        nn.Conv2d(256, 64, 3),
        nn.ReLU(),
    )
    model = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 7))
    return model.eval(), torch.randn(4, 3, 14, 14)


@pytest.fixture
def rounded(monkeypatch):
    """The kernels that were called."""
    calls = set()
    for name in "product", "covariance":
        kernel = getattr(int8, name)
        monkeypatch.setattr(int8, name, lambda *a, f=kernel, n=name, **k: calls.add(n) or f(*a, **k))
    return calls


@pytest.mark.parametrize(
    ("build", "method", "bound", "kernels"),
    [
        (encoder, "margin", 0.03, {"product", "covariance"}),
        (encoder, "adjoint", 0.03, {"product", "covariance"}),
        (encoder, "moments", 0.1, {"product"}),
        (convolutions, "margin", 0.03, {"product", "covariance"}),
    ],
)
def test_the_bound(rounded, build, method, bound, kernels):
    model, x = build()
    posterior, wide = uq.DiagonalPosterior.relative(model, 0.05), copy.deepcopy(model).double()
    truth = uq.Predictor(wide, uq.DiagonalPosterior.relative(wide, 0.05), method, **CLASSES)(x.double())
    full = uq.Predictor(model, posterior, method, precision="full", **CLASSES)(x)
    assert not rounded
    fast = uq.Predictor(model, posterior, method, precision="fast", **CLASSES)(x)
    assert rounded == kernels
    assert ((fast.var / truth.var).sqrt() - 1).abs().max() < bound
    assert method == "moments" or torch.equal(fast.mean, full.mean)


def test_what_needs_all_its_digits_is_not_rounded(rounded):
    model, x = encoder()
    diagonal, train = uq.DiagonalPosterior.relative(model, 0.05), [(x, model(x).argmax(1))]
    uq.Predictor(model, diagonal, "adjoint", **CLASSES)(x)
    uq.Predictor(model, diagonal, "tangents", num_samples=2, **CLASSES)(x)
    uq.DiagonalPosterior.fit_laplace(model, train, **CLASSES)
    correlated = uq.LinearizedPosterior.fit(model, train, subset="all", solver="direct", **CLASSES)
    uq.Predictor(model, correlated, "margin", **CLASSES)(x)
    assert not rounded


def test_a_changed_weight_is_seen():
    model, x = encoder()
    posterior = uq.DiagonalPosterior.relative(model, 0.05)
    predictor = uq.Predictor(model, posterior, **CLASSES)
    before = predictor(x).var
    model.blocks[1].linear2.weight.data.mul_(3)
    assert torch.equal(predictor(x).var, uq.Predictor(model, posterior, **CLASSES)(x).var)
    assert not torch.equal(predictor(x).var, before)

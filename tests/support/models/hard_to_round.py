"""Models whose products are hard to round."""

import pytest
import torch
from torch import nn

import uqkernels as uq
from uqkernels.backends import int8

needs_bytes = pytest.mark.skipif(not int8.kernels(), reason="This CPU has no fast products of bytes.")


class Step(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def over_time(x):
    return nn.functional.instance_norm(x.mT).tanh()[..., -8:].mean(2)


def readings(width, *between):
    """A large offset, which a norm over time removes."""
    model = nn.Sequential(nn.Linear(width, 256), *between, Step(over_time), nn.Linear(256, 2)).eval()
    return model, 1013 + 3 * torch.randn(4, 128, width), uq.DiagonalPosterior.relative(model, 0.02).variances


def readings_in_a_convolution():
    layers = nn.Conv1d(4, 256, 1), nn.Conv1d(256, 256, 1), Step(lambda x: over_time(x.mT)), nn.Linear(256, 2)
    model = nn.Sequential(*layers).eval()
    return model, 1013 + 3 * torch.randn(4, 4, 128), uq.DiagonalPosterior.relative(model, 0.02).variances


def mlp(outputs=3):
    layers = nn.Linear(256, 256), nn.GELU(), nn.Linear(256, 256), nn.GELU(), nn.Linear(256, outputs)
    return nn.Sequential(*layers).eval()


def convolutions():
    layers = (
        nn.Conv2d(3, 128, 3),
        nn.ReLU(),
        nn.Conv2d(128, 256, 1),
        nn.ReLU(),
        nn.Conv2d(256, 256, 3),
        nn.ReLU(),
    )
    model = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(256, 7))
    return model.eval(), torch.randn(4, 3, 14, 14)


def few_uncertain(name):
    """Nothing averages the errors of the gradient that reaches them."""
    model = nn.Sequential(*mlp(), Step(lambda x: x.mean(1))).eval()
    return (
        model,
        torch.randn(32, 8, 256),
        {name: (8 * torch.randn_like(model.get_parameter(name)) - 40).exp()},
    )


def heavy_tails():
    model, x = mlp(256), torch.randn(128, 256)
    for weight in model.parameters():
        weight.data *= (1.5 * torch.randn_like(weight)).exp()
    return model, x * (2 * torch.randn_like(x)).exp(), uq.DiagonalPosterior.relative(model, 0.02).variances


HARD = {
    "an offset": (lambda: readings(128), "adjoint"),
    "an offset before a rounded product": (lambda: readings(4, nn.Linear(256, 256)), "adjoint"),
    "an offset in a convolution": (readings_in_a_convolution, "adjoint"),
    "an offset in tangents": (lambda: readings(300, nn.Linear(256, 256)), "tangents"),
    "a few uncertain weights": (lambda: few_uncertain("0.weight"), "adjoint"),
    "a few uncertain biases": (lambda: few_uncertain("0.bias"), "adjoint"),
    "heavy tails": (heavy_tails, "moments"),
}

"""Autograd's variances of a network around one step."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import uqkernels as uq

LINEARIZED = pytest.mark.parametrize("method", ["adjoint", "tangents"])


class Around(nn.Module):
    """A function between two layers."""

    def __init__(self, func):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.last, self.func = nn.Linear(4, 6), nn.Linear(6, 2), func
        self.x = torch.randn(3, 4)

    def forward(self, x):
        return self.last(self.func(self.first(x)))


def variance(model, method, names=("first.weight", "last.weight")):
    posterior = uq.DiagonalPosterior(
        {name: torch.full_like(model.get_parameter(name), 1e-2) for name in names}
    )
    prediction = uq.Predictor(model.eval(), posterior, method)(model.x)
    assert_close(prediction.mean, model(model.x))
    return prediction.var


def jacobian(model, method, name="first.weight"):
    """In one parameter, by one of the two engines: [outputs, elements]."""
    x, weight = model.x, model.get_parameter(name)
    if method == "adjoint":
        shape = model(x).shape
        units = torch.eye(shape.numel()).view(-1, *shape)
        return uq.batched_vjp(model, units, x, names=[name])[1][name].flatten(1)
    return uq.batched_jvp(model, {name: torch.eye(weight.numel()).view(-1, *weight.shape)}, x)[1].flatten(1).T


def by_autograd(model, name="first.weight"):
    outputs, weight = model(model.x).flatten(), model.get_parameter(name)
    return torch.stack([torch.autograd.grad(y, weight, retain_graph=True)[0].flatten() for y in outputs])

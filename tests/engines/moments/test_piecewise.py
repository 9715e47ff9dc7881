"""Hardswish and its relatives, against quadrature."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

from tests.support.models.zoo import Net
from uqkernels.moments import Moments
from uqkernels.predictor import Predictor

LAYERS = {
    "hardswish": nn.Hardswish(),
    "hardswish in place": nn.Hardswish(inplace=True),
    "hardsigmoid": nn.Hardsigmoid(),
    "ReLU6": nn.ReLU6(inplace=True),
    "relu6": Net(lambda _, x: F.relu6(x)),
    "hardtanh": nn.Hardtanh(-3, 0),
    "hardtanh_": Net(lambda _, x: F.hardtanh_(x, -3.0, 6.0)),
}
EVERY_LAYER = pytest.mark.parametrize("layer", LAYERS.values(), ids=LAYERS)


def quadrature(f, mu, v):
    """Gauss-Legendre on panels that break at every knot."""
    mu, sd = mu[:, None], v.sqrt()[:, None]
    knots = ((torch.tensor([-3, 0, 3, 6]) - mu) / sd).clamp(-9, 9)
    edges = torch.cat([knots, torch.arange(-9, 10).expand(len(mu), -1)], 1).sort().values
    nodes, weights = map(torch.from_numpy, np.polynomial.legendre.leggauss(12))
    half = edges.diff()[..., None] / 2
    z = (edges[:, :-1, None] + half * (1 + nodes)).flatten(1)
    weights = F.normalize((half * weights).flatten(1) * torch.exp(-z * z / 2), p=1)
    y = f(mu + sd * z)
    mean = (weights * y).sum(1)
    return mean, (weights * (y - mean[:, None]) ** 2).sum(1)


@EVERY_LAYER
@pytest.mark.parametrize(("dtype", "error"), [(torch.float64, 1e-9), (torch.float32, 1e-5)])
def test_moments_are_exact(layer, dtype, error):
    means = torch.cat([torch.arange(-8, 8, 0.25), torch.tensor([-1e3, -3.001, 2.999, 1e3])])
    mu, v = torch.cartesian_prod(means, torch.logspace(-8, 2, 11)).to(dtype).T
    got = Predictor(layer, None, "moments")(Moments(mu[:, None], v[:, None]))
    mean, var = quadrature(layer, mu.double(), v.double())
    assert ((got.mean[:, 0] - mean).abs() <= error * (1 + mean.abs() + v.sqrt())).all()
    assert ((got.var[:, 0] - var).abs() <= error * v).all()


@EVERY_LAYER
def test_a_certain_input_gives_the_function_and_its_gradient(layer):
    x = torch.tensor([[-1e30, -4, -2.9, -1, 0.5, 2, 5, 7, 1e30]], requires_grad=True)
    got, expected = Predictor(layer, None, "moments")(Moments(x, torch.zeros_like(x))), layer(x.clone())
    assert_close(got.mean, expected)
    assert not got.var.any()
    assert_close(*(torch.autograd.grad(y.sum(), x)[0][:, 1:-1] for y in (got.mean, expected)))

"""Monte Carlo moments of single functions."""

import torch
from torch import nn

from uqkernels.moments import Moments
from uqkernels.predictor import Predictor


class Function(nn.Module):
    def __init__(self, func):
        super().__init__()
        self.forward = func


def inputs(noise=1.0):
    torch.manual_seed(0)
    return [Moments(torch.randn(4, 4), noise * (torch.rand(4, 4) + 0.1)) for _ in range(2)]


def assert_within_sampling_error(func, noise, n=40_000):
    x, y = inputs(noise)
    draws = torch.vmap(func)(*(z.mean + z.var.sqrt() * torch.randn(n, 4, 4) for z in (x, y))).double()
    got = Predictor(Function(func), method="moments")(x, y)
    assert got.mean.shape == got.var.shape == draws.shape[1:]
    assert ((got.mean - draws.mean(0)).abs() <= 5 * draws.std(0) / n**0.5 + 1e-6).all()
    assert ((got.var - draws.var(0)).abs() <= 5 * (draws - draws.mean(0)).square().std(0) / n**0.5).all()

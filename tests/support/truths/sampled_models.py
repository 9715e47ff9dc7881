"""Monte Carlo moments of whole models."""

import functools

import torch

from uqkernels.posteriors.diagonal import DiagonalPosterior
from uqkernels.predictor import Predictor

by_moments = functools.partial(Predictor, method="moments")


def everywhere(model, scale):
    return DiagonalPosterior({name: scale * torch.rand_like(p) for name, p in model.named_parameters()})


def assert_agrees_with_monte_carlo(model, posterior, x, n=40_000):
    means = dict(model.named_parameters())
    weights = {
        name: means[name].detach() + var.sqrt() * torch.randn(n, *var.shape)
        for name, var in posterior.variances.items()
    }
    draws = torch.vmap(lambda w: torch.func.functional_call(model, w, (x,)))(weights).detach()
    got = by_moments(model, posterior)(x)
    assert ((got.mean - draws.mean(0)).abs() < 5 * draws.std(0) / n**0.5).all()
    assert ((got.var - draws.var(0)).abs() < 5 * (draws - draws.mean(0)).square().std(0) / n**0.5).all()

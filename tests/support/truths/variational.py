"""What the layers should give, from torch.distributions and from sampling."""

import torch
import torch.nn.functional as F
from torch.distributions import Normal, kl_divergence

from uqkernels.nn import EVE


def noisy_eve(*args, **options):
    """An EVE whose variance depends on its input, as it does after training."""
    layer = EVE(*args, **options)
    torch.nn.init.normal_(layer.weight, std=0.4)
    torch.nn.init.normal_(layer.bias, std=0.4)
    return layer


def posterior(layer, h):
    mean, log_var = F.linear(h, layer.weight, layer.bias).chunk(2, -1)
    if layer.log_var_bounds:
        log_var = log_var.clamp(*layer.log_var_bounds)
    return Normal(mean, (log_var / 2).exp())


def row_kl(layer, h):
    return kl_divergence(posterior(layer, h), Normal(0.0, layer.prior_var**0.5)).sum(-1)


def weight_kl(layer):
    pairs = [(layer.weight, layer.weight_log_var), (layer.bias, layer.bias_log_var)]
    prior = Normal(0.0, layer.prior_var**0.5)
    return sum(kl_divergence(Normal(m, (l / 2).exp()), prior).sum() for m, l in pairs if m is not None)


def assert_moments(draws, mean, var):
    """Within five standard errors of those of the draws."""
    draws = draws.detach().double()
    for values, expected in ((draws, mean), ((draws - draws.mean(0)).square(), var)):
        assert expected.shape == draws.shape[1:]
        errors = (values.mean(0) - expected).abs() / (values.std(0) / len(draws) ** 0.5)
        assert errors.max() < 5


def gradients(loss, model):
    return torch.autograd.grad(loss, list(model.parameters()))

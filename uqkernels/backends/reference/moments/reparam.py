"""A sample of N(mean, exp(log_var)), its KL from a Gaussian prior, and the four diagnostics."""

import math

import torch
from torch import Tensor

from uqkernels._core.precision import widened
from uqkernels.backends.interface.moments import Pair, Reparam
from uqkernels.backends.reference.moments.philox import normals


def excess(l: Tensor) -> Tensor:
    """eˡ − 1 − l. That difference cancels near zero, so its series takes over there."""
    small = l.abs() < (0.03 if l.dtype == torch.float64 else 0.25)
    x = torch.where(small, l, 0.0)
    series = x * x * (1 / 2 + x * (1 / 6 + x * (1 / 24 + x * (1 / 120 + x * (1 / 720 + x / 5040)))))
    return torch.where(small, series, l.expm1() - l)


def reparam_kl(a: Reparam, learned: Pair = (None, None)) -> tuple[Tensor, ...]:
    """z, the KL, and the diagnostics' sums over units, [4, ...], and over examples, [4, width]."""
    mu, l = widened(a.mean), widened(a.log_var)
    if a.low > -math.inf or a.high < math.inf:
        l = torch.where(l < a.low, a.low, torch.where(l > a.high, a.high, l))
    sigma = (0.5 * l).exp()
    if a.seed is None:
        z = mu.new_empty((0, *mu.shape))
    else:
        z = torch.addcmul(mu, sigma, normals(mu, a.seed, 0, 0, a.samples))
    if learned[0] is None or learned[1] is None:
        kl = 0.5 * ((mu - a.prior_mean).square() / a.prior_var + excess(l - math.log(a.prior_var)))
    else:
        prior_l = widened(learned[1])
        kl = 0.5 * ((mu - learned[0]).square() * (-prior_l).exp() + excess(l - prior_l))

    by_example, by_unit = mu.new_empty(0), mu.new_empty(0)
    if a.diagnose:
        in_band = ((mu >= a.band_low) & (mu <= a.band_high)).to(mu.dtype)
        values = torch.stack([kl.detach(), sigma.detach().square(), mu.detach().square(), in_band])
        by_example, by_unit = values.sum(-1), values.unsqueeze(1).flatten(1, -2).sum(1)
    return z.to(a.mean.dtype), kl.sum(-1), by_example, by_unit

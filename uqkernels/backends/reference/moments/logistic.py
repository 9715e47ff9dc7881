"""Sigmoid, tanh and SiLU: a Taylor series for small variances, and a mixture of probits for the rest.

Both give the moments at −|μ|.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from uqkernels.backends.reference.moments import mixtures
from uqkernels.backends.reference.moments.common import cdf, lower_half, pdf, reach
from uqkernels.backends.reference.moments.rectifiers import reflect

Mixture = tuple[tuple[float, float], ...]


def _plan(mu: Tensor, mixture: Mixture, switch: float) -> tuple[Mixture, float]:
    """The mixture, and the variance below which the series replaces it."""
    return (mixtures.FLOAT64, 0.015) if mu.dtype == torch.float64 else (mixture, switch)


# Sigmoid's derivatives of order 2n + 1 are q·Pₙ(q), for q = sigmoid′. These are the coefficients of Pₙ.
_ODD_ORDERS = ((1,), (1, -6), (1, -30, 120), (1, -126, 1680, -5040), (1, -510, 17640, -151200, 362880))
# E f(X) = Σ f⁽²ⁿ⁾(μ)·vⁿ·_SMOOTHING[n].
_SMOOTHING = tuple(1 / (2**n * math.factorial(n)) for n in range(6))
# Var f(X) = Σₖ vᵏ/k!·(E f⁽ᵏ⁾(X))². In its term vⁿ, f⁽ⁱ⁾(μ)·f⁽²ⁿ⁻ⁱ⁾(μ) has weight _PAIRS[n − 1][i − 1].
_PAIRS = tuple(
    tuple(
        (1 if i == n else 2)
        * sum(
            _SMOOTHING[(i - k) // 2] * _SMOOTHING[n - (i + k) // 2] / math.factorial(k)
            for k in range(i, 0, -2)
        )
        for i in range(1, n + 1)
    )
    for n in range(1, 6)
)


def _horner(x: Tensor, coefficients: Sequence[Any]) -> Any:
    total = coefficients[-1]
    for coefficient in coefficients[-2::-1]:
        total = coefficient + x * total
    return total


def _sigmoid_derivatives(x: Tensor, order: int) -> list[Tensor]:
    """Orders 0 to 2·order, which a series through that power of v needs."""
    f = torch.sigmoid(x)
    q = f * (1 - f)
    q_slope = q * torch.tanh(-0.5 * x)
    d = [f, q, q_slope]
    for polynomial in _ODD_ORDERS[1:order]:
        next_order = [c * (i + 1) for i, c in enumerate(polynomial)]
        d += [q * _horner(q, polynomial), q_slope * _horner(q, next_order)]
    return d


def _shift(d: list[Tensor], v: Tensor) -> Tensor:
    """E f(X) − f(μ), from f's derivatives d at μ."""
    return v * _horner(v, [even * weight for even, weight in zip(d[2::2], _SMOOTHING[1:], strict=False)])


def _variance(d: list[Tensor], v: Tensor) -> Tensor:
    coefficients = []
    for n, weights in enumerate(_PAIRS[: len(d) // 2], 1):
        total = d[1] * d[2 * n - 1] * weights[0]
        for i, weight in enumerate(weights[1:], 2):
            total = torch.addcmul(total, d[i], d[2 * n - i], value=weight)
        coefficients.append(total)
    return v * _horner(v, coefficients)


def _bounded(mu: Tensor, v: Tensor, mixture: Mixture) -> Tensor:
    """−|μ|, held where the widest probit has underflowed, so that no product overflows."""
    widest = min(scale for _, scale in mixture)
    return torch.maximum(lower_half(mu), -reach(mu) * torch.sqrt(v + widest**-2))


def _sigmoid(mu: Tensor, v: Tensor, mixture: Mixture, switch: float, odd: bool) -> tuple[Tensor, Tensor]:
    """The moments at −|μ|. With `odd`, the first is 2·mean − 1, formed without that subtraction."""
    x = _bounded(mu, v, mixture)
    d, u = _sigmoid_derivatives(x, 4), v.clamp(max=1)
    shift, series_var = _shift(d, u), _variance(d, u)
    series_mean = torch.tanh(0.5 * x) + 2 * shift if odd else d[0] + shift

    M = slope = centered = x.new_zeros(())
    for w, scale in mixture:
        c = torch.rsqrt(v + scale**-2)  # E Φ(scale·X) = Φ(c·x)
        h = c * x
        M = torch.add(M, torch.erfc(h * -math.sqrt(0.5)), alpha=w / 2)
        slope = torch.addcmul(slope, c, pdf(h), value=w)
        if odd:
            centered = torch.add(centered, torch.erf(h * math.sqrt(0.5)), alpha=w)
    small = v < switch
    mean = torch.where(small, series_mean, centered if odd else M)
    return mean, torch.where(small, series_var, M * (1 - M) - slope)


def sigmoid(mu: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    mean, var = _sigmoid(mu, v, *_plan(mu, mixtures.SIGMOID, 0.1), odd=False)
    return torch.where(mu > 0, 1 - mean, mean), var


def tanh(mu: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    v = 4 * v.clamp(max=torch.finfo(v.dtype).max / 4)
    mean, var = _sigmoid(2 * mu, v, *_plan(mu, mixtures.TANH, 0.12), odd=True)
    return torch.where(mu > 0, -mean, mean), 4 * var


def silu(mu: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    mixture, switch = _plan(mu, mixtures.SILU, 0.09)
    x = _bounded(mu, v, mixture)
    f = _sigmoid_derivatives(x, 5)
    d = [x * f[0], *(x * f[n] + n * f[n - 1] for n in range(1, len(f)))]
    u = v.clamp(max=1)
    shift, series_var, series_slope = _shift(d, u), _variance(d, u), d[1] + _shift(d[1:], u)

    # M = E sigmoid(X), and its derivatives in μ. These are summed with their factor x or v, so that
    # neither they nor their gradients overflow.
    M = xM1 = vM1 = vM2 = vM3 = x.new_zeros(())
    for w, scale in mixture:
        s = torch.sqrt(v + scale**-2)
        h, r = x / s, v / s
        p = pdf(h)
        M, xM1 = torch.add(M, cdf(h), alpha=w), torch.addcmul(xM1, h, p, value=w)
        vM1, rho_p = torch.addcmul(vM1, r, p, value=w), r / s * p
        vM2, vM3 = torch.addcmul(vM2, rho_p, h, value=-w), torch.addcdiv(vM3, rho_p * (h * h - 1), s, value=w)
    # Stein's lemma, once for the mean and twice for E[X²·sigmoid²], where sigmoid² = sigmoid − sigmoid′.
    mean = x * M + vM1
    var = x * (x * M - xM1 + 2 * (vM1 - vM2)) + v * (M + vM2 - vM3) - vM1 - mean * mean

    # In the tail the mixture cancels sooner, and the series holds longer.
    small = v < switch * (1 + x.detach().square().clamp(max=25) / 8)
    mean, var = torch.where(small, d[0] + shift, mean), torch.where(small, series_var, var)
    return reflect(mu, v, mean, var, torch.where(small, series_slope, M + xM1 + vM2))

"""ReLU, leaky ReLU and GELU in closed form, and the reflection that SiLU shares with them."""

import math

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from uqkernels.backends.reference.moments.common import cdf, lower_half, pdf, reach


def gauss_legendre(n: int) -> tuple[tuple[float, float], ...]:
    nodes, weights = np.polynomial.legendre.leggauss(n)
    return tuple(zip(((1 + nodes) / 2).tolist(), (weights / 2).tolist(), strict=True))


_NODES = {torch.float32: gauss_legendre(5), torch.float64: gauss_legendre(7)}


def reflect(mu: Tensor, v: Tensor, mean: Tensor, var: Tensor, slope: Tensor) -> tuple[Tensor, Tensor]:
    """From the moments at −|μ| to those at μ, for f(x) = x + f(−x).

    For large positive means, E[y²] − E[y]² would lose every digit of a small variance.
    """
    positive = mu > 0
    return torch.where(positive, mu + mean, mean), torch.where(positive, var + v * (1 - 2 * slope), var)


def _relu_terms(mu: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    # A certain input lies infinitely far from the kink, even at μ = 0: this gives ReLU's own gradient.
    certain = v == 0
    sigma = torch.where(certain, 1.0, v).sqrt()
    t = torch.minimum(certain * reach(mu) - lower_half(mu), reach(mu) * sigma) / sigma
    Q = cdf(-t)
    g = pdf(t) - t * Q
    return sigma, Q, g, Q - t * g


def relu(mu: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    sigma, Q, g, h = _relu_terms(mu, v)
    return reflect(mu, v, sigma * g, v * (h - g * g), Q)


def leaky_relu(mu: Tensor, v: Tensor, a: float) -> tuple[Tensor, Tensor]:
    sigma, Q, g, h = _relu_terms(mu, v)
    c, one = 1 - a, torch.ones_like(mu)
    k, d = torch.where(mu > 0, one, a), torch.where(mu > 0, -c, c * one)
    return k * mu + c * sigma * g, v * (k * (k + 2 * d * Q) + c * c * (h - g * g))


def gelu(mu: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    s2 = 1 + v
    s = s2.sqrt()
    rho = v / s2
    h = torch.maximum(lower_half(mu), -reach(mu) * s) / s
    a = torch.rsqrt(1 + rho) / s
    p, P = pdf(h), cdf(h)

    # C = Var Φ(X) and D = Φ(ah) − Φ(h), as integrals over [a, 1], where nothing cancels.
    length = 2 * rho / ((1 + rho) * (1 + a))
    exponent = -0.5 * h * h
    C: Tensor | float = 0.0
    D: Tensor | float = 0.0
    for node, weight in _NODES[mu.dtype]:
        t2 = (1 - node * length).square()
        term = torch.exp(exponent * t2 + math.log(weight / math.sqrt(2 * math.pi)))
        C, D = C + term / (1 + t2), D + term
    C, D = 2 * length * p * C, -h * length * D

    rp = rho * p
    var = (h * h + rho) * C + rho * P * P + 2 * h * rp * (P + 2 * D)
    var = var + rho * rp * (2 * a * pdf(a * h) - 2 * h * (P + D) - p)
    return reflect(mu, v, s * (h * P + rp), s2 * var, P + p * h / s2)


def gelu_tanh(mu: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    """GELU's moments, with the even gap between the two forms added to the mean. It fades as v grows."""
    mean, var = gelu(mu, v)
    b = torch.rsqrt(1 + v)
    h = (lower_half(mu).clamp(min=torch.finfo(mu.dtype).min) * b).clamp(min=-reach(mu))
    gap = F.gelu(h, approximate="tanh") - F.gelu(h)
    return mean + gap * b.square().square().square(), var

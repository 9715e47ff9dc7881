"""ELU in closed form, and softplus by quadrature. Both work in float64, as their gradients cancel."""

import math

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from uqkernels._core.precision import in_float64
from uqkernels.backends.reference.moments.common import cdf, lower_half, pdf
from uqkernels.backends.reference.moments.rectifiers import gauss_legendre, reflect, relu

_HERMITE = tuple(x.tolist() for x in np.polynomial.hermite_e.hermegauss(24))
_LEGENDRE = tuple(zip(*gauss_legendre(40), strict=True))


def elu(mu: Tensor, v: Tensor, alpha: float) -> tuple[Tensor, Tensor]:
    """ELU is ReLU + αN, for N = eˣ − 1 where x < 0. Their product is zero."""
    x, u = in_float64(mu), in_float64(v)
    r, r_var = relu(x, u)
    x = x.clamp(-1e100, 1e100)
    narrow, wide = _narrow_negative_part(x, u.clamp(max=0.01)), _negative_part(x, u.clamp(min=0.01))
    n, n_var = (torch.where(u < 0.01, *pair) for pair in zip(narrow, wide, strict=True))
    var = r_var + alpha * (alpha * n_var - 2 * r.clamp(max=1e100) * n)
    return (r + alpha * n).to(mu), var.to(v)


def _negative_part(mu: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    """The moments of N, from E[exp(kX); X < 0]."""
    sigma = v.sqrt()

    def tilted(k: int) -> Tensor:
        w = (mu + k * v) / sigma
        # Far out, exp(kμ + k²v/2)·Φ(−w) is φ(μ/σ) times the asymptote of the Mills ratio.
        i = 1 / w.clamp(min=30)
        far = pdf((mu / sigma).clamp(-40, 40)) * i * (1 - i**2 * (1 - 3 * i**2 * (1 - 5 * i**2)))
        return torch.where(
            w > 30, far, (k * mu + k * k * v / 2).clamp(max=450).exp() * cdf(-w.clamp(-40, 30))
        )

    below, first, second = tilted(0), tilted(1), tilted(2)
    return first - below, second - first * first + cdf((mu / sigma).clamp(-40, 40)) * (below - 2 * first)


def _narrow_negative_part(mu: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    """The same for a small v, by the series of eˣ − 1 on the far side of zero from μ."""
    is_certain, is_positive = v == 0, mu > 0
    sigma = torch.where(is_certain, 1.0, v).sqrt()
    t = torch.where(is_certain, 40.0, (-lower_half(mu) / sigma).clamp(max=40))
    step = torch.where(is_positive, -sigma, sigma)
    # gₖ = E max(Z − t, 0)ᵏ/k! follows from the two before it.
    before, g, first, second = pdf(t), cdf(-t), torch.zeros_like(mu), torch.zeros_like(mu)
    for k in range(1, 11):
        before, g = g, (before - t * g) / k
        first, second = first + step**k * g, second + (2**k - 2) * step**k * g
    exponent = lower_half(mu) + v / 2
    whole, whole_var = exponent.expm1(), (2 * exponent).exp() * v.expm1()
    var = torch.where(is_positive, second - first**2, whole_var - second + first * (2 * whole - first))
    return torch.where(is_positive, first, whole - first), var


def softplus(mu: Tensor, v: Tensor, beta: float) -> tuple[Tensor, Tensor]:
    x, u = beta * in_float64(mu), beta * beta * in_float64(v)
    low = torch.maximum(lower_half(x), -750 - 40 * (1 + u).sqrt())
    narrow, wide = _narrow_softplus(low, u.clamp(max=2)), _wide_softplus(low, u.clamp(min=2))
    mean, var = reflect(x, u, *(torch.where(u < 2, *pair) for pair in zip(narrow, wide, strict=True)))
    return (mean / beta).to(mu), (var / (beta * beta)).to(v)


def _narrow_softplus(mu: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The mean, the variance and the mean's slope, by Gauss-Hermite nodes. A tiny v takes its first order."""
    nodes, weights = map(mu.new_tensor, _HERMITE)
    weights = weights / math.sqrt(2 * math.pi)
    is_tiny, gate = v < 1e-12, mu.sigmoid()
    x = mu[..., None] + torch.where(is_tiny, 1.0, v).sqrt()[..., None] * nodes
    y = F.softplus(x)
    mean = y @ weights
    return (
        torch.where(is_tiny, F.softplus(mu) + v / 2 * gate * (1 - gate), mean),
        torch.where(is_tiny, v * gate * gate, (y - mean[..., None]).square() @ weights),
        torch.where(is_tiny, gate, x.sigmoid() @ weights),
    )


def _wide_softplus(mu: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Softplus is ReLU + h, for a bump h(x) = log(1 + exp(−|x|)). Gauss-Legendre nodes cover each side."""
    x, weights = (26 * mu.new_tensor(column) for column in _LEGENDRE)
    sigma, h = v.sqrt(), F.softplus(-x)
    right, left = (pdf((side - mu[..., None]) / sigma[..., None]) / sigma[..., None] for side in (x, -x))
    r, r_var = relu(mu, v)
    bump = (right + left) @ (weights * h)
    second = right @ (weights * h * (h + 2 * x)) + left @ (weights * h * h)
    slope = cdf(mu / sigma) + (left - right) @ (weights * (-x).sigmoid())
    return r + bump, r_var + second - bump * (bump + 2 * r), slope

"""The truth for activations: their definitions, integrated in float64. It shares nothing with the package."""

import functools
import math
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F

FUNCTIONS = {
    "relu": F.relu,
    "gelu": lambda x: 0.5 * x * torch.erfc(-x / math.sqrt(2)),
    "gelu_tanh": lambda x: x * torch.sigmoid(math.sqrt(8 / math.pi) * (x + 0.044715 * x**3)),
    "sigmoid": torch.sigmoid,
    "tanh": torch.tanh,
    "silu": F.silu,
    "leaky_relu": F.leaky_relu,
    "steep_leaky_relu": functools.partial(F.leaky_relu, negative_slope=-1.5),
    "softplus": functools.partial(F.softplus, threshold=40),
    "sharp_softplus": functools.partial(F.softplus, beta=2, threshold=40),
    "elu": F.elu,
    "kinked_elu": functools.partial(F.elu, alpha=1.67),
}


class Truth(NamedTuple):
    mean: torch.Tensor
    var: torch.Tensor
    mean_by_mean: torch.Tensor
    mean_by_var: torch.Tensor
    var_by_mean: torch.Tensor
    var_by_var: torch.Tensor


def _rule(mu, sd):
    """Nodes z and weights for E g(z), with panels that break where the activation bends."""
    bends = torch.tensor([0, 0.5, 1, 2, 3, 4.5, 7, 10, 15, 25], dtype=torch.float64)
    bends = ((torch.cat([-bends[1:], bends]) - mu) / sd).clamp(-9, 9)
    edges = (
        torch.cat([torch.linspace(-9, 9, 13, dtype=torch.float64).expand(len(mu), -1), bends], 1)
        .sort()
        .values
    )
    nodes, weights = map(torch.from_numpy, np.polynomial.legendre.leggauss(10))
    half = edges.diff()[..., None] / 2
    z = (edges[:, :-1, None] + half * (1 + nodes)).flatten(1)
    weights = (half * weights).flatten(1) * torch.exp(-z * z / 2)
    return z, weights / weights.sum(1, keepdim=True)


def _integrate(f, mu, v):
    mu, sd = mu[:, None], v.sqrt()[:, None]
    z, weights = _rule(mu, sd)
    x = (mu + sd * z).requires_grad_()
    y = f(x)
    (slope,) = torch.autograd.grad(y.sum(), x)
    y = y.detach()

    def expect(values):
        return (weights * values).sum(1, keepdim=True)

    mean = expect(y)
    d, tilt = y - mean, slope - expect(slope)
    # X = μ + σz, so ∂/∂μ brings out f′, and ∂/∂v brings out f′·z/2σ.
    results = mean, expect(d * d), expect(slope), expect(tilt * z) / (2 * sd), 2 * expect(d * tilt)
    return torch.cat([*results, expect(d * slope * z) / sd], 1)


def integrate(name, mu, v):
    """For v > 0, in any shape."""
    pieces = zip(*(x.double().cpu().flatten().split(512) for x in (mu, v)), strict=True)
    with torch.enable_grad():
        table = torch.cat([_integrate(FUNCTIONS[name], *piece) for piece in pieces])
    return Truth(*(column.view(mu.shape) for column in table.T.contiguous()))


@functools.cache
def contract_points():
    """float32 means and variances, [240, 128], over the contract's range. A row shares one variance."""
    generator = torch.Generator().manual_seed(0)

    def uniform(low, high, *shape):
        return low + (high - low) * torch.rand(shape, generator=generator, dtype=torch.float64)

    v = 10 ** torch.cat([uniform(-10, 4, 118, 1), uniform(-2, 2.5, 120, 1), torch.tensor([[-10], [4]])])
    sizes = [
        10 ** uniform(-8, 3, 240, 32),
        uniform(0, 6, 240, 24) * v.sqrt(),
        uniform(0, 4, 240, 40) * (1 + v).sqrt(),
        uniform(0, 12, 240, 31) * (3 + v).sqrt(),
        torch.zeros(240, 1),
    ]
    mu = (torch.cat(sizes, 1) * uniform(-1, 1, 240, 128).sign()).clamp(-1e3, 1e3)
    return mu.float(), v.float().expand_as(mu).contiguous()


@functools.cache
def contract_truth(name):
    return integrate(name, *contract_points())


def bounds(name, mu, v, mean, var):
    """The accuracy contract's bounds on the errors of the true `mean` and `var`, in float32."""
    mu, v = mu.double().cpu(), v.double().cpu()
    u = v.clamp(max=1) if name in ("sigmoid", "tanh") else v
    exact = 1e-5 * mean.abs() + 1e-6 * (mu.abs().clamp(max=1) + u.sqrt())
    if name == "gelu_tanh":
        return torch.where(v == 0, exact, 5e-4 + 1e-5 * mean.abs()), 1e-2 * var + 1e-4 * v
    return exact, 1e-4 * var + 1e-6 * u

"""What the reference formulas share."""

import math

import torch
from torch import Tensor

from uqkernels._core.precision import widened


def variance(var: Tensor, scale: Tensor | None = None) -> Tensor:
    """The scaled variance. A negative one becomes NaN, and so do its gradients."""
    v = widened(var) if scale is None else widened(var) * scale
    return v * torch.where(v < 0, math.nan, 1.0)


def reach(x: Tensor) -> float:
    """The number of standard deviations at which φ and Φ have underflowed to zero."""
    return 40.0 if x.dtype == torch.float64 else 15.0


def pdf(x: Tensor) -> Tensor:
    return torch.exp(-0.5 * x * x - 0.5 * math.log(2 * math.pi))


def cdf(x: Tensor) -> Tensor:
    # torch.special.ndtr goes through 1 + erf, and loses the lower tail.
    return 0.5 * torch.erfc(x * -math.sqrt(0.5))


def lower_half(mu: Tensor) -> Tensor:
    """−|μ|, with slope 1 at zero, where `abs` has slope 0."""
    return torch.where(mu > 0, -mu, mu)


def nan_if_negative(var: Tensor, dims: tuple[int, ...]) -> Tensor:
    """NaN for each slice along `dims` that holds a negative variance, and 0 for the others.

    A sum would hide a negative term behind positive ones. This reads `var` once, on its device.
    """
    var = var.detach()
    lowest = var.amin(dims, keepdim=True) if var.numel() else var.sum(dims, keepdim=True)
    return torch.zeros_like(lowest).masked_fill(lowest < 0, torch.nan)

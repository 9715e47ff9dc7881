"""Moments in one product: a variance as an outer product, and the sums from which the next one is made."""

import torch
import torch.nn.functional as F
from torch import Tensor

from uqkernels._core.precision import widened, without_autocast
from uqkernels._core.torch_internals import transform_active
from uqkernels.backends.interface.moments import (
    Activation,
    Norm,
    PooledActivation,
    PooledNorm,
    PooledSums,
    SquareSums,
)
from uqkernels.backends.reference.moments.activations import activation_moments
from uqkernels.backends.reference.moments.common import nan_if_negative
from uqkernels.backends.reference.moments.norms import norm_moments


def outer_variance(var: Tensor | None, sums: Tensor, gains: Tensor) -> Tensor:
    """var + [sums, 1]·gains, for sums [..., 2] and gains [3, width]."""
    out = torch.addcmul(gains[2] if var is None else var + gains[2], sums[..., :1], gains[0])
    return (torch.addcmul if transform_active() else Tensor.addcmul_)(out, sums[..., 1:], gains[1])


def pooled_sums(a: PooledSums) -> tuple[Tensor]:
    with without_autocast(a.mean.device):
        of_mean = F.pad(widened(a.mean).square() @ a.shares[:1].T, (0, 1))
        return (a.var @ a.shares.T + of_mean + nan_if_negative(a.var, (-1,)),)


def pooled_activation(a: PooledActivation) -> tuple[Tensor, Tensor, Tensor]:
    v = outer_variance(a.var, a.sums, a.gains)
    mean, var = activation_moments(Activation(widened(a.mean), v, a.var_scale, a.activation, a.parameter))
    return mean.to(a.mean.dtype), var if a.shares is None else var.new_empty(0), _sums(mean, var, a.shares)


def pooled_norm(a: PooledNorm) -> tuple[Tensor, Tensor, Tensor]:
    mean, var = norm_moments(Norm(a.mean, outer_variance(a.var, a.sums, a.gains), *a[5:]))
    return mean, var, _sums(mean, var, a.shares)


def square_sums(a: SquareSums) -> tuple[Tensor, Tensor]:
    squares = widened(a.weight).square()
    return squares.sum(1), squares.sum(0)


def _sums(mean: Tensor, var: Tensor, shares: Tensor | None) -> Tensor:
    return var.new_empty(0) if shares is None else pooled_sums(PooledSums(mean, var, shares))[0]

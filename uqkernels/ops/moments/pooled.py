"""The ops of moments in one product. The engine alone calls them, with variances of `variance_dtype`.

For S = abᵀ, and W² replaced by the outer product rcᵀ with its row and column sums, a layer's variance is

    ((μ² + v)·b)·a + (v·c)·r + V_b

`shares` holds b and c, `gains` holds a, r and V_b, and `sums` holds the two dot products of each row. These
ops have no fused backward: where gradients are wanted, the engine forms the variance and uses the others.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from uqkernels._core import checks
from uqkernels._core.checks import Scale
from uqkernels.backends.buffers import all_dense
from uqkernels.backends.interface import Backend
from uqkernels.backends.interface.moments import PooledActivation, PooledNorm, PooledSums, SquareSums
from uqkernels.backends.reference.moments import pooled as reference
from uqkernels.ops.fused import Outputs, fused_op


class OuterVariance(NamedTuple):
    """A variance that is not in memory: `var`, if there is one, plus [sums, 1]·gains."""

    var: Tensor | None
    sums: Tensor  # [..., 2]
    gains: Tensor  # [3, width]

    def formed(self) -> Tensor:
        return reference.outer_variance(*self)


def square_sums(weight: Tensor) -> Outputs:
    """The row sums and the column sums of a matrix's squares, in one pass over it."""
    if weight.stride(0) == 1 and weight.stride(1) != 1:
        return _SQUARES(weight.T)[::-1]
    return _SQUARES(weight)


def pooled_sums(mean: Tensor, var: Tensor, shares: Tensor) -> Tensor:
    return _SUMS(mean, var, shares)[0]


def pooled_activation(
    mean: Tensor,
    var: OuterVariance,
    shares: Tensor | None,
    var_scale: Scale,
    name: str,
    parameter: float = 0.0,
) -> Outputs:
    """(mean, variance, sums). With `shares` the variance is left empty. Without them, the sums are."""
    return _ACTIVATION(mean, *var, shares, checks.scale(var_scale, mean), name, parameter)


def pooled_norm(mean: Tensor, var: OuterVariance, shares: Tensor | None, *options: object) -> Outputs:
    """As above, with a `Norm`'s `options`. It always gives the variance, as a norm has several readers."""
    return _NORM(mean, *var, shares, *options)


def _squares(backend: Backend, a: SquareSums) -> Outputs:
    by_row, by_column = (a.weight.new_empty(n, dtype=torch.float32) for n in a.weight.shape)
    backend.square_sums(all_dense(a), by_row, by_column)
    return by_row, by_column


def _sums(backend: Backend, a: PooledSums) -> Outputs:
    sums = a.shares.new_empty(*a.mean.shape[:-1], 2)
    backend.pooled_sums(all_dense(a), sums)
    return (sums,)


def _outputs(a: PooledActivation | PooledNorm, has_var: bool) -> Outputs:
    var = a.sums.new_empty(a.mean.shape if has_var else (0,))
    return a.mean.new_empty(a.mean.shape), var, a.sums.new_empty((0,) if a.shares is None else a.sums.shape)


def _activation(backend: Backend, a: PooledActivation) -> Outputs:
    outputs = _outputs(a, has_var=a.shares is None)
    backend.pooled_activation(all_dense(a), *outputs)
    return outputs


def _norm(backend: Backend, a: PooledNorm) -> Outputs:
    outputs = _outputs(a, has_var=True)
    backend.pooled_norm(all_dense(a), *outputs)
    return outputs


_SQUARES = fused_op("square_sums", "pooled", SquareSums, 2, reference.square_sums, _squares)
_SUMS = fused_op("pooled_sums", "pooled", PooledSums, 1, reference.pooled_sums, _sums)
_ACTIVATION = fused_op(
    "pooled_activation", "pooled", PooledActivation, 3, reference.pooled_activation, _activation
)
_NORM = fused_op("pooled_norm", "pooled", PooledNorm, 3, reference.pooled_norm, _norm)

"""A product and its tangents for a few tokens, as in a step of decoding, from one read of the matrix."""

import torch
from torch import Tensor

from uqkernels._core.precision import without_autocast
from uqkernels.backends.interface.tangents import SkinnyJvp
from uqkernels.backends.selection import kernels
from uqkernels.ops.adaptive import AdaptiveOp
from uqkernels.ops.fused import Outputs, runs_natively


def skinny_jvp(
    x: Tensor, x_dot: Tensor, matrix: Tensor, left: Tensor | None = None, right: Tensor | None = None
) -> Outputs:
    """x·matrix and its tangents, from [..., in], [S, ..., in] and [in, out] of one dtype.

    Args:
        left, right: [S, rank, out] and [S, rank, in], if the matrix has the tangents rightᵀ·left.
    """
    return _SKINNY_JVP(SkinnyJvp(x, x_dot, matrix, left, right))


def _skinny_jvp(a: SkinnyJvp) -> Outputs:
    if _suits_kernel(a) and runs_natively("fused_jvp", *a):
        y, y_dot = _blanks(a)
        kernels("cpu").skinny_jvp(a, y, y_dot)
        return y, y_dot
    with without_autocast(a.x.device):
        both = torch.cat([a.x[None], a.x_dot]) @ a.matrix
        y, y_dot = both[0].clone(), both[1:]  # The results of an op may not share memory.
        if a.left is None or a.right is None:
            return y, y_dot
        shares = a.x.reshape(a.x.shape[:-1].numel(), a.x.shape[-1]).to(a.right) @ a.right.mT
        return y, (y_dot + (shares @ a.left).view(y_dot.shape)).to(y.dtype)


def _suits_kernel(a: SkinnyJvp) -> bool:
    """Where the shapes do not fit, torch's products say so."""
    x, x_dot, matrix, left, right = a
    if matrix.dim() != 2 or x.shape[-1:] != matrix.shape[:1] or x_dot.shape[1:] != x.shape:
        return False
    if left is None or right is None:
        factors_fit = left is right
    else:
        leading = x_dot.shape[0], right.shape[1]
        factors_fit = (*right.shape, *left.shape) == (*leading, matrix.shape[0], *leading, matrix.shape[1])
        factors_fit &= left.dtype == right.dtype == torch.float32
    has_dense_runs = 1 in matrix.stride() and not matrix.is_neg()
    is_float32 = x.dtype == x_dot.dtype == matrix.dtype == torch.float32
    return factors_fit and has_dense_runs and is_float32 and x_dot.numel() * matrix.numel() > 0


def _blanks(a: SkinnyJvp) -> Outputs:
    width = a.matrix.shape[1]
    return a.x.new_empty(*a.x.shape[:-1], width), a.x.new_empty(*a.x_dot.shape[:-1], width)


_SKINNY_JVP = AdaptiveOp("skinny_jvp", SkinnyJvp, 2, _skinny_jvp, _blanks)

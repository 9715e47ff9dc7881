"""The product of a few rows with a large matrix, as in a step of decoding. A CPU reads the matrix once."""

import torch
from torch import Tensor

from uqkernels._core.precision import without_autocast
from uqkernels.backends.interface.tangents import SkinnyProduct
from uqkernels.backends.selection import kernels
from uqkernels.ops.adaptive import AdaptiveOp
from uqkernels.ops.fused import Outputs, runs_natively


def skinny_product(x: Tensor, matrix: Tensor) -> Tensor:
    """x·matrix, from [..., in] and [in, out] of one dtype, at that dtype's full precision."""
    return _SKINNY_PRODUCT(SkinnyProduct(x, matrix))[0]


def _skinny_product(a: SkinnyProduct) -> Outputs:
    x, matrix = a
    if not _suits_kernel(x, matrix) or not runs_natively("fused_jvp", x, matrix):
        with without_autocast(x.device):
            return (x @ matrix,)
    (out,) = _blank(a)
    kernels("cpu").skinny_product(a, out)
    return (out,)


def _suits_kernel(x: Tensor, matrix: Tensor) -> bool:
    """Where the shapes do not fit, torch's product says so."""
    has_shapes = matrix.dim() == 2 and x.shape[-1:] == matrix.shape[:1] and x.numel() * matrix.numel() > 0
    has_dense_runs = 1 in matrix.stride() and not matrix.is_neg()
    return has_shapes and has_dense_runs and x.dtype == matrix.dtype == torch.float32


def _blank(a: SkinnyProduct) -> Outputs:
    return (a.x.new_empty(*a.x.shape[:-1], a.matrix.shape[1]),)


_SKINNY_PRODUCT = AdaptiveOp("skinny_product", SkinnyProduct, 1, _skinny_product, _blank)

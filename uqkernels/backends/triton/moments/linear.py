"""The moments of a linear layer and of the activation after it, in one kernel.

The three products share their tiles. μ² and W² + S are formed in registers, and the activation is applied
to the accumulators, so none of the three is ever in memory. The squares are formed again for every tile
that reads them, which is what this kernel pays against torch's products on squares that are kept.
"""

import triton
import triton.language as tl
from torch import Tensor

from uqkernels.backends.buffers import ceil_div
from uqkernels.backends.interface.moments import Linear
from uqkernels.backends.triton.formulas import ACTIVATIONS
from uqkernels.backends.triton.launch import card, launch
from uqkernels.backends.triton.moments.activations import activated
from uqkernels.backends.triton.tiles import Values, as_variance, precision, product, strided, strided_tile

# Programs go down BAND tiles of rows before they go across, so that neighbours share operands in the cache.
COLUMNS, BAND = 64, 8
# ROWS, DEPTH and warps: about the largest that fit the registers, and on Blackwell the tensor memory.
_TILES = {
    "ampere": (128, 16, 8),
    "short": (32, 32, 4),
    "hopper": (128, 32, 8),
    "blackwell": (64, 16, 4),
    "amd": (128, 32, 8),
}


def linear_forward(a: Linear, mean: Tensor, var: Tensor) -> None:
    rows, (width, features) = len(a.mean), a.weight.shape
    height, depth, warps = _TILES[card(mean.device).family]
    programs = ceil_div(rows, height) * ceil_div(width, COLUMNS)
    moments = None if a.activation is None else ACTIVATIONS[a.activation][0]
    tensors = a.mean, a.var, a.weight, a.weight_var, a.bias, a.bias_var
    arguments = *(x if x is None else strided(x) for x in tensors), mean, var, rows, features, width, moments
    tile = precision(), height, COLUMNS, depth, BAND
    launch(linear_fwd_kernel, programs, mean.device, *arguments, *tile, num_warps=warps, num_stages=2)


@triton.jit(do_not_specialize=["rows"])
def linear_fwd_kernel(
    x: Values,
    x_var: Values,
    weight: Values,
    weight_var: Values,
    bias: Values,
    bias_var: Values,
    out_mean: tl.tensor,
    out_var: tl.tensor,
    rows: tl.tensor,
    FEATURES: tl.constexpr,
    WIDTH: tl.constexpr,
    MOMENTS: tl.constexpr,
    PRECISION: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    BAND: tl.constexpr,
) -> None:
    PER_BAND: tl.constexpr = BAND * ((WIDTH + COLUMNS - 1) // COLUMNS)
    top, within = tl.program_id(0) // PER_BAND * BAND, tl.program_id(0) % PER_BAND
    height = tl.minimum(tl.cdiv(rows, ROWS) - top, BAND).to(tl.int32)
    row = (top + within % height).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    column = within // height * COLUMNS + tl.arange(0, COLUMNS)

    # Under autocast this is narrower than the operands, and only the mean's product is cast to it.
    dtype = out_mean.dtype.element_ty
    mean, var = tl.zeros((ROWS, COLUMNS), tl.float32), tl.zeros((ROWS, COLUMNS), tl.float32)
    for first in range(0, FEATURES, DEPTH):
        feature = first + tl.arange(0, DEPTH)
        mu = strided_tile(x, row, rows, feature, FEATURES)
        w = strided_tile(weight, column, WIDTH, feature, FEATURES)
        mean = product(mu.to(dtype), tl.trans(w.to(dtype)), mean, PRECISION)
        second = w.to(tl.float32) * w.to(tl.float32)
        if weight_var is not None:
            s = as_variance(strided_tile(weight_var, column, WIDTH, feature, FEATURES))
            var = product(mu.to(tl.float32) * mu.to(tl.float32), tl.trans(s), var, PRECISION)
            second += s
        if x_var is not None:
            v = as_variance(strided_tile(x_var, row, rows, feature, FEATURES))
            var = product(v, tl.trans(second), var, PRECISION)

    if bias is not None:
        mean += strided_tile(bias, tl.arange(0, 1), 1, column, WIDTH).to(tl.float32)
    if bias_var is not None:
        var += as_variance(strided_tile(bias_var, tl.arange(0, 1), 1, column, WIDTH))
    if MOMENTS is not None:
        mean, var = activated(mean, var, None, MOMENTS)
    at, inside = row[:, None] * WIDTH + column[None, :], (row < rows)[:, None] & (column < WIDTH)[None, :]
    tl.store(out_mean + at, mean, mask=inside)
    tl.store(out_var + at, var, mask=inside)

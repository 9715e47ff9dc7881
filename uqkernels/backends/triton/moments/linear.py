"""The moments of a linear layer and of the activation after it, in one kernel.

The three products share their tiles. μ² and W² + S are formed in registers, and the activation is applied
to the accumulators, so none of the three is ever in memory. The squares are formed again for every tile
that reads them, which is what this kernel pays against torch's products on squares that are kept.
Those squares come from the kernels at the end of this file.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from uqkernels.backends.buffers import ceil_div
from uqkernels.backends.interface.moments import Linear, Pair
from uqkernels.backends.interface.types import Wanted
from uqkernels.backends.reference.moments.linear import checked, second_moment
from uqkernels.backends.triton.formulas import ACTIVATIONS
from uqkernels.backends.triton.launch import card, launch
from uqkernels.backends.triton.moments.activations import activated
from uqkernels.backends.triton.tiles import (
    TILE,
    Values,
    as_variance,
    load,
    precision,
    product,
    strided,
    strided_tile,
)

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
    tensors = (
        a.mean,
        a.var,
        a.weight,
        a.weight_var,
        *(x if x is None else x[None] for x in (a.bias, a.bias_var)),
    )
    arguments = *(x if x is None else strided(x) for x in tensors), mean, var, rows, features, width, moments
    tile = precision(), height, COLUMNS, depth, BAND
    launch(linear_fwd_kernel, programs, mean.device, *arguments, *tile, num_warps=warps, num_stages=2)


def linear_backward(a: Linear, grad_mean: Tensor, grad_var: Tensor, grads: Wanted) -> None:
    """By torch's products, as in csrc/cpu/moments/linear.cpp. Only a program traced without it comes here."""
    g, h = grad_mean.float(), grad_var.float()
    x, weight = ((m.float(), s if s is None else checked(s.float())) for m, s in (a[:2], a[2:5:2]))
    sides: Any = (g, h, x[0], *weight, *grads[:2]), (g.T, h.T, weight[0], *x, *grads[2:])
    for left_mean, left_var, own, m, s, by_mean, by_var in sides:
        if by_mean is not None:
            torch.mm(left_mean, m, out=by_mean)
            if s is not None:
                by_mean.addcmul_(own, torch.mm(left_var, s, out=torch.empty_like(by_mean)), value=2)
        if by_var is not None:
            torch.mm(left_var, second_moment(m, s), out=by_var)


def factors_forward(mean: Tensor, var: Tensor | None, adds_var: bool, out: Pair) -> None:
    size = mean.numel()
    launch(factors_fwd_kernel, ceil_div(size, TILE), mean.device, mean, var, *out, size, adds_var, TILE)


def factors_backward(mean: Tensor, adds_var: bool, given: Pair, grads: Pair) -> None:
    size = mean.numel()
    launch(factors_bwd_kernel, ceil_div(size, TILE), mean.device, mean, *given, *grads, size, adds_var, TILE)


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
    # Beside a half mean, the variance's products are in bfloat16, which has float32's range.
    var_dtype: tl.constexpr = tl.float32 if out_mean.dtype.element_ty == tl.float32 else tl.bfloat16
    mean, var = tl.zeros((ROWS, COLUMNS), tl.float32), tl.zeros((ROWS, COLUMNS), tl.float32)
    for first in range(0, FEATURES, DEPTH):
        feature = first + tl.arange(0, DEPTH)
        mu = strided_tile(x, row, rows, feature, FEATURES)
        w = strided_tile(weight, column, WIDTH, feature, FEATURES)
        mean = product(mu.to(dtype), tl.trans(w.to(dtype)), mean, PRECISION)
        second = w.to(tl.float32) * w.to(tl.float32)
        if weight_var is not None:
            s = as_variance(strided_tile(weight_var, column, WIDTH, feature, FEATURES))
            squared = mu.to(tl.float32) * mu.to(tl.float32)
            var = product(squared.to(var_dtype), tl.trans(s.to(var_dtype)), var, PRECISION)
            second += s
        if x_var is not None:
            v = as_variance(strided_tile(x_var, row, rows, feature, FEATURES))
            var = product(v.to(var_dtype), tl.trans(second.to(var_dtype)), var, PRECISION)

    if bias is not None:
        mean += strided_tile(bias, tl.arange(0, 1), 1, column, WIDTH).to(tl.float32)
    if bias_var is not None:
        var += as_variance(strided_tile(bias_var, tl.arange(0, 1), 1, column, WIDTH))
    if MOMENTS is not None:
        mean, var = activated(mean, var, None, MOMENTS)
    at, inside = row[:, None] * WIDTH + column[None, :], (row < rows)[:, None] & (column < WIDTH)[None, :]
    tl.store(out_mean + at, mean, mask=inside)
    tl.store(out_var + at, var, mask=inside)


@triton.jit
def factors_fwd_kernel(
    mean: tl.tensor,
    var: tl.tensor,
    out_square: tl.tensor,
    out_var: tl.tensor,
    size: tl.tensor,
    ADDS_VAR: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    inside = at < size
    s = tl.zeros((BLOCK,), tl.float32)
    if var is not None:
        s = as_variance(load(var + at, inside))
        tl.store(out_var + at, s, mask=inside)
    if out_square is not None:
        m = load(mean + at, inside)
        tl.store(out_square + at, m * m + s if ADDS_VAR else m * m, mask=inside)


@triton.jit
def factors_bwd_kernel(
    mean: tl.tensor,
    given_square: tl.tensor,
    given_var: tl.tensor,
    grad_mean: tl.tensor,
    grad_var: tl.tensor,
    size: tl.tensor,
    ADDS_VAR: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    inside = at < size
    by_square = tl.zeros((BLOCK,), tl.float32)
    if given_square is not None:
        by_square = load(given_square + at, inside)
    if grad_mean is not None:
        tl.store(grad_mean + at, 2.0 * load(mean + at, inside) * by_square, mask=inside)
    if grad_var is not None:
        by_var = load(given_var + at, inside)
        tl.store(grad_var + at, by_var + by_square if ADDS_VAR else by_var, mask=inside)

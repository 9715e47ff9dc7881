"""Moments in one product, as in csrc/cpu/moments/pooled.h. A variance is formed in registers."""

import triton
import triton.language as tl
from torch import Tensor, float32

from uqkernels.backends.buffers import add_up, ceil_div, rows_and_width
from uqkernels.backends.interface.moments import PooledActivation, PooledNorm, PooledSums, SquareSums
from uqkernels.backends.reference.moments import pooled as reference
from uqkernels.backends.triton.formulas import ACTIVATIONS, if_taken
from uqkernels.backends.triton.launch import launch
from uqkernels.backends.triton.moments.activations import activated
from uqkernels.backends.triton.moments.norms import FORWARD, normalized, statistics_given
from uqkernels.backends.triton.tiles import (
    Values,
    as_variance,
    load,
    load_scale,
    locate,
    row_mean,
    tile_rows,
    tiling,
)

STREAMING = 1024, 256  # the widest block, and elements per warp, where a row is passed over once
SQUARES = 64, 128  # a weight's tile


def pooled_sums(a: PooledSums, out_sums: Tensor) -> None:
    """By torch's products, as there is no activation or norm to fuse the sums into."""
    out_sums.copy_(reference.pooled_sums(a)[0])


def pooled_activation(a: PooledActivation, out_mean: Tensor, out_var: Tensor, out_sums: Tensor) -> None:
    rows, width = rows_and_width(a.mean)
    tile, out = tiling(width, *STREAMING), out_var if a.shares is None else out_sums
    inputs = a.mean, a.var, a.sums, a.gains, a.shares, a.var_scale, if_taken(a.activation, a.parameter)
    arguments = *inputs, out_mean, out, rows, ACTIVATIONS[a.activation][0]
    launch(pooled_activation_kernel, ceil_div(rows, tile["ROWS"]), a.mean.device, *arguments, **tile)


def pooled_norm(a: PooledNorm, out_mean: Tensor, out_var: Tensor, out_sums: Tensor) -> None:
    rows, width = rows_and_width(a.mean)
    tile = tiling(width, *FORWARD)
    arguments = a, out_mean, out_var, None if a.shares is None else out_sums, rows, a.centered
    launch(pooled_norm_kernel, ceil_div(rows, tile["ROWS"]), a.mean.device, *arguments, **tile)


def square_sums(a: SquareSums, by_row: Tensor, by_column: Tensor) -> None:
    (rows, width), (down, across) = a.weight.shape, map(ceil_div, a.weight.shape, SQUARES)
    partial = [a.weight.new_empty(shape, dtype=float32) for shape in ((across, rows), (down, width))]
    arguments = a.weight, *partial, rows, width, *SQUARES
    launch(square_sums_kernel, down * across, a.weight.device, *arguments, ROWS=8, num_warps=1)
    add_up(partial[0], by_row)
    add_up(partial[1], by_column)


@triton.jit
def outer_variance(
    var: tl.tensor,
    sums: tl.tensor,
    gains: tl.tensor,
    row: tl.tensor,
    rows: tl.tensor,
    block: Values,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    """One block of var + [sums, 1]·gains."""
    column, real, at, inside = block
    v = load(gains + 2 * WIDTH + column, real)
    for k in tl.static_range(2):
        v = v + load(sums + 2 * row + k, row < rows) * load(gains + k * WIDTH + column, real)
    if var is not None:
        v += load(var + at, inside)
    return v


@triton.jit
def pool(mu: tl.tensor, v: tl.tensor, shares: tl.tensor, block: Values, WIDTH: tl.constexpr) -> tl.tensor:
    """One block's part of each row's two sums, [ROWS, 2]."""
    column, real, _at, _inside = block
    first = tl.sum((mu * mu + v) * load(shares + column, real), 1)
    return tl.join(first, tl.sum(v * load(shares + WIDTH + column, real), 1))


@triton.jit
def store_sums(out_sums: tl.tensor, pooled: tl.tensor, row: tl.tensor, rows: tl.tensor) -> None:
    tl.store(out_sums + 2 * row + tl.arange(0, 2)[None, :], pooled, mask=row < rows)


@triton.jit(do_not_specialize=["rows"])
def pooled_activation_kernel(
    mean: tl.tensor,
    var: tl.tensor,
    sums: tl.tensor,
    gains: tl.tensor,
    shares: tl.tensor,
    var_scale: tl.tensor,
    parameter: tl.tensor,
    out_mean: tl.tensor,
    out: tl.tensor,  # the sums if there are shares, or else the variance
    rows: tl.tensor,
    MOMENTS: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row, pooled = tile_rows(tl.program_id(0), ROWS), tl.zeros((ROWS, 2), tl.float32)
    scale = load_scale(var_scale)
    for begin in range(0, WIDTH, BLOCK):
        block = locate(row, rows, begin, WIDTH, BLOCK)
        _column, _real, at, inside = block
        v = outer_variance(var, sums, gains, row, rows, block, WIDTH) * scale
        y_mean, y_var = activated(load(mean + at, inside), v, parameter, MOMENTS)
        tl.store(out_mean + at, y_mean, mask=inside)
        if shares is None:
            tl.store(out + at, y_var, mask=inside)
        else:
            pooled += pool(y_mean, y_var, shares, block, WIDTH)
    if shares is not None:
        store_sums(out, pooled, row, rows)


@triton.jit(do_not_specialize=["rows"])
def pooled_norm_kernel(
    a: PooledNorm,
    out_mean: tl.tensor,
    out_var: tl.tensor,
    out_sums: tl.tensor,
    rows: tl.tensor,
    CENTERED: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row, pooled = tile_rows(tl.program_id(0), ROWS), tl.zeros((ROWS, 2), tl.float32)
    scale, v_bar = load_scale(a.var_scale), tl.zeros((ROWS, 1), tl.float32)
    for begin in range(0, WIDTH, BLOCK):
        block = locate(row, rows, begin, WIDTH, BLOCK)
        v = outer_variance(a.var, a.sums, a.gains, row, rows, block, WIDTH)
        v_bar += row_mean(as_variance(v * scale), WIDTH)
    stats = statistics_given(a.mean, v_bar, scale, a.eps, row, rows, CENTERED, WIDTH, BLOCK)
    for begin in range(0, WIDTH, BLOCK):
        block = locate(row, rows, begin, WIDTH, BLOCK)
        _column, _real, at, inside = block
        v = outer_variance(a.var, a.sums, a.gains, row, rows, block, WIDTH)
        y_mean, y_var = normalized(a, v, stats, block)
        tl.store(out_mean + at, y_mean, mask=inside)
        tl.store(out_var + at, y_var, mask=inside)
        if out_sums is not None:
            pooled += pool(y_mean, y_var, a.shares, block, WIDTH)
    if out_sums is not None:
        store_sums(out_sums, pooled, row, rows)


@triton.jit(do_not_specialize=["rows"])
def square_sums_kernel(
    weight: tl.tensor,
    by_row: tl.tensor,
    by_column: tl.tensor,
    rows: tl.tensor,
    WIDTH: tl.constexpr,
    HEIGHT: tl.constexpr,
    BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """A warp goes down a tile, ROWS at a time. by_row is [across, rows], and by_column [down, WIDTH]."""
    blocks: tl.constexpr = (WIDTH + BLOCK - 1) // BLOCK
    down, across = tl.program_id(0).to(tl.int64) // blocks, tl.program_id(0).to(tl.int64) % blocks
    total = tl.zeros((ROWS, BLOCK), tl.float32)
    for step in range(HEIGHT // ROWS):
        row = tile_rows(down * (HEIGHT // ROWS) + step, ROWS)
        _column, _real, at, inside = locate(row, rows, across * BLOCK, WIDTH, BLOCK)
        w = load(weight + at, inside)
        tl.store(by_row + across * rows + row, tl.sum(w * w, 1, keep_dims=True), mask=row < rows)
        total += w * w
    column = across * BLOCK + tl.arange(0, BLOCK)
    tl.store(by_column + down * WIDTH + column, tl.sum(total, 0), mask=column < WIDTH)

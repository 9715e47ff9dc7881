"""Σ S·Gₖ·Gₗ and Σ Gₖ², where a tile of the gradients G lives only in registers, and x·diag(weights)·xᵀ.

For the first, one product forms the tile for a group of outputs at once: its rows are pairs (output, row of
the weight). A second product reduces it against itself, and the entries that pair a weight row with itself
are the answer.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from uqkernels.backends.buffers import ceil_div
from uqkernels.backends.interface.adjoint import GradientCovariance, GradientSquares, Gram
from uqkernels.backends.triton.launch import card, launch, resident_programs
from uqkernels.backends.triton.tiles import PRECISION, Values, load, product

__all__ = ["covariance_forward", "gram_forward", "squares_forward"]

DEPTH, WARPS = 32, 4
SIDE = 32  # of a Gram matrix's tile


def tile_of(device: torch.device) -> tuple[int, int]:
    """HEIGHT and LENGTH. For two or more outputs, 64 x 128 needs 128 KiB of shared memory."""
    own = card(device)
    return 32 if own.family == "short" else 64, 128 if own.shared >= 160 << 10 else 64


def covariance_forward(a: GradientCovariance, covariance: Tensor) -> None:
    (outputs, batch, tokens), (rows, columns) = a.grads.shape[:3], a.weight_var.shape
    height, length = tile_of(a.grads.device)
    group = min(triton.next_power_of_2(max(outputs, 1)), height)
    groups = ceil_div(outputs, group)
    jobs = batch * groups**2
    tiles = ceil_div(rows, height // group) * ceil_div(columns, length)
    parts = min(tiles, ceil_div(2 * resident_programs(a.grads.device, WARPS), max(jobs, 1)))
    sums = covariance.new_empty((parts, batch, outputs, outputs))
    arguments = a, sums, outputs, batch, tokens, rows, columns, parts
    tile = group, groups > 1, height, length, DEPTH, PRECISION
    launch(covariance_fwd_kernel, jobs * parts, a.grads.device, *arguments, *tile, num_warps=WARPS)
    torch.sum(sums, 0, out=covariance)


def squares_forward(a: GradientSquares, squares: Tensor) -> None:
    (outputs, batch, tokens), (rows, columns) = a.grads.shape[:3], squares.shape
    height, length = tile_of(a.grads.device)
    tiles = ceil_div(rows, height) * ceil_div(columns, length)
    shares = max(min(batch, resident_programs(a.grads.device, WARPS) // max(tiles, 1)), 1)
    sums = squares if shares == 1 else squares.new_empty((shares, rows, columns))
    arguments = a, sums, outputs, batch, tokens, rows, columns, shares
    tile = height, length, DEPTH, PRECISION
    # Two tiles are live, so twice the warps share them.
    launch(squares_fwd_kernel, tiles * shares, a.grads.device, *arguments, *tile, num_warps=2 * WARPS)
    if shares > 1:
        torch.sum(sums, 0, out=squares)


def gram_forward(a: Gram, gram: Tensor) -> None:
    batch, tokens, width = a.x.shape
    arguments = a, gram, tokens, width, SIDE, DEPTH, PRECISION
    launch(gram_fwd_kernel, batch * ceil_div(tokens, SIDE) ** 2, gram.device, *arguments, num_warps=WARPS)


@triton.jit
def tokens_of(spans: tl.tensor, b: tl.tensor, tokens: tl.tensor) -> Values:
    """Where the tokens of example b start and stop."""
    start, stop = 0, tokens
    if spans is not None:
        start = tl.minimum(tl.maximum(tl.load(spans + 2 * b), 0), tokens)
        stop = tl.minimum(tl.load(spans + 2 * b + 1), tokens)
    return start, stop


@triton.jit
def gradient_tile(
    g: tl.tensor,
    g_inside: tl.tensor,
    x: tl.tensor,
    x_inside: tl.tensor,
    start: tl.tensor,
    stop: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    DEPTH: tl.constexpr,
    PRECISION: tl.constexpr,
) -> tl.tensor:
    """g, [HEIGHT, 1], and x, [1, LENGTH], point at the first token."""
    tile = tl.zeros((g.shape[0], x.shape[1]), tl.float32)
    for first in range(start, stop, DEPTH):
        t = tl.cast(first, tl.int64) + tl.arange(0, DEPTH)
        left = tl.load(g + t[None, :] * rows, g_inside & (t[None, :] < stop), 0.0)
        right = tl.load(x + t[:, None] * columns, x_inside & (t[:, None] < stop), 0.0)
        tile = product(left, right, tile, PRECISION)
    return tile


@triton.jit(do_not_specialize=["outputs", "batch", "tokens", "parts"])
def covariance_fwd_kernel(
    a: GradientCovariance,
    sums: tl.tensor,
    outputs: tl.tensor,
    batch: tl.tensor,
    tokens: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    parts: tl.tensor,
    GROUP: tl.constexpr,
    SEVERAL_GROUPS: tl.constexpr,
    HEIGHT: tl.constexpr,
    LENGTH: tl.constexpr,
    DEPTH: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    PER_OUTPUT: tl.constexpr = HEIGHT // GROUP
    groups, across = tl.cdiv(outputs, GROUP), tl.cdiv(columns, LENGTH)
    part, job = tl.program_id(0) % parts, tl.program_id(0) // parts
    b = (job % batch).to(tl.int64)
    first_k, first_l = job // batch // groups * GROUP, job // batch % groups * GROUP
    start, stop = tokens_of(a.spans, b, tokens)
    slot = tl.arange(0, HEIGHT)[:, None]
    k, l = (first_k + slot // PER_OUTPUT).to(tl.int64), (first_l + slot // PER_OUTPUT).to(tl.int64)

    products = tl.zeros((HEIGHT, 1 if GROUP == 1 else HEIGHT), tl.float32)
    tiles = tl.where(start < stop, tl.cdiv(rows, PER_OUTPUT) * across, 0)
    for tile in range(part, tiles, parts):
        row = tile // across * PER_OUTPUT + slot % PER_OUTPUT
        column = tile % across * LENGTH + tl.arange(0, LENGTH)[None, :]
        x, real = a.inputs + b * tokens * columns + column, column < columns
        g, wanted = a.grads + (k * batch + b) * tokens * rows + row, (k < outputs) & (row < rows)
        left = gradient_tile(g, wanted, x, real, start, stop, rows, columns, DEPTH, PRECISION)
        right = left
        if SEVERAL_GROUPS:
            g, wanted = a.grads + (l * batch + b) * tokens * rows + row, (l < outputs) & (row < rows)
            right = gradient_tile(g, wanted, x, real, start, stop, rows, columns, DEPTH, PRECISION)
        left *= load(a.weight_var + row.to(tl.int64) * columns + column, (row < rows) & real)
        if GROUP == 1:
            products += tl.sum(left * right, 1, keep_dims=True)
        else:
            products = tl.dot(left, tl.trans(right), products, input_precision=PRECISION)

    if GROUP == 1:
        tl.store(sums + part * batch + b, tl.sum(products))
    else:
        products = tl.where(slot % PER_OUTPUT == tl.trans(slot) % PER_OUTPUT, products, 0.0)
        block = tl.sum(tl.sum(tl.reshape(products, (GROUP, PER_OUTPUT, GROUP, PER_OUTPUT)), 3), 1)
        out_k, out_l = first_k + tl.arange(0, GROUP)[:, None], first_l + tl.arange(0, GROUP)[None, :]
        at = ((part * batch + b) * outputs + out_k) * outputs + out_l
        tl.store(sums + at, block, mask=(out_k < outputs) & (out_l < outputs))


@triton.jit(do_not_specialize=["outputs", "batch", "tokens", "shares"])
def squares_fwd_kernel(
    a: GradientSquares,
    sums: tl.tensor,
    outputs: tl.tensor,
    batch: tl.tensor,
    tokens: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    shares: tl.tensor,
    HEIGHT: tl.constexpr,
    LENGTH: tl.constexpr,
    DEPTH: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    share, tile, across = tl.program_id(0) % shares, tl.program_id(0) // shares, tl.cdiv(columns, LENGTH)
    row = tile // across * HEIGHT + tl.arange(0, HEIGHT)[:, None]
    column = tile % across * LENGTH + tl.arange(0, LENGTH)[None, :]
    squares = tl.zeros((HEIGHT, LENGTH), tl.float32)
    for example in range(share, batch, shares):
        b = tl.cast(example, tl.int64)
        start, stop = tokens_of(a.spans, b, tokens)
        x = a.inputs + b * tokens * columns + column
        for k in range(outputs):
            g = a.grads + (tl.cast(k, tl.int64) * batch + b) * tokens * rows + row
            each = gradient_tile(
                g, row < rows, x, column < columns, start, stop, rows, columns, DEPTH, PRECISION
            )
            squares += each * each
    at = (share.to(tl.int64) * rows + row) * columns + column
    tl.store(sums + at, squares, mask=(row < rows) & (column < columns))


@triton.jit(do_not_specialize=["tokens"])
def gram_fwd_kernel(
    a: Gram,
    gram: tl.tensor,
    tokens: tl.tensor,
    width: tl.tensor,
    SIDE: tl.constexpr,
    DEPTH: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """A program weights and multiplies one tile of the lower half, and stores it twice."""
    across = tl.cdiv(tokens, SIDE)
    b, tile = (tl.program_id(0) // (across * across)).to(tl.int64), tl.program_id(0) % (across * across)
    start, stop = tokens_of(a.spans, b, tokens)
    top, first = start + tile // across * SIDE, start + tile % across * SIDE
    if (first <= top) & (top < stop):
        t, s = top + tl.arange(0, SIDE)[:, None], first + tl.arange(0, SIDE)[None, :]
        sums = tl.zeros((SIDE, SIDE), tl.float32)
        for begin in range(0, width, DEPTH):
            i = begin + tl.arange(0, DEPTH)
            left = load(a.x + (b * tokens + t) * width + i[None, :], (t < stop) & (i[None, :] < width))
            right = load(a.x + (b * tokens + s) * width + i[:, None], (s < stop) & (i[:, None] < width))
            left *= load(a.weights + i, i < width)[None, :]
            sums = tl.dot(left, right, sums, input_precision=PRECISION)
        tl.store(gram + (b * tokens + t) * tokens + s, sums, mask=(s <= t) & (t < stop))
        tl.store(gram + (b * tokens + s) * tokens + t, sums, mask=(s < t) & (t < stop))

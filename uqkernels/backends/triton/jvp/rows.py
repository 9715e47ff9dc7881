"""Batched JVPs, as in csrc/cpu/tangents/jvp.h. A row of one block is read from memory once."""

import triton
import triton.language as tl
from torch import Tensor

from uqkernels.backends.buffers import ceil_div, rows_and_width
from uqkernels.backends.interface.tangents import ActivationJvp, NormJvp, SoftmaxJvp
from uqkernels.backends.triton.formulas import ACTIVATIONS, FLT_MAX, LOG2E, if_taken
from uqkernels.backends.triton.launch import launch
from uqkernels.backends.triton.moments.norms import statistics
from uqkernels.backends.triton.tiles import TILE, Values, load, locate, row_mean, tile_rows, tiling

SHAPE = 8192, 256  # the widest block, and elements per warp


def activation_jvp(a: ActivationJvp, y: Tensor, y_dot: Tensor) -> None:
    size, width = y.numel(), 1 if a.bias_dot is None else rows_and_width(y)[1]
    arguments = a.x, a.x_dot, y, y_dot, a.bias_dot, if_taken(a.activation, a.parameter), len(y_dot), size
    constants = ACTIVATIONS[a.activation][2], width, TILE
    launch(activation_jvp_kernel, ceil_div(size, TILE), y.device, *arguments, *constants)


def norm_jvp(a: NormJvp, y: Tensor, y_dot: Tensor) -> None:
    rows, width = rows_and_width(y)
    tile = tiling(width, *SHAPE)
    arguments = a, y, y_dot, len(y_dot), rows, a.centered
    launch(norm_jvp_kernel, ceil_div(rows, tile["ROWS"]), y.device, *arguments, **tile)


def softmax_jvp(a: SoftmaxJvp, y: Tensor, y_dot: Tensor) -> None:
    rows, width = rows_and_width(y)
    # The width of a softmax is a sequence length, so only its next power of two is compiled in.
    tile = tiling(triton.next_power_of_2(width), *SHAPE)
    arguments = a, y, y_dot, len(y_dot), rows, width
    launch(softmax_jvp_kernel, ceil_div(rows, tile["ROWS"]), y.device, *arguments, **tile)


@triton.jit(do_not_specialize=["samples"])
def activation_jvp_kernel(
    x: tl.tensor,
    x_dot: tl.tensor,
    y: tl.tensor,
    y_dot: tl.tensor,
    bias_dot: tl.tensor,
    parameter: tl.tensor,
    samples: tl.tensor,
    size: tl.tensor,
    POINT: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    inside = at < size
    point = load(x + at, inside)
    value, slope = POINT(point) if parameter is None else POINT(point, parameter)
    tl.store(y + at, value, mask=inside)
    for sample in range(samples):
        s = tl.cast(sample, tl.int64)
        d = load(x_dot + s * size + at, inside)
        if bias_dot is not None:
            d += load(bias_dot + s * WIDTH + at % WIDTH, inside)
        tl.store(y_dot + s * size + at, d * slope, mask=inside)


@triton.jit(do_not_specialize=["samples", "rows"])
def norm_jvp_kernel(
    a: NormJvp,
    y: tl.tensor,
    y_dot: tl.tensor,
    samples: tl.tensor,
    rows: tl.tensor,
    CENTERED: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = tile_rows(tl.program_id(0), ROWS)
    center, shift, rho, _gain, _floor = statistics(a.x, None, 1.0, a.eps, row, rows, CENTERED, WIDTH, BLOCK)
    for begin in range(0, WIDTH, BLOCK):
        column, real, at, inside = locate(row, rows, begin, WIDTH, BLOCK)
        value = (load(a.x + at, inside) - center - shift) * rho
        if a.weight is not None:
            value *= load(a.weight + column, real)
        if a.bias is not None:
            value += load(a.bias + column, real)
        tl.store(y + at, value, mask=inside)

    for sample in range(samples):
        s = tl.cast(sample, tl.int64)
        common, along = tl.zeros(row.shape, tl.float32), tl.zeros(row.shape, tl.float32)
        for begin in range(0, WIDTH, BLOCK):
            column, real, at, inside = locate(row, rows, begin, WIDTH, BLOCK)
            d = load(a.x_dot + s * rows * WIDTH + at, inside)
            along += row_mean(d * ((load(a.x + at, inside) - center - shift) * rho), WIDTH)
            if CENTERED:
                common += row_mean(d, WIDTH)
        for begin in range(0, WIDTH, BLOCK):
            column, real, at, inside = locate(row, rows, begin, WIDTH, BLOCK)
            m_hat = (load(a.x + at, inside) - center - shift) * rho
            d = (load(a.x_dot + s * rows * WIDTH + at, inside) - common - m_hat * along) * rho
            if a.weight is not None:
                d *= load(a.weight + column, real)
            if a.weight_dot is not None:
                d += load(a.weight_dot + s * WIDTH + column, real) * m_hat
            if a.bias_dot is not None:
                d += load(a.bias_dot + s * WIDTH + column, real)
            tl.store(y_dot + s * rows * WIDTH + at, d, mask=inside)


@triton.jit
def exponential(pointers: tl.tensor, inside: tl.tensor, top: tl.tensor) -> tl.tensor:
    return tl.where(inside, tl.exp2((load(pointers, inside) - top) * LOG2E), 0.0)


@triton.jit
def normalizers(
    x: tl.tensor, row: tl.tensor, rows: tl.tensor, width: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr
) -> Values:
    """Each row's top score, and the factor that makes its exponentials sum to one."""
    top, total = tl.full(row.shape, -FLT_MAX, tl.float32), tl.zeros(row.shape, tl.float32)
    for begin in range(0, WIDTH, BLOCK):
        _column, _real, at, inside = locate(row, rows, begin, width, BLOCK)
        top = tl.maximum(top, tl.max(tl.where(inside, load(x + at, inside), -FLT_MAX), 1, keep_dims=True))
    for begin in range(0, WIDTH, BLOCK):
        _column, _real, at, inside = locate(row, rows, begin, width, BLOCK)
        total += tl.sum(exponential(x + at, inside, top), 1, keep_dims=True)
    return top, 1.0 / total


@triton.jit(do_not_specialize=["samples", "rows"])
def softmax_jvp_kernel(
    a: SoftmaxJvp,
    y: tl.tensor,
    y_dot: tl.tensor,
    samples: tl.tensor,
    rows: tl.tensor,
    width: tl.tensor,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = tile_rows(tl.program_id(0), ROWS)
    top, scale = normalizers(a.x, row, rows, width, WIDTH, BLOCK)
    for begin in range(0, WIDTH, BLOCK):
        _column, _real, at, inside = locate(row, rows, begin, width, BLOCK)
        tl.store(y + at, exponential(a.x + at, inside, top) * scale, mask=inside)

    for sample in range(samples):
        first = tl.cast(sample, tl.int64) * rows * width
        expected = tl.zeros(row.shape, tl.float32)
        for begin in range(0, WIDTH, BLOCK):
            _column, _real, at, inside = locate(row, rows, begin, width, BLOCK)
            weighted = exponential(a.x + at, inside, top) * scale * load(a.x_dot + first + at, inside)
            expected += tl.sum(weighted, 1, keep_dims=True)
        for begin in range(0, WIDTH, BLOCK):
            _column, _real, at, inside = locate(row, rows, begin, width, BLOCK)
            d = exponential(a.x + at, inside, top) * scale * (load(a.x_dot + first + at, inside) - expected)
            tl.store(y_dot + first + at, d, mask=inside)

"""The backward passes of the batched JVPs. csrc/cpu/tangents/jvp_backward.h has the formulas.

Each tangent adds a term to the gradient of x. For a row of one block that sum stays in registers. A wider row
keeps it in float32 scratch, which is where this design gets slow.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from uqkernels.backends.buffers import add_up, ceil_div, partial_sums, rows_and_width
from uqkernels.backends.interface.tangents import ActivationJvp, JvpGrads, NormJvp, NormVjp, SoftmaxJvp
from uqkernels.backends.interface.types import Wanted
from uqkernels.backends.triton.formulas import ACTIVATIONS, if_taken
from uqkernels.backends.triton.jvp.rows import exponential, normalizers
from uqkernels.backends.triton.launch import launch, resident_programs
from uqkernels.backends.triton.moments.norms import statistics
from uqkernels.backends.triton.tiles import TILE, Values, flush, load, locate, row_mean, tile_rows, tiling

SHAPE = 4096, 128  # the widest block, and elements per warp. With more, registers spill on some cards.


def activation_jvp_backward(a: ActivationJvp, grads: JvpGrads, others: Wanted) -> None:
    size, width = a.x.numel(), 1 if a.bias_dot is None else rows_and_width(a.x)[1]
    # The gradient of `bias_dot` is that of the tangents, summed over rows before any rounding.
    (by_bias,), own = others, grads
    if by_bias is not None and (grads.x_dot is None or grads.x_dot.dtype != torch.float32):
        own = grads._replace(x_dot=a.x.new_empty(a.x_dot.shape, dtype=torch.float32))
    arguments = a.x, a.x_dot, a.bias_dot, own, if_taken(a.activation, a.parameter), len(a.x_dot), size
    constants, warps = (*ACTIVATIONS[a.activation][2:4], width, TILE), TILE // SHAPE[1]
    launch(
        activation_jvp_bwd_kernel, ceil_div(size, TILE), a.x.device, *arguments, *constants, num_warps=warps
    )
    if by_bias is not None and own.x_dot is not None:
        add_up(own.x_dot.view(len(a.x_dot), size // width, width).transpose(0, 1), by_bias.view(-1, width))
        if grads.x_dot is not None and own is not grads:
            grads.x_dot.copy_(own.x_dot)


def norm_jvp_backward(a: NormJvp, grads: JvpGrads, others: Wanted) -> None:
    rows, width = rows_and_width(a.x)
    tile = tiling(width, *SHAPE)
    programs = ceil_div(rows, tile["ROWS"])
    if any(grad is not None for grad in others):
        # Each program keeps its own sums, so there are only enough to fill the device.
        programs = min(programs, resident_programs(a.x.device, tile["num_warps"]), ceil_div(rows, 8))
    sums = tuple(partial_sums(grad, programs) for grad in others)
    arguments = a, grads, sums, _scratch(a.x, tile), len(a.x_dot), rows, a.centered
    launch(norm_jvp_bwd_kernel, programs, a.x.device, *arguments, **tile)
    for partial, grad in zip(sums, others, strict=True):
        add_up(partial, grad)


def norm_vjp(a: NormVjp, out: Tensor) -> None:
    rows, width = rows_and_width(a.x)
    tile = tiling(width, *SHAPE)
    arguments = a, out, len(out), rows, a.centered
    launch(norm_vjp_kernel, ceil_div(rows, tile["ROWS"]), out.device, *arguments, **tile)


def softmax_jvp_backward(a: SoftmaxJvp, grads: JvpGrads, others: Wanted) -> None:
    rows, width = rows_and_width(a.x)
    tile = tiling(triton.next_power_of_2(width), *SHAPE)
    arguments = a, grads, _scratch(a.x, tile), len(a.x_dot), rows, width
    launch(softmax_jvp_bwd_kernel, ceil_div(rows, tile["ROWS"]), a.x.device, *arguments, **tile)


def _scratch(x: Tensor, tile: dict[str, int]) -> Tensor | None:
    return x.new_empty(x.shape, dtype=torch.float32) if tile["WIDTH"] > tile["BLOCK"] else None


@triton.jit
def keep(scratch: tl.tensor, at: tl.tensor, inside: tl.tensor, block: tl.tensor) -> None:
    if scratch is not None:
        tl.store(scratch + at, block, mask=inside)
        tl.debug_barrier()  # Another thread may read it back.


@triton.jit
def kept(scratch: tl.tensor, at: tl.tensor, inside: tl.tensor, last: tl.tensor) -> tl.tensor:
    """The block that `keep` was given. Without scratch a row has only one, which is `last`."""
    if scratch is not None:
        last = load(scratch + at, inside)
    return last


@triton.jit(do_not_specialize=["samples"])
def activation_jvp_bwd_kernel(
    x: tl.tensor,
    x_dot: tl.tensor,
    bias_dot: tl.tensor,
    grads: JvpGrads,
    parameter: tl.tensor,
    samples: tl.tensor,
    size: tl.tensor,
    POINT: tl.constexpr,
    CURVATURE: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    inside = at < size
    point = load(x + at, inside)
    _value, slope = POINT(point) if parameter is None else POINT(point, parameter)
    curvature = CURVATURE(point) if parameter is None else CURVATURE(point, parameter)
    through_slope = tl.zeros((BLOCK,), tl.float32)
    for sample in range(samples):
        s = tl.cast(sample, tl.int64)
        h, d = load(grads.y_dot + s * size + at, inside), load(x_dot + s * size + at, inside)
        if bias_dot is not None:
            d += load(bias_dot + s * WIDTH + at % WIDTH, inside)
        through_slope += h * d
        if grads.x_dot is not None:
            tl.store(grads.x_dot + s * size + at, h * slope, mask=inside)
    tl.store(grads.x + at, load(grads.y + at, inside) * slope + curvature * through_slope, mask=inside)


@triton.jit
def normalized_and_weight(a: Values, stats: Values, block: Values) -> Values:
    column, real, at, inside = block
    gamma = tl.full(column.shape, 1.0, tl.float32)
    if a.weight is not None:
        gamma = load(a.weight + column, real)
    return tl.where(inside, (load(a.x + at, inside) - stats[0] - stats[1]) * stats[2], 0.0), gamma


@triton.jit(do_not_specialize=["samples", "rows"])
def norm_jvp_bwd_kernel(
    a: NormJvp,
    grads: JvpGrads,
    sums: Values,  # for the weight, the bias and their tangents
    scratch: tl.tensor,
    samples: tl.tensor,
    rows: tl.tensor,
    CENTERED: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    program, nothing = tl.program_id(0), tl.zeros((ROWS, BLOCK), tl.float32)
    for tile in range(program, tl.cdiv(rows, ROWS), tl.num_programs(0)):
        row = tile_rows(tile, ROWS)
        stats = statistics(a.x, None, 1.0, a.eps, row, rows, CENTERED, WIDTH, BLOCK)
        rho, zero = stats[2], tl.zeros(row.shape, tl.float32)
        d_m, d_gamma, through_rho = nothing, nothing, zero
        for begin in range(0, WIDTH, BLOCK):
            column, real, at, inside = locate(row, rows, begin, WIDTH, BLOCK)
            m, gamma = normalized_and_weight(a, stats, (column, real, at, inside))
            d_m = load(grads.y + at, inside) * gamma
            keep(scratch, at, inside, d_m)

        for sample in range(samples):
            s, slot = tl.cast(sample, tl.int64), program * samples + sample
            d_common, d_along, u_common, u_along = zero, zero, zero, zero
            for begin in range(0, WIDTH, BLOCK):
                column, real, at, inside = locate(row, rows, begin, WIDTH, BLOCK)
                m, gamma = normalized_and_weight(a, stats, (column, real, at, inside))
                own = s * rows * WIDTH + at
                d, u = load(a.x_dot + own, inside), load(grads.y_dot + own, inside) * gamma
                d_along, u_along = d_along + row_mean(d * m, WIDTH), u_along + row_mean(u * m, WIDTH)
                if CENTERED:
                    d_common, u_common = d_common + row_mean(d, WIDTH), u_common + row_mean(u, WIDTH)
            for begin in range(0, WIDTH, BLOCK):
                column, real, at, inside = locate(row, rows, begin, WIDTH, BLOCK)
                m, gamma = normalized_and_weight(a, stats, (column, real, at, inside))
                own = s * rows * WIDTH + at
                c, h = load(a.x_dot + own, inside) - d_common, load(grads.y_dot + own, inside)
                u, m_dot = h * gamma, (c - m * d_along) * rho
                through_rho += row_mean(u * m_dot, WIDTH)
                if grads.x_dot is not None:
                    tl.store(grads.x_dot + own, (u - u_common - m * u_along) * rho, mask=inside)
                d_m = kept(scratch, at, inside, d_m) - tl.where(
                    inside, (u * d_along + c * u_along) * rho, 0.0
                )
                if a.weight_dot is not None:
                    d_m += load(a.weight_dot + s * WIDTH + column, real) * h
                keep(scratch, at, inside, d_m)
                if WIDTH > BLOCK:
                    flush(sums[0], program, h * m_dot, begin, WIDTH, BLOCK)
                else:
                    d_gamma += h * m_dot
                flush(sums[2], slot, h * m, begin, WIDTH, BLOCK)
                flush(sums[3], slot, h, begin, WIDTH, BLOCK)

        common, along = zero, through_rho
        for begin in range(0, WIDTH, BLOCK):
            column, real, at, inside = locate(row, rows, begin, WIDTH, BLOCK)
            m, gamma = normalized_and_weight(a, stats, (column, real, at, inside))
            d_m = kept(scratch, at, inside, d_m)
            along += row_mean(d_m * m, WIDTH)
            if CENTERED:
                common += row_mean(d_m, WIDTH)
        for begin in range(0, WIDTH, BLOCK):
            column, real, at, inside = locate(row, rows, begin, WIDTH, BLOCK)
            m, gamma = normalized_and_weight(a, stats, (column, real, at, inside))
            tl.store(grads.x + at, (kept(scratch, at, inside, d_m) - common - m * along) * rho, mask=inside)
            g = load(grads.y + at, inside)
            flush(sums[0], program, d_gamma + g * m, begin, WIDTH, BLOCK)
            flush(sums[1], program, g, begin, WIDTH, BLOCK)


@triton.jit(do_not_specialize=["count", "rows"])
def norm_vjp_kernel(
    a: NormVjp,
    out: tl.tensor,
    count: tl.tensor,
    rows: tl.tensor,
    CENTERED: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = tile_rows(tl.program_id(0), ROWS)
    stats = statistics(a.x, None, 1.0, a.eps, row, rows, CENTERED, WIDTH, BLOCK)
    for k in range(count):
        first = tl.cast(k, tl.int64) * rows * WIDTH
        common, along = tl.zeros(row.shape, tl.float32), tl.zeros(row.shape, tl.float32)
        for begin in range(0, WIDTH, BLOCK):
            column, real, at, inside = locate(row, rows, begin, WIDTH, BLOCK)
            m, gamma = normalized_and_weight(a, stats, (column, real, at, inside))
            u = load(a.grads + first + at, inside) * gamma
            along += row_mean(u * m, WIDTH)
            if CENTERED:
                common += row_mean(u, WIDTH)
        for begin in range(0, WIDTH, BLOCK):
            column, real, at, inside = locate(row, rows, begin, WIDTH, BLOCK)
            m, gamma = normalized_and_weight(a, stats, (column, real, at, inside))
            u = load(a.grads + first + at, inside) * gamma
            tl.store(out + first + at, (u - common - m * along) * stats[2], mask=inside)


@triton.jit(do_not_specialize=["samples", "rows"])
def softmax_jvp_bwd_kernel(
    a: SoftmaxJvp,
    grads: JvpGrads,
    scratch: tl.tensor,
    samples: tl.tensor,
    rows: tl.tensor,
    width: tl.tensor,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = tile_rows(tl.program_id(0), ROWS)
    top, scale = normalizers(a.x, row, rows, width, WIDTH, BLOCK)
    d_y, zero = tl.zeros((ROWS, BLOCK), tl.float32), tl.zeros(row.shape, tl.float32)
    for begin in range(0, WIDTH, BLOCK):
        _column, _real, at, inside = locate(row, rows, begin, width, BLOCK)
        d_y = load(grads.y + at, inside)
        keep(scratch, at, inside, d_y)

    for sample in range(samples):
        first = tl.cast(sample, tl.int64) * rows * width
        d_expected, h_expected = zero, zero
        for begin in range(0, WIDTH, BLOCK):
            _column, _real, at, inside = locate(row, rows, begin, width, BLOCK)
            y = exponential(a.x + at, inside, top) * scale
            d_expected += tl.sum(y * load(a.x_dot + first + at, inside), 1, keep_dims=True)
            h_expected += tl.sum(y * load(grads.y_dot + first + at, inside), 1, keep_dims=True)
        for begin in range(0, WIDTH, BLOCK):
            _column, _real, at, inside = locate(row, rows, begin, width, BLOCK)
            y = exponential(a.x + at, inside, top) * scale
            h = load(grads.y_dot + first + at, inside) - h_expected
            if grads.x_dot is not None:
                tl.store(grads.x_dot + first + at, y * h, mask=inside)
            d_y = kept(scratch, at, inside, d_y) + h * (load(a.x_dot + first + at, inside) - d_expected)
            keep(scratch, at, inside, d_y)

    expected = zero
    for begin in range(0, WIDTH, BLOCK):
        _column, _real, at, inside = locate(row, rows, begin, width, BLOCK)
        y = exponential(a.x + at, inside, top) * scale
        expected += tl.sum(y * kept(scratch, at, inside, d_y), 1, keep_dims=True)
    for begin in range(0, WIDTH, BLOCK):
        _column, _real, at, inside = locate(row, rows, begin, width, BLOCK)
        y = exponential(a.x + at, inside, top) * scale
        tl.store(grads.x + at, y * (kept(scratch, at, inside, d_y) - expected), mask=inside)

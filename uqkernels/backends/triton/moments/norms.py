"""LayerNorm (`CENTERED`) and RMSNorm moments, as in csrc/cpu/moments/norms.h.

A program takes a tile of ROWS x BLOCK. Each pass over a row is a loop over its blocks. Most rows are one
block: the loops then unroll, the compiler merges their loads, and memory is read once. A wider row is read
again from cache for each pass, which is where this design gets slow.
"""

import triton
import triton.language as tl
from torch import Tensor

from uqkernels.backends.buffers import add_up, ceil_div, partial_sums, rows_and_width
from uqkernels.backends.interface.moments import Grads, Norm
from uqkernels.backends.interface.types import Wanted
from uqkernels.backends.triton.launch import launch, resident_programs
from uqkernels.backends.triton.tiles import (
    Values,
    as_variance,
    flush,
    load,
    load_scale,
    locate,
    row_mean,
    tile_rows,
    tiling,
)

FORWARD = 8192, 256  # the widest block, and elements per warp
BACKWARD = 4096, 256, 8  # and the most warps, as 16 would leave a thread too few registers


def norm_forward(a: Norm, out_mean: Tensor, out_var: Tensor) -> None:
    rows, width = rows_and_width(a.mean)
    tile = tiling(width, *FORWARD)
    arguments = a, out_mean, out_var, rows, a.centered
    launch(norm_fwd_kernel, ceil_div(rows, tile["ROWS"]), a.mean.device, *arguments, **tile)


def norm_backward(a: Norm, grads: Grads, others: Wanted) -> None:
    rows, width = rows_and_width(a.mean)
    device, tile = a.mean.device, tiling(width, *BACKWARD)
    programs = ceil_div(rows, tile["ROWS"])
    if any(grad is not None for grad in others[:4]):
        # Each program keeps its own sums, so there are only enough to fill the device.
        programs = min(programs, resident_programs(device, tile["num_warps"]), ceil_div(rows, 8))
    sums = tuple(partial_sums(grad, programs) for grad in others)
    launch(norm_bwd_kernel, programs, device, a, grads, sums, rows, a.centered, **tile)
    for partial, grad in zip(sums, others, strict=True):
        add_up(partial, grad)


@triton.constexpr_function
def shares(width: int, centered: bool) -> tuple[float, float, float]:
    """k1, k2 and k3, in ρ⁻² = s² + k1·v̄ + eps and v̂ = (k2·v + k3·v̄)·ρ²."""
    if not centered:
        return 1.0, 1.0, 0.0
    return (1 - 1 / width, 1 - 2 / width, 1 / width) if width > 1 else (0.0, 0.0, 0.0)


@triton.jit
def statistics(
    mean: tl.tensor,
    var: tl.tensor,
    scale: tl.tensor,
    eps: tl.tensor,
    row: tl.tensor,
    rows: tl.tensor,
    CENTERED: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> Values:
    v_bar = tl.zeros(row.shape, tl.float32)
    if var is not None:
        for begin in range(0, WIDTH, BLOCK):
            _column, _real, at, inside = locate(row, rows, begin, WIDTH, BLOCK)
            v_bar += row_mean(as_variance(load(var + at, inside) * scale), WIDTH)
    return statistics_given(mean, v_bar, scale, eps, row, rows, CENTERED, WIDTH, BLOCK)


@triton.jit
def statistics_given(
    mean: tl.tensor,
    v_bar: tl.tensor,
    scale: tl.tensor,
    eps: tl.tensor,
    row: tl.tensor,
    rows: tl.tensor,
    CENTERED: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> Values:
    """center, shift, ρ, v_gain and v_floor: m̂ = (μ − center − shift)·ρ, and v̂ = var·v_gain + v_floor."""
    k: tl.constexpr = shares(WIDTH, CENTERED)
    zero = tl.zeros(row.shape, tl.float32)
    center, shift, square = zero, zero, zero
    if CENTERED:
        for begin in range(0, WIDTH, BLOCK):
            _column, _real, at, inside = locate(row, rows, begin, WIDTH, BLOCK)
            center += row_mean(load(mean + at, inside), WIDTH)
    for begin in range(0, WIDTH, BLOCK):
        _column, _real, at, inside = locate(row, rows, begin, WIDTH, BLOCK)
        d = tl.where(inside, load(mean + at, inside) - center, 0.0)
        square += row_mean(d * d, WIDTH)
        if CENTERED:
            shift += row_mean(d, WIDTH)
    s2 = square - shift * shift
    rho = tl.where(row < rows, tl.rsqrt(tl.where(s2 < 0.0, 0.0, s2) + k[0] * v_bar + eps), 0.0)
    return center, shift, rho, k[1] * scale * rho * rho, k[2] * v_bar * rho * rho


@triton.jit
def normalized(a: Norm, var: tl.tensor, stats: Values, block: Values) -> Values:
    """One block's output, given its input's variance before any scale."""
    center, shift, rho, v_gain, v_floor = stats
    column, real, at, inside = block
    m_hat = (load(a.mean + at, inside) - center - shift) * rho
    v_hat = var * v_gain + v_floor
    y_mean, y_var = m_hat, v_hat
    if a.weight is not None:
        gamma = load(a.weight + column, real)
        y_mean, y_var = gamma * m_hat, gamma * gamma * v_hat
    if a.bias is not None:
        y_mean += load(a.bias + column, real)
    if a.weight_var is not None:
        y_var += as_variance(load(a.weight_var + column, real)) * (v_hat + m_hat * m_hat)
    if a.bias_var is not None:
        y_var += as_variance(load(a.bias_var + column, real))
    return y_mean, y_var


@triton.jit(do_not_specialize=["rows"])
def norm_fwd_kernel(
    a: Norm,
    out_mean: tl.tensor,
    out_var: tl.tensor,
    rows: tl.tensor,
    CENTERED: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = tile_rows(tl.program_id(0), ROWS)
    scale = load_scale(a.var_scale)
    stats = statistics(a.mean, a.var, scale, a.eps, row, rows, CENTERED, WIDTH, BLOCK)
    for begin in range(0, WIDTH, BLOCK):
        block = locate(row, rows, begin, WIDTH, BLOCK)
        _column, _real, at, inside = block
        y_mean, y_var = normalized(a, load(a.var + at, inside), stats, block)
        tl.store(out_mean + at, y_mean, mask=inside)
        tl.store(out_var + at, y_var, mask=inside)


@triton.jit
def recompute(a: Norm, grads: Grads, stats: Values, block: Values) -> Values:
    """For one block: the outputs' gradients, var, m̂ and v̂, γ, and the gradients that reach m̂ and v̂."""
    center, shift, rho, v_gain, v_floor = stats
    column, real, at, inside = block
    gm, gv = load(grads.out_mean + at, inside), load(grads.out_var + at, inside)
    m_hat = tl.where(inside, (load(a.mean + at, inside) - center - shift) * rho, 0.0)
    unscaled = load(a.var + at, inside)
    v_hat = unscaled * v_gain + v_floor
    gamma = tl.full(column.shape, 1.0, tl.float32)
    if a.weight is not None:
        gamma = load(a.weight + column, real)
    grad_m_hat, grad_v_hat = gm * gamma, gv * gamma * gamma
    if a.weight_var is not None:
        spread = gv * as_variance(load(a.weight_var + column, real))
        grad_m_hat, grad_v_hat = grad_m_hat + 2.0 * spread * m_hat, grad_v_hat + spread
    return gm, gv, unscaled, m_hat, v_hat, gamma, grad_m_hat, grad_v_hat


@triton.jit
def flush_each(
    sums: Values, tiles: Values, begin: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    for i in tl.static_range(4):
        flush(sums[i], tl.program_id(0), tiles[i], begin, WIDTH, BLOCK)


@triton.jit(do_not_specialize=["rows"])
def norm_bwd_kernel(
    a: Norm,
    grads: Grads,
    sums: Values,  # for the weight, the bias, their variances and the scale
    rows: tl.tensor,
    CENTERED: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    k: tl.constexpr = shares(WIDTH, CENTERED)
    scale = load_scale(a.var_scale)
    # Sums over this program's rows. They stay in registers to the end if a row is one block.
    nothing = tl.zeros((ROWS, BLOCK), tl.float32)
    d_gamma, d_beta, d_gamma_var, d_beta_var, d_scale = nothing, nothing, nothing, nothing, nothing

    for tile in range(tl.program_id(0), tl.cdiv(rows, ROWS), tl.num_programs(0)):
        row = tile_rows(tile, ROWS)
        stats = statistics(a.mean, a.var, scale, a.eps, row, rows, CENTERED, WIDTH, BLOCK)
        rho = stats[2]

        zero = tl.zeros(row.shape, tl.float32)
        common_m, common_v, through_rho = zero, zero, zero
        for begin in range(0, WIDTH, BLOCK):
            block = locate(row, rows, begin, WIDTH, BLOCK)
            gm, gv, unscaled, m_hat, v_hat, gamma, grad_m_hat, grad_v_hat = recompute(a, grads, stats, block)
            through_rho += row_mean(grad_m_hat * m_hat + 2.0 * grad_v_hat * v_hat, WIDTH)
            if CENTERED:
                common_m += row_mean(grad_m_hat, WIDTH)
                common_v += row_mean(grad_v_hat, WIDTH)
        common_v = k[2] * common_v - 0.5 * k[0] * through_rho

        for begin in range(0, WIDTH, BLOCK):
            block = locate(row, rows, begin, WIDTH, BLOCK)
            gm, gv, unscaled, m_hat, v_hat, gamma, grad_m_hat, grad_v_hat = recompute(a, grads, stats, block)
            _column, _real, at, inside = block
            grad_v = (grad_v_hat * k[1] + common_v) * (rho * rho)
            tl.store(grads.mean + at, (grad_m_hat - common_m - m_hat * through_rho) * rho, mask=inside)
            tl.store(grads.var + at, grad_v * scale, mask=inside)

            d_gamma += gm * m_hat + 2.0 * gv * gamma * v_hat
            d_beta += gm
            d_gamma_var += gv * (v_hat + m_hat * m_hat)
            d_beta_var += gv
            d_scale += tl.where(inside, grad_v * unscaled, 0.0)
            if WIDTH > BLOCK:
                flush_each(sums, (d_gamma, d_beta, d_gamma_var, d_beta_var), begin, WIDTH, BLOCK)
                d_gamma, d_beta, d_gamma_var, d_beta_var = nothing, nothing, nothing, nothing

    if WIDTH <= BLOCK:
        flush_each(sums, (d_gamma, d_beta, d_gamma_var, d_beta_var), 0, WIDTH, BLOCK)
    if sums[4] is not None:
        tl.store(sums[4] + tl.program_id(0), tl.sum(d_scale))

"""LayerNorm (`CENTERED`) and RMSNorm moments, as in csrc/cpu/norms.h.

A program takes a tile of ROWS x BLOCK. Each pass over a row is a loop over its blocks. Most rows are one
block: the loops then unroll, the compiler merges their loads, and memory is read once. A wider row is read
again from cache for each pass, which is where this design gets slow.
"""

import triton
import triton.language as tl
from torch import Tensor

from uqkernels.backends.buffers import add_up, ceil_div, partial_sums, rows_and_width
from uqkernels.backends.interface import Grads, Norm, Wanted
from uqkernels.backends.triton.launch import launch, resident_programs
from uqkernels.backends.triton.tiles import (
    Values,
    flush,
    load,
    load_scale,
    locate,
    nan_unless,
    row_mean,
    tile_rows,
    tiling,
)

FORWARD = 8192, 256  # the widest block, and elements per warp
BACKWARD = 4096, 512


def norm_forward(a: Norm, out_mean: Tensor, out_var: Tensor) -> None:
    rows, width = rows_and_width(a.mean)
    tile = tiling(width, *FORWARD)
    arguments = (
        a.mean,
        a.var,
        out_mean,
        out_var,
        a.weight,
        a.bias,
        a.weight_var,
        a.bias_var,
        a.var_scale,
        a.eps,
    )
    launch(norm_fwd_kernel, ceil_div(rows, tile["ROWS"]), a.mean.device, *arguments, rows, a.centered, **tile)


def norm_backward(a: Norm, grads: Grads, others: Wanted) -> None:
    rows, width = rows_and_width(a.mean)
    device, tile = a.mean.device, tiling(width, *BACKWARD)
    programs = ceil_div(rows, tile["ROWS"])
    if any(grad is not None for grad in others[:4]):
        # Each program keeps its own sums, so there are only enough to fill the device.
        programs = min(programs, resident_programs(device, tile["num_warps"]), ceil_div(rows, 8))
    sums = [partial_sums(grad, programs) for grad in others]
    arguments = *grads.around(a), a.weight, a.weight_var, *sums, a.var_scale, a.eps, rows, a.centered
    launch(norm_bwd_kernel, programs, device, *arguments, **tile)
    for partial, grad in zip(sums, others, strict=True):
        add_up(partial, grad)


@triton.constexpr_function
def shares(width: int, centered: bool) -> tuple[float, float, float]:
    """k1, k2 and k3, in ρ⁻² = s² + k1·v̄ + eps and v̂ = (k2·v + k3·v̄)·ρ²."""
    if not centered:
        return 1.0, 1.0, 0.0
    return (1 - 1 / width, 1 - 2 / width, 1 / width) if width > 1 else (0.0, 0.0, 0.0)


@triton.jit
def load_variance(pointers: tl.tensor, mask: tl.tensor) -> tl.tensor:
    v = load(pointers, mask)
    return nan_unless(v >= 0.0, v)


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
    """center, shift, ρ, v_gain and v_floor: m̂ = (μ − center − shift)·ρ, and v̂ = var·v_gain + v_floor."""
    k: tl.constexpr = shares(WIDTH, CENTERED)
    zero = tl.zeros(row.shape, tl.float32)
    center, shift, square, v_bar = zero, zero, zero, zero
    for begin in range(0, WIDTH, BLOCK):
        _column, _real, at, inside = locate(row, rows, begin, WIDTH, BLOCK)
        if var is not None:
            v = load(var + at, inside) * scale
            v_bar += row_mean(nan_unless(v >= 0.0, v), WIDTH)
        if CENTERED:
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


@triton.jit(do_not_specialize=["rows"])
def norm_fwd_kernel(
    mean: tl.tensor,
    var: tl.tensor,
    out_mean: tl.tensor,
    out_var: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    weight_var: tl.tensor,
    bias_var: tl.tensor,
    var_scale: tl.tensor,
    eps: tl.tensor,
    rows: tl.tensor,
    CENTERED: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = tile_rows(tl.program_id(0), ROWS)
    scale = load_scale(var_scale)
    center, shift, rho, v_gain, v_floor = statistics(mean, var, scale, eps, row, rows, CENTERED, WIDTH, BLOCK)
    for begin in range(0, WIDTH, BLOCK):
        column, real, at, inside = locate(row, rows, begin, WIDTH, BLOCK)
        m_hat = (load(mean + at, inside) - center - shift) * rho
        v_hat = load(var + at, inside) * v_gain + v_floor
        y_mean, y_var = m_hat, v_hat
        if weight is not None:
            gamma = load(weight + column, real)
            y_mean, y_var = gamma * m_hat, gamma * gamma * v_hat
        if bias is not None:
            y_mean += load(bias + column, real)
        if weight_var is not None:
            y_var += load_variance(weight_var + column, real) * (v_hat + m_hat * m_hat)
        if bias_var is not None:
            y_var += load_variance(bias_var + column, real)
        tl.store(out_mean + at, y_mean, mask=inside)
        tl.store(out_var + at, y_var, mask=inside)


@triton.jit
def through_affine(
    gm: tl.tensor,
    gv: tl.tensor,
    m_hat: tl.tensor,
    weight: tl.tensor,
    weight_var: tl.tensor,
    column: tl.tensor,
    real: tl.tensor,
) -> Values:
    """γ, and the gradients that reach m̂ and v̂."""
    gamma = tl.full(column.shape, 1.0, tl.float32)
    if weight is not None:
        gamma = load(weight + column, real)
    grad_m_hat, grad_v_hat = gm * gamma, gv * gamma * gamma
    if weight_var is not None:
        spread = gv * load_variance(weight_var + column, real)
        grad_m_hat, grad_v_hat = grad_m_hat + 2.0 * spread * m_hat, grad_v_hat + spread
    return gamma, grad_m_hat, grad_v_hat


@triton.jit(do_not_specialize=["rows"])
def norm_bwd_kernel(
    grad_out_mean: tl.tensor,
    grad_out_var: tl.tensor,
    mean: tl.tensor,
    var: tl.tensor,
    grad_mean: tl.tensor,
    grad_var: tl.tensor,
    weight: tl.tensor,
    weight_var: tl.tensor,
    weight_sums: tl.tensor,
    bias_sums: tl.tensor,
    weight_var_sums: tl.tensor,
    bias_var_sums: tl.tensor,
    scale_sums: tl.tensor,
    var_scale: tl.tensor,
    eps: tl.tensor,
    rows: tl.tensor,
    CENTERED: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    k: tl.constexpr = shares(WIDTH, CENTERED)
    scale = load_scale(var_scale)
    # Sums over this program's rows. They stay in registers to the end if a row is one block.
    nothing = tl.zeros((ROWS, BLOCK), tl.float32)
    d_gamma, d_beta, d_gamma_var, d_beta_var, d_scale = nothing, nothing, nothing, nothing, nothing

    for tile in range(tl.program_id(0), tl.cdiv(rows, ROWS), tl.num_programs(0)):
        row = tile_rows(tile, ROWS)
        center, shift, rho, v_gain, v_floor = statistics(
            mean, var, scale, eps, row, rows, CENTERED, WIDTH, BLOCK
        )

        zero = tl.zeros(row.shape, tl.float32)
        common_m, common_v, through_rho = zero, zero, zero
        for begin in range(0, WIDTH, BLOCK):
            column, real, at, inside = locate(row, rows, begin, WIDTH, BLOCK)
            gm, gv = load(grad_out_mean + at, inside), load(grad_out_var + at, inside)
            m_hat = tl.where(inside, (load(mean + at, inside) - center - shift) * rho, 0.0)
            v_hat = load(var + at, inside) * v_gain + v_floor
            gamma, grad_m_hat, grad_v_hat = through_affine(gm, gv, m_hat, weight, weight_var, column, real)
            through_rho += row_mean(grad_m_hat * m_hat + 2.0 * grad_v_hat * v_hat, WIDTH)
            if CENTERED:
                common_m += row_mean(grad_m_hat, WIDTH)
                common_v += row_mean(grad_v_hat, WIDTH)
        common_v = k[2] * common_v - 0.5 * k[0] * through_rho

        for begin in range(0, WIDTH, BLOCK):
            column, real, at, inside = locate(row, rows, begin, WIDTH, BLOCK)
            gm, gv = load(grad_out_mean + at, inside), load(grad_out_var + at, inside)
            m_hat = tl.where(inside, (load(mean + at, inside) - center - shift) * rho, 0.0)
            unscaled = load(var + at, inside)
            v_hat = unscaled * v_gain + v_floor
            gamma, grad_m_hat, grad_v_hat = through_affine(gm, gv, m_hat, weight, weight_var, column, real)
            grad_v = (grad_v_hat * k[1] + common_v) * (rho * rho)
            tl.store(grad_mean + at, (grad_m_hat - common_m - m_hat * through_rho) * rho, mask=inside)
            tl.store(grad_var + at, grad_v * scale, mask=inside)

            d_gamma += gm * m_hat + 2.0 * gv * gamma * v_hat
            d_beta += gm
            d_gamma_var += gv * (v_hat + m_hat * m_hat)
            d_beta_var += gv
            d_scale += tl.where(inside, grad_v * unscaled, 0.0)
            if WIDTH > BLOCK:
                flush(weight_sums, tl.program_id(0), d_gamma, begin, WIDTH, BLOCK)
                flush(bias_sums, tl.program_id(0), d_beta, begin, WIDTH, BLOCK)
                flush(weight_var_sums, tl.program_id(0), d_gamma_var, begin, WIDTH, BLOCK)
                flush(bias_var_sums, tl.program_id(0), d_beta_var, begin, WIDTH, BLOCK)
                d_gamma, d_beta, d_gamma_var, d_beta_var = nothing, nothing, nothing, nothing

    if WIDTH <= BLOCK:
        flush(weight_sums, tl.program_id(0), d_gamma, 0, WIDTH, BLOCK)
        flush(bias_sums, tl.program_id(0), d_beta, 0, WIDTH, BLOCK)
        flush(weight_var_sums, tl.program_id(0), d_gamma_var, 0, WIDTH, BLOCK)
        flush(bias_var_sums, tl.program_id(0), d_beta_var, 0, WIDTH, BLOCK)
    if scale_sums is not None:
        tl.store(scale_sums + tl.program_id(0), tl.sum(d_scale))

"""z = μ + σ·noise, with the KL and the diagnostics, as in csrc/cpu/moments/reparam.h.

A program takes one block of columns. A width that is no multiple of four runs Philox four times as often.
"""

import triton
import triton.language as tl
from torch import Tensor

from uqkernels.backends.buffers import ReparamSums, ceil_div, rows_and_width
from uqkernels.backends.interface.moments import Diagnosed, Pair, Reparam, ReparamGrads
from uqkernels.backends.triton.formulas import LOG2E
from uqkernels.backends.triton.launch import launch, resident_programs
from uqkernels.backends.triton.moments.noise import normals
from uqkernels.backends.triton.tiles import TILE, Values, flush, load, locate, tile_rows, tiling

SHAPE = TILE, 256  # the widest block, and elements per warp


def reparam_forward(a: Reparam, learned: Pair, z: Tensor, kl: Tensor, sums: Diagnosed) -> None:
    rows, width = rows_and_width(a.mean)
    tile = tiling(width, *SHAPE)
    spans, groups = ceil_div(a.mean.shape[1], tile["BLOCK"]), ceil_div(rows, tile["ROWS"])
    if sums:
        groups = min(groups, ceil_div(resident_programs(z.device, tile["num_warps"]), max(spans, 1)))
    partial = ReparamSums(kl, sums, spans, groups)
    arguments = a, *learned, z, partial.along, partial.down, a.strides(learned), a.prior(), rows
    launch(reparam_fwd_kernel, groups * spans, z.device, *arguments, **tile)
    partial.add_up()


def reparam_backward(a: Reparam, learned: Pair, grads: ReparamGrads) -> None:
    rows, width = rows_and_width(a.mean)
    tile = tiling(width, *SHAPE)
    programs = ceil_div(rows, tile["ROWS"]) * ceil_div(width, tile["BLOCK"])
    arguments = a, *learned, grads, a.strides(learned), a.prior(), rows
    launch(reparam_bwd_kernel, programs, a.mean.device, *arguments, **tile)


@triton.jit
def prior_at(
    fixed: Values,
    mean: tl.tensor,
    log_var: tl.tensor,
    strides: Values,
    row: tl.tensor,
    column: tl.tensor,
    inside: tl.tensor,
) -> Values:
    """The prior's mean, log variance and precision: a tile of a learned one, or else the fixed one."""
    if mean is None:
        prior = fixed
    else:
        l = load(log_var + row * strides[3] + column, inside)
        prior = load(mean + row * strides[2] + column, inside), l, tl.exp2(l * -LOG2E)
    return prior


@triton.jit
def local_posterior(a: Reparam, prior: Values, mu: tl.tensor, log_var: tl.tensor) -> Values:
    """σ, the KL, and its derivatives in μ, in log_var and in the prior's log variance."""
    prior_mean, prior_log_var, precision = prior
    log_var = tl.where(log_var < a.low, a.low, tl.where(log_var > a.high, a.high, log_var))
    sigma = tl.exp2(log_var * (0.5 * LOG2E))
    l, d = log_var - prior_log_var, mu - prior_mean
    series = l * l * (1 / 2 + l * (1 / 6 + l * (1 / 24 + l * (1 / 120 + l * (1 / 720 + l * (1 / 5040))))))
    expm1 = sigma * precision * sigma - 1.0
    small = tl.abs(l) < 0.5
    distance, by_log_var = d * precision * d, 0.5 * tl.where(small, series + l, expm1)
    kl = 0.5 * (distance + tl.where(small, series, expm1 - l))
    return sigma, kl, d * precision, by_log_var, -0.5 * distance - by_log_var


@triton.jit
def diagnose(x: tl.tensor, inside: tl.tensor, row_sums: tl.tensor, wanted: tl.tensor) -> tl.tensor:
    """Store a tile's sums along its rows, and return it with zeros outside."""
    x = tl.where(inside, x, 0.0)
    tl.store(row_sums, tl.sum(x, 1, keep_dims=True), mask=wanted)
    return x


@triton.jit(do_not_specialize=["rows"])
def reparam_fwd_kernel(
    a: Reparam,
    prior_mean: tl.tensor,
    prior_log_var: tl.tensor,
    z: tl.tensor,
    row_sums: tl.tensor,
    column_sums: tl.tensor,
    strides: Values,
    prior: Values,
    rows: tl.tensor,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    SPANS: tl.constexpr = (WIDTH + BLOCK - 1) // BLOCK
    KINDS: tl.constexpr = 1 if column_sums is None else 4
    group, span = tl.program_id(0) // SPANS, tl.program_id(0) % SPANS
    nothing = tl.zeros((ROWS, BLOCK), tl.float32)
    kls, variances, energies, occupancies = nothing, nothing, nothing, nothing

    for tile in range(group, tl.cdiv(rows, ROWS), tl.num_programs(0) // SPANS):
        row = tile_rows(tile, ROWS)
        column, _real, at, inside = locate(row, rows, span * BLOCK, WIDTH, BLOCK)
        mu = load(a.mean + row * strides[0] + column, inside)
        l = load(a.log_var + row * strides[1] + column, inside)
        own_prior = prior_at(prior, prior_mean, prior_log_var, strides, row, column, inside)
        sigma, kl, _by_mean, _by_log_var, _by_prior = local_posterior(a, own_prior, mu, l)
        if a.seed is not None:
            for sample in range(a.samples):
                noise = normals(tl.load(a.seed), 0, sample, row * WIDTH + span * BLOCK, WIDTH % 4 == 0, BLOCK)
                tl.store(z + tl.cast(sample, tl.int64) * rows * WIDTH + at, mu + sigma * noise, mask=inside)

        totals = row_sums + (row * SPANS + span) * KINDS
        kls += diagnose(kl, inside, totals, row < rows)
        if column_sums is not None:
            in_band = tl.where((mu >= a.band_low) & (mu <= a.band_high), 1.0, 0.0)
            variances += diagnose(sigma * sigma, inside, totals + 1, row < rows)
            energies += diagnose(mu * mu, inside, totals + 2, row < rows)
            occupancies += diagnose(in_band, inside, totals + 3, row < rows)

    flush(column_sums, 4 * group, kls, span * BLOCK, WIDTH, BLOCK)
    flush(column_sums, 4 * group + 1, variances, span * BLOCK, WIDTH, BLOCK)
    flush(column_sums, 4 * group + 2, energies, span * BLOCK, WIDTH, BLOCK)
    flush(column_sums, 4 * group + 3, occupancies, span * BLOCK, WIDTH, BLOCK)


@triton.jit(do_not_specialize=["rows"])
def reparam_bwd_kernel(
    a: Reparam,
    prior_mean: tl.tensor,
    prior_log_var: tl.tensor,
    grads: ReparamGrads,
    strides: Values,
    prior: Values,
    rows: tl.tensor,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    SPANS: tl.constexpr = (WIDTH + BLOCK - 1) // BLOCK
    row, begin = tile_rows(tl.program_id(0) // SPANS, ROWS), tl.program_id(0) % SPANS * BLOCK
    column, _real, at, inside = locate(row, rows, begin, WIDTH, BLOCK)
    mu = load(a.mean + row * strides[0] + column, inside)
    l = load(a.log_var + row * strides[1] + column, inside)
    g_kl = load(grads.kl + row, row < rows)

    plain, noisy = tl.zeros((ROWS, BLOCK), tl.float32), tl.zeros((ROWS, BLOCK), tl.float32)
    if a.seed is not None:
        for sample in range(a.samples):
            g = load(grads.z + tl.cast(sample, tl.int64) * rows * WIDTH + at, inside)
            plain += g
            noisy += g * normals(tl.load(a.seed), 0, sample, row * WIDTH + begin, WIDTH % 4 == 0, BLOCK)

    own_prior = prior_at(prior, prior_mean, prior_log_var, strides, row, column, inside)
    sigma, _kl, by_mean, by_log_var, by_prior_log_var = local_posterior(a, own_prior, mu, l)
    # The prior's gradients go first, which frees their registers. Last, they made the kernel spill.
    if grads.prior_mean is not None:
        tl.store(grads.prior_mean + at, -g_kl * by_mean, mask=inside)
    if grads.prior_log_var is not None:
        tl.store(grads.prior_log_var + at, g_kl * by_prior_log_var, mask=inside)
    tl.store(grads.mean + at, plain + g_kl * by_mean, mask=inside)
    grad_l = tl.where((l < a.low) | (l > a.high), 0.0, 0.5 * sigma * noisy + g_kl * by_log_var)
    tl.store(grads.log_var + at, grad_l, mask=inside)

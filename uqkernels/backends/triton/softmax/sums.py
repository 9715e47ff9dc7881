"""Sums over the draws of a softmax, as in csrc/cpu/softmax/sums.h.

One kernel finds the normalizer of each draw of each row. In a second, a program keeps the sums of one block
of classes in registers while all the draws pass.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from uqkernels.backends.buffers import ceil_div
from uqkernels.backends.interface.softmax import SoftmaxSums
from uqkernels.backends.triton.launch import launch
from uqkernels.backends.triton.softmax.terms import MASKED, divergence
from uqkernels.backends.triton.tiles import TILE, load

WARPS = 8  # With four, the sums of a thread spill on some cards.


def softmax_sums(a: SoftmaxSums, probs: Tensor, squares: Tensor, totals: Tensor) -> None:
    (rows, classes), samples, blocks = probs.shape, len(a.draws), ceil_div(probs.shape[1], TILE)
    # One more draw has no noise. Measured from its normalizer, any other such draw has a gap of exactly 0.
    normalizers, parts = probs.new_empty(rows, samples + 1), probs.new_empty(rows, blocks, 2)
    sizes = *a.draws.stride()[:2], samples, classes, TILE
    launch(softmax_normalizers_kernel, normalizers.numel(), probs.device, a, normalizers, *sizes)
    arguments = a, normalizers, probs, squares, parts, *sizes
    launch(softmax_sums_kernel, rows * blocks, probs.device, *arguments, num_warps=WARPS)
    torch.sum(parts, 1, out=totals)


@triton.jit
def noise_scale(a: SoftmaxSums, at: tl.tensor, inside: tl.tensor) -> tl.tensor:
    sd = tl.full(at.shape, 1.0, tl.float32) * a.scale
    if a.sd is not None:
        sd *= load(a.sd + at, inside)
    return sd


@triton.jit
def deviation(draw: tl.tensor, inside: tl.tensor, log_q: tl.tensor, sd: tl.tensor) -> tl.tensor:
    d = load(draw, inside) * sd
    return tl.where((log_q <= MASKED) | ~inside, 0.0, tl.where(d < -1e30, -1e30, d))


@triton.jit(do_not_specialize=["samples"])
def softmax_normalizers_kernel(
    a: SoftmaxSums,
    normalizers: tl.tensor,
    sample_stride: tl.tensor,
    row_stride: tl.tensor,
    samples: tl.tensor,
    classes: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    job = tl.program_id(0).to(tl.int64)
    row, s = job // (samples + 1), job % (samples + 1)
    tops, sums = tl.full((BLOCK,), -1e30, tl.float32), tl.zeros((BLOCK,), tl.float32)
    for begin in range(0, classes, BLOCK):
        column = begin + tl.arange(0, BLOCK)
        at, inside = row * classes + column, column < classes
        log_q = tl.load(a.log_q + at, inside, MASKED)
        draw = a.draws + s * sample_stride + row * row_stride + column
        x = log_q + deviation(draw, inside & (s < samples), log_q, noise_scale(a, at, inside))
        higher = tl.where(x > tops, x, tops)
        tops, sums = higher, sums * tl.exp(tops - higher) + tl.exp(x - higher)
    top = tl.max(tops)
    tl.store(normalizers + job, top + tl.log(tl.sum(sums * tl.exp(tops - top))))


@triton.jit(do_not_specialize=["samples"])
def softmax_sums_kernel(
    a: SoftmaxSums,
    normalizers: tl.tensor,
    probs: tl.tensor,
    squares: tl.tensor,
    parts: tl.tensor,
    sample_stride: tl.tensor,
    row_stride: tl.tensor,
    samples: tl.tensor,
    classes: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    job, blocks = tl.program_id(0).to(tl.int64), tl.cdiv(classes, BLOCK)
    row, column = job // blocks, job % blocks * BLOCK + tl.arange(0, BLOCK)
    at, inside, own = row * classes + column, column < classes, normalizers + row * (samples + 1)
    log_q, sd = tl.load(a.log_q + at, inside, MASKED), noise_scale(a, at, inside)
    q, ps, changes = tl.exp(log_q), tl.zeros((BLOCK,), tl.float32), tl.zeros((BLOCK,), tl.float32)
    terms, entropy = tl.zeros((BLOCK,), tl.float32), tl.zeros((BLOCK,), tl.float32)
    for s in range(samples):
        draw = a.draws + tl.cast(s, tl.int64) * sample_stride + row * row_stride + column
        gap = deviation(draw, inside, log_q, sd) - (tl.load(own + s) - tl.load(own + samples))
        log_p = tl.where(log_q + gap > 0.0, 0.0, log_q + gap)
        p = tl.where(inside, tl.exp(log_p), 0.0)
        term, change = divergence(p, q, gap)
        terms += term
        entropy -= p * log_p
        ps, changes = ps + p, changes + change * change
    tl.store(probs + at, ps, mask=inside)
    tl.store(squares + at, changes, mask=inside)
    tl.store(parts + 2 * job, tl.sum(terms))
    tl.store(parts + 2 * job + 1, tl.sum(entropy))

"""The statistics of a softmax over a few Gaussian logits, in one launch.

A program factors one row's covariance in registers. One sweep over the draws finds the mean probabilities,
and a second compares each draw with them. For two classes, a program holds all nodes of a few rows.
"""

import triton
import triton.language as tl
from torch import Tensor

from uqkernels.backends.buffers import ceil_div
from uqkernels.backends.interface.softmax import GaussianLogits
from uqkernels.backends.reference.softmax import draws, factors
from uqkernels.backends.triton.launch import launch
from uqkernels.backends.triton.softmax.terms import (
    LEAST_PROB,
    MASKED,
    at_least,
    class_block,
    divergence,
    log_one_plus,
)
from uqkernels.backends.triton.tiles import PRECISION, TILE, Values, load

NODES, REACH, KNEE = tl.constexpr(draws.NODES), tl.constexpr(draws.REACH), tl.constexpr(draws.KNEE)
NARROW_VARIANCE, JITTERS = tl.constexpr(draws.NARROW_VARIANCE), tl.constexpr(factors.JITTERS)
DRAWS = tl.constexpr(64)  # in one tile


def softmax_statistics(a: GaussianLogits, by_class: Tensor, by_row: Tensor) -> None:
    rows, classes = a.mean.shape
    counts = [0 if x is None else x.shape[1] for x in (a.normals, a.few_normals)]
    constants = classes, class_block(classes), a.cov.dim() == 2, PRECISION
    if rows:
        launch(softmax_statistics_kernel, rows, a.mean.device, a, by_class, by_row, rows, *counts, *constants)


def sigmoid_statistics(a: GaussianLogits, by_class: Tensor, by_row: Tensor) -> None:
    (rows, classes), step = a.mean.shape, TILE // draws.NODES
    arguments = a, by_class, by_row, rows, classes, a.cov.dim() == 2, step
    if rows:
        launch(sigmoid_statistics_kernel, ceil_div(rows, step), a.mean.device, *arguments)


@triton.jit
def cholesky(cov: tl.tensor, CLASSES: tl.constexpr, BLOCK: tl.constexpr) -> tl.tensor:
    """In float64, with the least jitter that lets it factor. It is NaN if any element is not finite."""
    c = tl.arange(0, BLOCK)
    largest, root = tl.max(tl.abs(cov)), tl.zeros_like(cov)
    attempt, is_open = 0, largest > 0.0
    while is_open:
        share = tl.full((), 2.0 * CLASSES, tl.float64)
        for n in tl.static_range(5):
            share = tl.where(attempt == n, JITTERS[n], share)
        rest = cov + tl.where(c[:, None] == c[None, :], share * largest, 0.0)
        least = largest
        for k in range(CLASSES):
            column = tl.sum(tl.where(c[None, :] == k, rest, 0.0), 1)
            pivot = tl.sum(tl.where(c == k, column, 0.0))
            least = tl.where(pivot < least, pivot, least)
            column = tl.where(c >= k, column, 0.0) * tl.where(pivot > 0.0, 1.0 / tl.sqrt(pivot), 0.0)
            root = tl.where(c[None, :] == k, column[:, None], root)
            rest -= column[:, None] * column[None, :]
        attempt += 1
        is_open = (least <= 0.0) & (attempt < 6)
    return root + tl.sum(0.0 * cov)


@triton.jit
def drawn_softmax(
    logits: tl.tensor, root: tl.tensor, normals: tl.tensor, inside: tl.tensor, PRECISION: tl.constexpr
) -> Values:
    """p and log p, [classes, draws]."""
    x = logits[:, None] + tl.dot(root, load(normals, inside[:, None]), input_precision=PRECISION)
    x = at_least(x - tl.max(x, 0, keep_dims=True), MASKED)
    odds = tl.exp(x)
    total = tl.sum(odds, 0, keep_dims=True)
    return odds / total, x - tl.log(total)


@triton.jit(do_not_specialize=["rows"])
def softmax_statistics_kernel(
    a: GaussianLogits,
    by_class: tl.tensor,
    by_row: tl.tensor,
    rows: tl.tensor,
    count: tl.tensor,
    few_count: tl.tensor,
    CLASSES: tl.constexpr,
    BLOCK: tl.constexpr,
    IS_DIAGONAL: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    row, c = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    i, j, at, inside = c[:, None], c[None, :], row * CLASSES + c, c < CLASSES
    logits = tl.load(a.mean + at, inside, -float("inf"))
    is_live = logits != -float("inf")
    logits = (logits - tl.max(logits)) / a.temperature
    if IS_DIAGONAL:
        root = tl.where(i == j, tl.sqrt(load(a.cov + at, is_live))[:, None], 0.0)
    else:
        lower = (row * CLASSES + tl.maximum(i, j)) * CLASSES + tl.minimum(i, j)
        cov = load(a.cov + lower, is_live[:, None] & is_live[None, :])
        root = cholesky(cov.to(tl.float64), CLASSES, BLOCK).to(tl.float32)
    q = tl.exp(logits)
    centre = tl.sum(q[:, None] * root, 0, keep_dims=True) / tl.sum(q)
    root = tl.where(is_live[:, None], (root - centre) / a.temperature, 0.0)
    variances = tl.sum(root * root, 1)
    normals = a.normals
    if a.few_normals is not None:  # noqa: SIM102 (the first test is made by the compiler)
        if tl.max(variances) <= NARROW_VARIANCE:
            normals, count = a.few_normals, few_count
    first_tile = normals + i * count + tl.arange(0, DRAWS)[None, :]

    sums, entropies = tl.zeros((BLOCK, DRAWS), tl.float32), tl.zeros((BLOCK, DRAWS), tl.float32)
    for first in range(0, count, DRAWS):
        p, log_p = drawn_softmax(logits, root, first_tile + first, inside, PRECISION)
        sums, entropies = sums + p, entropies - p * log_p
    probs, expected_entropy = tl.sum(sums, 1) / count, tl.sum(entropies) / count
    log_probs = tl.log(at_least(probs, LEAST_PROB))

    squares, terms = tl.zeros((BLOCK, DRAWS), tl.float32), tl.zeros((BLOCK, DRAWS), tl.float32)
    for first in range(0, count, DRAWS):
        p, log_p = drawn_softmax(logits, root, first_tile + first, inside, PRECISION)
        term, change = divergence(p, probs[:, None], log_p - log_probs[:, None])
        squares, terms = squares + change * change, terms + tl.where(probs[:, None] == 0.0, 0.0, term)
    is_certain = tl.sum(variances) == 0.0
    stride = rows.to(tl.int64)
    tl.store(by_class + at, probs, inside)
    tl.store(by_class + stride * CLASSES + at, tl.where(is_certain, 0.0, tl.sum(squares, 1) / count), inside)
    tl.store(by_row + row, -tl.sum(probs * log_probs))
    tl.store(by_row + stride + row, expected_entropy)
    tl.store(by_row + 2 * stride + row, tl.where(is_certain, 0.0, at_least(tl.sum(terms) / count, 0.0)))


@triton.jit
def inverse_sinh(x: tl.tensor) -> tl.tensor:
    size = tl.log(tl.abs(x) + tl.sqrt(x * x + 1.0))
    return tl.where(x < 0.0, -size, size)


@triton.jit
def average(x: tl.tensor, weights: tl.tensor) -> tl.tensor:
    return tl.sum(x * weights, 1, keep_dims=True)


@triton.jit(do_not_specialize=["rows"])
def sigmoid_statistics_kernel(
    a: GaussianLogits,
    by_class: tl.tensor,
    by_row: tl.tensor,
    rows: tl.tensor,
    CLASSES: tl.constexpr,
    IS_DIAGONAL: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """As csrc/cpu/softmax/quadrature.h."""
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    inside = row < rows
    if CLASSES == 1:
        logit, var = load(a.mean + row, inside), load(a.cov + row, inside)
    else:
        logit = load(a.mean + 2 * row + 1, inside) - load(a.mean + 2 * row, inside)
        if IS_DIAGONAL:
            var = load(a.cov + 2 * row, inside) + load(a.cov + 2 * row + 1, inside)
        else:
            cov = a.cov + 4 * row
            var = at_least(load(cov, inside) + load(cov + 3, inside) - 2.0 * load(cov + 1, inside), 0.0)
    mean = -tl.abs(logit) / a.temperature
    sd = tl.sqrt(tl.where(mean > -float("inf"), var, 0.0)) / a.temperature

    width = at_least(sd, 1.0)
    centre = at_least(mean, -2.0 * REACH * width)
    low, high = inverse_sinh((centre - REACH * width) / KNEE), inverse_sinh((centre + REACH * width) / KNEE)
    rising = tl.exp(low + (high - low) * (tl.arange(0, NODES)[None, :] / (NODES - 1.0)))
    z = (0.5 * KNEE * (rising - 1.0 / rising) - centre) / width
    weights = (rising + 1.0 / rising) * tl.exp(-0.5 * z * z)
    weights /= tl.sum(weights, 1, keep_dims=True)

    x = at_least(mean + sd * z, MASKED)
    odds = tl.exp(-tl.abs(x))
    larger, log_total = 1.0 / (1.0 + odds), log_one_plus(odds)
    p_yes, p_no = tl.where(x < 0.0, odds * larger, larger), tl.where(x < 0.0, larger, odds * larger)
    log_p_yes, log_p_no = tl.where(x < 0.0, x, 0.0) - log_total, tl.where(x < 0.0, 0.0, -x) - log_total
    yes = average(p_yes, weights)
    no, log_yes, log_no = 1.0 - yes, tl.log(at_least(yes, LEAST_PROB)), log_one_plus(-yes)
    of_yes, change = divergence(p_yes, yes, log_p_yes - log_yes)
    of_no, _ = divergence(p_no, no, log_p_no - log_no)
    is_certain = (sd == 0.0) & (mean == mean)
    variance = tl.where(is_certain, 0.0, average(change * change, weights))
    information = tl.where(is_certain, 0.0, at_least(average(of_yes + of_no, weights), 0.0))

    stride, side = rows.to(tl.int64), tl.arange(0, 2)[None, :]
    tl.store(by_class + 2 * row + side, tl.where((logit > 0.0) == (side == 0), yes, no), inside)
    tl.store(by_class + 2 * (stride + row) + side, tl.broadcast_to(variance, (ROWS, 2)), inside)
    tl.store(by_row + row, -yes * log_yes - no * log_no, inside)
    tl.store(by_row + stride + row, -average(p_yes * log_p_yes + p_no * log_p_no, weights), inside)
    tl.store(by_row + 2 * stride + row, information, inside)

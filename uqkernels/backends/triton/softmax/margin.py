"""The steps of "margin" before and after its backward passes, as in csrc/cpu/softmax/margin.h.

A program takes one row, and holds its directions as a tile [DIRECTIONS, classes] in float64.
"""

import triton
import triton.language as tl
from torch import Tensor

from uqkernels.backends.interface.softmax import FEW_DIRECTIONS, MarginCovariance, MarginDirections
from uqkernels.backends.reference.softmax import directions, template
from uqkernels.backends.triton.launch import launch
from uqkernels.backends.triton.softmax.terms import MASKED, at_least, class_block
from uqkernels.backends.triton.tiles import PRECISION, Values, load

DIRECTIONS, FEATURES = tl.constexpr(FEW_DIRECTIONS), tl.constexpr(64)  # in one tile
RIDGE, LEAST_SLOPE = tl.constexpr(directions.RIDGE), tl.constexpr(directions.LEAST_SLOPE)
LEAST_REMAINDER, LEAST_BULK = tl.constexpr(directions.LEAST_REMAINDER), tl.constexpr(template.LEAST_BULK)


def margin_directions(a: MarginDirections, cotangents: Tensor) -> None:
    if rows := len(a.logits):
        arguments = *_operands(a, a.passes), cotangents, rows
        launch(margin_directions_kernel, rows, a.logits.device, *arguments)


def margin_covariance(a: MarginCovariance, var: Tensor, cov: Tensor) -> None:
    lines = a.bulk_offset, a.bulk_slope, a.shift_offset, a.shift_slope
    is_head_diagonal = a.head is not None and a.head.dim() == 2
    if rows := len(a.logits):
        arguments = *_operands(a, a.table.shape[1]), a.table, a.head, *lines, var, cov, is_head_diagonal
        launch(margin_covariance_kernel, rows, a.logits.device, *arguments)


def _operands(a: MarginDirections | MarginCovariance, passes: int) -> tuple:
    classes, features = a.weight.shape
    last = a.ranked + (0 if a.draws is None else len(a.draws))
    weight = a.weight if features else None
    return (
        a.logits,
        a.slopes,
        weight,
        a.draws,
        features,
        a.ranked,
        last,
        passes,
        classes,
        class_block(classes),
        PRECISION,
    )


@triton.jit
def row_of(tile: tl.tensor, k: tl.tensor) -> tl.tensor:
    return tl.sum(tl.where(tl.arange(0, DIRECTIONS)[:, None] == k, tile, 0.0), 0)


@triton.jit
def with_row(tile: tl.tensor, k: tl.tensor, row: tl.tensor) -> tl.tensor:
    return tl.where(tl.arange(0, DIRECTIONS)[:, None] == k, row[None, :], tile)


@triton.jit
def element(vector: tl.tensor, k: tl.tensor) -> tl.tensor:
    return tl.sum(tl.where(tl.arange(0, DIRECTIONS) == k, vector, 0.0))


@triton.jit
def class_gram(
    weight: tl.tensor,
    features: tl.tensor,
    CLASSES: tl.constexpr,
    BLOCK: tl.constexpr,
    PRECISION: tl.constexpr,
) -> tl.tensor:
    """WWᵀ + ρI."""
    c = tl.arange(0, BLOCK)
    gram = tl.zeros((BLOCK, BLOCK), tl.float32)
    if weight is not None:
        for first in range(0, features, FEATURES):
            f = first + tl.arange(0, FEATURES)[None, :]
            tile = load(weight + c[:, None] * features + f, (c[:, None] < CLASSES) & (f < features))
            gram = tl.dot(tile, tl.trans(tile), gram, input_precision=PRECISION)
    is_diagonal = c[:, None] == c[None, :]
    trace = tl.sum(tl.where(is_diagonal, gram, 0.0))
    return gram.to(tl.float64) + tl.where(
        is_diagonal, tl.where(trace > 0.0, RIDGE * trace / CLASSES, 1.0), 0.0
    )


@triton.jit
def take_largest(x: tl.tensor, BLOCK: tl.constexpr) -> Values:
    """The largest element, a mask of its first place, and `x` with −inf there."""
    c, value = tl.arange(0, BLOCK), tl.max(x)
    is_first = c == tl.min(tl.where(x == value, c, BLOCK))
    return value, is_first, tl.where(is_first, -float("inf"), x)


@triton.jit
def ranked_directions(logits: tl.tensor, ranked: tl.tensor, BLOCK: tl.constexpr) -> tl.tensor:
    _, is_top, others = take_largest(logits, BLOCK)
    second, _is_second, rest = take_largest(others, BLOCK)
    odds = tl.exp(others - second).to(tl.float64)
    total = tl.sum(odds)
    margin = tl.where(is_top, 1.0, tl.where(total > 0.0, -odds / total, 0.0))
    found = with_row(tl.zeros((DIRECTIONS, BLOCK), tl.float64), 0, margin)
    for k in range(1, ranked):
        value, is_next, rest = take_largest(rest, BLOCK)
        found = with_row(
            found, k, tl.where(value > MASKED, is_top.to(tl.float64) - is_next.to(tl.float64), 0.0)
        )
    return found


@triton.jit
def all_directions(
    contrasts: tl.tensor,
    logits: tl.tensor,
    slopes: tl.tensor,
    gram: tl.tensor,
    draws: tl.tensor,
    ranked: tl.tensor,
    last: tl.tensor,
    CLASSES: tl.constexpr,
    BLOCK: tl.constexpr,
) -> Values:
    """The vectors, their images, and which classes are live. Row `last` is the shift."""
    k, c = tl.arange(0, DIRECTIONS)[:, None], tl.arange(0, BLOCK)[None, :]
    sizes = tl.where(logits > MASKED, tl.abs(slopes), 0.0)
    is_live = sizes > LEAST_SLOPE * tl.max(sizes)
    shift = is_live.to(tl.float64) / at_least(tl.sum(is_live.to(tl.float64)), 1.0)
    vectors = with_row(tl.where(k < ranked, contrasts * slopes[None, :], 0.0), last, shift)
    is_random = (k >= ranked) & (k < last)
    if draws is not None:
        z = load(draws + (k - ranked) * CLASSES + c, is_random & (c < CLASSES)).to(tl.float64) * CLASSES**-0.5
        vectors += tl.where(is_live[None, :], z - tl.sum(z * shift[None, :], 1, keep_dims=True), 0.0)
    images = tl.zeros_like(vectors)
    for n in range(last + 1):
        images = with_row(images, n, tl.sum(gram * row_of(vectors, n)[None, :], 1))
    if draws is not None:  # Each random direction loses its part along the centred margin.
        total = tl.sum(row_of(vectors, 0))
        margin = (row_of(vectors, 0) - total * shift)[None, :]
        image = (row_of(images, 0) - total * row_of(images, last))[None, :]
        size, before = tl.sum(margin * image), tl.sum(vectors * images, 1, keep_dims=True)
        part = tl.where(is_random, tl.sum(vectors * image, 1, keep_dims=True), 0.0)
        part *= tl.where(size > 0.0, 1.0 / size, 0.0)
        vectors, images = vectors - part * margin, images - part * image
        is_kept = ~is_random | (tl.sum(vectors * images, 1, keep_dims=True) > LEAST_REMAINDER * before)
        vectors, images = tl.where(is_kept, vectors, 0.0), tl.where(is_kept, images, 0.0)
    return vectors, images, is_live


@triton.jit
def logits_and_slopes(
    logits: tl.tensor, slopes: tl.tensor, CLASSES: tl.constexpr, BLOCK: tl.constexpr
) -> Values:
    c = tl.arange(0, BLOCK)
    at = tl.program_id(0).to(tl.int64) * CLASSES + c
    own_slopes = tl.full((BLOCK,), 1.0, tl.float64)
    if slopes is not None:
        own_slopes = load(slopes + at, c < CLASSES).to(tl.float64)
    return tl.load(logits + at, c < CLASSES, -float("inf")), own_slopes


@triton.jit(do_not_specialize=["ranked", "last", "passes", "rows"])
def margin_directions_kernel(
    all_logits: tl.tensor,
    all_slopes: tl.tensor,
    weight: tl.tensor,
    draws: tl.tensor,
    features: tl.tensor,
    ranked: tl.tensor,
    last: tl.tensor,
    passes: tl.tensor,
    CLASSES: tl.constexpr,
    BLOCK: tl.constexpr,
    PRECISION: tl.constexpr,
    cotangents: tl.tensor,
    rows: tl.tensor,
) -> None:
    k, c = tl.arange(0, DIRECTIONS)[:, None], tl.arange(0, BLOCK)[None, :]
    logits, slopes = logits_and_slopes(all_logits, all_slopes, CLASSES, BLOCK)
    found = ranked_directions(logits, ranked, BLOCK)
    if passes > ranked:
        gram = class_gram(weight, features, CLASSES, BLOCK, PRECISION)
        vectors, _, is_live = all_directions(found, logits, slopes, gram, draws, ranked, last, CLASSES, BLOCK)
        found = tl.where(k < ranked, found, tl.where(is_live[None, :], vectors / slopes[None, :], 0.0))
    at = (k.to(tl.int64) * rows + tl.program_id(0)) * CLASSES + c
    tl.store(cotangents + at, found.to(tl.float32), (k < passes) & (c < CLASSES))


@triton.jit
def on_line(margin: tl.tensor, offset: tl.tensor, slope: tl.tensor) -> tl.tensor:
    return tl.where(margin != 0.0, tl.exp(offset + slope * tl.log(margin)), 0.0)


@triton.jit
def whitened(vectors: tl.tensor, images: tl.tensor, table: tl.tensor, count: tl.tensor) -> Values:
    """The images of the directions after Gram-Schmidt under the template, and the table for those."""
    k = tl.arange(0, DIRECTIONS)
    before = tl.sum(vectors * images, 1)
    for n in range(count):
        vector, image = row_of(vectors, n)[None, :], row_of(images, n)[None, :]
        norm = tl.sum(vector * image)
        scale = tl.where(norm > LEAST_REMAINDER * element(before, n), 1.0 / tl.sqrt(norm), 0.0)
        # Each direction becomes `keep` times itself, less `part` times direction n.
        keep = tl.where(k == n, scale, 1.0)
        part = tl.where(k > n, tl.sum(vectors * image, 1) * scale * scale, 0.0)
        vectors = keep[:, None] * vectors - part[:, None] * vector
        images = keep[:, None] * images - part[:, None] * image
        table = keep[:, None] * table - part[:, None] * row_of(table, n)[None, :]
        column = tl.sum(tl.where(k[None, :] == n, table, 0.0), 1)
        table = keep[None, :] * table - part[None, :] * column[:, None]
    return images, table


@triton.jit(do_not_specialize=["ranked", "last", "passes"])
def margin_covariance_kernel(
    all_logits: tl.tensor,
    all_slopes: tl.tensor,
    weight: tl.tensor,
    draws: tl.tensor,
    features: tl.tensor,
    ranked: tl.tensor,
    last: tl.tensor,
    passes: tl.tensor,
    CLASSES: tl.constexpr,
    BLOCK: tl.constexpr,
    PRECISION: tl.constexpr,
    tables: tl.tensor,
    heads: tl.tensor,
    bulk_offset: tl.tensor,
    bulk_slope: tl.tensor,
    shift_offset: tl.tensor,
    shift_slope: tl.tensor,
    var: tl.tensor,
    covs: tl.tensor,
    IS_HEAD_DIAGONAL: tl.constexpr,
) -> None:
    row, k, c = tl.program_id(0).to(tl.int64), tl.arange(0, DIRECTIONS), tl.arange(0, BLOCK)
    at, inside = (
        (row * CLASSES + c[:, None]) * CLASSES + c[None, :],
        (c[:, None] < CLASSES) & (c[None, :] < CLASSES),
    )
    on_diagonal, is_own = c[:, None] == c[None, :], k[:, None] == k[None, :]
    logits, slopes = logits_and_slopes(all_logits, all_slopes, CLASSES, BLOCK)
    gram = class_gram(weight, features, CLASSES, BLOCK, PRECISION)
    contrasts = ranked_directions(logits, ranked, BLOCK)
    vectors, images, _ = all_directions(contrasts, logits, slopes, gram, draws, ranked, last, CLASSES, BLOCK)

    head = tl.zeros((BLOCK, BLOCK), tl.float32)
    if IS_HEAD_DIAGONAL:
        head = tl.where(on_diagonal, load(heads + row * CLASSES + c, c < CLASSES)[:, None], 0.0)
    elif heads is not None:
        head = load(heads + at, inside)
    is_measured = (k[:, None] < passes) & (k[None, :] < passes)
    table = load(tables + (row * passes + k[:, None]) * passes + k[None, :], is_measured).to(tl.float64)
    for n in range(passes):
        of_head = tl.sum(vectors * tl.sum(head * row_of(vectors, n)[None, :], 1)[None, :], 1)
        table -= tl.where(is_measured & (k[:, None] == n), of_head[None, :], 0.0)
    table = tl.where(is_own, at_least(table, 0.0), table)

    norms = tl.sum(vectors * images, 1)
    levels = tl.where(norms > 0.0, tl.sum(tl.where(is_own, table, 0.0), 1) / norms, 0.0)
    margin = element(levels, 0)
    bulk = margin
    if bulk_offset is not None:
        bulk = on_line(margin, bulk_offset, bulk_slope)
    is_random = (k >= ranked) & (k < last) & (k < passes) & (norms > 0.0)
    used = tl.sum(is_random.to(tl.float64))
    bulk = tl.where(used > 0.0, tl.sum(tl.where(is_random, levels, 0.0)) / used, bulk)
    of_shift, count = bulk, passes
    if shift_offset is not None:
        of_shift, count = on_line(margin, shift_offset, shift_slope), passes + (passes <= last).to(tl.int32)
    of_shift = tl.where(passes > last, element(levels, last), of_shift)
    bulk = at_least(tl.where((passes > last) & (ranked == last), of_shift, bulk), LEAST_BULK * of_shift)
    shift = tl.where(of_shift > bulk, (of_shift / bulk - 1.0) * element(norms, last), 0.0)

    # A fitted shift takes the row after the measured ones.
    vectors = tl.where(k[:, None] < count, with_row(vectors, passes, row_of(vectors, last)), 0.0)
    images = tl.where(k[:, None] < count, with_row(images, passes, row_of(images, last)), 0.0)
    images, table = whitened(vectors, images + shift * tl.sum(vectors, 1, keep_dims=True), table, count)
    fitted = tl.where(is_own & (k[:, None] < count), tl.where(bulk < of_shift, bulk, of_shift), 0.0)
    table = tl.where(is_measured, table, fitted) - tl.where(is_own, bulk, 0.0)

    cov = head + bulk * (gram + shift)
    for n in range(count):
        cov += row_of(images, n)[:, None] * tl.sum(row_of(table, n)[:, None] * images, 0)[None, :]
    is_masked = logits <= MASKED
    cov = tl.where(is_masked[:, None] | is_masked[None, :], 0.0, cov * slopes[:, None] * slopes[None, :])
    tl.store(covs + at, cov.to(tl.float32), inside)
    variances = at_least(tl.sum(tl.where(on_diagonal, cov, 0.0), 1), 0.0)
    tl.store(var + row * CLASSES + c, variances.to(tl.float32), c < CLASSES)

"""Attention and its tangents, with no matrix of scores in memory. csrc/cpu/tangents has the formulas.

The forward pass is one online softmax, as in FlashAttention (Dao et al., 2022). With Ṡ the scores' tangent
and μ its mean under the weights P, the tangent is Σ P(Ṡ − μ)v + Pv̇. Subtracting μ·y at the end would cancel
where one key takes nearly all the weight. So μ is a running mean, and the sum follows each of its moves.

The backward pass runs the forward kernel again for each query's statistics. Then it is one launch each for
the queries, the keys and the values, so that no two programs add to the same gradient.

An operand is a tuple, as in moments/attention.py. A tangent's samples follow each other as further examples.
"""

import functools
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from uqkernels.backends.buffers import ceil_div
from uqkernels.backends.heads import by_head, operands_by_head
from uqkernels.backends.interface.tangents import AttentionJvp
from uqkernels.backends.interface.types import Wanted
from uqkernels.backends.reference.moments.attention import score_scale
from uqkernels.backends.triton.launch import card, launch
from uqkernels.backends.triton.moments.attention import mean_scores, origin, read
from uqkernels.backends.triton.tiles import Values, load, precision, product, strided

# QUERIES, KEYS, DEPTH, warps and stages.
_FORWARD_TILES = {
    "ampere": (64, 32, 32, 4, 1),
    "short": (32, 32, 32, 4, 1),
    "hopper": (64, 32, 64, 4, 1),
    "blackwell": (32, 32, 32, 4, 1),
    "amd": (64, 32, 32, 4, 1),
}
_BACKWARD_TILE = 32, 32, 32, 4, 1


def attention_jvp(a: AttentionJvp, y: Tensor, y_dot: Tensor) -> None:
    _forward(operands_by_head(a, y), by_head(y, y), by_head(y_dot, y, is_tangent=True), (None, None, None))


def _forward(a: AttentionJvp, y: Tensor, y_dot: Tensor, statistics: tuple[Any, ...]) -> None:
    samples, examples, heads, queries, width = y_dot.shape
    tile = _tiling(a.q.shape[4], width, _FORWARD_TILES[card(y.device).family])
    tiles = ceil_div(queries, tile["QUERIES"]) * ceil_div(width, tile["COLUMNS"])
    # A reshape of the results might copy them, so the kernel gets the stride of their samples.
    arguments = *_operands(heads, *a[:7]), strided(y), strided(y_dot), *statistics, *_settings(a, y)
    launch(attention_jvp_kernel, samples * examples * heads * tiles, y.device, *arguments, **tile)


def attention_jvp_backward(a: AttentionJvp, grad_y: Tensor, grad_y_dot: Tensor | None, grads: Wanted) -> None:
    a, g, h = (
        operands_by_head(a, grad_y),
        by_head(grad_y, grad_y),
        by_head(grad_y_dot, grad_y, is_tangent=True),
    )
    y, y_dot = (g.new_empty(x.shape, dtype=torch.float32) for x in (g, g if h is None else h))
    samples, examples, heads, _, width = y_dot.shape
    peak, inverse, score_mean = (x.new_empty(x.shape[:-1]) for x in (y, y, y_dot))
    _forward(a, y, y_dot, (peak, inverse, score_mean))

    # The means, under the weights, of the gradients that reach them and their tangents.
    by_weights = torch.zeros_like(score_mean) if h is None else y_dot.mul_(h).sum(-1)
    by_weights_dot = None if h is None else (h * y).sum(-1)
    by_weights[:1] += y.mul_(g).sum(-1)
    statistics = peak, inverse, score_mean, by_weights, by_weights_dot

    operands = _operands(heads, *a[:7], g, h)
    for role, grad, grad_dot in zip("qkv", grads[:3], grads[3:], strict=True):
        if grad is None and grad_dot is None:
            continue
        rows, columns = getattr(a, role).shape[3:]
        tile = _tiling(a.q.shape[4], width, _BACKWARD_TILE) | {"COLUMNS": _side(columns, 64)}
        tiles = ceil_div(rows, tile["QUERIES" if role == "q" else "KEYS"]) * ceil_div(
            columns, tile["COLUMNS"]
        )
        arguments = *operands, grad, grad_dot, *statistics, samples, *_settings(a, y), role
        launch(attention_jvp_bwd_kernel, examples * heads * tiles, y.device, *arguments, **tile)


def _operands(heads: int, *tensors: Any) -> list[Any]:
    return [x if x is None else (*strided(x.flatten(0, 1)), heads // x.shape[2]) for x in tensors]


def _settings(a: AttentionJvp, y: Tensor) -> tuple[Any, ...]:
    return *y.shape[1:4], a.k.shape[3], float(score_scale(a.q, a.scale)), a.is_causal, precision()


def _side(size: int, longest: int) -> int:
    """No product takes a side under 16."""
    return min(max(triton.next_power_of_2(size), 16), longest)


@functools.cache
def _tiling(features: int, width: int, tile: tuple[int, ...]) -> dict[str, int]:
    """A head wider than DEPTH takes several products for its scores, and than COLUMNS several programs."""
    queries, keys, deepest, warps, stages = tile
    return {
        "FEATURES": features,
        "WIDTH": width,
        "DEPTH": _side(max(features, width), deepest),
        "COLUMNS": _side(width, 64),
        "QUERIES": queries,
        "KEYS": keys,
        "num_warps": warps,
        "num_stages": stages,
    }


@triton.jit
def add_inner(
    total: tl.tensor,
    left: Values,
    left_rows: Values,
    right: Values,
    right_rows: Values,
    SIZE: tl.constexpr,
    DEPTH: tl.constexpr,
    PRECISION: tl.constexpr,
) -> tl.tensor:
    """total + left·rightᵀ, unless either is absent. Rows are a head, the rows to take, and their limit."""
    if left is not None and right is not None:
        for first in range(0, SIZE, DEPTH):
            column = first + tl.arange(0, DEPTH)
            a = read(left, left_rows[0], left_rows[1], left_rows[2], column, SIZE)
            b = read(right, right_rows[0], right_rows[1], right_rows[2], column, SIZE)
            total = product(a, tl.trans(b), total, PRECISION)
    return total


@triton.jit
def add_weighted(
    total: tl.tensor,
    weights: tl.tensor,
    x: Values,
    rows: Values,
    column: tl.tensor,
    SIZE: tl.constexpr,
    PRECISION: tl.constexpr,
) -> tl.tensor:
    """total + weights·x, unless x is absent."""
    if x is not None:
        tile = read(x, rows[0], rows[1], rows[2], column, SIZE)
        total = product(weights.to(tile.dtype), tile, total, PRECISION)
    return total


@triton.jit
def score_tangents(
    q: Values,
    k: Values,
    q_dot: Values,
    k_dot: Values,
    place: Values,
    own: Values,
    key: tl.tensor,
    FEATURES: tl.constexpr,
    DEPTH: tl.constexpr,
    PRECISION: tl.constexpr,
) -> tl.tensor:
    """Before they are scaled. `own` is the head of the tangents."""
    head, query, queries, keys = place
    total = tl.zeros((query.shape[0], key.shape[0]), tl.float32)
    total = add_inner(total, q_dot, (own, query, queries), k, (head, key, keys), FEATURES, DEPTH, PRECISION)
    return add_inner(total, q, (head, query, queries), k_dot, (own, key, keys), FEATURES, DEPTH, PRECISION)


@triton.jit
def address(x: Values, sample: tl.tensor, head: Values, row: tl.tensor, column: tl.tensor) -> tl.tensor:
    first = x[0] + sample * x[1] + head[0] * x[2] + head[1] * x[3]
    return first + row.to(tl.int64)[:, None] * x[4] + column[None, :] * x[5]


@triton.jit(do_not_specialize=["examples", "heads", "queries", "keys"])
def attention_jvp_kernel(
    q: Values,
    k: Values,
    v: Values,
    q_dot: Values,
    k_dot: Values,
    v_dot: Values,
    mask: Values,
    out: Values,
    out_dot: Values,
    out_peak: tl.tensor,
    out_inverse: tl.tensor,
    out_score_mean: tl.tensor,
    examples: tl.tensor,
    heads: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    scale: tl.tensor,
    CAUSAL: tl.constexpr,
    PRECISION: tl.constexpr,
    FEATURES: tl.constexpr,
    WIDTH: tl.constexpr,
    DEPTH: tl.constexpr,
    COLUMNS: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    PARTS: tl.constexpr = (WIDTH + COLUMNS - 1) // COLUMNS
    tiles, job, part = tl.cdiv(queries, QUERIES), tl.program_id(0) // PARTS, tl.program_id(0) % PARTS
    # The last queries come first, as under a causal mask they have the most to do.
    first_query, slot = (tiles - 1 - job % tiles) * QUERIES, (job // tiles).to(tl.int64)
    own = slot // heads, slot % heads
    sample, head = own[0] // examples, (own[0] % examples, own[1])
    query, column = first_query + tl.arange(0, QUERIES), part * COLUMNS + tl.arange(0, COLUMNS)
    place, end = (head, query, queries, keys), keys
    if CAUSAL:
        end = tl.minimum(keys, first_query + QUERIES)

    peak, total = tl.full((QUERIES,), -float("inf"), tl.float32), tl.zeros((QUERIES,), tl.float32)
    score_mean = tl.zeros((QUERIES,), tl.float32)
    y, y_dot = tl.zeros((QUERIES, COLUMNS), tl.float32), tl.zeros((QUERIES, COLUMNS), tl.float32)
    for first in range(0, end, KEYS):
        key = first + tl.arange(0, KEYS)
        scores = mean_scores(q, k, mask, place, key, scale, CAUSAL, FEATURES, DEPTH, PRECISION)
        higher = tl.maximum(peak, tl.max(scores, 1))
        p, rescale = tl.exp(scores - origin(higher)[:, None]), tl.exp(peak - origin(higher))
        peak, total = higher, total * rescale + tl.sum(p, 1)
        y, y_dot = y * rescale[:, None], y_dot * rescale[:, None]
        if q_dot is not None or k_dot is not None:
            scores_dot = score_tangents(q, k, q_dot, k_dot, place, own, key, FEATURES, DEPTH, PRECISION)
            centred = scores_dot * scale - score_mean[:, None]
            move = tl.sum(p * centred, 1) / tl.where(total == 0.0, 1.0, total)
            score_mean += move
            y_dot -= move[:, None] * y
            p_dot = p * (centred - move[:, None])
            y_dot = add_weighted(y_dot, p_dot, v, (head, key, keys), column, WIDTH, PRECISION)
        y_dot = add_weighted(y_dot, p, v_dot, (own, key, keys), column, WIDTH, PRECISION)
        y = add_weighted(y, p, v, (head, key, keys), column, WIDTH, PRECISION)

    blind = total == 0.0
    inverse = tl.where(blind, 0.0, 1.0 / total)
    y = tl.where(blind[:, None], 0.0, y * inverse[:, None])
    y_dot = tl.where(blind[:, None], 0.0, y_dot * inverse[:, None])
    inside = (query < queries)[:, None] & (column < WIDTH)[None, :]
    tl.store(address(out, 0, head, query, column), y, mask=inside & (sample == 0))
    tl.store(address(out_dot, sample, head, query, column), y_dot, mask=inside)
    if out_peak is not None:
        at, writes = slot * queries + query, (query < queries) & (part == 0)
        tl.store(out_peak + at, origin(peak), mask=writes & (sample == 0))
        tl.store(out_inverse + at, inverse, mask=writes & (sample == 0))
        tl.store(out_score_mean + at, score_mean, mask=writes)


@triton.jit(do_not_specialize=["samples", "examples", "heads", "queries", "keys"])
def attention_jvp_bwd_kernel(
    q: Values,
    k: Values,
    v: Values,
    q_dot: Values,
    k_dot: Values,
    v_dot: Values,
    mask: Values,
    g: Values,
    h: Values,
    out: tl.tensor,
    out_dot: tl.tensor,
    peak: tl.tensor,
    inverse: tl.tensor,
    score_mean: tl.tensor,
    by_weights: tl.tensor,
    by_weights_dot: tl.tensor,
    samples: tl.tensor,
    examples: tl.tensor,
    heads: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    scale: tl.tensor,
    CAUSAL: tl.constexpr,
    PRECISION: tl.constexpr,
    ROLE: tl.constexpr,
    FEATURES: tl.constexpr,
    WIDTH: tl.constexpr,
    DEPTH: tl.constexpr,
    COLUMNS: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    """The gradients of a tile of the operand `ROLE` and of its tangents. g and h are those of y and ẏ."""
    SIZE: tl.constexpr = WIDTH if ROLE == "v" else FEATURES
    ROWS: tl.constexpr = QUERIES if ROLE == "q" else KEYS
    STEP: tl.constexpr = KEYS if ROLE == "q" else QUERIES
    PARTS: tl.constexpr = (SIZE + COLUMNS - 1) // COLUMNS
    rows, begin, end = (queries if ROLE == "q" else keys), 0, (keys if ROLE == "q" else queries)
    tiles, job = tl.cdiv(rows, ROWS), tl.program_id(0) // PARTS
    first_row, slot = job % tiles * ROWS, (job // tiles).to(tl.int64)
    head = slot // heads, slot % heads
    row, column = first_row + tl.arange(0, ROWS), tl.program_id(0) % PARTS * COLUMNS + tl.arange(0, COLUMNS)
    inside = (row < rows)[:, None] & (column < SIZE)[None, :]
    if CAUSAL and ROLE == "q":
        end = tl.minimum(keys, first_row + ROWS)
    elif CAUSAL:
        begin = first_row

    grad = tl.zeros((ROWS, COLUMNS), tl.float32)
    for sample in range(samples):
        own = sample * examples + head[0], head[1]
        own_slot = own[0] * heads + own[1]
        grad_dot = tl.zeros((ROWS, COLUMNS), tl.float32)
        for first in range(begin, end, STEP):
            other = first + tl.arange(0, STEP)
            query, key = (row if ROLE == "q" else other), (other if ROLE == "q" else row)
            place, real, at = (head, query, queries, keys), query < queries, own_slot * queries + query
            q_rows, k_rows = (head, query, queries), (head, key, keys)
            q_dot_rows, k_dot_rows = (own, query, queries), (own, key, keys)
            g_rows = head, query, tl.where(sample == 0, queries, 0)  # g counts once.

            scores = mean_scores(q, k, mask, place, key, scale, CAUSAL, FEATURES, DEPTH, PRECISION)
            p = tl.exp(scores - load(peak + slot * queries + query, real)[:, None])
            p *= load(inverse + slot * queries + query, real)[:, None]
            scores_dot = score_tangents(q, k, q_dot, k_dot, place, own, key, FEATURES, DEPTH, PRECISION)
            centred = scores_dot * scale - load(score_mean + at, real)[:, None]

            if ROLE == "v":
                grad = add_weighted(grad, tl.trans(p), g, g_rows, column, SIZE, PRECISION)
                grad = add_weighted(grad, tl.trans(p * centred), h, q_dot_rows, column, SIZE, PRECISION)
                grad_dot = add_weighted(grad_dot, tl.trans(p), h, q_dot_rows, column, SIZE, PRECISION)
            else:
                t = add_inner(tl.zeros_like(p), g, g_rows, v, k_rows, WIDTH, DEPTH, PRECISION)
                t = add_inner(t, h, q_dot_rows, v_dot, k_dot_rows, WIDTH, DEPTH, PRECISION)
                if h is not None:
                    u = add_inner(tl.zeros_like(p), h, q_dot_rows, v, k_rows, WIDTH, DEPTH, PRECISION)
                    u -= load(by_weights_dot + at, real)[:, None]
                    t += u * centred
                    u *= p * scale
                    if ROLE == "q":
                        grad = add_weighted(grad, u, k_dot, k_dot_rows, column, SIZE, PRECISION)
                        grad_dot = add_weighted(grad_dot, u, k, k_rows, column, SIZE, PRECISION)
                    else:
                        grad = add_weighted(grad, tl.trans(u), q_dot, q_dot_rows, column, SIZE, PRECISION)
                        grad_dot = add_weighted(grad_dot, tl.trans(u), q, q_rows, column, SIZE, PRECISION)
                t = (t - load(by_weights + at, real)[:, None]) * (p * scale)
                if ROLE == "q":
                    grad = add_weighted(grad, t, k, k_rows, column, SIZE, PRECISION)
                else:
                    grad = add_weighted(grad, tl.trans(t), q, q_rows, column, SIZE, PRECISION)
        if out_dot is not None:
            tl.store(
                out_dot + (own_slot * rows + row[:, None]) * SIZE + column[None, :], grad_dot, mask=inside
            )
    if out is not None:
        tl.store(out + (slot * rows + row[:, None]) * SIZE + column[None, :], grad, mask=inside)

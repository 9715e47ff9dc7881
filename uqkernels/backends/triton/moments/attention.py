"""The moments of attention, a tile of queries to a program, with no matrix of scores in memory.

Mean and variance come from one online softmax: the sums over A² take the running rescale squared.

Uncertain scores add Σⱼ Aⱼ²sⱼ(μⱼ − mean)², which is expanded into products and then cancels, as
`reference/attention.py` explains. So the program first looks ahead through the mean scores for each query's
top key. That key stays out of the products, the values are centred on those of the tile's top keys, and
with the maximum known no sum is ever rescaled. It costs an eighth product, the cheapest.

An operand is a tuple: its pointer, its four strides, and how many heads of the query share one of its own.
"""

import functools

import triton
import triton.language as tl
from torch import Tensor

from uqkernels.backends.buffers import ceil_div
from uqkernels.backends.interface.moments import Attention
from uqkernels.backends.reference.moments.attention import score_scale
from uqkernels.backends.triton.launch import card, launch
from uqkernels.backends.triton.tiles import Values, as_variance, precision, product, strided, strided_tile

_LEAST = 16  # The shortest side that a product takes.
# QUERIES, KEYS, DEPTH, warps and stages: with certain scores, then with uncertain ones, which need a third
# accumulator. They are about the largest that fit the registers, and on Blackwell the tensor memory.
_TILES = {
    "ampere": ((128, 16, 32, 8, 2), (128, 16, 16, 8, 1)),
    "short": ((32, 32, 32, 4, 2), (32, 32, 32, 4, 1)),
    "hopper": ((128, 32, 64, 8, 2), (128, 32, 32, 8, 1)),
    "blackwell": ((128, 32, 32, 8, 1), (32, 32, 32, 8, 1)),
    "amd": ((128, 32, 64, 8, 2), (64, 32, 32, 4, 1)),
}


def attention_forward(a: Attention, mean: Tensor, var: Tensor) -> None:
    (batch, heads, queries, width), keys = mean.shape, a.k.shape[2]
    mask = a.mask if a.mask is None else a.mask.expand(batch, heads, queries, keys)
    tensors = a.q, a.q_var, a.k, a.k_var, a.v, a.v_var, mask
    operands = [x if x is None else (*strided(x), heads // x.shape[1]) for x in tensors]
    uncertain_scores = a.q_var is not None or a.k_var is not None
    tile = _tiling(a.q.shape[3], width, card(mean.device).family, uncertain_scores, queries <= _LEAST)
    programs = batch * heads * ceil_div(queries, tile["QUERIES"]) * ceil_div(width, tile["COLUMNS"])
    arguments = *operands, mean, var, heads, queries, keys, float(score_scale(a.q, a.scale)), a.is_causal
    launch(attention_fwd_kernel, programs, mean.device, *arguments, precision(), **tile)


@functools.cache
def _tiling(features: int, width: int, family: str, uncertain_scores: bool, decoding: bool) -> dict[str, int]:
    """A head wider than DEPTH takes several products for its scores, and than COLUMNS several programs."""
    queries, keys, deepest, warps, stages = _TILES[family][uncertain_scores]
    depth, columns = (max(triton.next_power_of_2(size), _LEAST) for size in (features, width))
    return {
        "FEATURES": features,
        "WIDTH": width,
        "DEPTH": min(depth, deepest),
        "COLUMNS": min(columns, 64),
        "QUERIES": _LEAST if decoding else queries,
        "KEYS": keys,
        "num_warps": 4 if decoding else warps,
        "num_stages": stages,
    }


@triton.jit
def read(
    x: Values, head: Values, row: tl.tensor, rows: tl.tensor, column: tl.tensor, columns: tl.tensor
) -> tl.tensor:
    matrix = x[0] + head[0] * x[1] + head[1] // x[5] * x[2], x[3], x[4]
    return strided_tile(matrix, row, rows, column, columns)


@triton.jit
def mean_scores(
    q: Values,
    k: Values,
    mask: Values,
    place: Values,
    key: tl.tensor,
    scale: tl.tensor,
    CAUSAL: tl.constexpr,
    FEATURES: tl.constexpr,
    DEPTH: tl.constexpr,
    PRECISION: tl.constexpr,
) -> tl.tensor:
    """−inf where the key is hidden."""
    head, query, queries, keys = place
    scores = tl.zeros((query.shape[0], key.shape[0]), tl.float32)
    for first in range(0, FEATURES, DEPTH):
        feature = first + tl.arange(0, DEPTH)
        left = read(q, head, query, queries, feature, FEATURES)
        right = read(k, head, key, keys, feature, FEATURES)
        scores = product(left, tl.trans(right), scores, PRECISION)
    scores *= scale
    if mask is not None:
        given = read(mask, head, query, queries, key, keys)
        if mask[0].dtype.element_ty.is_floating():
            scores += given.to(tl.float32)
        else:
            scores = tl.where(given, scores, -float("inf"))
    visible = (key < keys)[None, :]
    if CAUSAL:
        visible = visible & (key[None, :] <= query[:, None])
    return tl.where(visible, scores, -float("inf"))


@triton.jit
def score_variances(
    q: Values,
    q_var: Values,
    k: Values,
    k_var: Values,
    place: Values,
    key: tl.tensor,
    FEATURES: tl.constexpr,
    DEPTH: tl.constexpr,
    PRECISION: tl.constexpr,
) -> tl.tensor:
    """The scores, before they are scaled."""
    head, query, queries, keys = place
    s = tl.zeros((query.shape[0], key.shape[0]), tl.float32)
    for first in range(0, FEATURES, DEPTH):
        feature = first + tl.arange(0, DEPTH)
        if k_var is not None:
            mu = read(q, head, query, queries, feature, FEATURES).to(tl.float32)
            right_var = as_variance(read(k_var, head, key, keys, feature, FEATURES))
            s = product(mu * mu, tl.trans(right_var), s, PRECISION)
        if q_var is not None:
            right = read(k, head, key, keys, feature, FEATURES).to(tl.float32)
            right *= right
            if k_var is not None:
                right += right_var
            left_var = as_variance(read(q_var, head, query, queries, feature, FEATURES))
            s = product(left_var, tl.trans(right), s, PRECISION)
    return s


@triton.jit
def origin(peak: tl.tensor) -> tl.tensor:
    """What to subtract from the scores. Until a query has seen a key, its peak is −inf."""
    return tl.where(peak == -float("inf"), 0.0, peak)


@triton.jit(do_not_specialize=["heads", "queries", "keys"])
def attention_fwd_kernel(
    q: Values,
    q_var: Values,
    k: Values,
    k_var: Values,
    v: Values,
    v_var: Values,
    mask: Values,
    out_mean: tl.tensor,
    out_var: tl.tensor,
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
    tiles, job = tl.cdiv(queries, QUERIES), tl.program_id(0) // PARTS
    # The last queries come first, as under a causal mask they have the most to do.
    first_query, slot = (tiles - 1 - job % tiles) * QUERIES, job // tiles
    head = (slot // heads).to(tl.int64), (slot % heads).to(tl.int64)
    query = first_query + tl.arange(0, QUERIES)
    column = tl.program_id(0) % PARTS * COLUMNS + tl.arange(0, COLUMNS)
    place, end = (head, query, queries, keys), keys
    if CAUSAL:
        end = tl.minimum(keys, first_query + QUERIES)

    peak, total = tl.full((QUERIES,), -float("inf"), tl.float32), tl.zeros((QUERIES,), tl.float32)
    mean, var = tl.zeros((QUERIES, COLUMNS), tl.float32), tl.zeros((QUERIES, COLUMNS), tl.float32)
    if q_var is None and k_var is None:
        for first in range(0, end, KEYS):
            key = first + tl.arange(0, KEYS)
            scores = mean_scores(q, k, mask, place, key, scale, CAUSAL, FEATURES, DEPTH, PRECISION)
            higher = tl.maximum(peak, tl.max(scores, 1))
            p, rescale = tl.exp(scores - origin(higher)[:, None]), tl.exp(peak - origin(higher))
            peak, total = higher, total * rescale + tl.sum(p, 1)
            value = read(v, head, key, keys, column, WIDTH)
            mean = product(p.to(value.dtype), value, mean * rescale[:, None], PRECISION)
            if v_var is not None:
                value_var = as_variance(read(v_var, head, key, keys, column, WIDTH))
                var = product(p * p, value_var, var * (rescale * rescale)[:, None], PRECISION)
        inverse = (1.0 / total)[:, None]
        mean *= inverse
    else:
        top = tl.full((QUERIES,), -1, tl.int32)
        for first in range(0, end, KEYS):
            key = first + tl.arange(0, KEYS)
            scores = mean_scores(q, k, mask, place, key, scale, CAUSAL, FEATURES, DEPTH, PRECISION)
            best, where = tl.max(scores, 1, return_indices=True)
            top, peak = tl.where(best > peak, first + where, top), tl.where(best > peak, best, peak)
        counts = (top >= 0) & (query < queries)
        tops = read(v, head, tl.where(counts, top, keys), keys, column, WIDTH)
        centre = tl.sum(tops.to(tl.float32), 0, keep_dims=True)
        centre /= tl.maximum(tl.sum(counts.to(tl.float32)), 1.0)

        # With p = A·total and w = p²s, the sums of p·c, w·c and w·c² over the other keys' centred values.
        cross, w_total, w_top = tl.zeros_like(mean), tl.zeros_like(total), tl.zeros_like(total)
        for first in range(0, end, KEYS):
            key = first + tl.arange(0, KEYS)
            s = score_variances(q, q_var, k, k_var, place, key, FEATURES, DEPTH, PRECISION) * (scale * scale)
            scores = mean_scores(q, k, mask, place, key, scale, CAUSAL, FEATURES, DEPTH, PRECISION)
            p, is_top = tl.exp(scores - origin(peak)[:, None]), key[None, :] == top[:, None]
            others = tl.where(is_top, 0.0, p)
            w = others * others * s
            total, w_total = total + tl.sum(others, 1), w_total + tl.sum(w, 1)
            w_top += tl.sum(tl.where(is_top, s, 0.0), 1)
            if v_var is not None:
                var = product(p * p, as_variance(read(v_var, head, key, keys, column, WIDTH)), var, PRECISION)
            centred = read(v, head, key, keys, column, WIDTH).to(tl.float32) - centre
            mean = product(others, centred, mean, PRECISION)
            cross = product(w, centred, cross, PRECISION)
            var = product(w, centred * centred, var, PRECISION)

        # Read again, at other indices: the compiler would hold `tops` through the loop, and spill.
        top_value = read(v, head, tl.maximum(top, 0), keys, column, WIDTH).to(tl.float32)
        gap = mean - total[:, None] * (top_value - centre)
        total += tl.exp(peak - origin(peak))  # The top key's p: 1, or 0 if there is none.
        inverse = (1.0 / total)[:, None]
        gap *= inverse
        mean_centred = top_value - centre + gap
        var -= mean_centred * (2.0 * cross - w_total[:, None] * mean_centred)
        var = tl.where(var < 0.0, 0.0, var) + w_top[:, None] * gap * gap
        mean = top_value + gap

    blind = (total == 0.0)[:, None]
    at = (slot.to(tl.int64) * queries + query[:, None]) * WIDTH + column[None, :]
    inside = (query < queries)[:, None] & (column < WIDTH)[None, :]
    tl.store(out_mean + at, tl.where(blind, 0.0, mean), mask=inside)
    tl.store(out_var + at, tl.where(blind, 0.0, var * inverse * inverse), mask=inside)

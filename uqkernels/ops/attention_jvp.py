"""Attention's Jacobian on S tangents: one kernel on a CPU, and elsewhere products around the softmax's."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from uqkernels._core import checks
from uqkernels._core.memory import parts
from uqkernels._core.precision import product_dtype, variance_dtype, without_autocast
from uqkernels.backends.reference.attention import mask_bias, score_scale, with_heads
from uqkernels.backends.selection import kernels
from uqkernels.ops.attention import check_attention
from uqkernels.ops.fused import runs_natively
from uqkernels.ops.jvp import softmax_jvp

# A mask's tangents for a run of queries, [S, ..., queries or 1, keys or 1].
MaskTangents = Callable[[slice], Tensor]


def attention_jvp(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    query_dot: Tensor | None,
    key_dot: Tensor | None,
    value_dot: Tensor | None,
    attn_mask: Tensor | None = None,
    *,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> tuple[Tensor, Tensor]:
    """`F.scaled_dot_product_attention`, and its tangents. The attention weights are found once for all S.

    Each `*_dot` is [S, *shape], or None for zero. A query that may see no key gives zeros. Queries are taken
    a block at a time, so the memory is linear in the length.
    """
    operands = {"query": query, "key": key, "value": value}
    for name, x in operands.items():
        checks.floating(name, x)
    check_attention(query, key, value, attn_mask, is_causal, scale, enable_gqa)
    dots = [
        dot if dot is None else checks.tangent(f"{name}_dot", dot, name, x)
        for (name, x), dot in zip(operands.items(), (query_dot, key_dot, value_dot), strict=True)
    ]
    counts = [dot.shape[0] for dot in dots if dot is not None]
    if not counts or any(count != counts[0] for count in counts):
        raise ValueError(f"query_dot, key_dot and value_dot must give one number of tangents, not {counts}")
    return attend(
        [query, key, value], dots, attn_mask, is_causal=is_causal, scale=scale, enable_gqa=enable_gqa
    )


def attend(
    operands: list[Tensor],
    dots: list[Tensor | None],
    mask: Tensor | None,
    mask_dot: MaskTangents | None = None,
    *,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> tuple[Tensor, Tensor]:
    """`attention_jvp` of a query, key and value whose tangents are known to fit. The mask may have some."""
    query, key, value = operands
    batch = check_attention(query, key, value, mask, is_causal, scale, enable_gqa)
    dtype = product_dtype(query)
    given = [x for x in (*operands, *dots) if x is not None]
    if mask_dot is None and len(given) > 3 and runs_natively(*given, mask) and all(x.numel() for x in given):
        y, y_dot = _in_one_kernel(operands, dots, mask, batch or (1,), score_scale(query, scale), is_causal)
        shape = *batch, query.shape[-2], value.shape[-1]
        return y.reshape(shape).to(dtype), y_dot.reshape(-1, *shape).to(dtype)
    heads = query.shape[-3] if enable_gqa else None

    def spread(x: Tensor) -> Tensor:
        """[n, *shape] over the whole batch. In a half type, scores would lose what the softmax keeps."""
        x = x.to(variance_dtype(query))[(slice(None), *[None] * (len(batch) + 3 - x.dim()))]
        return x.expand(-1, *batch, -1, -1)

    q, k, v = (spread(with_heads(x[None], heads))[0] for x in operands)
    q_dot, k_dot, v_dot = (dot if dot is None else spread(with_heads(dot, heads)) for dot in dots)
    scale = score_scale(q, scale)
    q, queries, keys = q * scale, q.shape[-2], k.shape[-2]

    # q̇·kᵀ + q·k̇ᵀ is one product, so that the scores' tangents are written once.
    pairs = [(a, b) for a, b in ((q_dot, k * scale), (q, k_dot)) if a is not None and b is not None]
    sides = [torch.cat(torch.broadcast_tensors(*side), -1) for side in zip(*pairs, strict=True)]
    # The values' tangents go side by side, so that the weights are not copied for each.
    columns = None if v_dot is None else v_dot.movedim(0, -2).contiguous()

    def block(rows: slice) -> tuple[Tensor, Tensor]:
        scores, blind = q[..., rows, :] @ k.mT, None
        if is_causal:
            positions = torch.arange(queries, device=q.device)[rows, None]
            scores = scores.masked_fill(positions < torch.arange(keys, device=q.device), -torch.inf)
        elif mask is not None and keys > 0:
            bias, blind = mask_bias(queries_of(mask, rows), q.dtype)
            scores = scores + bias
        scores_dot = sides[0][..., rows, :] @ sides[1].mT if sides else None
        if mask_dot is not None:
            bias_dot = spread(mask_dot(rows)).expand(-1, *scores.shape)
            scores_dot = bias_dot if scores_dot is None else scores_dot.add_(bias_dot)
        y, y_dot = _average(scores, scores_dot, v, columns)
        y, y_dot = (y, y_dot) if blind is None else (y.masked_fill(blind, 0), y_dot.masked_fill(blind, 0))
        return y.to(dtype), y_dot.to(dtype)

    count = next((len(dot) for dot in dots if dot is not None), None)
    count = len(mask_dot(slice(0))) if count is None and mask_dot is not None else count or 1
    # With so few queries, the scores' tangents are as small as the keys', and the products still fast.
    step = 2 * q.shape[-1]
    runs = [slice(None)]
    if queries > step:
        steps = parts(-(-queries // step), step * count * q.shape[:-2].numel() * keys)
        runs = [slice(run.start * step, run.stop * step) for run in steps]
    with without_autocast(query.device):
        ys, y_dots = zip(*map(block, runs), strict=True)
    return (ys[0], y_dots[0]) if len(ys) == 1 else (torch.cat(ys, -2), torch.cat(y_dots, -2))


def _in_one_kernel(
    operands: list[Tensor],
    dots: list[Tensor | None],
    mask: Tensor | None,
    batch: tuple[int, ...],
    scale: float,
    is_causal: bool,
) -> tuple[Tensor, Tensor]:
    def by_head(x: Tensor) -> Tensor:
        """[n, examples, its own heads, rows, columns], from [n, ...]."""
        x = x.float()[(slice(None), *[None] * (len(batch) + 3 - x.dim()))]
        return x.expand(-1, *batch[:-1], -1, -1, -1).reshape(len(x), -1, *x.shape[-3:])

    tensors: list[Any] = [by_head(x[None]) for x in operands] + [x if x is None else by_head(x) for x in dots]
    (q, k, v), count = tensors[:3], next(len(x) for x in dots if x is not None)
    if mask is not None:
        mask = torch.atleast_2d(torch.where(mask, 0.0, -math.inf) if mask.dtype == torch.bool else mask)
        mask = by_head(mask.expand(*mask.shape[:-1], k.shape[3])[None]).expand(-1, -1, -1, q.shape[3], -1)
    # As in torch, the results are laid out like the queries, so that merging the heads copies nothing.
    order = (0, 1, 3, 2, 4) if q.stride(2) < q.stride(3) else (0, 1, 2, 3, 4)
    shape = q.shape[1], batch[-1], q.shape[3], v.shape[4]
    y, y_dot = (q.new_empty([(n, *shape)[dim] for dim in order]).permute(order) for n in (1, count))
    cpu: Any = kernels("cpu")
    cpu.attention_jvp([*tensors, mask, y, y_dot], scale, is_causal)
    return y, y_dot


def queries_of(mask: Tensor, rows: slice) -> Tensor:
    """The part of a mask, which may be broadcast, for a run of queries."""
    mask = torch.atleast_2d(mask)
    return mask[..., rows, :] if mask.shape[-2] > 1 else mask


def _average(
    scores: Tensor, scores_dot: Tensor | None, v: Tensor, columns: Tensor | None
) -> tuple[Tensor, Tensor]:
    terms = []
    if scores_dot is None:
        weights = scores.softmax(-1)
    else:
        weights, weights_dot = softmax_jvp(scores, scores_dot)
        terms.append(weights_dot @ v)
    if columns is not None:
        terms.append((weights @ columns.flatten(-2)).unflatten(-1, columns.shape[-2:]).movedim(-2, 0))
    return weights @ v, sum(terms[1:], terms[0])

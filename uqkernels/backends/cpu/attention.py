"""Calls the kernels of attention moments, and leaves to torch's products what they do not take."""

import math
from typing import Any

import torch
from torch import Tensor

from uqkernels.backends import blocked_attention
from uqkernels.backends.buffers import ceil_div, dense
from uqkernels.backends.cpu import native
from uqkernels.backends.interface.moments import Attention
from uqkernels.backends.interface.types import Wanted
from uqkernels.backends.reference.moments.attention import score_scale
from uqkernels.backends.reference.moments.linear import second_moment

# The forward kernel packs a whole head. That pays from so many queries on, and up to so many floats.
ATTENTION_QUERIES, ATTENTION_ROOM = 4, 3 * 2**16


def attention_forward(a: Attention, mean: Tensor, var: Tensor) -> None:
    _, heads, queries, features = a.q.shape
    keys, width = a.v.shape[2:]
    tile, padding = native.EXTENSION.ATTENTION_TILE
    s, e, d = (ceil_div(n, padding) * padding for n in (keys, features, width))  # As in kernels.h.
    room = s * (3 * e + 2 * d + 1) + tile * (3 * e + 2 * s)
    if (a.q_var is None and a.k_var is None) or queries < ATTENTION_QUERIES or room > ATTENTION_ROOM:
        return blocked_attention.attention_forward(a, mean, var)
    tensors = native.with_dense_rows(a.q, a.k, a.v, a.q_var, a.k_var, a.v_var, _bias(a), mean, var)
    q, k, v, q_var, k_var, v_var, *others = (native.heads(x, heads) for x in tensors)
    threads = torch.get_num_threads()
    scratch = mean.new_empty((threads, room), dtype=torch.float32)
    operands = (q, k, v), (q_var, k_var, v_var), *others
    native.kernels.attention_forward(*operands, _settings(a), (*native.arrays(scratch), room), threads)


def attention_backward(a: Attention, grad_mean: Tensor, grad_var: Tensor, grads: Wanted) -> None:
    by_q, by_q_var, by_k, by_k_var, by_v, by_v_var, by_mask = grads
    if by_mask is not None:
        return blocked_attention.attention_backward(a, grad_mean, grad_var, grads)
    q, q_var, v, v_var = map(_float32, (a.q, a.q_var, a.v, a.v_var))
    # Each strip of queries reads the keys by column, and rows that lie far apart would collide in the cache.
    k, k_var = _float32(a.k).contiguous(), None if a.k_var is None else dense(a.k_var.float())
    # The kernel takes these two factors of the scores' variance as operands of their own.
    q_square = None if k_var is None else q.square()
    k_second = None if q_var is None else second_moment(k, k_var)
    by_q_square = _zeros_beside(q_square, by_q)
    by_k_second = _zeros_beside(k_second, by_k_var if by_k is None else by_k)

    batch, heads, queries, features = q.shape
    keys, width = v.shape[2:]
    threads, panel = torch.get_num_threads(), native.EXTENSION.WIDEST_PANEL
    e, d = (ceil_div(n, panel) * panel for n in (features, width))  # As in kernels.h.
    scratch = q.new_empty(threads, panel * (7 * keys + 7 * e + 10 * d) + keys * d)
    inputs = q, k, v, q_var, k_var, v_var, q_square, k_second, None
    tensors = native.with_dense_rows(*inputs, _bias(a), grad_mean.float(), grad_var.float())
    totals = by_q, by_k, by_v, by_q_var, by_k_var, by_v_var, by_q_square, by_k_second, None
    sums = SplitSums(totals, batch * heads, queries)
    x = [native.heads(x, heads) for x in (*tensors, *sums.partials)]
    operands = *_triples(x[:9]), *x[9:12], *_triples(x[12:])
    room = *native.arrays(scratch), scratch.shape[1]
    native.kernels.attention_backward(operands, _settings(a), sums.splits, room, threads)
    sums.add_up()

    if by_q is not None and by_q_square is not None:
        by_q.addcmul_(q, by_q_square, value=2)
    if by_k is not None and by_k_second is not None:
        by_key_head = by_k.unflatten(1, (k.shape[1], -1))
        by_key_head.addcmul_(k[:, :, None], by_k_second.view_as(by_key_head), value=2)
    if by_k_var is not None and by_k_second is not None:
        by_k_var += by_k_second


class SplitSums:
    """With fewer heads than threads, several jobs share the queries of a head, and each needs sums of its own
    for the keys and the values. `totals` are zeroed gradients, in triples of queries, keys and values.
    """

    def __init__(self, totals: Wanted, heads: int, queries: int) -> None:
        strips = ceil_div(queries, native.EXTENSION.WIDEST_PANEL)
        self.splits = min(max(torch.get_num_threads() // heads, 1), strips)
        self._totals = totals
        self.partials = [
            x if x is None or self.splits == 1 or n % 3 == 0 else x.repeat_interleave(self.splits, -4)
            for n, x in enumerate(totals)
        ]

    def add_up(self) -> None:
        for partial, total in zip(self.partials, self._totals, strict=True):
            if partial is not None and partial is not total:
                torch.sum(partial.unflatten(-4, (-1, self.splits)), -4, out=total)


def _float32(x: Tensor | None) -> Any:
    return None if x is None else x.float()


def _zeros_beside(operand: Tensor | None, grad: Tensor | None) -> Tensor | None:
    """Room for the gradient of an operand, if it is there and leads to `grad`, which is wanted."""
    return None if operand is None or grad is None else torch.zeros_like(grad)


def _triples(items: list) -> list[tuple]:
    return [tuple(items[n : n + 3]) for n in range(0, len(items), 3)]


def _bias(a: Attention) -> Tensor | None:
    if a.mask is None:
        return None
    bias = torch.where(a.mask, 0.0, -math.inf) if a.mask.dtype == torch.bool else a.mask
    return dense(bias.float().expand(-1, -1, -1, a.k.shape[2])).expand(*a.q.shape[:3], -1)


def _settings(a: Attention) -> tuple:
    return *a.q.shape[:3], *a.k.shape[2:], a.v.shape[3], score_scale(a.q, a.scale), a.is_causal

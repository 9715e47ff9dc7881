"""Skipping rows whose gradient is zero.

Padding has none, and a classifier that reads one token leaves the others without one in most of its last
block. The zeros are looked for, so nothing is assumed about the model. A gradient only hints whether to look.
Only a CPU looks: on any other device, the host would have to wait for the answer.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from uqkernels._core.torch_internals import is_fake
from uqkernels.engines.adjoint.autograd import differentiate
from uqkernels.engines.adjoint.gradients import Outer, PerExampleGrad
from uqkernels.engines.adjoint.graph import Recorded, record, saved
from uqkernels.tracing.rules.composites import refuse_dropout
from uqkernels.tracing.trace import mean_of

# Finding and gathering rows costs about this share of a product with them.
_LEAST_SKIPPED = 1 / 8
# Attention is run again for the queries that count: 7 products for each, in place of 5 for all.
_LEAST_SKIPPED_QUERIES = 1 / 2


def live_rows(grads: Tensor, least_skipped: float = _LEAST_SKIPPED) -> Tensor | None:
    """Which rows of [..., rows, n] are not all zero, or None if too few could be skipped."""
    if not grads.is_cpu or is_fake(grads) or grads.requires_grad or grads.numel() == 0:
        return None
    # These two are vectorized, where `any` on floats is not. A NaN counts as live.
    is_live = ((grads.amax(-1) != 0) | (grads.amin(-1) != 0)).flatten(0, -2).any(0)
    return is_live if int(is_live.sum()) <= (1 - least_skipped) * len(is_live) else None


def trimmed(outer: Outer, is_live: Tensor) -> Outer:
    """`outer`, with the spans of its live tokens, [B, T]. Where they are few, it holds no others."""
    counts, tokens = is_live.sum(1), is_live.shape[1]
    most = max(int(counts.max()), 1)
    if 2 * most > tokens:
        start, after = is_live.byte().argmax(1), is_live.flip(1).byte().argmax(1)
        return replace(outer, spans=torch.stack([start, (tokens - after) * (counts > 0)], 1))
    examples = torch.arange(len(is_live), device=is_live.device)[:, None]
    kept = is_live.argsort(dim=1, descending=True, stable=True)[:, :most]
    spans = F.pad(counts[:, None], (1, 0))
    return Outer(outer.grads[:, examples, kept], outer.inputs[examples, kept], outer.transposed, spans)


def scaled_dot_product_attention(
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    **options: Any,
) -> Any:
    """Autograd's rule, which takes only the queries with a gradient where those are few."""
    refuse_dropout(dropout_p)
    if attn_mask is not None and is_causal:
        return NotImplemented

    def attention(*operands: Any, is_causal: bool = False) -> Recorded:
        return differentiate(F.scaled_dot_product_attention, operands, {"is_causal": is_causal, **options})

    if isinstance(attn_mask, Recorded):
        # A bias that the examples share would otherwise get the sum of their gradients.
        own = attn_mask.mean.shape
        shape = torch.broadcast_shapes(own, (*mean_of(query).shape[:-1], 1))
        apart = record(attn_mask.mean.expand(shape), (attn_mask, lambda g: g.summed_to(own)))
        return attention(query, key, value, apart)

    out = attention(query, key, value, attn_mask, is_causal=is_causal)
    whole, leading = out.node.pull, out.mean.dim() - 2
    uncertain = [isinstance(x, Recorded) for x in (query, key, value)]
    reads = [saved(mean_of(x)) for x in (query, key, value, attn_mask)]

    def pull(g: PerExampleGrad) -> Any:
        may_skip = g.is_sparse and g.rows_per_block(leading) is not None
        is_live = live_rows(g.grad, _LEAST_SKIPPED_QUERIES) if may_skip else None
        if is_live is None or not is_live.any():
            return whole(g)  # type: ignore[misc]
        (q, k, v, mask), rows = (read() for read in reads), is_live.nonzero()[:, 0]
        if is_causal:
            mask = rows[:, None] >= torch.arange(k.shape[-2], device=rows.device)
        elif mask is not None and mask.dim() > 1 and mask.shape[-2] > 1:
            mask = mask.index_select(-2, rows)
        # Autocast may have brought them to one dtype.
        means = (x.to(g.grad.dtype) for x in (q.index_select(-2, rows), k, v))
        few = attention(*(Recorded(x) if u else x for x, u in zip(means, uncertain, strict=True)), mask)
        pulled = list(few.node.pull(g.with_rows(g.grad.index_select(-2, rows), leading)))  # type: ignore[misc]
        if uncertain[0] and isinstance(part := pulled[0], PerExampleGrad):
            grad = part.grad.new_zeros(len(part.grad), *q.shape).index_copy_(-2, rows, part.grad)
            pulled[0] = part.with_rows(grad, q.dim() - 2)
        return pulled

    out.node.pull = pull
    return out


RULES: dict[Callable, Callable] = {F.scaled_dot_product_attention: scaled_dot_product_attention}

"""The rule for attention, which skips the queries whose gradient is zero where those are most."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F

from uqkernels._core.graphs import is_in_graph
from uqkernels.engines.adjoint.autograd import differentiate
from uqkernels.engines.adjoint.chains import links
from uqkernels.engines.adjoint.gradients import PerExampleGrad
from uqkernels.engines.adjoint.graph import Recorded, record, saved
from uqkernels.ops.zero_rows import live_rows
from uqkernels.tracing.rules.composites import refuse_dropout
from uqkernels.tracing.trace import mean_of

# Attention is run again for the queries that count: 7 products for each, in place of 5 for all.
_LEAST_SKIPPED_QUERIES = 1 / 2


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
        may_skip = g.is_sparse and g.rows_per_block(leading) is not None and not is_in_graph(g.grad)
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
    return out.linked(links.AttentionLink(reads, uncertain, is_causal, options.get("scale")))


RULES: dict[Callable, Callable] = {F.scaled_dot_product_attention: scaled_dot_product_attention}

"""The rule for attention. On a CPU one kernel takes all cotangents back, and elsewhere autograd does."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from uqkernels._core.sizes import same_shape, surely
from uqkernels._core.torch_internals import concrete
from uqkernels.backends.interface.chains import AttentionVjp
from uqkernels.engines.adjoint.autograd import differentiate
from uqkernels.engines.adjoint.chains import links
from uqkernels.engines.adjoint.chains.builder import is_readable
from uqkernels.engines.adjoint.gradients import PerExampleGrad
from uqkernels.engines.adjoint.graph import Recorded, record, saved
from uqkernels.ops.chains.attention import attention_vjp
from uqkernels.ops.fused import has_cpu_kernel
from uqkernels.tracing.rules.composites import refuse_dropout
from uqkernels.tracing.trace import mean_of

# With more keys, the kernel's block of scores leaves the second cache, and torch's own backward is used.
_MOST_KEYS = 1024


def scaled_dot_product_attention(
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    **options: Any,
) -> Any:
    refuse_dropout(dropout_p)
    if attn_mask is not None and is_causal:
        return NotImplemented
    if isinstance(attn_mask, Recorded):
        # A bias that the examples share would otherwise get the sum of their gradients.
        own = attn_mask.mean.shape
        shape = torch.broadcast_shapes(own, (*mean_of(query).shape[:-1], 1))
        attn_mask = record(attn_mask.mean.expand(shape), (attn_mask, lambda g: g.summed_to(own)))

    operands = query, key, value, attn_mask
    keywords = {"is_causal": is_causal, **options}
    out = differentiate(F.scaled_dot_product_attention, operands, keywords, _with_gradients_in_values)
    q, k, v, mask = map(mean_of, operands)
    scale = options.get("scale")
    if isinstance(attn_mask, Recorded) or not (is_readable(q, k, v, mask) and _suits_kernel(q, k, v, scale)):
        return out

    scale = q.shape[3] ** -0.5 if scale is None else scale
    by_autograd: Any = out.node.pull
    reads, wanted = [saved(x) for x in (q, k, v, mask)], [isinstance(x, Recorded) for x in operands[:3]]
    leading = 2 if surely(q.shape[1] == k.shape[1]) else 1

    def tensors() -> list[Any]:
        *others, mask = (read() for read in reads)
        is_boolean = mask is not None and mask.dtype == torch.bool
        return [*others, torch.where(mask, 0.0, -torch.inf) if is_boolean else mask]

    def pull(g: PerExampleGrad) -> Sequence[PerExampleGrad | None]:
        if g.rows_per_block(leading) is None or not has_cpu_kernel(g.grad, *(read() for read in reads)):
            return by_autograd(g)
        grads = attention_vjp(AttentionVjp._make([g.grad, *tensors(), is_causal, scale]))
        return [
            g.with_rows(grad, leading) for grad, is_wanted in zip(grads, wanted, strict=True) if is_wanted
        ]

    out.node.pull = pull
    link = links.AttentionLink(tensors, wanted, is_causal, scale, k.shape[2])
    return out.linked(link if leading == 2 else None)


def _with_gradients_in_values(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, **options: Any) -> Tensor:
    """With gradients in the mask alone, a GPU's backward can read illegal memory (pytorch/pytorch 148476)."""
    return F.scaled_dot_product_attention(q, k, v.requires_grad_(), mask, **options)


def _suits_kernel(q: Tensor, k: Tensor, v: Tensor, scale: Any) -> bool:
    """Whether they are [B, heads, tokens, width], and only the heads of keys and values are shared."""
    if not q.dim() == k.dim() == v.dim() == 4:
        return False
    has_batch = same_shape(k.shape[:3], v.shape[:3]) and surely(q.shape[0] == k.shape[0])
    are_fixed = all(isinstance(x, (int, float)) for x in (q.shape[1], k.shape[1], q.shape[3], scale or 0))
    if not (has_batch and are_fixed):
        return False
    return 0 < k.shape[1] <= q.shape[1] and q.shape[3] > 0 and concrete(k.shape[2]) <= _MOST_KEYS


RULES: dict[Callable, Callable] = {F.scaled_dot_product_attention: scaled_dot_product_attention}

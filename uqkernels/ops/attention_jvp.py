"""Attention's Jacobian on S tangents: torch's products around the fused softmax kernel."""

import torch
from torch import Tensor

from uqkernels._core import checks
from uqkernels._core.precision import product_dtype, variance_dtype, without_autocast
from uqkernels.backends.reference.attention import causal_mask, mask_bias, with_heads
from uqkernels.ops.attention import check_attention
from uqkernels.ops.jvp import softmax_jvp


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

    Each `*_dot` is [S, *shape], or None for zero. A query that may see no key gives zeros.
    """
    operands = {"query": query, "key": key, "value": value}
    for name, x in operands.items():
        checks.floating(name, x)
    batch = check_attention(query, key, value, attn_mask, is_causal, scale, enable_gqa)
    dots = [
        dot if dot is None else checks.tangent(f"{name}_dot", dot, name, x)
        for (name, x), dot in zip(operands.items(), (query_dot, key_dot, value_dot), strict=True)
    ]
    counts = [dot.shape[0] for dot in dots if dot is not None]
    if not counts or any(count != counts[0] for count in counts):
        raise ValueError(f"query_dot, key_dot and value_dot must give one number of tangents, not {counts}")

    dtype = product_dtype(query)
    heads = query.shape[-3] if enable_gqa else None

    def spread(x: Tensor) -> Tensor:
        """[n, *shape] over the whole batch. In a half type, scores would lose what the softmax keeps."""
        x = with_heads(x, heads).to(variance_dtype(query))
        x = x[(slice(None), *[None] * (len(batch) + 3 - x.dim()))]
        return x.expand(-1, *batch, -1, -1)

    q, k, v = (spread(x[None])[0] for x in operands.values())
    q_dot, k_dot, v_dot = (dot if dot is None else spread(dot) for dot in dots)
    mask = causal_mask(q, k) if is_causal else attn_mask
    with without_autocast(query.device):
        y, y_dot = _attend(
            q, k, v, q_dot, k_dot, v_dot, mask, q.shape[-1] ** -0.5 if scale is None else scale
        )
    return y.to(dtype), y_dot.to(dtype)


def _attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    q_dot: Tensor | None,
    k_dot: Tensor | None,
    v_dot: Tensor | None,
    mask: Tensor | None,
    scale: float,
) -> tuple[Tensor, Tensor]:
    q = q * scale
    scores, blind = q @ k.mT, None
    if mask is not None and k.shape[-2] > 0:
        bias, blind = mask_bias(mask, q.dtype)
        scores = scores + bias

    terms = []
    pairs = [(a, b) for a, b in ((q_dot, k * scale), (q, k_dot)) if a is not None and b is not None]
    if pairs:
        # q̇·kᵀ + q·k̇ᵀ as one product, so that the S x T x T result is written once.
        left, right = (torch.cat(torch.broadcast_tensors(*side), -1) for side in zip(*pairs, strict=True))
        weights, weights_dot = softmax_jvp(scores, left @ right.mT)
        terms.append(weights_dot @ v)
    else:
        weights = scores.softmax(-1)
    if v_dot is not None:
        # The tangents go side by side, so that the weights are not copied for each.
        columns = v_dot.movedim(0, -2)
        terms.append((weights @ columns.flatten(-2)).unflatten(-1, columns.shape[-2:]).movedim(-2, 0))

    y, y_dot = weights @ v, sum(terms[1:], terms[0])
    return (y, y_dot) if blind is None else (y.masked_fill(blind, 0), y_dot.masked_fill(blind, 0))

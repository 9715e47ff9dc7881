"""Moments of scaled dot-product attention."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from uqkernels._core.precision import product_dtype, result_var_dtype
from uqkernels.backends.interface import Backend
from uqkernels.backends.interface.moments import Attention
from uqkernels.backends.reference.moments import attention as reference
from uqkernels.moments import Moments
from uqkernels.ops.fused import Outputs, fused_op
from uqkernels.ops.moments.operands import check_broadcast, check_expands, check_factor, check_moments


def attention_moments(
    query: Moments | Tensor,
    key: Moments | Tensor,
    value: Moments | Tensor,
    attn_mask: Tensor | None = None,
    *,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
    score_variance: bool = True,
) -> Moments:
    """The mean and variance of `F.scaled_dot_product_attention`, whose arguments this follows.

    The result is exact for uncertain values. Uncertain queries and keys leave the mean alone and add to the
    variance to first order, with the scores taken as independent. A query that may see no key gives zeros.
    A negative variance gives NaN in each output variance that it enters, and may where a mask hides it.

    Args:
        query, key, value: [..., L, E], [..., S, E] and [..., S, D]. A bare tensor is certain.
        attn_mask: broadcasts to [..., L, S]. True lets a query see a key; floats are added to the scores.
        score_variance: whether uncertain queries and keys count. Without it they have no effect.

    Returns:
        Moments of shape [..., L, D]. The variance has the widest dtype of the variances given, and is at
        least float32 under autocast.
    """
    q, q_var = check_moments("query", query)
    k, k_var = check_moments("key", key)
    v, v_var = check_moments("value", value)
    batch = check_attention(q, k, v, attn_mask, is_causal, scale, enable_gqa)
    dtypes = product_dtype(q), result_var_dtype(q, q_var, k_var, v_var)
    if not score_variance:
        q_var = k_var = None
    is_float64 = torch.float64 in dtypes
    if attn_mask is not None and attn_mask.dtype == torch.float64 and not is_float64:
        attn_mask = attn_mask.float()

    if q.shape[:-2] != batch:
        q = q.expand(*batch, -1, -1)
        q_var = None if q_var is None else q_var.expand(*batch, -1, -1)
    operands = [_by_heads(x, batch) for x in (q, q_var, k, k_var, v, v_var)]
    operands.append(_by_heads(attn_mask, batch, may_broadcast=True))
    op = _OP.reference if is_float64 else _OP
    results = op(*operands, bool(is_causal), scale, *dtypes)
    return Moments(*(x if len(batch) == 2 else x.reshape(*batch, *x.shape[2:]) for x in results))


def _by_heads(x: Any, batch: tuple[int, ...], may_broadcast: bool = False) -> Any:
    """x as [batch, its own heads, rows, columns]. That is a view, unless x has over four dimensions."""
    if x is None:
        return None
    examples = batch[:-1] or (1,)
    if x.dim() < len(examples) + 3:
        x = x[(None,) * (len(examples) + 3 - x.dim())]
    if x.shape[:-3] != examples and not (may_broadcast and all(size == 1 for size in x.shape[:-3])):
        x = x.expand(*examples, -1, -1, -1)
    return x if x.dim() == 4 else x.flatten(0, -4)


def check_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    attn_mask: Tensor | None,
    is_causal: bool,
    scale: float | None,
    enable_gqa: bool,
) -> tuple[int, ...]:
    """Returns the leading dimensions of the result."""
    check_factor("key", k, q)
    check_factor("value", v, q)
    batch = _check_shapes(q, k, v, enable_gqa)
    if scale is not None and not isinstance(scale, (int, float, torch.SymFloat)):
        raise TypeError(f"scale must be a number or None, got {type(scale).__name__}")
    if attn_mask is not None:
        dtype = attn_mask.dtype if isinstance(attn_mask, Tensor) else None
        if dtype is None or not (dtype == torch.bool or dtype.is_floating_point):
            raise TypeError("attn_mask must be a boolean or floating-point tensor")
        if attn_mask.device != q.device:
            raise ValueError(f"attn_mask must be on {q.device}, got {attn_mask.device}")
        if is_causal:
            raise ValueError("attn_mask cannot be given with is_causal=True")
        check_expands("attn_mask", attn_mask, (*batch, q.shape[-2], k.shape[-2]))
    return batch


def _check_shapes(q: Tensor, k: Tensor, v: Tensor, enable_gqa: bool) -> tuple[int, ...]:
    rank = 3 if enable_gqa else 2
    batch: tuple[int, ...] = q.shape[:-2]
    for name, x in (("query", q), ("key", k), ("value", v)):
        if x.dim() < rank:
            raise ValueError(f"{name} must have at least {rank} dimensions, got shape {tuple(x.shape)}")
        if enable_gqa and (x.shape[-3] == 0 or q.shape[-3] % x.shape[-3] != 0):
            raise ValueError(f"the {x.shape[-3]} heads of {name} must divide the {q.shape[-3]} of query")
        leading = (*x.shape[:-3], 1) if enable_gqa else x.shape[:-2]
        batch = check_broadcast(f"the leading dimensions of {name}", leading, batch)
    if q.shape[-1] == 0:
        raise ValueError("query must have at least one feature")
    if k.shape[-1] != q.shape[-1]:
        raise ValueError(f"key must have the {q.shape[-1]} features of query, got {k.shape[-1]}")
    if v.shape[-2] != k.shape[-2]:
        raise ValueError(f"value must have the {k.shape[-2]} positions of key, got {v.shape[-2]}")
    return batch


def _forward(backend: Backend, a: Attention) -> Outputs:
    mean, var = (a.q.new_empty((*a.q.shape[:3], a.v.shape[3]), dtype=x) for x in (a.mean_dtype, a.var_dtype))
    if mean.numel() == 0 or a.v.numel() == 0:
        return mean.zero_(), var.zero_()
    backend.attention_forward(a, mean, var)
    return mean, var


def _backward(backend: Backend, a: Attention, given: Sequence[Tensor], needed: list[bool]) -> Outputs:
    tensors: list[Any] = [a.q, a.q_var, a.k, a.k_var, a.v, a.v_var, a.mask]
    # The kernel gives each head of the queries its own gradients of keys and values.
    shapes = [None if x is None else (*a.q.shape[:2], *x.shape[2:]) for x in tensors[:-1]]
    shapes.append(None if a.mask is None else a.mask.shape)
    grads = [
        a.q.new_zeros(shape, dtype=torch.float32) if shape and is_needed else None
        for shape, is_needed in zip(shapes, needed, strict=True)
    ]
    if given[0].numel() != 0 and a.v.numel() != 0:
        backend.attention_backward(a, given[0], given[1], grads)
    return tuple(
        None if grad is None else _over_groups(grad, x.shape[1]).to(x.dtype)
        for grad, x in zip(grads, tensors, strict=True)
    )


def _over_groups(grad: Tensor, heads: int) -> Tensor:
    """The sum over the queries' heads that share each of these heads."""
    return grad if grad.shape[1] == heads else grad.unflatten(1, (heads, grad.shape[1] // heads)).sum(2)


_OP = fused_op(
    "attention_moments", "attention", Attention, 2, reference.attention_moments, _forward, _backward
)

"""Rules for softmax and attention, to first order in the noise of the scores."""

from typing import Any

import torch
from torch import Tensor

from uqkernels._core.precision import product_dtype, variance_dtype, without_autocast
from uqkernels.backends.reference.moments.attention import (
    average_values,
    mask_bias,
    matmul_variance,
    with_heads,
)
from uqkernels.engines.moments.gaussian import Gaussian, Operand, var_of
from uqkernels.engines.moments.lineage import Lineage
from uqkernels.moments import Moments
from uqkernels.ops.moments.attention import attention_moments
from uqkernels.tracing.errors import Refusal
from uqkernels.tracing.rules.composites import refuse_dropout
from uqkernels.tracing.rules.tables import by_spelling
from uqkernels.tracing.trace import mean_of


class Softmax(Gaussian):
    """A softmax over the last dimension, which remembers the variance of its scores.

    Its weights sum to one, so their noise is far from independent. With the scores at hand, a product with
    values gets the same moments as fused attention.
    """

    def __init__(self, mean: Tensor, var: Tensor, lineage: Lineage, score_var: Tensor) -> None:
        super().__init__(mean, var, lineage)
        self.score_var = score_var

    def with_mean(self, mean: Tensor) -> "Softmax":
        return Softmax(mean, self.var, self.lineage, self.score_var.to(mean.device))


def softmax(input: Gaussian, dim: int | None = None, dtype: Any = None, _stacklevel: int = 3) -> Gaussian:
    if dim is None:
        raise Refusal("dim must be given.")
    mean = input.mean.softmax(dim, dtype=dtype)
    weights = mean.to(input.var.dtype)
    var = weights.square() * _log_softmax_variance(weights, input.var, dim)
    if dim in (-1, mean.dim() - 1):
        return Softmax(mean, var, input.lineage, input.var)
    return Gaussian(mean, var, input.lineage)


def log_softmax(input: Gaussian, dim: int | None = None, dtype: Any = None, _stacklevel: int = 3) -> Gaussian:
    if dim is None:
        raise Refusal("dim must be given.")
    var = _log_softmax_variance(input.mean.softmax(dim, dtype=input.var.dtype), input.var, dim)
    return Gaussian(input.mean.log_softmax(dim, dtype=dtype), var, input.lineage)


def _log_softmax_variance(weights: Tensor, score_var: Tensor, dim: int) -> Tensor:
    """varᵢ = (1 − Aᵢ)²sᵢ + Σⱼ≠ᵢ Aⱼ²sⱼ"""
    # For the largest weight, both differences would cancel: sum the others instead.
    is_top = torch.zeros_like(weights, dtype=torch.bool).scatter_(
        dim, weights.argmax(dim, keepdim=True), True
    )

    def sum_of_others(x: Tensor) -> Tensor:
        without_top = x.masked_fill(is_top, 0).sum(dim, keepdim=True)
        return torch.where(is_top, without_top, x.sum(dim, keepdim=True) - x)

    from_others = sum_of_others(weights.square() * score_var)
    return torch.addcmul(from_others, sum_of_others(weights).square(), score_var)


def attend(weights: Softmax, value: Operand) -> Gaussian:
    """weights @ value."""
    dtype = weights.var.dtype
    v = mean_of(value)
    with without_autocast(weights.mean.device):
        mean, var = average_values(
            weights.mean.to(dtype), weights.score_var.to(dtype), v.to(dtype), var_of(value)
        )
    return Gaussian(mean.to(product_dtype(v)), var)


def scaled_dot_product_attention(
    query: Operand,
    key: Operand,
    value: Operand,
    attn_mask: Operand | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    **options: Any,
) -> Gaussian:
    refuse_dropout(dropout_p)
    if isinstance(attn_mask, Gaussian):
        if is_causal:
            raise ValueError("attn_mask cannot be given with is_causal=True")
        return _with_uncertain_bias(query, key, value, attn_mask, **options)
    q, k, v = (Moments(x.mean, x.var) if isinstance(x, Gaussian) else x for x in (query, key, value))
    return Gaussian(*attention_moments(q, k, v, attn_mask, is_causal=is_causal, **options))


def _with_uncertain_bias(
    query: Operand, key: Operand, value: Operand, bias: Gaussian, scale: Any = None, enable_gqa: bool = False
) -> Gaussian:
    """The steps of eager attention. The fused op has no term for the noise of a bias."""
    like = mean_of(query)
    dtype = variance_dtype(like)
    heads = like.shape[-3] if enable_gqa else None
    operands = query, key, value
    q, k, v = (with_heads(mean_of(x), heads).to(dtype) for x in operands)
    q_var, k_var, v_var = (with_heads(x.var, heads) if isinstance(x, Gaussian) else None for x in operands)
    scale = q.shape[-1] ** -0.5 if scale is None else scale
    with without_autocast(q.device):
        offset, blind = mask_bias(bias.mean, dtype)
        weights = (q @ k.mT * scale + offset).softmax(-1)
        var = matmul_variance(q, q_var, k.mT, None if k_var is None else k_var.mT)
        var = bias.var.expand_as(weights) if var is None else var * scale**2 + bias.var
        mean, var = average_values(weights, var.to(dtype), v, v_var)
    return Gaussian(mean.masked_fill(blind, 0).to(product_dtype(like)), var.masked_fill(blind, 0))


RULES = by_spelling(
    {
        "softmax": softmax,
        "log_softmax": log_softmax,
        "scaled_dot_product_attention": scaled_dot_product_attention,
    }
)

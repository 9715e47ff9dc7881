"""Moments of scaled dot-product attention, to first order in the noise of the scores.

With A the softmax of the mean scores and s the variance of the scores:

    mean = Σⱼ Aⱼμⱼ          var = Σⱼ Aⱼ²vⱼ + Σⱼ Aⱼ²sⱼ(μⱼ − mean)²
"""

from typing import Any

import torch
from torch import Tensor

from uqkernels._core.precision import without_autocast
from uqkernels.backends.interface.moments import Attention
from uqkernels.backends.reference.moments.common import nan_if_negative
from uqkernels.backends.reference.moments.linear import second_moment
from uqkernels.moments import Moments


def attention_moments(a: Attention) -> tuple[Tensor, Tensor]:
    dtype = torch.promote_types(torch.promote_types(a.mean_dtype, a.var_dtype), torch.float32)
    scale, mask = score_scale(a.q, a.scale), a.mask
    if a.is_causal:
        mask = torch.ones(a.q.shape[-2], a.k.shape[-2], dtype=torch.bool, device=a.q.device).tril()

    def lay_out(x: Any) -> Any:
        """An operand, copied once for all its products, with one head for each head of the query."""
        return x if x is None else with_heads(x, a.q.shape[-3]).to(dtype).contiguous()

    q, q_var, k, k_var, v, v_var = map(lay_out, (a.q, a.q_var, a.k, a.k_var, a.v, a.v_var))
    with without_autocast(q.device):
        q, q_var = q * scale, None if q_var is None else q_var * scale**2
        scores = q @ k.mT
        blind = None
        if mask is not None and k.shape[-2] > 0:
            bias, blind = mask_bias(mask, dtype)
            scores = scores + bias
        score_var = matmul_variance(q, q_var, k.mT, None if k_var is None else k_var.mT)
        mean, var = average_values(scores.softmax(-1), score_var, v, v_var)

    reaches = (q_var, (-1,)), (k_var, (-2, -1)), (v_var, (-2,))
    flags = [nan_if_negative(given, dims) for given, dims in reaches if given is not None]
    if flags:
        var = var + sum(flags)
    if blind is not None:
        mean, var = mean.masked_fill(blind, 0), var.masked_fill(blind, 0)
    return mean.to(a.mean_dtype), var.to(a.var_dtype)


def score_scale(q: Tensor, scale: float | None) -> float:
    return q.shape[-1] ** -0.5 if scale is None else scale


def matmul_variance(a: Tensor, a_var: Tensor | None, b: Tensor, b_var: Tensor | None) -> Tensor | None:
    """The variance of a @ b for independent a and b, or None if both are certain."""
    if a_var is None:
        return None if b_var is None else a.square() @ b_var
    var = a_var @ second_moment(b, b_var)
    return var if b_var is None else var + a.square() @ b_var


def average_values(
    weights: Tensor, score_var: Tensor | None, value: Tensor, value_var: Tensor | None
) -> Moments:
    """Moments of weights @ value, where `weights` is the softmax of scores with variance `score_var`."""
    if score_var is None or value.shape[-2] == 0:
        mean = weights @ value
        return Moments(mean, torch.zeros_like(mean) if value_var is None else weights.square() @ value_var)

    # Σⱼ wⱼ(μⱼ − mean)² has to be expanded into products to avoid a T x T x D tensor, and the expansion
    # cancels in two cases. When one key takes nearly all the weight, its μⱼ is nearly the mean: that key
    # is taken out of the products. When the values share an offset, so does the mean: they are centred.
    top_weight, top = weights.max(-1, keepdim=True)
    others = weights.scatter(-1, top, 0.0)
    top_value = _rows(value, top)
    centre = top_value.detach().mean(-2, keepdim=True)
    centred, top_centred = value - centre, top_value - centre

    # A NaN weight must show, even where there is no other key.
    rest = others.sum(-1, keepdim=True) + 0 * top_weight
    shift = torch.addcmul(others @ centred, rest, top_centred, value=-1)
    mean_centred = top_centred + shift

    others_squared, top_squared = others.square(), top_weight.square()
    w = others_squared * score_var
    cross = torch.addcmul(w @ centred, w.sum(-1, keepdim=True), mean_centred, value=-0.5)
    var = torch.addcmul(w @ centred.square(), mean_centred, cross, value=-2).clamp_min(0)
    var = torch.addcmul(var, top_squared * score_var.expand_as(w).gather(-1, top), shift.square())
    if value_var is not None:
        var = torch.addcmul(var + others_squared @ value_var, top_squared, _rows(value_var, top))
    return Moments(top_value + shift, var)


def _rows(value: Tensor, index: Tensor) -> Tensor:
    """The rows of `value` [..., S, D] that `index` [..., L, 1] names, as [..., L, D]."""
    batch = torch.broadcast_shapes(value.shape[:-2], index.shape[:-2])
    return value.expand(*batch, -1, -1).gather(-2, index.expand(*batch, -1, value.shape[-1]))


def with_heads(x: Tensor, heads: int | None) -> Tensor:
    """In grouped-query attention, each head repeated for the queries that share it."""
    return x if heads is None or x.shape[-3] == heads else x.repeat_interleave(heads // x.shape[-3], -3)


def mask_bias(mask: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """The mask as a term to add to the scores, and the queries that it leaves without a key."""
    if mask.dtype == torch.bool:
        mask = torch.zeros_like(mask, dtype=dtype).masked_fill(~mask, -torch.inf)
    bias = torch.atleast_2d(mask.to(dtype))
    blind = bias.isneginf().all(-1, keepdim=True)
    if bias.shape[-2] == 0:
        return bias, blind
    # Such queries get zeros in the end. Until then they see what the others see, which keeps NaN out
    # of the gradients and padding out of the centre of the values.
    seen = bias.detach().amax(-2, keepdim=True).clamp_min(torch.finfo(dtype).min / 2)
    return torch.where(blind, seen, bias), blind

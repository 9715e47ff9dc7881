"""Batched Jacobian-vector products: the local derivative once, broadcast over the tangents."""

import torch
import torch.nn.functional as F
from torch import Tensor

from uqkernels._core.precision import product_dtype, widened, without_autocast
from uqkernels._core.torch_internals import transform_active
from uqkernels.backends.interface.tangents import ActivationJvp, NormJvp, NormVjp, SoftmaxJvp
from uqkernels.backends.reference.moments.activations import ACTIVATIONS, parameters
from uqkernels.backends.reference.moments.attention import mask_bias, score_scale, with_heads


def _per_sample(vectors: Tensor, x: Tensor) -> Tensor:
    """[S, D] as [S, 1, ..., 1, D], beside the tangents of x."""
    return widened(vectors)[(slice(None), *[None] * (x.dim() - 1))]


def activation_jvp(a: ActivationJvp) -> tuple[Tensor, Tensor]:
    y, slope = ACTIVATIONS[a.activation].point(widened(a.x), *parameters(a))
    total = a.x_dot if a.bias_dot is None else a.x_dot + _per_sample(a.bias_dot, a.x)
    return y.to(a.x.dtype), (widened(total) * slope).to(a.x_dot.dtype)


def norm_jvp(a: NormJvp) -> tuple[Tensor, Tensor]:
    d, d_dot = widened(a.x), widened(a.x_dot)
    if a.centered:
        d = d - d.detach().mean(-1, keepdim=True)
        d, d_dot = d - d.mean(-1, keepdim=True), d_dot - d_dot.mean(-1, keepdim=True)
    rho = torch.rsqrt(d.square().mean(-1, keepdim=True) + a.eps)
    m_hat = d * rho
    y, gain = (m_hat, rho) if a.weight is None else (m_hat * a.weight, rho * a.weight)
    y_dot = torch.addcmul(d_dot, m_hat, (d_dot * m_hat).mean(-1, keepdim=True), value=-1) * gain
    if a.bias is not None:
        y = y + a.bias
    if a.weight_dot is not None:
        y_dot = torch.addcmul(y_dot, _per_sample(a.weight_dot, a.x), m_hat)
    if a.bias_dot is not None:
        y_dot = y_dot + _per_sample(a.bias_dot, a.x)
    return y.to(a.x.dtype), y_dot.to(a.x_dot.dtype)


def norm_vjp(a: NormVjp) -> tuple[Tensor]:
    """Without its weight, a norm's Jacobian is symmetric."""
    grads = a.grads if a.weight is None else widened(a.grads) * a.weight
    return (norm_jvp(NormJvp(a.x, grads, None, None, None, None, a.eps, a.centered))[1].to(a.grads.dtype),)


def softmax_jvp(a: SoftmaxJvp) -> tuple[Tensor, Tensor]:
    y = widened(a.x).softmax(-1)
    weighted = y * a.x_dot
    y_dot = torch.addcmul(weighted, y, weighted.sum(-1, keepdim=True), value=-1)
    return y.to(a.x.dtype), y_dot.to(a.x_dot.dtype)


def written_out_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """`F.scaled_dot_product_attention` in steps that have every derivative. It holds all the weights."""
    dtype, heads = product_dtype(query), query.shape[-3] if enable_gqa else None
    q, k, v = (widened(with_heads(x, heads)) for x in (query, key, value))
    with without_autocast(q.device):
        scores, blind = (q * score_scale(q, scale)) @ k.mT, None
        if is_causal:
            is_later = torch.ones(scores.shape[-2:], dtype=torch.bool, device=q.device).triu(1)
            scores = scores.masked_fill(is_later, -torch.inf)
        if attn_mask is not None and k.shape[-2] > 0:
            bias, blind = mask_bias(attn_mask, q.dtype)
            scores = scores + bias
        y = F.dropout(_softmax(scores), dropout_p, training=dropout_p > 0) @ v
    return (y if blind is None else y.masked_fill(blind, 0)).to(dtype)


def _softmax(scores: Tensor) -> Tensor:
    """The tangent of torch's softmax of a dual tensor has no backward: it overwrites what that would read."""
    if not transform_active() or scores.shape[-1] == 0:
        return scores.softmax(-1)
    exponentials = (scores - scores.detach().amax(-1, keepdim=True)).exp()
    return exponentials / exponentials.sum(-1, keepdim=True)

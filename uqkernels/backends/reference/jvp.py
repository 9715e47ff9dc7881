"""Batched Jacobian-vector products: the local derivative once, broadcast over the tangents."""

import torch
from torch import Tensor

from uqkernels._core.precision import widened
from uqkernels.backends.reference.activations import ACTIVATIONS


def _per_sample(vectors: Tensor, x: Tensor) -> Tensor:
    """[S, D] as [S, 1, ..., 1, D], beside the tangents of x."""
    return widened(vectors)[(slice(None), *[None] * (x.dim() - 1))]


def activation_jvp(
    x: Tensor, x_dot: Tensor, bias_dot: Tensor | None, activation: str, *parameter: float
) -> tuple[Tensor, Tensor]:
    y, slope = ACTIVATIONS[activation].point(widened(x), *parameter)
    total = x_dot if bias_dot is None else x_dot + _per_sample(bias_dot, x)
    return y.to(x.dtype), (widened(total) * slope).to(x_dot.dtype)


def norm_jvp(
    x: Tensor,
    x_dot: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    weight_dot: Tensor | None,
    bias_dot: Tensor | None,
    eps: float,
    centered: bool,
) -> tuple[Tensor, Tensor]:
    d, d_dot = widened(x), widened(x_dot)
    if centered:
        d = d - d.detach().mean(-1, keepdim=True)
        d, d_dot = d - d.mean(-1, keepdim=True), d_dot - d_dot.mean(-1, keepdim=True)
    rho = torch.rsqrt(d.square().mean(-1, keepdim=True) + eps)
    m_hat = d * rho
    y, gain = (m_hat, rho) if weight is None else (m_hat * weight, rho * weight)
    y_dot = torch.addcmul(d_dot, m_hat, (d_dot * m_hat).mean(-1, keepdim=True), value=-1) * gain
    if bias is not None:
        y = y + bias
    if weight_dot is not None:
        y_dot = torch.addcmul(y_dot, _per_sample(weight_dot, x), m_hat)
    if bias_dot is not None:
        y_dot = y_dot + _per_sample(bias_dot, x)
    return y.to(x.dtype), y_dot.to(x_dot.dtype)


def softmax_jvp(x: Tensor, x_dot: Tensor) -> tuple[Tensor, Tensor]:
    y = widened(x).softmax(-1)
    weighted = y * x_dot
    y_dot = torch.addcmul(weighted, y, weighted.sum(-1, keepdim=True), value=-1)
    return y.to(x.dtype), y_dot.to(x_dot.dtype)

"""Batched Jacobian-vector products: the local derivative once, broadcast over the tangents."""

import torch
from torch import Tensor

from uqkernels._core.precision import widened
from uqkernels.backends.interface.tangents import ActivationJvp, NormJvp, SoftmaxJvp
from uqkernels.backends.reference.moments.activations import ACTIVATIONS, parameters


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


def softmax_jvp(a: SoftmaxJvp) -> tuple[Tensor, Tensor]:
    y = widened(a.x).softmax(-1)
    weighted = y * a.x_dot
    y_dot = torch.addcmul(weighted, y, weighted.sum(-1, keepdim=True), value=-1)
    return y.to(a.x.dtype), y_dot.to(a.x_dot.dtype)

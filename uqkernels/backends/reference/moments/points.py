"""Each activation's value and slope at a certain input, and its second derivative there."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from uqkernels.backends.reference.moments.common import cdf, pdf


def relu(x: Tensor) -> tuple[Tensor, Tensor]:
    return F.relu(x), (~(x <= 0)).to(x.dtype)


def leaky_relu(x: Tensor, a: float) -> tuple[Tensor, Tensor]:
    return F.leaky_relu(x, a), torch.where(x > 0, torch.ones_like(x), a)


def tanh(x: Tensor) -> tuple[Tensor, Tensor]:
    return x.tanh(), 4 * sigmoid(2 * x)[1]


def gelu_tanh(x: Tensor) -> tuple[Tensor, Tensor]:
    t, linear = x.clamp(-20, 20), math.sqrt(8 / math.pi)
    gate, gate_slope = sigmoid(linear * t * (1 + 0.044715 * t * t))
    return x * gate, gate + t * gate_slope * linear * (1 + 3 * 0.044715 * t * t)


def sigmoid(x: Tensor) -> tuple[Tensor, Tensor]:
    y = x.sigmoid()
    return y, y * (-x).sigmoid()


def silu(x: Tensor) -> tuple[Tensor, Tensor]:
    gate, gate_slope = sigmoid(x)
    return x * gate, gate + x * gate_slope


def gelu(x: Tensor) -> tuple[Tensor, Tensor]:
    gate = cdf(x)
    return x * gate, gate + x * pdf(x)


def softplus(x: Tensor, beta: float) -> tuple[Tensor, Tensor]:
    return F.softplus(x, beta, 40), (beta * x).sigmoid()


def elu(x: Tensor, alpha: float) -> tuple[Tensor, Tensor]:
    return F.elu(x, alpha), torch.where(x > 0, 1.0, alpha * torch.where(x > 0, 0.0, x).exp())


def no_curvature(x: Tensor, *_: float) -> Tensor:
    return torch.zeros_like(x)


def sigmoid_curvature(x: Tensor) -> Tensor:
    return sigmoid(x)[1] * torch.tanh(-0.5 * x)


def tanh_curvature(x: Tensor) -> Tensor:
    return 8 * sigmoid_curvature(2 * x)


def silu_curvature(x: Tensor) -> Tensor:
    t = x.clamp(-800, 800)
    return sigmoid(t)[1] * (2 - t * torch.tanh(0.5 * t))


def gelu_curvature(x: Tensor) -> Tensor:
    t = x.clamp(-40, 40)
    return pdf(t) * (2 - t * t)


def gelu_tanh_curvature(x: Tensor) -> Tensor:
    t, linear = x.clamp(-20, 20), math.sqrt(8 / math.pi)
    z, z_by_t = linear * t * (1 + 0.044715 * t * t), linear * (1 + 3 * 0.044715 * t * t)
    return sigmoid(z)[1] * (2 * z_by_t + t * (6 * 0.044715 * linear * t - torch.tanh(0.5 * z) * z_by_t**2))


def softplus_curvature(x: Tensor, beta: float) -> Tensor:
    return beta * sigmoid(beta * x)[1]


def elu_curvature(x: Tensor, alpha: float) -> Tensor:
    return alpha * torch.where(x >= 0, -math.inf, x).exp()

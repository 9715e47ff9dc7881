"""The table of activations."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from uqkernels._core.precision import widened
from uqkernels.backends.reference import logistic, points, rectifiers
from uqkernels.backends.reference.common import variance


class Formulas(NamedTuple):
    """Both take the activation's parameter last, if it has one."""

    moments: Callable[..., tuple[Tensor, Tensor]]
    point: Callable[..., tuple[Tensor, Tensor]]
    has_parameter: bool = False


ACTIVATIONS = {
    "relu": Formulas(rectifiers.relu, points.relu),
    "gelu": Formulas(rectifiers.gelu, points.gelu),
    "gelu_tanh": Formulas(rectifiers.gelu_tanh, points.gelu_tanh),
    "sigmoid": Formulas(logistic.sigmoid, points.sigmoid),
    "tanh": Formulas(logistic.tanh, points.tanh),
    "silu": Formulas(logistic.silu, points.silu),
    "leaky_relu": Formulas(rectifiers.leaky_relu, points.leaky_relu, has_parameter=True),
}
WITHOUT_PARAMETER = [name for name, row in ACTIVATIONS.items() if not row.has_parameter]


def activation_moments(
    mean: Tensor, var: Tensor, var_scale: Tensor | None, activation: str, *parameter: float
) -> tuple[Tensor, Tensor]:
    out_mean, out_var = ACTIVATIONS[activation].moments(widened(mean), variance(var, var_scale), *parameter)
    # Not `clamp`: at v = 0 the gradient must pass.
    return out_mean.to(mean.dtype), torch.where(out_var < 0, 0.0, out_var).to(var.dtype)

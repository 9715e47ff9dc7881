"""The table of activations."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from uqkernels._core.precision import widened
from uqkernels.backends.interface.moments import Activation
from uqkernels.backends.interface.tangents import ActivationJvp
from uqkernels.backends.reference.moments import exponential, logistic, points, rectifiers
from uqkernels.backends.reference.moments.common import variance


class Formulas(NamedTuple):
    """Each of its formulas takes the activation's parameter last, if it has one."""

    moments: Callable[..., tuple[Tensor, Tensor]]
    point: Callable[..., tuple[Tensor, Tensor]]
    curvature: Callable[..., Tensor]
    has_parameter: bool = False


ACTIVATIONS = {
    "relu": Formulas(rectifiers.relu, points.relu, points.no_curvature),
    "gelu": Formulas(rectifiers.gelu, points.gelu, points.gelu_curvature),
    "gelu_tanh": Formulas(rectifiers.gelu_tanh, points.gelu_tanh, points.gelu_tanh_curvature),
    "sigmoid": Formulas(logistic.sigmoid, points.sigmoid, points.sigmoid_curvature),
    "tanh": Formulas(logistic.tanh, points.tanh, points.tanh_curvature),
    "silu": Formulas(logistic.silu, points.silu, points.silu_curvature),
    "leaky_relu": Formulas(rectifiers.leaky_relu, points.leaky_relu, points.no_curvature, has_parameter=True),
    "softplus": Formulas(
        exponential.softplus, points.softplus, points.softplus_curvature, has_parameter=True
    ),
    "elu": Formulas(exponential.elu, points.elu, points.elu_curvature, has_parameter=True),
}
WITHOUT_PARAMETER = [name for name, row in ACTIVATIONS.items() if not row.has_parameter]


def parameters(a: Activation | ActivationJvp) -> tuple[float, ...]:
    """The last arguments of the activation's formulas."""
    return () if a.activation in WITHOUT_PARAMETER else (a.parameter,)


def activation_moments(a: Activation) -> tuple[Tensor, Tensor]:
    mu, v = widened(a.mean), variance(a.var, a.var_scale)
    mean, var = ACTIVATIONS[a.activation].moments(mu, v, *parameters(a))
    # Not `clamp`: at v = 0 the gradient must pass.
    return mean.to(a.mean.dtype), torch.where(var < 0, 0.0, var).to(a.var.dtype)

"""The mean and variance of f(X) for X ~ N(mean, var), element by element.

In each op `mean` and `var` broadcast, `var=None` means certain, and the scalar `var_scale` multiplies `var`.
"""

import numbers
from typing import Any

import torch
from torch import Tensor

from uqkernels._core import checks
from uqkernels.backends.buffers import laid_out
from uqkernels.backends.reference.activations import activation_moments
from uqkernels.moments import Moments
from uqkernels.ops.fused import FusedOp, Outputs

_GELU_FORMS = {"none": "gelu", "tanh": "gelu_tanh"}


def relu_moments(mean: Tensor, var: Tensor | None, *, var_scale: Tensor | float | None = None) -> Moments:
    """The moments of `F.relu` of a Gaussian."""
    return moments_by_name("relu", mean, var, var_scale)


def leaky_relu_moments(
    mean: Tensor, var: Tensor | None, negative_slope: float = 0.01, *, var_scale: Tensor | float | None = None
) -> Moments:
    """The moments of `F.leaky_relu` of a Gaussian."""
    return moments_by_name("leaky_relu", mean, var, var_scale, checked_slope(negative_slope))


def gelu_moments(
    mean: Tensor, var: Tensor | None, approximate: str = "none", *, var_scale: Tensor | float | None = None
) -> Moments:
    """The moments of `F.gelu` of a Gaussian. With `approximate="tanh"` they are exact only at `var` = 0."""
    return moments_by_name(gelu_form(approximate), mean, var, var_scale)


def tanh_moments(mean: Tensor, var: Tensor | None, *, var_scale: Tensor | float | None = None) -> Moments:
    """The moments of `torch.tanh` of a Gaussian."""
    return moments_by_name("tanh", mean, var, var_scale)


def sigmoid_moments(mean: Tensor, var: Tensor | None, *, var_scale: Tensor | float | None = None) -> Moments:
    """The moments of `torch.sigmoid` of a Gaussian."""
    return moments_by_name("sigmoid", mean, var, var_scale)


def silu_moments(mean: Tensor, var: Tensor | None, *, var_scale: Tensor | float | None = None) -> Moments:
    """The moments of `F.silu` of a Gaussian."""
    return moments_by_name("silu", mean, var, var_scale)


def gelu_form(approximate: str) -> str:
    if not isinstance(approximate, str) or approximate not in _GELU_FORMS:
        raise ValueError(f'approximate must be "none" or "tanh", not {approximate!r}')
    return _GELU_FORMS[approximate]


def checked_slope(negative_slope: float) -> float:
    if not isinstance(negative_slope, numbers.Real):
        raise TypeError(f"negative_slope must be a number, not {type(negative_slope).__name__}")
    return float(negative_slope)


def with_and_without_parameter(name: str, tensors: list[str], *functions: Any) -> tuple[FusedOp, FusedOp]:
    """Two ops, indexed by the number of parameters: exported programs hold the schema of the first."""
    return (
        FusedOp(name, tensors, ["str activation"], 2, *functions),
        FusedOp(f"parametric_{name}", tensors, ["str activation", "float parameter"], 2, *functions),
    )


def moments_by_name(
    activation: str, mean: Tensor, var: Tensor | None, var_scale: Tensor | float | None, *parameter: float
) -> Moments:
    mean, var = checks.mean_and_var(mean, var)
    return Moments(*_OPS[len(parameter)](mean, var, checks.scale(var_scale, mean), activation, *parameter))


def _forward(
    backend: Any, mean: Tensor, var: Tensor, var_scale: Tensor | None, activation: str, *parameter: float
) -> Outputs:
    # As in torch's own elementwise ops, the outputs keep the input's layout, such as channels-last.
    out_mean = torch.empty_like(mean)
    out_var = torch.empty_like(mean, dtype=var.dtype)
    tensors = laid_out(mean, out_mean), laid_out(var, out_mean), out_mean, out_var
    backend.activation_forward(activation, tensors, var_scale, *parameter)
    return out_mean, out_var


def _backward(
    backend: Any,
    grad_out_mean: Tensor,
    grad_out_var: Tensor,
    mean: Tensor,
    var: Tensor,
    var_scale: Tensor | None,
    activation: str,
    *rest: Any,
) -> Outputs:
    *parameter, needed = rest
    grad_mean = torch.empty_like(mean)
    grad_var = torch.empty_like(mean, dtype=var.dtype)
    grad_scale = torch.empty_like(var_scale) if needed[2] and var_scale is not None else None
    inputs = (laid_out(x, grad_mean) for x in (grad_out_mean, grad_out_var, mean, var))
    backend.activation_backward(activation, (*inputs, grad_mean, grad_var), var_scale, grad_scale, *parameter)
    return grad_mean, grad_var, grad_scale


_OPS = with_and_without_parameter(
    "activation_moments",
    ["Tensor mean", "Tensor var", "Tensor? var_scale"],
    activation_moments,
    _forward,
    _backward,
)

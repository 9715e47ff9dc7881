"""The mean and variance of f(X) for X ~ N(mean, var), element by element.

In each op `mean` and `var` broadcast, `var=None` means certain, and the scalar `var_scale` multiplies `var`.
"""

import numbers
from collections.abc import Sequence

import torch
from torch import Tensor

from uqkernels._core import checks
from uqkernels._core.checks import Scale, Var
from uqkernels.backends.buffers import laid_out
from uqkernels.backends.interface import Backend
from uqkernels.backends.interface.moments import Activation, Grads
from uqkernels.backends.reference.moments.activations import activation_moments
from uqkernels.moments import Moments
from uqkernels.ops.fused import Outputs, fused_op

_GELU_FORMS = {"none": "gelu", "tanh": "gelu_tanh"}
# Torch's softplus jumps by exp(−threshold) where it turns linear. From here on that is float32's rounding.
LEAST_THRESHOLD = 15


def relu_moments(mean: Tensor, var: Var, *, var_scale: Scale = None) -> Moments:
    """The moments of `F.relu` of a Gaussian."""
    return moments_by_name("relu", mean, var, var_scale)


def leaky_relu_moments(
    mean: Tensor, var: Var, negative_slope: float = 0.01, *, var_scale: Scale = None
) -> Moments:
    """The moments of `F.leaky_relu` of a Gaussian."""
    return moments_by_name("leaky_relu", mean, var, var_scale, checked_slope(negative_slope))


def gelu_moments(mean: Tensor, var: Var, approximate: str = "none", *, var_scale: Scale = None) -> Moments:
    """The moments of `F.gelu` of a Gaussian. With `approximate="tanh"` they are exact only at `var` = 0."""
    return moments_by_name(gelu_form(approximate), mean, var, var_scale)


def tanh_moments(mean: Tensor, var: Var, *, var_scale: Scale = None) -> Moments:
    """The moments of `torch.tanh` of a Gaussian."""
    return moments_by_name("tanh", mean, var, var_scale)


def sigmoid_moments(mean: Tensor, var: Var, *, var_scale: Scale = None) -> Moments:
    """The moments of `torch.sigmoid` of a Gaussian."""
    return moments_by_name("sigmoid", mean, var, var_scale)


def silu_moments(mean: Tensor, var: Var, *, var_scale: Scale = None) -> Moments:
    """The moments of `F.silu` of a Gaussian."""
    return moments_by_name("silu", mean, var, var_scale)


def softplus_moments(
    mean: Tensor, var: Var, beta: float = 1.0, threshold: float = 20.0, *, var_scale: Scale = None
) -> Moments:
    """The moments of `F.softplus` of a Gaussian: log(1 + exp(`beta`·x)) / `beta`.

    `threshold` must be at least 15. There it changes no digit of float32, so the kernel does not read it.
    """
    name, parameter = kernel_of("softplus", beta=beta, threshold=threshold)
    return moments_by_name(name, mean, var, var_scale, parameter)


def elu_moments(mean: Tensor, var: Var, alpha: float = 1.0, *, var_scale: Scale = None) -> Moments:
    """The moments of `F.elu` of a Gaussian: x above zero, and `alpha`·(exp(x) − 1) below."""
    return moments_by_name("elu", mean, var, var_scale, _number("alpha", alpha))


def gelu_form(approximate: str) -> str:
    if not isinstance(approximate, str) or approximate not in _GELU_FORMS:
        raise ValueError(f'approximate must be "none" or "tanh", not {approximate!r}')
    return _GELU_FORMS[approximate]


def checked_slope(negative_slope: float) -> float:
    return _number("negative_slope", negative_slope)


def _number(name: str, x: float) -> float:
    if not isinstance(x, numbers.Real):
        raise TypeError(f"{name} must be a number, not {type(x).__name__}")
    return float(x)


def kernel_of(
    name: str,
    approximate: str = "none",
    negative_slope: float = 0.01,
    alpha: float = 1.0,
    beta: float = 1.0,
    threshold: float = 20.0,
) -> tuple[str, float]:
    """The kernel's name and its parameter, for the torch function with this name and these options."""
    if name == "elu":
        return name, _number("alpha", alpha)
    if name != "softplus":
        return gelu_form(approximate) if name == "gelu" else name, checked_slope(negative_slope)
    if _number("beta", beta) == 0:
        raise ValueError("beta must not be zero")
    if not _number("threshold", threshold) >= LEAST_THRESHOLD:
        raise ValueError(
            f"threshold must be at least {LEAST_THRESHOLD}, or softplus jumps there: {threshold}"
        )
    return name, float(beta)


def moments_by_name(activation: str, mean: Tensor, var: Var, var_scale: Scale, *parameter: float) -> Moments:
    mean, var = checks.mean_and_var(mean, var)
    return Moments(*_OPS[len(parameter)](mean, var, checks.scale(var_scale, mean), activation, *parameter))


def _laid_out(a: Activation, like: Tensor) -> Activation:
    mean, var = laid_out(a.mean, like), laid_out(a.var, like)
    return a if mean is a.mean and var is a.var else a._replace(mean=mean, var=var)


def _forward(backend: Backend, a: Activation) -> Outputs:
    # As in torch's own elementwise ops, the outputs keep the input's layout, such as channels-last.
    out_mean, out_var = torch.empty_like(a.mean), torch.empty_like(a.mean, dtype=a.var.dtype)
    backend.activation_forward(_laid_out(a, out_mean), out_mean, out_var)
    return out_mean, out_var


def _backward(backend: Backend, a: Activation, given: Sequence[Tensor], needed: list[bool]) -> Outputs:
    mean, var = torch.empty_like(a.mean), torch.empty_like(a.mean, dtype=a.var.dtype)
    scale = torch.empty_like(a.var_scale) if needed[2] and a.var_scale is not None else None
    grads = Grads(laid_out(given[0], mean), laid_out(given[1], mean), mean, var)
    backend.activation_backward(_laid_out(a, mean), grads, scale)
    return mean, var, scale


# Indexed by the activation's number of parameters. Older exported programs hold the schema that has none.
_PARTS = "activations", Activation, 2, activation_moments, _forward, _backward
_OPS = (
    fused_op("activation_moments", *_PARTS, omitted=(0.0,)),
    fused_op("parametric_activation_moments", *_PARTS),
)

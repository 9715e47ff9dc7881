"""Moments of a linear layer."""

from typing import Any

import torch
from torch import Tensor

from uqkernels._core.checks import Var, variance
from uqkernels._core.precision import product_dtype, result_var_dtype, variance_dtype, without_autocast
from uqkernels.backends.interface import Backend
from uqkernels.backends.interface.moments import Activation, Linear
from uqkernels.backends.reference.moments import linear as reference
from uqkernels.backends.reference.moments.activations import WITHOUT_PARAMETER, activation_moments
from uqkernels.backends.selection import requested
from uqkernels.moments import Moments
from uqkernels.ops.fused import Outputs, fused_op, needs_grad
from uqkernels.ops.moments.activations import moments_by_name
from uqkernels.ops.moments.operands import check_layer, check_operand, check_parameters


def linear_moments(
    mean: Tensor,
    var: Var,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    weight_var: Var = None,
    bias_var: Var = None,
    activation: str | None = None,
) -> Moments:
    """The exact mean and variance of `F.linear(x, weight, bias)`, with every element independent.

    It takes one matrix product for the mean, one more if `var` is given, and one more if `weight_var` is.
    A negative variance gives NaN in each output variance that it enters.

    Args:
        mean, var: moments of x, [..., in]. They broadcast together, and `var=None` means certain.
        weight, bias: their means, [out, in] and [out].
        weight_var, bias_var: their variances, which broadcast to those shapes.
        activation: "relu", "gelu", "gelu_tanh" or another activation with no parameter, whose moments
            are then returned for a Gaussian with the layer's mean and variance.

    Returns:
        Moments of shape [..., out]. The variance has the widest dtype of the variances given, and is at
        least float32 under autocast.
    """
    check_operand("mean", mean)
    var, weight_var, bias_var = variance(var, mean), variance(weight_var, mean), variance(bias_var, mean)
    shape = check_layer(mean, var, weight, ("out", "in"))
    if shape[-1:] != weight.shape[1:]:
        raise ValueError(
            f"mean must have shape [..., {weight.shape[1]}] to fit weight, got {tuple(mean.shape)}"
        )
    check_parameters(mean, weight, bias, weight_var, bias_var)
    if activation is not None and (not isinstance(activation, str) or activation not in WITHOUT_PARAMETER):
        raise ValueError(f"activation must be None or one of {WITHOUT_PARAMETER}, got {activation!r}")

    tensors = mean, var, weight, bias, weight_var, bias_var
    if runs_fused(*tensors):
        dtypes = product_dtype(mean), result_var_dtype(mean, var, weight_var, bias_var)
        return Moments(*_OP(*tensors, activation, *dtypes))
    out = reference.layer_moments(*tensors)
    if activation is None:
        return out
    # An activation needs a variance at least as wide as its mean, and float64 for both or neither.
    dtype = torch.promote_types(out.var.dtype, variance_dtype(out.mean))
    wide = out.mean.double() if dtype == torch.float64 else out.mean
    y = moments_by_name(activation, wide, out.var.to(dtype), None)
    return Moments(y.mean.to(out.mean.dtype), y.var.to(out.var.dtype))


def runs_fused(*tensors: Tensor | None) -> bool:
    """The kernel runs only where it is forced, as no GPU has yet shown it to beat torch's products."""
    if requested() not in ("triton", "cuda") or needs_grad(tensors):
        return False
    return all(x is None or x.dtype != torch.float64 for x in tensors)


def _reference(a: Linear) -> Outputs:
    wide: list[Any] = [x if x is None else x.float() for x in a[:6]]
    with without_autocast(a.mean.device):
        out = reference.layer_moments(*wide)
    mean, var = out if a.activation is None else activation_moments(Activation(*out, None, a.activation))
    return mean.to(a.mean_dtype), var.to(a.var_dtype)


def _forward(backend: Backend, a: Linear) -> Outputs:
    mean, var = (a.mean, None) if a.var is None else torch.broadcast_tensors(a.mean, a.var)
    shape = *mean.shape[:-1], a.weight.shape[0]
    out = mean.new_empty(shape, dtype=a.mean_dtype), mean.new_empty(shape, dtype=a.var_dtype)
    if out[0].numel() != 0:
        mean = reference.as_rows(mean)
        var = None if var is None else reference.as_rows(var)
        bias, bias_var = (x if x is None else x.expand(1, shape[-1]) for x in (a.bias, a.bias_var))
        weight_var = a.weight_var if a.weight_var is None else a.weight_var.expand_as(a.weight)
        matrices = a._replace(mean=mean, var=var, bias=bias, weight_var=weight_var, bias_var=bias_var)
        backend.linear_forward(matrices, *out)
    return out


_OP = fused_op("linear_moments", "linear", Linear, 2, _reference, _forward)

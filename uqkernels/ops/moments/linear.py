"""Moments of a linear layer."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from uqkernels._core.checks import Var, variance
from uqkernels._core.precision import product_dtype, result_var_dtype, variance_dtype, without_autocast
from uqkernels._core.torch_internals import constant_when_compiled
from uqkernels.backends import onednn_internals
from uqkernels.backends.buffers import dense
from uqkernels.backends.interface import Backend
from uqkernels.backends.interface.moments import Activation, Grads, Linear
from uqkernels.backends.reference.moments import linear as reference
from uqkernels.backends.reference.moments.activations import WITHOUT_PARAMETER, activation_moments
from uqkernels.backends.selection import active_backend, requested
from uqkernels.moments import Moments
from uqkernels.ops.fused import Outputs, fused_op, needs_grad
from uqkernels.ops.moments.activations import moments_by_name
from uqkernels.ops.moments.factors import layer_moments
from uqkernels.ops.moments.operands import check_layer, check_operand, check_parameters

# Up to so many weights, the passes and the calls that the CPU's kernel saves outweigh a faster product.
SMALL_LAYER = 2**18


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
    Beside a half mean, those two are in bfloat16 wherever that is faster, and the variance is within 2%.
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
    if runs_fused(*tensors) or _beats_torch(*tensors):
        dtypes = product_dtype(mean), result_var_dtype(mean, var, weight_var, bias_var)
        # The activation's gradients need the layer's own moments, which are then worth storing.
        if activation is None or not needs_grad(tensors):
            return Moments(*_OP(*tensors, activation, *dtypes))
        out = Moments(*_OP(*tensors, None, *dtypes))
    else:
        out = layer_moments(*tensors)
    if activation is None:
        return out
    # An activation needs a variance at least as wide as its mean, and float64 for both or neither.
    dtype = torch.promote_types(out.var.dtype, variance_dtype(out.mean))
    wide = out.mean.double() if dtype == torch.float64 else out.mean
    y = moments_by_name(activation, wide, out.var.to(dtype), None)
    return Moments(y.mean.to(out.mean.dtype), y.var.to(out.var.dtype))


def runs_fused(*tensors: Tensor | None) -> bool:
    """The GPU's kernel runs only where it is forced, as no GPU has yet shown it to beat torch's products."""
    if requested() not in ("triton", "cuda") or needs_grad(tensors):
        return False
    return all(x is None or x.dtype != torch.float64 for x in tensors)


def _beats_torch(mean: Tensor, var: Tensor | None, weight: Tensor, *others: Tensor | None) -> bool:
    """Whether the CPU's kernel beats torch's products. The batch has no say, as a graph serves any."""
    if not mean.is_cpu or product_dtype(mean) != torch.float32:
        return False
    if any(x is not None and x.dtype == torch.float64 for x in (var, *others)):
        return False
    return active_backend(mean) == "cpu" and (weight.numel() <= SMALL_LAYER or _torch_lacks_avx512())


@constant_when_compiled
def _torch_lacks_avx512() -> bool:
    """Whether torch's float32 product leaves half of each vector unused, as MKL's does on AMD's CPUs."""
    has_avx512 = torch.backends.mkl.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX512"
    return has_avx512 and onednn_internals.has_faster_product(torch.float32)


def _reference(a: Linear) -> Outputs:
    wide: list[Any] = [x if x is None else x.float() for x in a[:6]]
    with without_autocast(a.mean.device):
        out = reference.layer_moments(*wide)
    mean, var = out if a.activation is None else activation_moments(Activation(*out, None, a.activation))
    return mean.to(a.mean_dtype), var.to(a.var_dtype)


def _as_matrices(a: Linear) -> tuple[Linear, Sequence[int]]:
    """The operands as the kernels take them, and the shape of the input."""
    mean, var, weight, bias, weight_var, bias_var = a[:6]
    if var is not None and var.shape != mean.shape:
        mean, var = torch.broadcast_tensors(mean, var)
    shape = mean.shape
    if len(shape) != 2:
        mean, var = reference.as_rows(mean), None if var is None else reference.as_rows(var)
    bias, bias_var = _expanded(bias, weight.shape[:1]), _expanded(bias_var, weight.shape[:1])
    return Linear(mean, var, weight, bias, _expanded(weight_var, weight.shape), bias_var, *a[6:]), shape


def _expanded(x: Tensor | None, shape: torch.Size) -> Tensor | None:
    return x if x is None or x.shape == shape else x.expand(shape)


def _forward(backend: Backend, a: Linear) -> Outputs:
    matrices, shape = _as_matrices(a)
    shape = *shape[:-1], a.weight.shape[0]
    out = a.mean.new_empty(shape, dtype=a.mean_dtype), a.mean.new_empty(shape, dtype=a.var_dtype)
    if out[0].numel() != 0:
        backend.linear_forward(matrices, *out)
    return out


def _backward(backend: Backend, a: Linear, given: Sequence[Tensor], needed: list[bool]) -> Outputs:
    if a.activation is not None:
        given = _before_activation(backend, a, a.activation, given)
    matrices, shape = _as_matrices(a)
    g, h = given if len(shape) == 2 else map(reference.as_rows, given)
    mean, var, weight, weight_var = (
        a.mean.new_empty(size, dtype=torch.float32) if needed[place] else None
        for place, size in ((0, shape), (1, shape), (2, a.weight.shape), (4, a.weight.shape))
    )
    inputs = (x if x is None or len(shape) == 2 else reference.as_rows(x) for x in (mean, var))
    backend.linear_backward(matrices, g, h, (*inputs, weight, weight_var))
    bias, bias_var = g.sum(0) if needed[3] else None, h.sum(0) if needed[5] else None
    return tuple(map(_gradient_of, a[:6], (mean, var, weight, bias, weight_var, bias_var)))


def _gradient_of(x: Any, grad: Tensor | None) -> Tensor | None:
    """Summed over the dimensions along which `x` was broadcast, and in its dtype."""
    if grad is None or (grad.shape == x.shape and grad.dtype == x.dtype):
        return grad
    return grad.sum_to_size(x.shape).to(x.dtype)


def _before_activation(backend: Backend, a: Linear, name: str, given: Sequence[Tensor]) -> Sequence[Tensor]:
    """The gradients of the layer's own moments, which a program traced without gradients has not stored."""
    mean, var = _forward(backend, Linear(*a[:6], None, torch.float32, torch.float32))
    grads = Grads(dense(given[0]), dense(given[1]), torch.empty_like(mean), torch.empty_like(var))
    backend.activation_backward(Activation(mean, var, None, name), grads, None)
    return grads.mean, grads.var


_OP = fused_op("linear_moments", "linear", Linear, 2, _reference, _forward, _backward)

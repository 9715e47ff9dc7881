"""Moments through LayerNorm and RMSNorm, with the sample variance replaced by its expectation."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from uqkernels._core import checks
from uqkernels._core.checks import Scale, Var
from uqkernels.backends.buffers import all_dense, dense
from uqkernels.backends.interface import Backend
from uqkernels.backends.interface.moments import Grads, Norm
from uqkernels.backends.reference.moments.norms import norm_moments
from uqkernels.moments import Moments
from uqkernels.ops.fused import Outputs, fused_op


def layer_norm_moments(
    mean: Tensor,
    var: Var,
    normalized_shape: Sequence[int] | int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    weight_var: Var = None,
    bias_var: Var = None,
    var_scale: Scale = None,
) -> Moments:
    """The moments of `F.layer_norm` of independent Gaussians. Weight and bias may be uncertain."""
    parameters = {"weight": weight, "bias": bias, "weight_var": weight_var, "bias_var": bias_var}
    return _moments(mean, var, normalized_shape, parameters, var_scale, eps, centered=True)


def rms_norm_moments(
    mean: Tensor,
    var: Var,
    normalized_shape: Sequence[int] | int,
    weight: Tensor | None = None,
    eps: float | None = None,
    *,
    weight_var: Var = None,
    var_scale: Scale = None,
) -> Moments:
    """The moments of `F.rms_norm` of independent Gaussians. `eps=None` means what it does there."""
    parameters = {"weight": weight, "weight_var": weight_var}
    return _moments(mean, var, normalized_shape, parameters, var_scale, eps, centered=False)


def _moments(
    mean: Tensor,
    var: Var,
    normalized_shape: Sequence[int] | int,
    parameters: dict[str, Any],
    var_scale: Scale,
    eps: float | None,
    centered: bool,
) -> Moments:
    mean, var = checks.mean_and_var(mean, var)
    shape = checks.normalized_shape(normalized_shape, mean, "mean")
    operands = mean, var, *norm_options(mean, shape, parameters, var_scale, eps, centered)
    if len(shape) == 1:
        return Moments(*_OP(*operands))
    flat = [None if x is None else x.flatten(-len(shape)) for x in operands[:6]]
    out_mean, out_var = _OP(*flat, *operands[6:])
    return Moments(out_mean.view(mean.shape), out_var.view(mean.shape))


def norm_options(
    mean: Tensor,
    shape: tuple[int, ...],
    parameters: dict[str, Any],
    var_scale: Scale,
    eps: float | None,
    centered: bool,
) -> tuple[Any, ...]:
    """The fields of a `Norm` that follow its input, checked."""
    given = {name: parameters.get(name) for name in ("weight", "bias")}
    given |= {name: checks.variance(parameters.get(name), mean, shape) for name in ("weight_var", "bias_var")}
    tensors = [checks.parameter(name, x, shape, mean, "mean") for name, x in given.items()]
    return *tensors, checks.scale(var_scale, mean), checks.eps(eps, mean, optional=not centered), centered


def _forward(backend: Backend, a: Norm) -> Outputs:
    outputs = a.mean.new_empty(a.mean.shape), a.var.new_empty(a.var.shape)
    backend.norm_forward(all_dense(a), *outputs)
    return outputs


def _backward(backend: Backend, a: Norm, given: Sequence[Tensor], needed: list[bool]) -> Outputs:
    mean, var = a.mean.new_empty(a.mean.shape), a.var.new_empty(a.var.shape)
    parameters = zip((a.weight, a.bias, a.weight_var, a.bias_var, a.var_scale), needed[2:], strict=True)
    others = [x.new_empty(x.shape) if need and x is not None else None for x, need in parameters]
    backend.norm_backward(all_dense(a), Grads(dense(given[0]), dense(given[1]), mean, var), others)
    return mean, var, *others


_OP = fused_op("norm_moments", "norms", Norm, 2, norm_moments, _forward, _backward)

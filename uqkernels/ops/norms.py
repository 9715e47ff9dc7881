"""Moments through LayerNorm and RMSNorm, with the sample variance replaced by its expectation."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from uqkernels._core import checks
from uqkernels.backends.buffers import dense, optional_dense
from uqkernels.backends.reference.norms import norm_moments
from uqkernels.moments import Moments
from uqkernels.ops.fused import FusedOp, Outputs


def layer_norm_moments(
    mean: Tensor,
    var: Tensor | None,
    normalized_shape: Sequence[int] | int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    weight_var: Tensor | None = None,
    bias_var: Tensor | None = None,
    var_scale: Tensor | float | None = None,
) -> Moments:
    """The moments of `F.layer_norm` of independent Gaussians. Weight and bias may be uncertain."""
    parameters = {"weight": weight, "bias": bias, "weight_var": weight_var, "bias_var": bias_var}
    return _moments(mean, var, normalized_shape, parameters, var_scale, eps, centered=True)


def rms_norm_moments(
    mean: Tensor,
    var: Tensor | None,
    normalized_shape: Sequence[int] | int,
    weight: Tensor | None = None,
    eps: float | None = None,
    *,
    weight_var: Tensor | None = None,
    var_scale: Tensor | float | None = None,
) -> Moments:
    """The moments of `F.rms_norm` of independent Gaussians. `eps=None` means what it does there."""
    parameters = {"weight": weight, "bias": None, "weight_var": weight_var, "bias_var": None}
    return _moments(mean, var, normalized_shape, parameters, var_scale, eps, centered=False)


def _moments(
    mean: Tensor,
    var: Tensor | None,
    normalized_shape: Sequence[int] | int,
    parameters: dict[str, Tensor | None],
    var_scale: Tensor | float | None,
    eps: float | None,
    centered: bool,
) -> Moments:
    mean, var = checks.mean_and_var(mean, var)
    shape = checks.normalized_shape(normalized_shape, mean, "mean")
    tensors = [mean, var, *(checks.parameter(name, x, shape, mean, "mean") for name, x in parameters.items())]
    options = checks.scale(var_scale, mean), checks.eps(eps, mean, optional=not centered), centered
    if len(shape) == 1:
        return Moments(*_OP(*tensors, *options))
    out_mean, out_var = _OP(*(x if x is None else x.flatten(-len(shape)) for x in tensors), *options)
    return Moments(out_mean.view(mean.shape), out_var.view(mean.shape))


def _forward(backend: Any, mean: Tensor, var: Tensor, *rest: Any) -> Outputs:
    *parameters, var_scale, eps, centered = rest
    outputs = mean.new_empty(mean.shape), var.new_empty(var.shape)
    backend.norm_forward(
        (dense(mean), dense(var), *outputs), optional_dense(*parameters), var_scale, eps, centered
    )
    return outputs


def _backward(
    backend: Any, grad_out_mean: Tensor, grad_out_var: Tensor, mean: Tensor, var: Tensor, *rest: Any
) -> Outputs:
    *small, eps, centered, needed = rest
    weight, _, weight_var, _, var_scale = small
    large_grads = mean.new_empty(mean.shape), var.new_empty(var.shape)
    small_grads = tuple(
        x.new_empty(x.shape) if need else None for x, need in zip(small, needed[2:], strict=True)
    )
    tensors = *optional_dense(grad_out_mean, grad_out_var, mean, var), *large_grads
    backend.norm_backward(tensors, optional_dense(weight, weight_var), var_scale, small_grads, eps, centered)
    return *large_grads, *small_grads


_OP = FusedOp(
    "norm_moments",
    [
        "Tensor mean",
        "Tensor var",
        *(f"Tensor? {name}" for name in ("weight", "bias", "weight_var", "bias_var", "var_scale")),
    ],
    ["float eps", "bool centered"],
    2,
    norm_moments,
    _forward,
    _backward,
)

"""Rules for activations and norms: the fused ops, under the signatures of torch's functions."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from uqkernels.backends.selection import use_backend
from uqkernels.engines.moments import arithmetic, piecewise, products
from uqkernels.engines.moments.factored import Factored, waiting
from uqkernels.engines.moments.gaussian import Gaussian, Operand, lineage_of, var_of
from uqkernels.engines.moments.scales import Scale
from uqkernels.moments import Moments
from uqkernels.ops.moments import activations
from uqkernels.ops.moments.activations import LEAST_THRESHOLD
from uqkernels.ops.moments.norms import layer_norm_moments, norm_options, rms_norm_moments
from uqkernels.ops.moments.pooled import pooled_activation, pooled_norm
from uqkernels.ops.tangents import jvp
from uqkernels.tracing.errors import Refusal
from uqkernels.tracing.rules.tables import ACTIVATIONS, activation_options, by_spelling
from uqkernels.tracing.trace import has_tensor, mean_of
from uqkernels.tracing.traced import Value

# Scaling the input's variance by this takes it out of a norm's denominator. The result is divided by it
# again, which is exact for a power of two.
_NEGLIGIBLE = 2.0**-50


@dataclass(frozen=True)
class Variant:
    """Which parts of the method are on. Streamlining has neither."""

    exact_activations: bool = True
    expected_norms: bool = True


@dataclass(frozen=True)
class Rules:
    """The rules of one variant. At each activation or norm, `next_scale` gives the input variance's scale."""

    variant: Variant
    next_scale: Callable[[], Scale]

    def table(self) -> dict[Callable, Callable]:
        return {func: partial(rule, self) for func, rule in _RULES.items()}

    def activation(
        self, input: Gaussian, *settings: Any, name: str, inplace: bool = False, **options: Any
    ) -> Value:
        options = activation_options(name, settings, options)
        if has_tensor(options):
            return NotImplemented
        if options.get("threshold", LEAST_THRESHOLD) < LEAST_THRESHOLD:
            raise Refusal(f"it jumps at a threshold below {LEAST_THRESHOLD}. Keep the default, 20.")
        scale = self.next_scale()
        if self.variant.exact_activations:
            if isinstance(input, Factored):
                return waiting(input, pooled_activation, scale, *activations.kernel_of(name, **options))
            op = getattr(activations, f"{name}_moments")
            mean, var = op(input.mean, input.var, var_scale=scale, **options)
            return Gaussian(mean, var, input.lineage)
        ones = input.var.new_ones(()).expand(1, *input.mean.shape)
        y, slope = getattr(jvp, f"{name}_jvp")(input.mean, ones.to(input.mean.dtype), **options)
        var = input.var * slope[0].to(input.var.dtype).square()
        return Gaussian(y, var if scale is None else var * scale, input.lineage)

    def prelu(self, input: Operand, weight: Operand) -> Gaussian:
        """PReLU is max(x, 0) − a·max(−x, 0). The product of those two parts is zero."""
        products.check_independent(input, weight)
        x = input if isinstance(input, Gaussian) else Gaussian(input, input.new_zeros(()))
        scale = self.next_scale() if isinstance(input, Gaussian) else None
        rectify = replace(self, next_scale=lambda: scale).activation
        right, left = (rectify(Gaussian(mean, x.var), name="relu") for mean in (x.mean, -x.mean))
        assert isinstance(right, Gaussian)
        assert isinstance(left, Gaussian)
        channels = (-1,) + (1,) * (x.mean.dim() - 2) if x.mean.dim() else ()
        slope = _reshaped(weight, lambda a: a.view(channels))
        scaled = arithmetic.mul(left, slope)
        covariance = right.mean.to(x.var.dtype) * scaled.mean
        var = torch.add(right.var + scaled.var, covariance, alpha=2).clamp_min(0)
        return Gaussian((right.mean - scaled.mean).to(x.mean.dtype), var, x.lineage)

    def hard_activation(
        self, input: Gaussian, *args: Any, name: str, inplace: bool = False, **options: Any
    ) -> Gaussian:
        if has_tensor(options):
            return NotImplemented
        pieces = piecewise.PIECES[name](*args, **options)
        scale = self.next_scale()
        mu = input.mean.to(input.var.dtype)
        v = input.var if scale is None else input.var * scale
        if self.variant.exact_activations:
            mean, var = piecewise.moments(pieces, mu, v)
        else:
            mean, slope = piecewise.point(pieces, mu)
            var = v * slope.square()
        return Gaussian(mean.to(input.mean.dtype), var, input.lineage)

    def layer_norm(
        self,
        input: Operand,
        normalized_shape: Sequence[int],
        weight: Operand | None = None,
        bias: Operand | None = None,
        eps: float = 1e-5,
        cudnn_enable: bool = True,
    ) -> Value:
        return self._norm(layer_norm_moments, input, normalized_shape, eps, weight=weight, bias=bias)

    def rms_norm(
        self,
        input: Operand,
        normalized_shape: Sequence[int],
        weight: Operand | None = None,
        eps: float | None = None,
    ) -> Value:
        return self._norm(rms_norm_moments, input, normalized_shape, eps, weight=weight)

    def group_norm(
        self,
        input: Operand,
        num_groups: int,
        weight: Operand | None = None,
        bias: Operand | None = None,
        eps: float = 1e-5,
        cudnn_enabled: bool = True,
    ) -> Gaussian:
        """A LayerNorm over each group, and then a weight and a bias for each channel."""
        shape = mean_of(input).shape

        def grouped(x: Tensor) -> Tensor:
            return x.unflatten(1, (num_groups, -1)).flatten(2)

        groups = _reshaped(input, grouped)
        out = self._norm(layer_norm_moments, groups, mean_of(groups).shape[-1:], eps)
        out = Gaussian(out.mean.reshape(shape), out.var.reshape(shape), lineage_of(input) or None)
        channels = (-1,) + (1,) * (len(shape) - 2)
        return _affine(out, *(_reshaped(x, lambda x: x.view(channels)) for x in (weight, bias)))

    def _norm(
        self,
        op: Callable[..., Moments],
        input: Operand,
        shape: Sequence[int],
        eps: float | None,
        **parameters: Operand | None,
    ) -> Any:
        mean = mean_of(input)
        lineage = lineage_of(input) or None
        scale = self.next_scale() if isinstance(input, Gaussian) else None
        if self.variant.expected_norms:
            given = {name: mean_of(x) for name, x in parameters.items()}
            given |= {f"{name}_var": var_of(x) for name, x in parameters.items()}
            is_over_last = isinstance(shape, Sequence) and tuple(shape) == mean.shape[-1:]
            if isinstance(input, Factored) and is_over_last:
                # The model may write to a certain weight before the step has run.
                given |= {name: x.clone() for name, x in parameters.items() if isinstance(x, Tensor)}
                options = norm_options(mean, tuple(shape), given, scale, eps, op is layer_norm_moments)
                return waiting(input, pooled_norm, *options)
            return Gaussian(*op(mean, var_of(input), shape, eps=eps, var_scale=scale, **given), lineage)
        mean, var = op(mean, var_of(input), shape, eps=eps, var_scale=_NEGLIGIBLE)
        var = var.to(torch.promote_types(var.dtype, torch.float32))
        var = var * ((1 if scale is None else scale) / _NEGLIGIBLE)
        return _affine(Gaussian(mean, var, lineage), **parameters)


def batch_norm(
    input: Operand,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Value:
    """BatchNorm in a training step, which is a LayerNorm over each channel's values in the batch.

    The running statistics move towards the expected mean and variance of the batch.
    """
    if not training or not isinstance(input, Gaussian):
        return NotImplemented
    shape = input.mean.transpose(0, 1).shape
    mean, var = (x.transpose(0, 1).flatten(1) for x in (input.mean, input.var))
    if mean.shape[1] < 2:
        raise ValueError(
            f"batch statistics need two values per channel, got input of {tuple(input.mean.shape)}"
        )
    if running_mean is not None and running_var is not None:
        with torch.no_grad():
            spread, center = torch.var_mean(mean.to(var.dtype), 1)
            running_mean.lerp_(center.to(running_mean.dtype), momentum)
            running_var.lerp_((spread + var.mean(1)).to(running_var.dtype), momentum)
    # A GPU's kernel is compiled for one width, and this width changes with the batch.
    with nullcontext() if mean.is_cpu else use_backend("reference"):
        normalized = layer_norm_moments(mean, var, mean.shape[1], eps=eps)
    # A model may go on to `view` the result.
    layout = torch.channels_last if len(shape) == 4 and input.mean.stride(1) == 1 else torch.contiguous_format
    mean, var = (x.reshape(shape).transpose(0, 1).contiguous(memory_format=layout) for x in normalized)
    channels = (-1,) + (1,) * (len(shape) - 2)
    parameters = (_reshaped(x, lambda x: x.view(channels)) for x in (weight, bias))
    return _affine(Gaussian(mean, var, input.lineage), *parameters)


def _affine(x: Gaussian, weight: Operand | None = None, bias: Operand | None = None) -> Gaussian:
    out = x if weight is None else arithmetic.mul(x, weight)
    out = out if bias is None else arithmetic.add(out, bias)
    return Gaussian(out.mean.to(x.mean.dtype), out.var, x.lineage)


def _reshaped(x: Any, func: Callable[[Tensor], Tensor]) -> Any:
    if isinstance(x, Gaussian):
        return Gaussian(func(x.mean), func(x.var))
    return None if x is None else func(x)


_RULES = by_spelling(
    {name: partial(Rules.activation, name=name) for name in ACTIVATIONS}
    | {name: partial(Rules.hard_activation, name=name) for name in piecewise.PIECES}
    | {"prelu": Rules.prelu}
    | {"layer_norm": Rules.layer_norm, "rms_norm": Rules.rms_norm, "group_norm": Rules.group_norm}
)

"""Rules for activations, norms and attention: the fused JVP ops, with the signatures that torch uses."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from uqkernels._core.precision import product_dtype
from uqkernels.engines.tangents.chains import Chained
from uqkernels.engines.tangents.dual import Dual, aligned, count_of, tangent_of, tangent_or_zeros
from uqkernels.engines.tangents.lookups import Gathered
from uqkernels.ops.moments.activations import LEAST_THRESHOLD
from uqkernels.ops.tangents import jvp
from uqkernels.ops.tangents.attention_jvp import MaskTangents, attend, queries_of
from uqkernels.tracing.rules.composites import refuse_dropout
from uqkernels.tracing.rules.tables import ACTIVATIONS, activation_options, by_spelling
from uqkernels.tracing.trace import has_tensor, mean_of


def _activation(name: str) -> Callable:
    op = getattr(jvp, f"{name}_jvp")

    def rule(input: Dual, *settings: Any, inplace: bool = False, **options: Any) -> Dual:
        options = activation_options(name, settings, options)
        # Under a low threshold torch's softplus jumps, which the kernel's does not.
        if has_tensor(options) or options.get("threshold", LEAST_THRESHOLD) < LEAST_THRESHOLD:
            return NotImplemented
        if isinstance(input, Chained) and input.takes_slope:
            mean, slopes = op(input.mean, torch.ones_like(input.mean)[None], **options)
            return input.activated(mean, slopes[0])
        tangent, pending = input.parts()
        return Dual(*op(input.mean, tangent, **options, bias_dot=pending))

    return rule


def layer_norm(
    input: Any,
    normalized_shape: Sequence[int],
    weight: Any = None,
    bias: Any = None,
    eps: float = 1e-5,
    cudnn_enable: bool = True,
) -> Dual:
    out = jvp.layer_norm_jvp(
        mean_of(input),
        tangent_or_zeros(input, count_of(input, weight, bias)),
        normalized_shape,
        mean_of(weight),
        mean_of(bias),
        eps,
        weight_dot=tangent_of(weight),
        bias_dot=tangent_of(bias),
    )
    return Dual(*out)


def rms_norm(
    input: Any, normalized_shape: Sequence[int], weight: Any = None, eps: float | None = None
) -> Dual:
    x_dot = tangent_or_zeros(input, count_of(input, weight))
    weight_dot = tangent_of(weight)
    out = jvp.rms_norm_jvp(
        mean_of(input), x_dot, normalized_shape, mean_of(weight), eps, weight_dot=weight_dot
    )
    return Dual(*out)


def group_norm(
    input: Tensor, num_groups: int, weight: Any = None, bias: Any = None, eps: float = 1e-5
) -> Tensor:
    """`F.group_norm`, rewritten on the rule of `layer_norm`."""
    groups = input.unflatten(1, (num_groups, -1)).flatten(2)
    out = normalized = F.layer_norm(groups, groups.shape[-1:], eps=eps).reshape(input.shape)
    channels = -1, *[1] * (input.dim() - 2)
    out = out if weight is None else out * weight.view(channels)
    return (out if bias is None else out + bias.view(channels)).to(normalized.dtype)


def instance_norm(
    input: Tensor,
    running_mean: Tensor | None = None,
    running_var: Tensor | None = None,
    weight: Any = None,
    bias: Any = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    if use_input_stats:
        return group_norm(input, input.shape[1], weight, bias, eps)
    return F.batch_norm(input, running_mean, running_var, weight, bias, eps=eps)


def softmax(input: Dual, dim: int | None = None, dtype: Any = None, _stacklevel: int = 3) -> Dual:
    if dim is None:
        return NotImplemented
    dtype = dtype or input.mean.dtype
    return Dual(*jvp.softmax_jvp(input.mean.to(dtype), input.tangent.to(dtype), dim))


def scaled_dot_product_attention(
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    **options: Any,
) -> Dual:
    refuse_dropout(dropout_p)
    operands = query, key, value
    dtype = product_dtype(mean_of(query))
    means = [mean_of(x).to(dtype) for x in operands]
    dots = [x.tangent.to(dtype) if isinstance(x, Dual) else None for x in operands]
    mask_dot = _mask_tangents(attn_mask) if isinstance(attn_mask, Dual) else None
    return Dual(*attend(means, dots, mean_of(attn_mask), mask_dot, is_causal=is_causal, **options))


def _mask_tangents(mask: Dual) -> MaskTangents:
    if isinstance(mask, Gathered):
        return lambda rows: mask.at(queries_of(mask.positions, rows))
    return partial(queries_of, aligned(mask.tangent, torch.atleast_2d(mask.mean)))


RULES = by_spelling(
    {name: _activation(name) for name in ACTIVATIONS}
    | {
        "layer_norm": layer_norm,
        "rms_norm": rms_norm,
        "softmax": softmax,
        "scaled_dot_product_attention": scaled_dot_product_attention,
    }
)
NORMS: dict[Callable, Callable] = {F.group_norm: group_norm, F.instance_norm: instance_norm}

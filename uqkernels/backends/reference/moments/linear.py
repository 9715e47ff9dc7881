"""Moments of y = xWᵀ + b, and likewise of a convolution, for independent x, W and b. They are exact.

    mean = μWᵀ + b          var = v(W² + S)ᵀ + μ²Sᵀ + V_b

Given W² + S, that is two products beside the mean's. If S = abᵀ has rank one, the second is (μ²b)aᵀ, which
costs no more than a pass over the activations.
"""

import functools
from collections.abc import Callable
from contextlib import nullcontext
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from uqkernels._core.precision import exact_convolutions, result_var_dtype, without_autocast
from uqkernels._core.torch_internals import transform_active
from uqkernels.backends.reference.moments.common import nan_if_negative
from uqkernels.moments import Moments

# (input, weight, bias), with the stride, padding, dilation and groups held inside.
Convolve = Callable[[Tensor, Tensor, Tensor | None], Tensor]


class Term(NamedTuple):
    """One of the variance's products. With `rows`, its weight is the outer product of those and `weight`."""

    input: Tensor
    weight: Tensor
    rows: Tensor | None = None


def layer_moments(
    mean: Tensor,
    var: Tensor | None,
    weight: Tensor,
    bias: Tensor | None,
    weight_var: Tensor | None,
    bias_var: Tensor | None,
    convolve: Convolve | None = None,
) -> Moments:
    """The arithmetic of `linear_moments` and `conv2d_moments`, without their argument checks."""
    var_dtype = result_var_dtype(mean, var, weight_var, bias_var)
    # Squares and small variances both leave the range of float16.
    dtype = torch.float32 if var_dtype == torch.float16 else var_dtype
    if var is not None:
        mean, var = torch.broadcast_tensors(mean, var.to(dtype))
    out, terms = (convolve or F.linear)(mean, weight, bias), []

    offset = out.new_zeros((), dtype=dtype)
    if bias_var is not None:
        offset = by_channel(bias_var.to(dtype).masked_fill(bias_var < 0, torch.nan), weight)
    if weight_var is not None:
        weight_var = weight_var.to(dtype).expand_as(weight)
        terms.append(Term(mean.to(dtype).square(), weight_var))
        offset = offset if convolve else offset + nan_if_negative(weight_var, (1,)).T
    if var is not None:
        terms.append(Term(var, second_moment(weight.to(dtype), weight_var)))
        offset = offset if convolve else offset + nan_if_negative(as_rows(var), (1,))
    has_offset = not convolve or bias_var is not None
    out_var = layer_variance(out, terms, offset if has_offset else None, convolve).to(var_dtype)
    return Moments(out, out_var if terms else out_var.expand_as(out).contiguous())


def layer_variance(
    out: Tensor, terms: list[Term], offset: Tensor | None, convolve: Convolve | None
) -> Tensor:
    """The variance of `out`: `offset` and the terms, summed in one tensor. Only the first may have `rows`."""
    if not terms:
        return out.new_zeros(()) if offset is None else offset
    # Under vmap a sum may lack a dimension that the next term has.
    add, addmm = (torch.add, torch.addmm) if transform_active() else (Tensor.add_, Tensor.addmm_)
    (x, weight, rows), *others = terms
    with without_autocast(out.device), exact_convolutions(out.device) if convolve else nullcontext():
        if convolve is None:
            if rows is None:
                var = F.linear(as_rows(x), weight, offset)
            else:
                # One pass adds this term and the offset, which would otherwise be copied into the result.
                pooled = (as_rows(x) @ weight).unsqueeze(1)
                var = pooled * rows if offset is None else torch.addcmul(offset, pooled, rows)
            for term in others:
                var = addmm(var, as_rows(term.input), term.weight.T)
            return var.view(out.shape)
        whole = [convolve(term.input, term.weight, None) for term in terms if term.rows is None]
        var = functools.reduce(add, whole) if whole else torch.zeros_like(out, dtype=x.dtype)
        if rows is not None:
            # The output channels of a group differ only by a factor, so one convolution serves them all.
            channel = -weight.dim()
            groups = x.shape[channel] // len(weight)
            pooled = convolve(x, weight.expand(groups, *weight.shape), None).unsqueeze(channel)
            var.unflatten(channel, (groups, -1)).addcmul_(pooled, rows.view(groups, -1, *[1] * ~channel))
    # Winograd and FFT convolutions subtract, so a sum of non-negative terms can round below zero.
    var = var.clamp_min_(0)
    return var if offset is None else add(var, offset)


def by_channel(x: Tensor, weight: Tensor) -> Tensor:
    """A number for each of the weight's outputs, in a shape that broadcasts to the layer's result."""
    return x if weight.dim() == 2 else x.reshape(-1, *[1] * (weight.dim() - 2))


def second_moment(mean: Tensor, var: Tensor | None) -> Tensor:
    """E x² = μ² + v."""
    return mean.square() if var is None else torch.addcmul(var, mean, mean)


def as_rows(x: Tensor) -> Tensor:
    """`x` as a matrix, with its leading dimensions merged."""
    return x.unsqueeze(0).flatten(0, -2)

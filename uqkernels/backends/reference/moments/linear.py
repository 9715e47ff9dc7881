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

from uqkernels._core.precision import exact_convolutions, result_var_dtype, widened, without_autocast
from uqkernels._core.torch_internals import transform_active
from uqkernels.backends.interface.moments import VarianceFactors
from uqkernels.moments import Moments

# (input, weight, bias), with the stride, padding, dilation and groups held inside.
Convolve = Callable[[Tensor, Tensor, Tensor | None], Tensor]


class Term(NamedTuple):
    """One of the variance's products. With `rows`, its weight is the outer product of those and `weight`."""

    input: Tensor
    weight: Tensor
    rows: Tensor | None = None


def variance_factors(a: VarianceFactors) -> tuple[Tensor, ...]:
    """μ², v, W² + S and S. The factors of a product that the layer lacks are empty."""
    var, weight_var = (x if x is None else checked(widened(x)) for x in (a.var, a.weight_var))
    squared = None if weight_var is None else widened(a.mean).square()
    second = None if var is None else second_moment(widened(a.weight), weight_var)
    factors = squared, var, second, weight_var
    return tuple(a.mean.new_empty(0, dtype=a.dtype) if x is None else x.to(a.dtype) for x in factors)


def layer_moments(
    mean: Tensor,
    var: Tensor | None,
    weight: Tensor,
    bias: Tensor | None,
    weight_var: Tensor | None,
    bias_var: Tensor | None,
    convolve: Convolve | None = None,
    factors: Callable[[VarianceFactors], tuple[Tensor, ...]] = variance_factors,
    dtype: torch.dtype | None = None,
) -> Moments:
    """A layer's moments by torch's products, without argument checks. The variance's are in `dtype`."""
    var_dtype = result_var_dtype(mean, var, weight_var, bias_var)
    # Squares and small variances both leave the range of float16.
    wide = torch.promote_types(var_dtype, torch.float32)
    if var is not None and var.shape != mean.shape:
        mean, var = torch.broadcast_tensors(mean, var)
    if weight_var is not None and weight_var.shape != weight.shape:
        weight_var = weight_var.expand_as(weight)
    out = (convolve or F.linear)(mean, weight, bias)
    offset = None if bias_var is None else by_channel(checked(bias_var.to(wide)), weight)
    if var is None and weight_var is None:
        return Moments(out, layer_variance(out, [], offset, None).to(var_dtype).expand_as(out).contiguous())

    if wide == torch.float64:
        mean, weight = mean.double(), weight.double()
    # A mean whose square is not needed gets no gradient from the variance.
    mean, weight = mean.detach() if weight_var is None else mean, weight.detach() if var is None else weight
    squared, v, second, s = factors(VarianceFactors(mean, var, weight, weight_var, dtype or wide))
    terms = [Term(squared, s)] * (weight_var is not None) + [Term(v, second)] * (var is not None)
    offset = offset if offset is None else offset.to(v.dtype)
    return Moments(out, layer_variance(out, terms, offset, convolve).to(var_dtype))


def checked(var: Tensor) -> Tensor:
    """NaN for a negative variance, which a sum would hide behind positive ones. Gradients pass unchanged."""
    return var + torch.zeros_like(var).masked_fill(var < 0, torch.nan)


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

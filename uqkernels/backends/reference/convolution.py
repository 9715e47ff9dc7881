"""Moments of a convolution, for independent x, W and b. They are exact.

mean = μ ∗ W + b          var = v ∗ (W² + S) + μ² ∗ S + V_b
"""

from collections.abc import Callable

import torch
from torch import Tensor

from uqkernels._core.precision import result_var_dtype, without_autocast
from uqkernels.backends.reference.linear import second_moment
from uqkernels.moments import Moments


def convolution_moments(
    convolve: Callable[[Tensor, Tensor, Tensor | None], Tensor],
    mean: Tensor,
    var: Tensor | None,
    weight: Tensor,
    bias: Tensor | None,
    weight_var: Tensor | None,
    bias_var: Tensor | None,
) -> Moments:
    """`convolve(input, weight, bias)` holds the stride, padding, dilation and groups."""
    var_dtype = result_var_dtype(mean, var, weight_var, bias_var)
    # Squares and small variances both leave the range of float16.
    dtype = torch.float32 if var_dtype == torch.float16 else var_dtype
    if var is not None:
        mean, var = torch.broadcast_tensors(mean, var.to(dtype))
    out_mean = convolve(mean, weight, bias)

    terms = []
    with without_autocast(mean.device):
        if weight_var is not None:
            weight_var = weight_var.to(dtype).expand_as(weight)
            terms.append(convolve(mean.to(dtype).square(), weight_var, None))
        if var is not None:
            terms.append(convolve(var, second_moment(weight.to(dtype), weight_var), None))
    if bias_var is not None:
        terms.append(bias_var.to(dtype).reshape(-1, *[1] * (weight.dim() - 2)))
    total = sum(terms[1:], terms[0]) if terms else out_mean.new_zeros((), dtype=dtype)
    # Winograd and FFT convolutions subtract, so a sum of non-negative terms can round below zero.
    return Moments(out_mean, total.expand_as(out_mean).clamp_min(0).to(var_dtype))

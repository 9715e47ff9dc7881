"""Moments of y = xWᵀ + b, for independent x, W and b. They are exact.

mean = μWᵀ + b          var = v(W² + S)ᵀ + μ²Sᵀ + V_b
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from uqkernels._core.precision import result_var_dtype, without_autocast
from uqkernels.backends.reference.common import nan_if_negative
from uqkernels.moments import Moments


def linear_moments(
    mean: Tensor,
    var: Tensor | None,
    weight: Tensor,
    bias: Tensor | None = None,
    weight_var: Tensor | None = None,
    bias_var: Tensor | None = None,
) -> Moments:
    """The arithmetic of `uqkernels.linear_moments`, without its argument checks."""
    var_dtype = result_var_dtype(mean, var, weight_var, bias_var)
    # Squares and small variances both leave the range of float16.
    dtype = torch.float32 if var_dtype == torch.float16 else var_dtype
    if var is not None:
        mean, var = torch.broadcast_tensors(mean, var.to(dtype))
    out_mean = F.linear(mean, weight, bias)

    with without_autocast(mean.device):
        out_var = out_mean.new_zeros((), dtype=dtype)
        if bias_var is not None:
            out_var = bias_var.to(dtype).masked_fill(bias_var < 0, torch.nan)
        products = []
        if weight_var is not None:
            weight_var = weight_var.to(dtype).expand_as(weight)
            out_var = out_var + nan_if_negative(weight_var, (1,)).T
            products.append((as_rows(mean).to(dtype).square(), weight_var))
        if var is not None:
            var = as_rows(var)
            out_var = out_var + nan_if_negative(var, (1,))
            products.append((var, second_moment(weight.to(dtype), weight_var)))
        for left, right in products:
            out_var = torch.addmm(out_var, left, right.T)
    out_var = out_var.expand_as(as_rows(out_mean)).reshape(out_mean.shape)
    return Moments(out_mean, out_var.to(var_dtype).contiguous())


def second_moment(mean: Tensor, var: Tensor | None) -> Tensor:
    """E x² = μ² + v."""
    return mean.square() if var is None else torch.addcmul(var, mean, mean)


def as_rows(x: Tensor) -> Tensor:
    """`x` as a matrix, with its leading dimensions merged."""
    return x.unsqueeze(0).flatten(0, -2)

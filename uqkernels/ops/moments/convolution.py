"""Moments of a convolution."""

from collections.abc import Sequence

import torch.nn.functional as F
from torch import Tensor

from uqkernels._core.checks import Var, variance
from uqkernels.moments import Moments
from uqkernels.ops.moments.factors import layer_moments
from uqkernels.ops.moments.operands import check_layer, check_operand, check_parameters


def conv2d_moments(
    mean: Tensor,
    var: Var,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: int | Sequence[int] = 1,
    padding: int | Sequence[int] | str = 0,
    dilation: int | Sequence[int] = 1,
    groups: int = 1,
    *,
    weight_var: Var = None,
    bias_var: Var = None,
) -> Moments:
    """The exact mean and variance of `F.conv2d`, whose arguments this follows, with independent elements.

    It takes one convolution for the mean, one more if `var` is given, and one more if `weight_var` is.
    Beside a half mean, those two are in bfloat16 wherever that is faster, and the variance is within 2%.
    A negative variance gives NaN in each output variance that it enters.

    Args:
        mean, var: moments of x, [N, C, H, W] or [C, H, W]. They broadcast, and `var=None` means certain.
        weight, bias: their means, [out, C / groups, height, width] and [out].
        weight_var, bias_var: their variances, which broadcast to those shapes.

    Returns:
        Moments whose variance has the widest dtype of the variances given, and at least float32 under
        autocast.
    """
    check_operand("mean", mean)
    var, weight_var, bias_var = variance(var, mean), variance(weight_var, mean), variance(bias_var, mean)
    shape = check_layer(mean, var, weight, ("out", "in / groups", "height", "width"))
    if not isinstance(groups, int) or groups < 1 or weight.shape[0] % groups:
        raise ValueError(f"groups must divide the {weight.shape[0]} output channels, got {groups!r}")
    if len(shape) not in (3, 4) or shape[-3] != weight.shape[1] * groups:
        raise ValueError(
            f"mean must have shape [N, {weight.shape[1] * groups}, H, W] to fit weight, got {tuple(shape)}"
        )
    check_parameters(mean, weight, bias, weight_var, bias_var)
    strides, dilations = _pair("stride", stride, 1), _pair("dilation", dilation, 1)
    if padding != "same":
        padding = _pair("padding", 0 if padding == "valid" else padding, 0)
        for size, kernel, pad, step in zip(shape[-2:], weight.shape[2:], padding, dilations, strict=True):
            if size + 2 * pad <= step * (kernel - 1):
                raise ValueError(f"mean of shape {tuple(shape)} is smaller than the kernel of weight")
    elif strides != (1, 1):
        raise ValueError(f'stride must be 1 with padding="same", got {stride!r}')

    def convolve(x: Tensor, w: Tensor, b: Tensor | None) -> Tensor:
        return F.conv2d(x, w, b if b is None else b.expand(w.shape[0]), strides, padding, dilations, groups)

    return layer_moments(mean, var, weight, bias, weight_var, bias_var, convolve)


def _pair(name: str, x: object, least: int) -> tuple[int, ...]:
    pair = tuple(x) if isinstance(x, (tuple, list)) else (x,)
    if len(pair) not in (1, 2) or not all(isinstance(n, int) and n >= least for n in pair):
        raise ValueError(f"{name} must be one or two integers of at least {least}, got {x!r}")
    return pair * (2 // len(pair))

"""Argument checks for the operands of matrix products."""

import itertools
from typing import Any

import torch
from torch import Tensor

from uqkernels._core.checks import floating, variance
from uqkernels._core.precision import under_autocast


def check_operand(name: str, x: Any, like: Tensor | None = None) -> None:
    """`x` is a floating-point tensor, on the device of `like`."""
    floating(name, x)
    if like is not None and x.device != like.device:
        raise ValueError(f"{name} must be on {like.device}, got {x.device}")


def check_factor(name: str, x: Any, like: Tensor) -> None:
    """`x` can enter one product with `like`: their dtypes are equal, or autocast makes them so."""
    check_operand(name, x, like)
    is_cast = under_autocast(like.device) and torch.float64 not in (x.dtype, like.dtype)
    if x.dtype != like.dtype and not is_cast:
        raise TypeError(f"{name} must be {like.dtype}, got {x.dtype}")


def check_expands(name: str, x: Tensor, shape: tuple[int, ...]) -> None:
    pairs = zip(x.shape[::-1], shape[::-1], strict=False)
    if x.dim() > len(shape) or any(a != b and a != 1 for a, b in pairs):
        raise ValueError(f"{name} must broadcast to shape {tuple(shape)}, got {tuple(x.shape)}")


def check_broadcast(name: str, shape: tuple[int, ...], other: tuple[int, ...]) -> tuple[int, ...]:
    """Returns the shape of the two together. `torch.broadcast_shapes` costs more than a small product."""
    pairs = list(itertools.zip_longest(shape[::-1], other[::-1], fillvalue=1))
    if any(a != b and a != 1 and b != 1 for a, b in pairs):
        raise ValueError(f"{name} must broadcast with {tuple(other)}, got {tuple(shape)}")
    return tuple(b if a == 1 else a for a, b in reversed(pairs))


def check_layer(mean: Tensor, var: Any, weight: Any, dims: tuple[str, ...]) -> tuple[int, ...]:
    """The shape of the input, which `weight` can multiply. `dims` names the weight's dimensions."""
    check_factor("weight", weight, mean)
    if weight.dim() != len(dims):
        raise ValueError(f"weight must have shape [{', '.join(dims)}], got {tuple(weight.shape)}")
    if var is None:
        return mean.shape
    check_operand("var", var, mean)
    return check_broadcast("var", var.shape, mean.shape)


def check_parameters(mean: Tensor, weight: Tensor, bias: Any, weight_var: Any, bias_var: Any) -> None:
    """A layer's bias and the variances of its parameters fit its weight."""
    if bias is not None:
        check_factor("bias", bias, mean)
        check_expands("bias", bias, weight.shape[:1])
    variances = ("weight_var", weight_var, weight.shape), ("bias_var", bias_var, weight.shape[:1])
    for name, var, shape in variances:
        if var is not None:
            check_operand(name, var, mean)
            check_expands(name, var, shape)


def check_moments(name: str, x: Any) -> tuple[Tensor, Tensor | None]:
    """The mean and the variance of a `Moments` or a bare tensor, broadcast together."""
    if not (isinstance(x, tuple) and len(x) == 2):
        check_operand(name, x)
        return x, None
    mean, var = x
    check_operand(f"{name}.mean", mean)
    if (var := variance(var, mean)) is None:
        return mean, None
    check_operand(f"{name}.var", var, mean)
    if var.shape == mean.shape:
        return mean, var
    check_broadcast(f"{name}.var", var.shape, mean.shape)
    return torch.broadcast_tensors(mean, var)

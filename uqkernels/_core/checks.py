"""Argument checks that the ops share. They read shapes, dtypes and devices, and never values."""

import math
import numbers
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from uqkernels._core.precision import HALF_DTYPES, under_autocast, variance_dtype

# What the public ops take for a variance, where None means certain, and for a factor on it.
Var = Tensor | float | None
Scale = Tensor | float | None

_DTYPES = (torch.float32, torch.float64, *HALF_DTYPES)


def floating(name: str, x: object) -> None:
    """x is a dense floating-point tensor."""
    if not isinstance(x, Tensor):
        raise TypeError(f"{name} must be a tensor, not {type(x).__name__}")
    if x.dtype not in _DTYPES:
        raise TypeError(f"{name} must be float32, float64, bfloat16 or float16, not {x.dtype}")
    if x.layout != torch.strided or x.is_nested:
        raise TypeError(f"{name} must be a dense tensor, not a sparse or nested one")


def beside(name: str, x: Tensor, mean: Tensor, mean_name: str = "mean", widen: bool = True) -> Tensor:
    """x is on the mean's device, and has its dtype, or float32 beside a half mean.

    Autocast mixes dtypes freely, so under it a half x is widened instead of refused. With `widen`, even
    one of the mean's dtype is: that keeps variances out of float16, where real ones underflow.
    """
    floating(name, x)
    if x.device != mean.device:
        raise ValueError(f"{name} is on {x.device}, but {mean_name} is on {mean.device}")
    if x.dtype in HALF_DTYPES and (widen or x.dtype != mean.dtype) and under_autocast(x.device):
        x = x.float()
    if x.dtype != mean.dtype and not (x.dtype == torch.float32 and mean.dtype in HALF_DTYPES):
        allowed = f"{mean.dtype} or torch.float32" if mean.dtype in HALF_DTYPES else mean.dtype
        raise TypeError(f"{name} must be {allowed} beside a {mean.dtype} {mean_name}, not {x.dtype}")
    return x


def broadcast(mean: Tensor, name: str, x: Tensor) -> tuple[Tensor, Tensor]:
    if mean.shape == x.shape:
        return mean, x
    if any(a != b and a != 1 and b != 1 for a, b in zip(mean.shape[::-1], x.shape[::-1], strict=False)):
        raise ValueError(
            f"{name} of shape {tuple(x.shape)} does not broadcast with mean of {tuple(mean.shape)}"
        )
    mean, x = torch.broadcast_tensors(mean, x)
    return mean, x


def variance(var: Any, mean: Tensor, shape: Sequence[int] = ()) -> Any:
    """A number as a tensor of `shape` beside `mean`. Anything else is left to the checks that follow."""
    if var is None or isinstance(var, Tensor) or not is_number(var) or isinstance(var, bool):
        return var
    # With `full`, the compiler would make a new graph for each number.
    return mean.new_ones(shape, dtype=variance_dtype(mean)) * var


def is_number(x: object) -> bool:
    return isinstance(x, (numbers.Real, torch.SymInt, torch.SymFloat))


def mean_and_var(mean: Tensor, var: Var) -> tuple[Tensor, Tensor]:
    """Both, checked and of one shape."""
    floating("mean", mean)
    if var is None:
        return mean, torch.zeros_like(mean, dtype=variance_dtype(mean))
    return broadcast(mean, "var", beside("var", variance(var, mean), mean))


def scale(var_scale: Scale, mean: Tensor) -> Tensor | None:
    """`var_scale` as a tensor with no dimensions, in the dtype of the arithmetic."""
    if var_scale is None:
        return None
    if isinstance(var_scale, int | float):
        return mean.new_full((), var_scale, dtype=variance_dtype(mean))
    floating("var_scale", var_scale)
    if var_scale.numel() != 1:
        raise ValueError(f"var_scale must be a scalar, not of shape {tuple(var_scale.shape)}")
    if var_scale.device != mean.device:
        raise ValueError(f"var_scale is on {var_scale.device}, but mean is on {mean.device}")
    return var_scale.reshape(()).to(variance_dtype(mean))


def parameter(
    name: str, x: Tensor | None, shape: tuple[int, ...], mean: Tensor, mean_name: str
) -> Tensor | None:
    """An optional tensor of exactly this shape."""
    if x is None:
        return None
    x = beside(name, x, mean, mean_name)
    if x.shape != shape:
        raise ValueError(f"{name} must have shape {shape}, not {tuple(x.shape)}")
    return x


def tangent(name: str, x_dot: Tensor, x_name: str, x: Tensor) -> Tensor:
    x_dot = beside(name, x_dot, x, x_name, widen=False)
    if x_dot.dim() == 0 or x_dot.shape[1:] != x.shape:
        raise ValueError(f"{name} must have shape [S, *{tuple(x.shape)}], not {tuple(x_dot.shape)}")
    return x_dot


def normalized_shape(given: Sequence[int] | int, x: Tensor, x_name: str) -> tuple[int, ...]:
    shape = tuple(given) if isinstance(given, Sequence) else (given,)
    if not shape or x.shape[-len(shape) :] != shape:
        raise ValueError(f"normalized_shape {shape} is not the end of {x_name}'s shape {tuple(x.shape)}")
    return shape


def eps(given: float | None, x: Tensor, optional: bool) -> float:
    """Where it is optional, as in `F.rms_norm`, the default is the epsilon of the arithmetic."""
    if given is None and optional:
        return torch.finfo(variance_dtype(x)).eps
    if not isinstance(given, int | float):
        raise TypeError(f"eps must be a number, not {type(given).__name__}")
    if not given >= 0:
        raise ValueError(f"eps must not be negative, but is {given}")
    return float(given)


def count(name: str, n: int) -> int:
    if isinstance(n, bool) or not isinstance(n, numbers.Integral | torch.SymInt):
        raise TypeError(f"{name} must be an integer, not {type(n).__name__}")
    if n < 0:
        raise ValueError(f"{name} must not be negative, but is {n}")
    return n if isinstance(n, int | torch.SymInt) else int(n)


def check_count(name: str, n: Any) -> None:
    """`n` is None, or a positive integer."""
    if n is not None and count(name, n) < 1:
        raise ValueError(f"{name} must be at least 1, got {n}")


def positive(name: str, x: Any) -> float | None:
    """A prior precision or a noise variance as a number, or None if it is left to the data."""
    if x is None:
        return None
    if not isinstance(x, numbers.Real) and not (isinstance(x, Tensor) and x.numel() == 1):
        raise TypeError(f"{name} must be one number or None, got {type(x).__name__}")
    if not 0 < float(x) < math.inf:
        raise ValueError(f"{name} must be positive and finite, got {float(x)}")
    return float(x)

"""Recognises an RMSNorm that a model spells out, such as `x * rsqrt(x.pow(2).mean(-1, True) + eps)`.

Each step that may belong to one is deferred, with a closed form of its result. If the steps do end in a
norm, that is one call of `F.rms_norm`. Any other use computes them as they were written.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from uqkernels._core import torch_internals
from uqkernels.tracing.rules.tables import CASTS, by_spelling
from uqkernels.tracing.traced import Traced, Value, deferred


@dataclass(frozen=True)
class Squares:
    """x²"""

    x: Value


@dataclass(frozen=True)
class Statistic:
    """scale·(mean(x²) + eps)^power, where the mean is along `dim`, which is kept."""

    x: Value
    dim: int
    scale: float = 1
    eps: float = 0
    power: float = 1


@dataclass(frozen=True)
class Normalized:
    """x / √(mean(x²) + eps) along the last dimension, which one kernel can also multiply by a weight."""

    x: Value
    eps: float


def recognise(func: Callable, args: tuple, kwargs: dict[str, Any]) -> Tensor | None:
    """The result of one of the `STEPS`, or None if this call is no part of a norm."""
    if not args:
        return None
    found = STEPS[func](*args, **{name: x for name, x in kwargs.items() if name != "out"})
    if not isinstance(found, (Squares, Statistic)):
        return found
    like = found.x.mean
    # Autocast gives some of these steps another dtype.
    is_autocast = like.element_size() < 4 and torch.is_autocast_enabled()
    if like.numel() == 0 or like.dim() == 0 or like.is_complex() or is_autocast:
        return None
    like = like.narrow(found.dim, 0, 1) if isinstance(found, Statistic) else like
    return deferred(like, func, *args, form=found, **kwargs)


def _form(x: Any) -> Any:
    """What a deferred step is known to compute, or None."""
    return x.form if type(x) is Traced else None


def _number(x: Any) -> float:
    """`x`, or NaN unless it is a certain number."""
    if type(x) is Tensor and x.dim() == 0 and not (x.requires_grad or torch_internals.is_fake(x)):
        return float(x)
    return x if type(x) in (int, float) else math.nan


def _power(input: Any, exponent: Any = None) -> Any:
    if isinstance(form := _form(input), Statistic) and math.isfinite(n := _number(exponent)):
        return replace(form, scale=form.scale**n, power=form.power * n)
    return Squares(input.read()) if type(input) is Traced and _number(exponent) == 2 else None


def _axis(input: Tensor, dim: Any, keepdim: bool, options: dict[str, Any]) -> int | None:
    dim = dim[0] if isinstance(dim, (tuple, list)) and len(dim) == 1 else dim
    is_plain = keepdim and all(x is None for x in options.values())
    return dim % input.dim() if is_plain and type(dim) is int and -input.dim() <= dim < input.dim() else None


def _reduced(input: Any, dim: Any = None, keepdim: bool = False, *, is_sum: bool, **options: Any) -> Any:
    if not isinstance(form := _form(input), Squares):
        return None
    dim = _axis(input, dim, keepdim, options)
    return None if dim is None else Statistic(form.x, dim, input.shape[dim] if is_sum else 1)


def _length(input: Any, p: Any = 2, dim: Any = None, keepdim: bool = False, **options: Any) -> Any:
    if type(input) is not Traced or (options.pop("ord", p) not in (2, "fro", None)):
        return None
    dim = _axis(input, dim, keepdim, options)
    return None if dim is None else Statistic(input.read(), dim, input.shape[dim] ** 0.5, power=0.5)


def _add(input: Any, other: Any = None, *more: Any, alpha: float = 1) -> Any:
    form, number = (_form(input), other) if _form(input) else (_form(other), input)
    if isinstance(form, Statistic) and form.power == 1 and alpha == 1 and not more and _number(number) >= 0:
        return replace(form, eps=form.eps + _number(number) / form.scale)
    return None


def _mul(input: Any, other: Any = None) -> Any:
    if input is other:
        return Squares(input.read())
    for a, b in ((input, other), (other, input)):
        if isinstance(form := _form(b), Statistic) and (found := _times(a, form)) is not None:
            return found
        is_weight = isinstance(form, Normalized) and isinstance(a, Tensor) and a.shape == b.shape[-1:]
        if is_weight and a.dtype == b.dtype:
            return F.rms_norm(Traced(b.owner, form.x), a.shape, a, form.eps)
    return None


def _div(input: Any, other: Any = None, *, rounding_mode: str | None = None) -> Any:
    if rounding_mode is not None:
        return None
    if isinstance(form := _form(other), Statistic):
        return _times(input, replace(form, scale=1 / form.scale, power=-form.power))
    if isinstance(form := _form(input), Statistic) and _number(other) > 0:
        return _times(1 / _number(other), form)
    return None


def _times(factor: Any, form: Statistic) -> Any:
    if type(factor) is not Traced:
        number = _number(factor)
        return replace(form, scale=form.scale * number) if 0 < number < math.inf else None
    # It is a norm if x is multiplied by the inverse root of its own statistic.
    if form.power != -0.5 or factor.read().origin() is not form.x.origin():
        return None
    value = factor.read()
    dtype = torch.promote_types(value.mean.dtype, form.x.mean.dtype)
    x: Any = Traced(factor.owner, form.x if form.x.mean.dtype == dtype else value).to(dtype)
    dim = form.dim
    size = x.shape[dim : dim + 1]
    if dim == x.dim() - 1 and math.isclose(form.scale, 1, rel_tol=1e-14):
        return _normalized(x, form.eps)
    return F.rms_norm(x.movedim(dim, -1), size, None, form.eps).movedim(-1, dim) * form.scale


def _normalized(x: Traced, eps: float) -> Traced:
    return deferred(x.value.mean, F.rms_norm, x, x.shape[-1:], None, eps, form=Normalized(x.value, eps))


def _cast(func: Callable, input: Any, *args: Any, **kwargs: Any) -> Any:
    if (form := _form(input)) is None or "memory_format" in kwargs:
        return None
    empty = input.new_empty(0)
    probe = func(empty, *args, **kwargs)
    if probe is empty:  # The cast changes nothing.
        return input
    # Widening x, normalizing it and casting it back is the same as the kernel on x itself.
    x = form.x.origin()() if isinstance(form, Normalized) else None
    if x is None or (x.mean.dtype, x.mean.device) != (probe.dtype, probe.device):
        return None
    return _normalized(Traced(input.owner, x), form.eps)


# Each returns the form of its result, or the result itself, or None if the call is no step of a norm.
STEPS = by_spelling(
    {
        "pow __pow__": _power,
        "square": lambda input: _power(input, 2),
        "sqrt": lambda input: _power(input, 0.5),
        "rsqrt": lambda input: _power(input, -0.5),
        "reciprocal": lambda input: _power(input, -1),
        "mean": partial(_reduced, is_sum=False),
        "sum": partial(_reduced, is_sum=True),
        "norm": _length,
        "add": _add,
        "mul multiply": _mul,
        "div divide true_divide": _div,
        "__rdiv__ __rtruediv__": lambda input, other: _div(other, input),
    }
)
STEPS |= dict.fromkeys((torch.linalg.norm, torch.linalg.vector_norm), _length)
STEPS |= {func: partial(_cast, func) for func in CASTS}

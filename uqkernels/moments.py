"""The value that every moment op takes and returns, and its arithmetic."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.data import default_collate

from uqkernels._core import checks, torch_internals
from uqkernels._core.precision import variance_dtype


class Moments(NamedTuple):
    """The mean and the variance of independent Gaussian values, element by element.

    `var` broadcasts with `mean`. It may be a number, or None for a certain value.

    `+`, `-` and `*` give the exact moments of the result, and so does `/` by a tensor or a number. Two
    objects are independent, and one is one random variable: `m + m` is `2 * m`.
    """

    mean: Tensor
    var: Tensor

    def __add__(self, other: "Operand") -> "Moments":  # type: ignore[override]
        if other is self:
            return _product(self, 2)
        return _sum(self, other, 1) if _is_operand(other) else NotImplemented

    def __radd__(self, other: Tensor | float) -> "Moments":
        if type(other) is int and other == 0:  # `sum` starts there, and must not lose which variable this is.
            return self
        return _sum(other, self, 1) if _is_operand(other) else NotImplemented

    def __sub__(self, other: "Operand") -> "Moments":
        if other is self:
            return _product(self, 0)
        return _sum(self, other, -1) if _is_operand(other) else NotImplemented

    def __rsub__(self, other: Tensor | float) -> "Moments":
        return _sum(other, self, -1) if _is_operand(other) else NotImplemented

    def __mul__(self, other: "Operand") -> "Moments":  # type: ignore[override]
        if other is self:
            return _square(self)
        return _product(self, other) if _is_operand(other) else NotImplemented

    def __rmul__(self, other: Tensor | float) -> "Moments":  # type: ignore[override]
        return _product(self, other) if _is_operand(other) else NotImplemented

    def __truediv__(self, other: Tensor | float) -> "Moments":
        return _quotient(self, other) if _is_operand(other) else NotImplemented

    def __rtruediv__(self, other: Tensor | float) -> "Moments":
        return _quotient(other, self) if _is_operand(other) else NotImplemented

    def __neg__(self) -> "Moments":
        return _product(self, -1)

    def __pos__(self) -> "Moments":
        return self


# Otherwise a NumPy number on the left would take a Moments for an array of two.
Moments.__array_ufunc__ = None  # type: ignore[attr-defined]

Operand = Moments | Tensor | float


def _is_operand(x: Any) -> bool:
    return isinstance(x, (Moments, Tensor)) or checks.is_number(x)


def _parts(x: Any) -> tuple[Any, Any]:
    """The mean, and the variance as a tensor in float32 or wider, or None. As in the ops, v < 0 gives NaN."""
    if not isinstance(x, Moments):
        return x, None
    checks.floating("mean", x.mean)
    if (var := checks.variance(x.var, x.mean)) is None:
        return x.mean, None
    checks.floating("var", var)
    return x.mean, var.to(variance_dtype(var)).masked_fill(var < 0, torch.nan)


def _joined(mean: Tensor, var: Any) -> Moments:
    """Of one shape, and of dtypes that every op takes together."""
    if var is None:
        return Moments(mean, None)  # type: ignore[arg-type]
    var = var.to(mean.device, variance_dtype(mean))
    if var.shape == mean.shape:
        return Moments(mean, var)
    mean, var = checks.broadcast(mean, "var", var)
    return Moments(mean.contiguous(), var.contiguous())


def _squared(x: Any) -> Any:
    """Squares leave the range of float16, and of small integers."""
    return x.to(torch.promote_types(x.dtype, torch.float32)).square() if isinstance(x, Tensor) else x * x


def _sum(a: Operand, b: Operand, sign: int) -> Moments:
    (x, x_var), (y, y_var) = _parts(a), _parts(b)
    var = y_var if x_var is None else x_var if y_var is None else x_var + y_var
    return _joined(x + y if sign > 0 else x - y, var)


def _product(a: Moments, b: Operand) -> Moments:
    """Var xy = Var x·E y² + (E x)²·Var y."""
    (x, x_var), (y, y_var) = _parts(a), _parts(b)
    if y_var is None:
        return _joined(x * y, None if x_var is None else x_var * _squared(y))
    var = _squared(x) * y_var
    return _joined(x * y, var if x_var is None else var + x_var * (_squared(y) + y_var))


def _square(a: Moments) -> Moments:
    x, var = _parts(a)
    if var is None:
        return _joined(x * x, None)
    return _joined((_squared(x) + var).to(x.dtype), var * (4 * _squared(x) + 2 * var))


def _quotient(a: Operand, b: Operand) -> Moments:
    (x, x_var), (y, y_var) = _parts(a), _parts(b)
    if y_var is not None:
        raise TypeError("a quotient by a Gaussian value has no mean. Divide by a tensor or a number.")
    return _joined(x / y, None if x_var is None else x_var / _squared(y))


def _collate(examples: Sequence[Moments], **options: Any) -> Moments:
    """Stacked as they are, variances smaller than their means would line up with the wrong dimension."""
    means = [torch.as_tensor(x.mean) for x in examples]
    if all(x.var is None for x in examples):
        return _joined(default_collate(means), None)
    pairs = []
    for mean, (_, var) in zip(means, examples, strict=True):
        var = checks.variance(0 if var is None else var, mean)
        pairs.append(checks.broadcast(mean, "var", torch.as_tensor(var)))
    return Moments(*default_collate(pairs))


torch_internals.name_for_export(Moments, "uqkernels.Moments")
torch_internals.collate_with(Moments, _collate)

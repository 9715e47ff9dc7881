"""Rules for elementwise arithmetic, sums and casts. Each is exact for independent operands."""

import math
from typing import Any

import torch
from torch import Tensor

from uqkernels._core.precision import variance_dtype
from uqkernels.engines.moments.factored import Factored
from uqkernels.engines.moments.gaussian import Gaussian, Operand, lineage_of, squared_mean_of
from uqkernels.engines.moments.lineage import Lineage, meet, repeats_along
from uqkernels.tracing.errors import Refusal
from uqkernels.tracing.rules.randomness import gaussian_draw
from uqkernels.tracing.rules.tables import CASTS, by_spelling
from uqkernels.tracing.trace import cast_rule, mean_of

Dims = int | tuple[int, ...] | list[int] | None


def add(input: Any, other: Any, *, alpha: float = 1) -> Gaussian:
    mean = torch.add(mean_of(input), mean_of(other), alpha=alpha)
    if input is other:
        return Gaussian(mean, input.var * (1 + alpha) ** 2, input.lineage)
    lineage = _independent(input, other)
    if not isinstance(other, Gaussian):
        return Gaussian(mean, input.var, lineage)
    if not isinstance(input, Gaussian):
        return Gaussian(mean, other.var if alpha**2 == 1 else other.var * alpha**2, lineage)
    for a, b in (other, input), (input, other):
        # A residual connection: the norm that follows can add the two variances as it reads them.
        if isinstance(a, Factored) and alpha**2 == 1 and a.can_take(b):
            return Factored(mean, a.outer._replace(var=b.var), lineage)
    return Gaussian(mean, torch.add(input.var, other.var, alpha=alpha**2), lineage)


def sub(input: Any, other: Any, *, alpha: float = 1) -> Gaussian:
    return add(input, other, alpha=-alpha)


def rsub(input: Any, other: Any, *, alpha: float = 1) -> Gaussian:
    return add(other, input, alpha=-alpha)


def neg(input: Gaussian) -> Gaussian:
    return Gaussian(-input.mean, input.var, input.lineage)


def mul(input: Any, other: Any) -> Gaussian:
    if input is other:
        return square(input)
    lineage = _independent(input, other)
    a, b = (input, other) if isinstance(input, Gaussian) else (other, input)
    var = a.var * squared_mean_of(b)
    if isinstance(b, Gaussian):
        var = torch.addcmul(var, b.var, a.squared_mean() + a.var)
    return Gaussian(mean_of(input) * mean_of(other), var, lineage)


def div(input: Any, other: Any, *, rounding_mode: str | None = None) -> Gaussian:
    if isinstance(other, Gaussian):
        raise Refusal("a quotient by a Gaussian value has no mean.")
    if rounding_mode is not None:
        raise Refusal("there is no rule for rounding an uncertain value.")
    return Gaussian(input.mean / other, input.var / squared_mean_of(other), input.lineage)


def square(input: Gaussian) -> Gaussian:
    squared = input.squared_mean()
    var = input.var
    return Gaussian((squared + var).to(input.mean.dtype), var * (4 * squared + 2 * var), input.lineage)


def power(input: Any, exponent: Any) -> Gaussian:
    if not isinstance(exponent, (int, float)) or exponent != 2:
        raise Refusal("the only power with a rule is the square.")
    return square(input)


def draw(mean: Operand, log_var: Operand, bounds: tuple[float, float] | None) -> Gaussian:
    """Var z = Var μ + E σ², and log E σ² = E l + ½ Var l for a Gaussian l = log σ²."""
    exponent = mean_of(log_var).to(variance_dtype(mean_of(mean)))
    if isinstance(log_var, Gaussian):
        if bounds is not None:
            raise Refusal('log_var_bounds has no rule for an uncertain input. Use method="mc".')
        exponent = exponent + log_var.var / 2
    var = (exponent if bounds is None else exponent.clamp(*bounds)).exp()
    return Gaussian(mean_of(mean), var + mean.var if isinstance(mean, Gaussian) else var)


def total(input: Gaussian, dim: Dims = None, keepdim: bool = False, *, dtype: Any = None) -> Gaussian:
    var = input.var.sum(_reduced(input, dim), keepdim)
    return Gaussian(_floating(input.mean.sum(dim, keepdim, dtype=dtype)), var)


def average(input: Gaussian, dim: Dims = None, keepdim: bool = False, *, dtype: Any = None) -> Gaussian:
    dims = _reduced(input, dim)
    count = math.prod(input.mean.shape[d] for d in dims)
    return Gaussian(input.mean.mean(dim, keepdim, dtype=dtype), input.var.sum(dims, keepdim) / count**2)


def _typed(mean: Tensor, dtype: Any = None, **options: Any) -> Tensor:
    if dtype is None:
        raise Refusal("there is no rule for it without an argument. Read .dtype instead.")
    return mean.type(dtype, **options)


def _floating(mean: Tensor) -> Tensor:
    if not mean.is_floating_point():
        raise Refusal(f"an uncertain value cannot become {mean.dtype}.")
    return mean


def _independent(a: Any, b: Any) -> Lineage:
    """The lineage of an elementwise function of both, after checking that they are independent."""
    if meet(lineage_of(a), lineage_of(b)):
        raise Refusal(
            "both operands are functions of the same uncertain elements, so they are not independent. "
            "Write the expression as one function, such as F.silu(x) for x * sigmoid(x), or 3 * x for "
            "x + 2 * x."
        )
    return lineage_of(a) + lineage_of(b)


def _reduced(input: Gaussian, dim: Dims) -> list[int]:
    """The dimensions that a sum reduces, after checking that its terms are independent."""
    ndim = input.mean.dim()
    if ndim == 0:
        return []
    dims = [dim] if isinstance(dim, int) else list(dim or range(ndim))
    if repeats_along(input.lineage, input.mean.shape, [range(ndim)[d] for d in dims]):
        raise Refusal("it adds up copies of the same uncertain element, which are not independent.")
    return dims


RULES = by_spelling(
    {
        "add": add,
        "sub subtract": sub,
        "rsub __rsub__": rsub,
        "neg negative": neg,
        "mul multiply": mul,
        "div divide true_divide": div,
        "square": square,
        "pow __pow__": power,
        "sum": total,
        "mean": average,
        "type": cast_rule(_typed, lambda x, mean: x.with_mean(mean)),
    }
) | {func: cast_rule(func, lambda x, mean: x.with_mean(mean)) for func in CASTS}
RULES[gaussian_draw] = draw

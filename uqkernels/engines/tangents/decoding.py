"""Rules for a step of decoding, whose time goes into reading the weights.

The mean joins its tangents as one more row of their product, so a weight is read once and not twice. That
mean rounds in another way than the model's own, which is why no other pass takes these rules.
"""

import functools
from collections.abc import Callable
from typing import Any

from uqkernels._core.precision import product_dtype
from uqkernels.engines.tangents import products
from uqkernels.engines.tangents.dual import Dual, tangent_of
from uqkernels.engines.tangents.signed import Signed
from uqkernels.ops.rounded import Rounding
from uqkernels.ops.tangents.signs import LowRank, SignNoise
from uqkernels.ops.tangents.skinny import skinny_jvp
from uqkernels.tracing.rules.tables import by_spelling
from uqkernels.tracing.trace import mean_of

# With more tokens than this, over all sequences, the arithmetic takes far longer than reading the weight.
_MOST_TOKENS = 4


def _linear(rounding: Rounding | None, input: Any, weight: Any, bias: Any = None) -> Dual:
    fits = bias is None or mean_of(bias).shape == mean_of(weight).shape[:1]
    if not fits or not _is_skinny(input, weight):
        return products.linear(rounding, input, weight, bias)
    out = _joined(rounding, input, weight, transposed=False)
    return out if bias is None else Dual(out.mean.add_(mean_of(bias)), out.tangent, tangent_of(bias))


def _matmul(rounding: Rounding | None, input: Any, other: Any) -> Dual:
    if not _is_skinny(input, other):
        return products.matmul(rounding, input, other)
    return _joined(rounding, input, other, transposed=True)


def _is_skinny(input: Any, weight: Any) -> bool:
    x, matrix = mean_of(input), mean_of(weight)
    is_few = isinstance(input, Dual) and x.shape[:-1].numel() <= _MOST_TOKENS
    return is_few and matrix.dim() == 2 and x.dtype == matrix.dtype == product_dtype(x)


def _joined(rounding: Rounding | None, input: Dual, weight: Any, *, transposed: bool) -> Dual:
    """input @ W.T. `weight` is W, or W.T if `transposed`."""
    matrix = mean_of(weight) if transposed else mean_of(weight).T
    noise: SignNoise | None = weight.noise() if isinstance(weight, Signed) else None
    if isinstance(noise, LowRank):
        noise = noise.transpose() if transposed else noise
        return Dual(*skinny_jvp(input.mean, input.tangent, matrix, noise.left, noise.right))
    mean, tangent = skinny_jvp(input.mean, input.tangent, matrix)
    if isinstance(weight, Dual):
        tangent += products.times_matrix(mean, input.mean, weight, rounding, transposed=transposed)
    return Dual(mean, tangent)


_RULES = by_spelling({"linear": _linear, "matmul __matmul__": _matmul})


def matrix_rules(rounding: Rounding | None) -> dict[Callable, Callable]:
    """They take the place of those in `products`."""
    return {func: functools.partial(rule, rounding) for func, rule in _RULES.items()}

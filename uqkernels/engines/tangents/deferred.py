"""Tangents that are too large to hold, such as those of a vocabulary's logits, kept as their factors.

A wide product keeps its operands, and is carried out for a few samples at a time when it is read. The cheap
steps that often follow it are deferred along with it.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from uqkernels._core.torch_internals import concrete
from uqkernels._core.trees import find, replace
from uqkernels.engines.tangents.dual import Dual, LazyDual

# A product is deferred if its tangents have more elements than this,
_LARGEST = 1 << 24
# and its output is this many times as wide as its input. The layer that widens a Transformer's block stays
# below that, and must: its tangents are read several times.
_WIDE = 8


class DeferredDual(LazyDual):
    """Its tangents are computed from those of its operands each time that they are read."""

    @classmethod
    def computed(cls, mean: Tensor, rule: Callable[..., Dual], *operands: Any) -> "DeferredDual":
        def draw(first: int, count: int) -> Tensor:
            return rule(*replace(Dual, lambda x: x.samples(first, count), operands)).tangent

        return cls(mean, find(Dual, operands)[0].count, draw)


def product(mean: Tensor, width: int, rule: Callable[..., Dual], *operands: Any) -> Dual:
    """`rule(*operands)`, whose `mean` is known and sums over `width` inputs."""
    is_large = concrete(find(Dual, operands)[0].count * mean.numel()) > _LARGEST
    if is_large and concrete(mean.shape[-1]) >= _WIDE * concrete(width):
        return DeferredDual.computed(mean, rule, *operands)
    return rule(*operands)


def deferring(rule: Callable) -> Callable:
    """The rule of a cheap step, whose result is deferred if an operand is."""

    def wrapped(*operands: Any, **options: Any) -> Any:
        if find(DeferredDual, operands) and not find(Dual, options):
            result = rule(*replace(Dual, _with_zero_tangent, operands), **options)
            if isinstance(result, Dual):
                return DeferredDual.computed(result.mean, lambda *some: rule(*some, **options), *operands)
        return rule(*operands, **options)

    return wrapped


def _with_zero_tangent(x: Dual) -> Dual:
    """A cheap stand-in, from which a rule gives the mean of its result."""
    return Dual(x.mean, x.mean.new_zeros(1, *[1] * x.mean.dim()))

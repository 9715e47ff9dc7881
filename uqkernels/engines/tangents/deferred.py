"""Tangents that are too large to hold, such as those of a vocabulary's logits, kept as their factors.

A wide product keeps its operands, and is carried out for a few samples at a time when it is read. The cheap
steps that often follow it are deferred along with it.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from uqkernels._core.trees import find, replace
from uqkernels.engines.tangents.dual import Dual, LazyDual

_LARGEST = 1 << 24
# A block's own widening layer stays below this, and would be computed again for each use.
_WIDE = 8


class Deferred(LazyDual):
    @classmethod
    def computed(cls, mean: Tensor, rule: Callable[..., Dual], *operands: Any) -> "Deferred":
        def draw(first: int, count: int) -> Tensor:
            return rule(*replace(Dual, lambda x: x.samples(first, count), operands)).tangent

        return cls(mean, find(Dual, operands)[0].count, draw)


def product(mean: Tensor, width: int, rule: Callable[..., Dual], *operands: Any) -> Dual:
    """`rule(*operands)`, whose `mean` is known and sums over `width` inputs."""
    is_large = find(Dual, operands)[0].count * mean.numel() > _LARGEST and mean.shape[-1] >= _WIDE * width
    return Deferred.computed(mean, rule, *operands) if is_large else rule(*operands)


def deferring(rule: Callable) -> Callable:
    """The rule of a cheap step, whose result is deferred if an operand is."""

    def wrapped(*operands: Any, **options: Any) -> Any:
        if find(Deferred, operands) and not find(Dual, options):
            still = replace(Dual, lambda x: Dual(x.mean, x.mean.new_zeros(1, *[1] * x.mean.dim())), operands)
            if isinstance(result := rule(*still, **options), Dual):
                return Deferred.computed(result.mean, lambda *some: rule(*some, **options), *operands)
        return rule(*operands, **options)

    return wrapped

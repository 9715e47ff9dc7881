"""Questions about sizes that may be symbolic, as they are in a graph that serves any batch and length.

Asking Python whether `length > 16` would tie the graph to one side of 16. None of these does.
"""

import math
from collections.abc import Sequence
from typing import Any

from uqkernels._core.torch_internals import concrete


def surely(condition: Any) -> bool:
    """Whether a comparison of sizes holds whatever their values. The caller must be right either way."""
    if isinstance(condition, bool):
        return condition
    from torch.fx.experimental.symbolic_shapes import statically_known_true

    return statically_known_true(condition)


def same_shape(a: Sequence[int], b: Sequence[int]) -> bool:
    """Whether they are `surely` equal."""
    # Small numbers are one object, which spares most comparisons.
    return len(a) == len(b) and all(x is y or surely(x == y) for x, y in zip(a, b, strict=True))


def quotient(total: int, part: int) -> int | None:
    """`total // part`, if that `surely` leaves no remainder."""
    if isinstance(total, int) and isinstance(part, int):
        return None if total % part else total // part
    # Dividing symbols is slow, and the example's own sizes settle most cases.
    guess, remainder = divmod(concrete(total), concrete(part) or 1)
    if remainder:
        return None
    if surely(guess * part == total):
        return guess
    # With image sizes, as in (4a + 4)·b·c by (a + 1)·b, torch proves the product but not the remainder.
    ratio = total // part
    return ratio if surely(ratio * part == total) or surely(total % part == 0) else None


# `torch.Size.numel` would turn a symbolic size into a number.
numel = math.prod

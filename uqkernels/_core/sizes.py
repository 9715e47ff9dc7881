"""Questions about sizes that may be symbolic, as they are in a graph that serves any batch and length.

Asking Python whether `length > 16` would tie the graph to one side of 16. None of these does.
"""

import math
from collections.abc import Sequence
from typing import Any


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
    return total // part if surely(total % part == 0) else None


# `torch.Size.numel` would turn a symbolic size into a number.
numel = math.prod

"""How much memory a piece of work may take."""

from collections.abc import Iterator

# Patches and Gram matrices are formed about this many elements at a time, and at least one example's worth.
_WORKSPACE = 1 << 22


def parts(examples: int, size: int) -> Iterator[slice]:
    """Runs of examples that fit the workspace, where one takes `size` elements."""
    step = max(_WORKSPACE // max(size, 1), 1)
    return (slice(first, first + step) for first in range(0, examples, step))

"""Annotations that the families share."""

from collections.abc import Callable, Sequence
from typing import Annotated, Any, TypeVar

from torch import Tensor

Size = Annotated[int, "may vary in a compiled program"]
# A gradient to write for each of some operands, or None where it is not needed.
Wanted = Sequence[Tensor | None]

_Kernel = TypeVar("_Kernel")
# By kernel, the backends that have it, where others do not.
PARTIAL: dict[str, tuple[str, ...]] = {}


def only_on(*backends: str) -> Callable[[_Kernel], _Kernel]:
    """Declares a kernel that the other backends leave to the reference."""

    def declare(kernel: Any) -> Any:
        PARTIAL[kernel.__name__] = backends
        return kernel

    return declare

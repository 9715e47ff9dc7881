"""For code that may be traced into a graph, where it can read no value and loop over no batch."""

from dataclasses import fields
from typing import Any

import torch
from torch import Tensor

from uqkernels._core.torch_internals import constant_when_compiled, is_fake, without_modes


class NotReplayable(BaseException):
    """Ends the recording of a call. It is no `Exception`, so that the model's own handlers let it pass."""


def is_in_graph(x: Tensor) -> bool:
    """Unlike `torch.compiler.is_compiling`, this stays false while only another thread is tracing."""
    return torch.compiler.is_dynamo_compiling() or is_fake(x)


def specialized(x: Any) -> Any:
    """`x`, but never a symbolic number. The compiler then compiles again for another value."""
    if not torch.compiler.is_dynamo_compiling() or not isinstance(x, (int, float)):
        return x
    from torch.fx.experimental.symbolic_shapes import guard_scalar

    return guard_scalar(x)


def look_up(tables: Any, method: str, *options: float | None) -> float:
    """`tables.method(*options)`, for a dataclass of tensors that never change. A graph holds the result."""
    if not torch.compiler.is_dynamo_compiling():
        with without_modes():
            return getattr(tables, method)(*options)
    # The compiler can hand tensors and numbers to Python code, but no object. `id` makes it guard the object.
    id(tables)
    values = [specialized(getattr(tables, field.name)) for field in fields(tables)]
    return _look_up_once(type(tables), method, tuple(specialized(x) for x in options), *values)


@constant_when_compiled
def _look_up_once(kind: type, method: str, options: tuple, *values: Any) -> float:
    return look_up(kind(*values), method, *options)

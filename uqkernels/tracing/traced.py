"""The tensors that stand for uncertain values while a model runs."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

from torch import Tensor

from uqkernels._core import torch_internals
from uqkernels._core.trees import find
from uqkernels.tracing.errors import Refusal, UnsupportedOpError

STALE = "a value was changed in place through a view that shares its memory. Write that step out of place."


class Value:
    """What an engine carries in place of a tensor. `mean` gives it a shape, a dtype and a device."""

    mean: Tensor


class Owner(Protocol):
    """The trace that made a value."""

    def dispatch(self, func: Callable, args: tuple, kwargs: dict[str, Any]) -> Any: ...


@dataclass(slots=True)
class Memory:
    """Stands for the storage that a tensor would share with its views in an ordinary pass."""

    writes: int = 0
    is_parameter: bool = False


class Traced(Tensor):
    """An uncertain value, as the model sees it. It has no storage, so nothing can read it by mistake."""

    owner: Owner
    value: Any
    memory: Memory
    writes_seen: int

    def __new__(cls, trace: Owner, value: Value, memory: Memory | None = None) -> "Traced":
        self = torch_internals.without_storage(cls, value.mean)
        self.owner, self.value, self.memory = trace, value, memory or Memory()
        self.writes_seen = self.memory.writes
        return self

    def read(self) -> Any:
        if self.writes_seen != self.memory.writes:
            raise Refusal(STALE)
        return self.value

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Traced(shape={tuple(self.shape)}, dtype={self.dtype})"

    def __format__(self, spec: str) -> str:
        return repr(self)

    @classmethod
    def __torch_function__(cls, func: Callable, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return find(Traced, (args, kwargs))[0].owner.dispatch(func, args, kwargs or {})

    @classmethod
    def __torch_dispatch__(cls, func: Any, *_: Any, **__: Any) -> Any:  # type: ignore[override]
        raise UnsupportedOpError(f"{func} got an uncertain value from native code, where no rule applies.")

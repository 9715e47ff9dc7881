"""The tensors that stand for uncertain values while a model runs."""

import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

from torch import Tensor

from uqkernels._core import torch_internals
from uqkernels._core.trees import find, replace
from uqkernels.tracing.errors import Refusal, UnsupportedOpError
from uqkernels.tracing.rules.writes import written

_STALE = (
    "a value was changed in place through a tensor that may share its memory, as the result of reshape may. "
    "Write that step out of place, or use view."
)


class Value:
    """What an engine carries in place of a tensor. `mean` gives it a shape, a dtype and a device."""

    mean: Tensor
    _cast_from: weakref.ref | None = None

    def origin(self) -> weakref.ref:
        """Identifies this value. All its casts to other dtypes or devices have the same origin."""
        return self._cast_from or weakref.ref(self)

    def note_cast_of(self, other: "Value") -> None:
        self._cast_from = other.origin()


class Owner(Protocol):
    """The trace that made a value."""

    dependence: Any

    def dispatch(self, func: Callable, args: tuple, kwargs: dict[str, Any]) -> Any: ...

    def compute(self, func: Callable, args: tuple, kwargs: dict[str, Any]) -> Any:
        """The result of a call that has been deferred."""


class Deferred(Value):
    """The result of a call that is made once it is read, if ever. `mean` has only its shape and type.

    Its `form` describes the result, so that a later rule can fuse the call into its own.
    """

    def __init__(self, like: Tensor, func: Callable, args: tuple, kwargs: dict[str, Any], form: Any) -> None:
        self.mean = like
        self.form = form
        self._call: Any = func, *replace(Tensor, _as_it_is_now, (args, kwargs))
        self._result: Value | None = None

    def result(self, owner: Owner) -> Value:
        if self._result is None:
            call = replace(Value, lambda value: Traced(owner, value), self._call)
            self._result = owner.compute(*call).read()
            self._call = self.form = None
        return self._result


def _as_it_is_now(x: Tensor) -> Any:
    return x.peek() if isinstance(x, Traced) else x.clone()


def deferred(like: Tensor, func: Callable, *args: Any, form: Any = None, **kwargs: Any) -> "Traced":
    """Stands for `func(*args, **kwargs)`, which is uncertain, and has the shape and type of `like`."""
    return Traced(find(Traced, (args, kwargs))[0].owner, Deferred(like, func, args, kwargs, form))


@dataclass(slots=True)
class Memory:
    """Stands for the storage that a tensor would share with its views in an ordinary pass.

    Attributes:
        sources: a bit for each uncertain parameter and input that reaches it smoothly.
        jumps: the steps that it depends on, as `steps.py` describes.
        writes: the number of in-place writes to it. A view that has seen fewer must take its value anew.
    """

    sources: int
    jumps: frozenset = frozenset()
    writes: int = 0
    is_parameter: bool = False


class Traced(Tensor):
    """An uncertain value, as the model sees it. It has no storage, so nothing can read it by mistake."""

    owner: Owner
    value: Any
    memory: Memory
    writes_seen: int
    # For a view: the tensor that it is a view of, and the function that takes it from there.
    source: "tuple[Traced, Callable[[Tensor], Tensor]] | None" = None
    # Its part in a straight-through estimator, if it may have one.
    note: Any = None

    def __new__(cls, trace: Owner, value: Value, memory: Memory | None = None) -> "Traced":
        self = torch_internals.without_storage(cls, value.mean)
        self.owner = trace
        self.value = value
        self.memory = memory or Memory(trace.dependence.sources, trace.dependence.jumps)
        self.writes_seen = self.memory.writes
        return self

    def peek(self) -> Any:
        """Its value, which may be deferred."""
        if self.writes_seen != self.memory.writes:
            if self.source is None:
                raise Refusal(_STALE)
            base, window = self.source
            view: Any = window(Traced(self.owner, base.peek()))
            self.value, self.writes_seen = view.value, self.memory.writes
        return self.value

    def read(self) -> Any:
        """Its value, which is computed now if it was deferred."""
        value = self.value if self.writes_seen == self.memory.writes else self.peek()
        if type(value) is Deferred:
            value = self.value = value.result(self.owner)
        return value

    def write(self, value: Value) -> None:
        """Takes a new value, and passes it on to the tensor that this one is a view of."""
        self.note = None
        if self.source is None:
            self.memory.writes += 1
            self.memory.sources |= self.owner.dependence.sources
            self.memory.jumps |= self.owner.dependence.jumps
        else:
            base, window = self.source
            before = Traced(self.owner, base.read())
            base.write(deferred(before.value.mean, written, before, window, Traced(self.owner, value)).value)
        self.value, self.writes_seen = value, self.memory.writes

    def become(self, other: "Traced") -> None:
        """Takes the place of `other`, without a write to any tensor that this one was a view of."""
        self.value, self.memory, self.writes_seen = other.value, other.memory, other.writes_seen
        self.source = self.note = None

    @property
    def form(self) -> Any:
        is_current = type(self.value) is Deferred and self.writes_seen == self.memory.writes
        return self.value.form if is_current else None

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Traced(shape={tuple(self.shape)}, dtype={self.dtype})"

    def __format__(self, spec: str) -> str:
        return repr(self)

    @classmethod
    def __torch_function__(cls, func: Callable, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return find(Traced, (args, kwargs))[0].owner.dispatch(func, args, kwargs or {})

    @classmethod
    def __torch_dispatch__(cls, func: Any, *_: Any, **__: Any) -> Any:  # type: ignore[override]
        raise UnsupportedOpError(
            f"{func} got an uncertain value from native code, where no rule applies, as in TorchScript or "
            'when the model takes a derivative by torch.func. Use method="mc".'
        )

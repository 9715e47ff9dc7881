"""Decides when a call is recorded, and whether its record still holds."""

import time
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch
from torch import Tensor

from uqkernels._core import listening_internals, torch_internals
from uqkernels._core.graphs import NotReplayable
from uqkernels._core.locks import ForkSafeLock
from uqkernels.backends.selection import requested
from uqkernels.ops.fused import is_observed, needs_grad
from uqkernels.serving.replay.layout import joiner, split
from uqkernels.serving.replay.recorder import record
from uqkernels.serving.replay.script import script_of
from uqkernels.tracing.state.model import ModelState
from uqkernels.tracing.state.places import TensorPlaces
from uqkernels.tracing.state.survey import Survey

T = TypeVar("T")

# Recording costs several calls, so it waits until a kind of call has come this often.
_FIRST_CALLS = 3
_MOST_KINDS = 256
# One kind of call may have a replay for each way that its values take, as with and without padding.
_MOST_WAYS = 3
# A replay that fails its expectations has wasted up to a call. So many that succeed make up for that.
_HITS_FOR_A_MISS = 4
# A call that takes longer than this for each Python function that it runs has nothing to gain.
_SECONDS_PER_FUNCTION = 50e-6

_RECORDING = ForkSafeLock()  # Torch keeps flags about modes for the whole process.


@dataclass(eq=False)
class _Replay:
    script: Callable[..., list[Tensor]]
    join: Callable[[Sequence[Tensor]], Any]

    def run(self, inputs: list[Tensor]) -> list[Tensor]:
        with listening_internals.bare_ops():
            if not torch.is_autocast_enabled("cpu"):
                return self.script(*inputs)
            with torch.autocast("cpu", enabled=False):  # The record has the casts in it.
                return self.script(*inputs)


@dataclass(eq=False)
class _Kind:
    """The calls with one layout of arguments and one set of shapes.

    Attributes:
        credit: the hits, less what the misses have cost. When it runs out, this kind is given up.
        refusal: why it is not replayed.
    """

    calls: int = 0
    credit: int = 4 * _HITS_FOR_A_MISS
    replays: list[_Replay] = field(default_factory=list)
    refusal: str | None = None


@dataclass(eq=False)
class _Replays:
    """The replays for one state of the model. A change to that state ends them all."""

    survey: Survey = field(default_factory=Survey)
    state: ModelState | None = None
    places: TensorPlaces = field(default_factory=lambda: TensorPlaces([]))
    kinds: dict[Hashable, _Kind] = field(default_factory=dict)
    hits: int = 0

    def is_current(self) -> bool:
        return self.state is None or (self.state.is_current() and self.places.is_current())


class Replayer:
    """Calls a function, and replays its ops once it has met the same shapes several times.

    A replay gives the function's own result, bit for bit. It is made only for a function that has no side
    effect, and it is used only while all Python state that the function may read is unchanged. Weights are
    read anew in each call. Anything else runs the function itself. Threads may share a Replayer.

    Args:
        roots: the objects from which that state is reached, such as the model. Without any, the caller
            vouches that the function reads no such state, as a graph's does not.
    """

    def __init__(self, *roots: Any) -> None:
        self._roots = roots
        self._replays = _Replays()
        self._first_calls = _FIRST_CALLS

    def __call__(self, function: Callable[..., T], args: tuple, key: Hashable = None) -> T:
        """`function(*args)`. Calls with one `key` must pass equivalent functions."""
        try:
            inputs, layout = split(args)
        except NotReplayable:
            return function(*args)
        if not _are_plain(inputs):
            return function(*args)
        known = self._replays if self._replays.is_current() else self._start_again()
        key = key, layout, _settings(), *[(x.dtype, x.shape, x.stride()) for x in inputs]
        kind = known.kinds.get(key) or self._new_kind(known, key)
        if kind.refusal or (known.state and known.places.shares_memory(inputs)):
            return function(*args)

        for replay in kind.replays:
            try:
                outputs = replay.run(inputs)
            except Exception:  # If the fault is the input's, the function raises it with its own message.
                kind.credit -= _HITS_FOR_A_MISS
                continue
            kind.credit += 1
            known.hits += 1
            return replay.join(outputs)

        kind.calls += 1
        if kind.credit < 0:
            kind.refusal, kind.replays = "the values take too many different ways", []
        elif kind.calls >= self._first_calls and len(kind.replays) < _MOST_WAYS:
            return self._surveyed(function, args, known, kind)
        return function(*args)

    def refusals(self) -> list[str]:
        """For each kind of call that is not replayed, the reason."""
        return [x.refusal for x in self._replays.kinds.values() if x.refusal]

    def _start_again(self) -> _Replays:
        """State that keeps changing is surveyed ever more rarely."""
        has_paid = self._replays.hits >= 8 * self._first_calls
        self._first_calls = _FIRST_CALLS if has_paid else 2 * self._first_calls
        self._replays = _Replays()
        return self._replays

    def _new_kind(self, known: _Replays, key: Hashable) -> _Kind:
        if len(known.kinds) >= _MOST_KINDS:  # Room is made by forgetting those that have no replay.
            known.kinds = {name: x for name, x in list(known.kinds.items()) if x.replays}
        kind = _Kind()
        return known.kinds.setdefault(key, kind) if len(known.kinds) < _MOST_KINDS else kind

    def _surveyed(self, function: Callable[..., T], args: tuple, known: _Replays, kind: _Kind) -> T:
        """An ordinary call. If it runs only known code and changes no state, it is then recorded."""
        if not Survey.is_possible():
            return function(*args)
        start = time.thread_time()
        with Survey() as survey:
            result = function(*args)
        if time.thread_time() - start > 0.1 + survey.calls * _SECONDS_PER_FUNCTION:
            kind.refusal = "arithmetic takes nearly all of the time"
        elif not known.is_current():
            self._start_again()
        elif self._roots and (known.state is None or not known.survey.covers(survey)):
            self._watch(known, kind, known.survey.joined(survey))
        elif known.state and known.state.unwatched:
            kind.refusal = f"the model may use {known.state.unwatched[0]}, whose state cannot be watched"
        else:
            _add_replay(kind, function, args, result)
        return result

    def _watch(self, known: _Replays, kind: _Kind, survey: Survey) -> None:
        try:
            state = ModelState(*self._roots, survey=survey)
            known.survey, known.places, known.state = survey, TensorPlaces(state.tensors), state
        except Exception as error:  # The user's objects may refuse to be read or copied.
            kind.refusal = f"the model's state cannot be watched: {type(error).__name__}: {error}"


def _add_replay(kind: _Kind, function: Callable, args: tuple, result: Any) -> None:
    with _RECORDING.if_free() as is_free:
        try:
            if is_free:
                kind.replays = [*kind.replays, _recorded(function, args, result)]
        except (Exception, NotReplayable) as error:
            kind.refusal = f"{type(error).__name__}: {error}"


def _recorded(function: Callable, args: tuple, result: Any) -> _Replay:
    """A replay of `function(*args)`, after checking that it gives the `result` of an ordinary call."""
    inputs, layout = split(args)
    expected, result_layout = split(result)
    if any(x.requires_grad for x in expected):
        raise NotReplayable("the result has gradients")

    def flat(tensors: list[Tensor]) -> list[Tensor]:
        outputs, found = split(function(*joiner(layout)(tensors)))
        if found != result_layout:
            raise NotReplayable("a second call gives another kind of result")
        return outputs

    found = record(flat, inputs)
    replay = _Replay(script_of(found), joiner(result_layout))
    if not all(map(_is_same, replay.run(inputs), expected)):
        raise NotReplayable("the replay differs from an ordinary call")
    return replay


def _is_same(x: Tensor, y: Tensor) -> bool:
    return x.dtype == y.dtype and x.shape == y.shape and bool(((x == y) | (x.isnan() & y.isnan())).all())


def _are_plain(inputs: list[Tensor]) -> bool:
    """Whether nothing but the caller is to see the ops."""
    if is_observed(inputs) or needs_grad(inputs) or torch_internals.transform_active():
        return False
    return all(x.is_cpu and x.layout is torch.strided and not x.is_nested for x in inputs)


def _settings() -> tuple:
    """What a thread or the process can set that changes the choice of ops, or the layout of their results."""
    return requested(), *listening_internals.settings()

"""The record of the torch calls that lead from a model's last layers to its output.

Each live tensor has a note of the `Step` that made it. A layer's result has no parents, so the record of an
output reaches back only to the last layers, and keeps no activation alive but those of one chain.
"""

import re
import weakref
from collections import deque
from collections.abc import Callable, Iterable
from typing import Any, Generic, NamedTuple, TypeVar

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from uqkernels._core.torch_internals import concrete, is_fake, unobserved, without_modes
from uqkernels._core.trees import find, replace
from uqkernels.structure.constants import known_values, note_recipes, value_of, version_of
from uqkernels.structure.products import LAYERS
from uqkernels.structure.steps import KEEP_VALUES, Step, overwritten
from uqkernels.tracing.errors import UnsupportedOpError
from uqkernels.tracing.rules.shapes import VIEWS
from uqkernels.tracing.rules.tables import METADATA, spellings
from uqkernels.tracing.traced import Traced

_T = TypeVar("_T")

# These return no tensor.
QUERIES = frozenset(x for x in METADATA if not re.search("_like$|^new_", x.__name__))
_BOUNDS = frozenset(spellings("clamp clamp_ clamp_min clamp_max clip max min maximum minimum"))
_IN_PLACE_OPERATORS = frozenset(f"__{x}__" for x in ("setitem", "iadd", "isub", "imul", "itruediv", "ipow"))
# These read only the shape of their second tensor, so the record takes them with that shape.
_BY_SHAPE: dict[Callable, Callable] = {
    Tensor.view_as: Tensor.view,
    Tensor.reshape_as: Tensor.reshape,
    Tensor.expand_as: Tensor.expand,
}
# So many of the latest layers keep their weights, which may be temporary copies and large.
_RECENT_LAYERS = 16

# The steps that have written to one piece of memory. All views of that memory share the list.
Writes = list[Step]


class Notes(Generic[_T]):
    """A note on each of some tensors, which keeps none of them alive."""

    def __init__(self) -> None:
        self.by_id: dict[int, tuple[weakref.ref, _T]] = {}

    def set(self, x: Tensor, note: _T) -> None:
        key, notes = id(x), self.by_id
        notes[key] = weakref.ref(x, lambda _: notes.pop(key, None)), note

    def get(self, x: Any) -> _T | None:
        entry = self.by_id.get(id(x))
        return entry and entry[1]


class ChainLink(NamedTuple):
    """A step, with its tensor unless it is a move, and how many `writes` its `memory` had seen by then."""

    step: Step
    value: Tensor | None
    memory: Writes
    writes: int

    @property
    def is_intact(self) -> bool:
        return self.value is not None and len(self.memory) == self.writes


# The line of tensors of which the last is a fixed function: no parameter, mask or other branch enters it.
Chain = tuple[ChainLink, ...]


class _Note(NamedTuple):
    """`chain` leads up to the tensor. `writes` counts the recorded writes, and `version` all of them."""

    step: Step
    chain: Chain
    memory: Writes
    writes: int
    version: int


class Recorder(TorchFunctionMode):
    """Records steps while it is entered.

    If it `keeps_chains`, the logits before a softmax can be had afterwards. An engine need then have no rule
    for that softmax, so its refusal of a step in a chain is put off until the step turns out to be needed.

    Attributes:
        refusal: the first that was put off.
    """

    def __init__(self, inputs: Iterable[Tensor] = (), keeps_chains: bool = False) -> None:
        super().__init__()
        self.refusal: UnsupportedOpError | None = None
        self._keeps_chains = keeps_chains
        self._notes = Notes[_Note]()
        # Integer and boolean inputs, and the tensors of those types that are made of them.
        self._discrete = Notes[bool]()
        self._layers = deque[Step]()
        self._order = 0
        self._note_inputs(inputs)

    def step_of(self, x: Tensor) -> Step:
        return (self._note(x) or self._start(x)).step

    def finish(self, output: Tensor) -> Chain:
        """The chain that ends with `output`. All else that was recorded is freed."""
        note = self._note(output) or self._start(output)
        self._notes.by_id.clear()
        return _with_itself(note, output)

    def __torch_function__(self, func: Callable, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in QUERIES:
            return func(*args, **kwargs)
        tensors = find(Tensor, (args, kwargs))
        if func in _BY_SHAPE:
            func, args, kwargs = _BY_SHAPE[func], (tensors[0], tensors.pop().shape), {}
        notes = {id(x): note for x in tensors if (note := self._note(x))}
        if func in KEEP_VALUES or func is Tensor.__setitem__:
            # A mask that selects elements decides a shape, so it counts as a constant.
            notes = {key: note for key, note in notes.items() if not note.step.is_mask}
        if notes or func in LAYERS:
            return self._record(func, args, kwargs, tensors, notes)
        result = func(*args, **kwargs)
        note_recipes(result, func, args, kwargs)
        if any(map(self._discrete.get, tensors)):  # Such as `table[ids]` or `mask.float()`.
            self._note_inputs(find(Tensor, [result]))
        return result

    def _record(
        self,
        func: Callable,
        args: tuple,
        kwargs: dict[str, Any],
        tensors: list[Tensor],
        notes: dict[int, _Note],
    ) -> Any:
        """Runs a call and notes its results. `notes` has those of its recorded `tensors`, by their ids."""
        target = None
        if args and isinstance(args[0], Tensor) and _is_in_place(func, kwargs):
            if id(args[0]) not in notes and args[0].is_floating_point():
                notes[id(args[0])] = self._start(args[0], _copy_of(args[0]))
            target = notes.get(id(args[0]))
        tensors = tensors[:1] if func in KEEP_VALUES else tensors
        operands = [(notes[id(x)], x) for x in tensors if id(x) in notes]
        constants = [x for x in tensors if id(x) not in notes]
        parents = [note.step for note, _ in operands]
        is_layer = func in LAYERS and bool(constants)

        is_chained = self._keeps_chains and _continues_chain(func, operands, constants)
        error = next((x.error for x in parents if x.error), None)
        if error and not is_chained:
            raise error
        chains = [_with_itself(note, x) for note, x in operands] if is_chained else []
        if target and chains:
            # No ending has a ReLU, so it is not worth the copy.
            is_chained = "relu" not in func.__name__
            chains = [_with_copies(chains[0], target.memory)] if is_chained else []

        try:
            result = func(*args, **kwargs)
        except UnsupportedOpError as refusal:
            if not is_chained:
                raise
            error, self.refusal = refusal, self.refusal or refusal
            plain_args, plain_kwargs = replace(Traced, lambda x: x.value.mean.detach(), (args, kwargs))
            result = args[0] if target else func(*plain_args, **plain_kwargs)
        results = [args[0]] if target else find(Tensor, [result])
        if error and not results:
            raise error
        if not (operands or is_layer):
            return result

        arguments = replace(Tensor, lambda x: notes[id(x)].step if id(x) in notes else x, (args, kwargs))
        with unobserved():  # An engine would dispatch each question about a result.
            for item, x in enumerate(results):
                # Masks are followed for piecewise functions, and indices only so that a refusal is not lost.
                is_followed = error or x.dtype.is_floating_point or x.dtype is torch.bool
                if not is_followed or (id(x) in notes and not target):
                    continue
                step = self._step(x, func, arguments, [] if is_layer else parents, item, error)
                step.is_mask = x.dtype is torch.bool and not error
                if is_layer:
                    self._note_layer(step)
                memory = target.memory if target else operands[0][0].memory if func in VIEWS else []
                if target:
                    memory.append(step)
                note = _Note(step, _chain_to(step, chains), memory, len(memory), version_of(x))
                self._notes.set(x, note)
                if target and isinstance(result, Tensor):  # An engine may return another object for it.
                    self._notes.set(result, note._replace(version=version_of(result)))
        return result

    def _note(self, x: Tensor) -> _Note | None:
        """That of `x` as it is now. It may have been written through another view, or with `out=`."""
        note = self._notes.get(x)
        if note is None or (note.writes == len(note.memory) and note.version == version_of(x)):
            return note
        parents = [note.step, *note.memory[note.writes :]]
        step = self._step(x, overwritten, ((note.step,), {}), parents, 0, self.refusal)
        note = _Note(step, (), note.memory, len(note.memory), version_of(x))
        self._notes.set(x, note)
        return note

    def _note_inputs(self, inputs: Iterable[Tensor]) -> None:
        for x in inputs:
            if x.is_floating_point():
                self._start(x, x)
            else:
                self._discrete.set(x, True)

    def _note_layer(self, step: Step) -> None:
        self._layers.append(step)
        if len(self._layers) > _RECENT_LAYERS:
            self._layers.popleft().forget_operands()

    def _start(self, x: Tensor, value: Tensor | None = None) -> _Note:
        """Notes a tensor that no recorded step has made."""
        note = _Note(self._step(x), (), [], 0, version_of(x))
        note.step.value = value
        self._notes.set(x, note)
        return note

    def _step(self, x: Tensor, *fields: Any) -> Step:
        self._order += 1
        return Step(() if x.is_nested else tuple(map(concrete, x.shape)), self._order, *fields)


class EndingRecorder(Recorder):
    """Records no layer, but only an ending that is known to begin with one of the `first_functions`."""

    def __init__(self, first_functions: frozenset[Callable]) -> None:
        super().__init__(keeps_chains=True)
        self._first_functions = first_functions

    def __torch_function__(self, func: Callable, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in self._first_functions:
            for x in find(Tensor, (args, kwargs))[:1]:
                self.step_of(x)
        elif func in LAYERS or not self._notes.by_id:
            return func(*args, **(kwargs or {}))
        return super().__torch_function__(func, types, args, kwargs)


def _copy_of(constant: Tensor) -> Tensor:
    """Of one that is about to be written, after which a trace could no longer tell its values."""
    with without_modes():
        values = known_values(constant) if is_fake(value_of(constant)) else None
    return constant.clone() if values is None else values


def _is_in_place(func: Callable, kwargs: dict[str, Any]) -> bool:
    name = getattr(func, "__name__", "")
    if "dropout" in name and not kwargs.get("training", True):
        return False
    has_underscore = name.endswith("_") and not name.endswith("__")
    return has_underscore or name in _IN_PLACE_OPERATORS or bool(kwargs.get("inplace"))


def _continues_chain(func: Callable, operands: list[tuple[_Note, Tensor]], constants: list[Tensor]) -> bool:
    """Whether the result is a fixed function of the start of one chain. A bound may be a constant scalar."""
    if func in _BOUNDS:
        constants = [x for x in constants if x.dim() or isinstance(x, (Traced, nn.Parameter))]
    if constants or func in LAYERS or any(note.step.is_mask for note, _ in operands):
        return False
    return len({note.chain[0].step if note.chain else note.step for note, _ in operands}) == 1


def _chain_to(step: Step, chains: list[Chain]) -> Chain:
    """Of the chains of a step's operands, the first with its shape: that of `x` in `x - x.max()`."""
    for chain in chains:
        if chain[-1].step.shape == step.shape:
            return chain
    return chains[0] if chains else ()


def _with_itself(note: _Note, x: Tensor) -> Chain:
    value = None if note.step.is_move and note.chain else x
    return *note.chain, ChainLink(note.step, value, note.memory, note.writes)


def _with_copies(chain: Chain, memory: Writes) -> Chain:
    """`chain`, with a copy of each tensor that lies in `memory`, which is about to be written."""
    links = []
    for link in chain:
        if link.value is not None and link.memory is memory and link.is_intact:
            link = ChainLink(link.step, link.value.clone(), [], 0)
        links.append(link)
    return tuple(links)

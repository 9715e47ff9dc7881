"""A record of the torch calls that lead from a model's last products to its output."""

import re
import weakref
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, Generic, NamedTuple, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from uqkernels._core.torch_internals import concrete, is_fake
from uqkernels._core.trees import find, replace
from uqkernels.tracing.errors import UnsupportedOpError
from uqkernels.tracing.rules.shapes import COPIES, VIEWS
from uqkernels.tracing.rules.tables import CASTS, METADATA, spellings
from uqkernels.tracing.traced import Traced

_T = TypeVar("_T")

CONVOLUTIONS = frozenset(spellings("conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d"))
PRODUCTS = CONVOLUTIONS | frozenset(
    spellings("linear bilinear matmul __matmul__ mm mv bmm addmm baddbmm einsum tensordot")
)
_LAYERS = PRODUCTS | {F.embedding, F.embedding_bag, F.multi_head_attention_forward}
_LAYERS |= frozenset(spellings("lstm gru rnn_tanh rnn_relu"))
_KEEP_VALUES = VIEWS | COPIES | CASTS
_QUERIES = frozenset(x for x in METADATA if not re.search("_like$|^new_", x.__name__))
_BOUNDS = frozenset(spellings("clamp clamp_ clamp_min clamp_max clip max min maximum minimum"))
_OPERATORS = frozenset(f"__{name}__" for name in ("setitem", "iadd", "isub", "imul", "itruediv", "ipow"))
# So many of the latest layers keep their weights, which may be temporary copies and large.
_RECENT_LAYERS = 16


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


@dataclass(eq=False, slots=True)
class Step:
    """How one tensor was made. One without `parents` is a layer's result, or else has no `func`.

    Attributes:
        arguments: those of `func`, with a Step for each tensor that is on the tape.
        item: which of the tensors that `func` returns it is.
        error: an engine's refusal of this step or of one before it.
        value: the tensor itself, if it is given and not computed: an input, or a constant that is written to.
        is_mask: whether it is a boolean tensor that was computed, such as `x > 0`.
    """

    shape: tuple[int, ...]
    order: int
    func: Callable | None = None
    arguments: tuple[tuple, dict[str, Any]] = ((), {})
    parents: list["Step"] = field(default_factory=list)
    item: int = 0
    error: UnsupportedOpError | None = None
    value: Tensor | None = None
    is_mask: bool = False

    @property
    def is_move(self) -> bool:
        """Whether it only moves, copies or casts the elements of its first argument."""
        return self.func in _KEEP_VALUES

    @property
    def name(self) -> str:
        return getattr(self.func, "__name__", "")

    def moved(self, x: Tensor) -> Tensor:
        """This move, of another tensor."""
        args, kwargs = self.arguments
        # Only the shape or the dtype of the other tensor counts.
        if (self.name.endswith("_as") or self.name == "to") and (like := find(Step, (args[1:], kwargs))):
            return x if self.func in CASTS else getattr(x, self.name[:-3])(like[0].shape)
        return self._run(*replace(Step, lambda _: x, (args, kwargs)))

    def on_probes(self, probes: dict["Step", Tensor]) -> Tensor:
        """This step in float32 on the CPU, with `probes` for its parents. An in-place step writes to them."""
        if self.func in CASTS:
            return probes[self.parents[0]].clone()
        arguments = replace(torch.SymInt, concrete, replace(Tensor, stand_in, self.arguments))
        args, kwargs = replace(Step, lambda x: probes.get(x, torch.empty(()).expand(x.shape)), arguments)
        return stand_in(self._run(args, kwargs))

    def forget_operands(self) -> None:
        """Frees a layer's weights, which become None, and the steps before it."""
        args = replace(Tensor, lambda _: None, self.arguments[0])
        self.arguments = replace(Step, lambda x: Step(x.shape, x.order), args), {}

    def _run(self, args: tuple, kwargs: dict[str, Any]) -> Tensor:
        assert self.func is not None
        # Another tensor need not have the strides that a view asks for.
        result = (Tensor.reshape if self.func is Tensor.view else self.func)(*args, **kwargs)
        return args[0] if result is None else find(Tensor, [result])[self.item]


# The steps that have written to one piece of memory, which its views share.
Writes = list[Step]


class Link(NamedTuple):
    """A step, with its tensor unless it is a move, and how many `writes` its `memory` had seen by then."""

    step: Step
    value: Tensor | None
    memory: Writes
    writes: int

    @property
    def is_intact(self) -> bool:
        return self.value is not None and len(self.memory) == self.writes


class _Note(NamedTuple):
    step: Step
    chain: tuple[Link, ...]
    memory: Writes
    writes: int


class Recorder(TorchFunctionMode):
    """Records steps while it is entered. A layer's result starts afresh, so little is kept.

    A tensor's chain is the line of tensors of which it is a fixed function: no parameter, mask or other
    branch enters there. If the tape `keeps_chains`, it holds them, and puts off an engine's refusal of a step
    in a chain until that step turns out to be needed. `refusal` is the first of those.
    """

    def __init__(self, inputs: Iterable[Tensor], keeps_chains: bool) -> None:
        super().__init__()
        self._notes, self._keeps_chains, self._order = Notes[_Note](), keeps_chains, 0
        self.refusal: UnsupportedOpError | None = None
        self._layers = deque[Step]()
        # Integer and boolean inputs, and the tensors of those types that are made of them.
        self._discrete = Notes[bool]()
        self._note_inputs(inputs)

    def step_of(self, x: Tensor) -> Step:
        return (self._note(x) or self._start(x)).step

    def chain(self, output: Tensor) -> tuple[Link, ...]:
        """That of `output`, with itself at the end. This ends the tape."""
        note = self._note(output) or self._start(output)
        self._notes.by_id.clear()
        return *note.chain, _link(note, output)

    def __torch_function__(self, func: Callable, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _QUERIES:
            return func(*args, **kwargs)
        tensors = find(Tensor, (args, kwargs))
        name = getattr(func, "__name__", "")
        notes = {id(x): note for x in tensors if (note := self._note(x))}
        if func in _KEEP_VALUES or name == "__setitem__":
            # A mask that selects elements decides a shape, so it stays as it was.
            notes = {key: note for key, note in notes.items() if not note.step.is_mask}
        if not notes and func not in _LAYERS:
            result = func(*args, **kwargs)
            if any(map(self._discrete.get, tensors)):  # Such as `table[ids]` or `mask.float()`.
                self._note_inputs(find(Tensor, [result]))
            return result
        is_write = bool(args) and isinstance(args[0], Tensor) and _writes(name, kwargs)
        if is_write and id(args[0]) not in notes and args[0].is_floating_point():
            notes[id(args[0])] = self._start(args[0], args[0].clone())
        others = [x for x in tensors if id(x) not in notes]
        is_layer = func in _LAYERS and bool(others)
        if func in _KEEP_VALUES:
            tensors, others = tensors[:1], []
        elif func in _BOUNDS:
            others = [x for x in others if x.dim() or isinstance(x, (Traced, nn.Parameter))]
        taped = [(notes[id(x)], x) for x in tensors if id(x) in notes]
        roots = {note.chain[0].step if note.chain else note.step for note, _ in taped}
        is_fixed = not others and func not in _LAYERS and not any(note.step.is_mask for note, _ in taped)
        is_chained = self._keeps_chains and len(roots) == 1 and is_fixed
        error = next((note.step.error for note, _ in taped if note.step.error), None)
        if error and not is_chained:
            raise error

        target = notes.get(id(args[0])) if is_write else None
        is_chained &= not (target and "relu" in name)  # No ending has one, and it would cost a copy.
        chains = [(*note.chain, _link(note, x)) for note, x in taped] if is_chained else []
        if target and chains:
            chains = [_saved(chains[0], target.memory)]
        try:
            result = func(*args, **kwargs)
        except UnsupportedOpError as refusal:
            if not is_chained:
                raise
            plain = replace(Traced, lambda x: x.value.mean.detach(), (args, kwargs))
            result, error = args[0] if target else func(*plain[0], **plain[1]), refusal
            self.refusal = self.refusal or refusal
        results = [args[0]] if target else find(Tensor, [result])
        if error and not results:
            raise error

        for item, x in enumerate(results):
            is_new = target or id(x) not in notes
            # Masks are followed for piecewise functions, and indices only so that a refusal is not lost.
            dtype = x.dtype
            is_followed = error or dtype.is_floating_point or dtype is torch.bool
            if not (is_new and is_followed and (taped or is_layer)):
                continue
            step = self._step(x)
            step.func, step.item, step.error = func, item, error
            step.is_mask = dtype is torch.bool and not error
            step.arguments = replace(Tensor, lambda x: _step_or(notes, x), (args, kwargs))
            if is_layer:
                self._note_layer(step)
            else:
                step.parents = [note.step for note, _ in taped]
            chain = next((each for each in chains if each[-1].step.shape == step.shape), (*chains, ())[0])
            memory = target.memory if target else taped[0][0].memory if func in VIEWS else []
            memory += [step] if target else []
            self._notes.set(x, note := _Note(step, chain, memory, len(memory)))
            if target and isinstance(result, Tensor):  # An engine may return another object for the target.
                self._notes.set(result, note)
        return result

    def _note(self, x: Tensor) -> _Note | None:
        note = self._notes.get(x)
        if note is None or note.writes == len(note.memory):
            return note
        # It was written through another view. Its step is the old tensor, read after those writes.
        step = self._step(x)
        step.func, step.arguments, step.error = Tensor.detach, ((note.step,), {}), self.refusal
        step.parents = [note.step, *note.memory[note.writes :]]
        self._notes.set(x, note := _Note(step, (), note.memory, len(note.memory)))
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
        step = self._step(x)
        step.value = value
        self._notes.set(x, note := _Note(step, (), [], 0))
        return note

    def _step(self, x: Tensor) -> Step:
        self._order += 1
        return Step(() if x.is_nested else tuple(map(concrete, x.shape)), self._order)


def value_of(x: Tensor) -> Tensor:
    """The ordinary tensor that `x` is, or whose uncertainty it carries."""
    return x.value.mean if isinstance(x, Traced) else x


def _writes(name: str, kwargs: dict[str, Any]) -> bool:
    return name in _OPERATORS or (name[-1:] == "_" and name[-2:] != "__") or bool(kwargs.get("inplace"))


def _link(note: _Note, x: Tensor) -> Link:
    return Link(note.step, None if note.step.is_move and note.chain else x, note.memory, note.writes)


def _saved(chain: tuple[Link, ...], memory: Writes) -> tuple[Link, ...]:
    """`chain`, with a copy of what lies in `memory`, which is about to be written."""
    return tuple(
        Link(x.step, x.value.clone(), [], 0)
        if x.memory is memory and x.is_intact and x.value is not None
        else x
        for x in chain
    )


def _step_or(notes: dict[int, _Note], x: Tensor) -> Any:
    return notes[id(x)].step if id(x) in notes else x


def stand_in(x: Tensor) -> Tensor:
    """`x` on the CPU, in float32 if it is floating. A fake tensor becomes ones, or zeros as an index."""
    x = value_of(x)
    if is_fake(x):
        return torch.full(tuple(map(concrete, x.shape)), x.is_floating_point(), dtype=x.dtype)
    return x.detach().to("cpu", torch.float32 if x.is_floating_point() else x.dtype)

"""Turns a record into a Python function with one line for each op that a later call still needs."""

import collections
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from uqkernels._core import trees
from uqkernels.ops.cache import weight_cache
from uqkernels.serving.replay.recorder import Geometry, MemoryBlock, OpCall, Operand, Record

# Each shape of the arguments has its own script, so a script keeps only constants of up to so many bytes.
_LARGEST_CONSTANT = 1 << 16


class Unexpected(Exception):
    """A value, or a size that follows from values, is not what the record holds."""


def script_of(record: Record) -> Callable[..., list[Tensor]]:
    """A function from the inputs to the outputs, which may raise `Unexpected`."""
    calls = _needed(record)
    varying = _varying(calls, record)
    repeated = [call for call in calls if _touches(call, varying)]
    held = {x.block for call in calls for x in call.operands} | {x.block for x in record.outputs}
    known = {x.roots[x.held.dtype]: x.held for x in held if x.held is not None}

    # The constant calls run once, here. They leave the roots of the blocks that the others read.
    read = {x.block for call in repeated for x in call.operands}
    once = [call for call in calls if not _touches(call, varying)]
    constants = [x for call in once for x in call.results if x and x.block in read]
    known |= dict(zip(constants, _Writer(known).function([], once, constants)(), strict=True))
    return _Writer(known).function(record.inputs, repeated, record.outputs)


def _needed(record: Record) -> list[OpCall]:
    """Those on which an output or an expectation depends."""
    read = {x.block for x in record.outputs}
    needed = []
    for call in reversed(record.calls):
        if call.expected or call.shape_may_vary or not read.isdisjoint(call.changed()):
            read.update(x.block for x in call.operands)
            needed.append(call)
    return needed[::-1]


def _touches(call: OpCall, blocks: set[MemoryBlock]) -> bool:
    return not blocks.isdisjoint([*(x.block for x in call.operands), *call.changed()])


def _varying(calls: list[OpCall], record: Record) -> set[MemoryBlock]:
    """The blocks that each call must make or read anew.

    A block that is written to after a varying call has read it cannot be constant. Each such finding may
    change the answer for earlier calls, so the search repeats until it finds no more.
    """
    varying = {x.block for x in (*record.inputs, *record.outputs)}
    for call in calls:
        varying.update(x for x in call.changed() if x.size > _LARGEST_CONSTANT)
        blocks = (x.block for x in call.operands)
        varying.update(x for x in blocks if x.held is not None and not weight_cache.is_constant(x.held))
    while True:
        count = len(varying)
        in_use: set[MemoryBlock] = set()
        for call in calls:
            if _touches(call, varying) or not in_use.isdisjoint(call.written):
                varying.update(call.changed())
                in_use.update(x.block for x in call.operands)
        if len(varying) == count:
            return varying


def _as_recorded(x: Tensor, geometry: Geometry) -> Tensor:
    """The result of an op that chooses its route by values, in the layout that later views assume."""
    shape, strides, offset, dtype = geometry
    if x.shape != shape or x.dtype != dtype:
        raise Unexpected
    if x.stride() == strides and x.storage_offset() == offset:
        return x
    size = 1 + offset + sum((n - 1) * stride for n, stride in zip(shape, strides, strict=True))
    return x.new_empty(size).as_strided(shape, strides, offset).copy_(x)


class _Writer:
    """Writes one function. All that is not a variable stands in its globals, and never in its text."""

    def __init__(self, known: dict[Operand, Tensor]) -> None:
        self._known = known
        self._globals: dict[str, Any] = {"as_strided": torch.as_strided, "as_recorded": _as_recorded}
        self._globals["Unexpected"] = Unexpected
        self._names: dict[Operand, str] = {}
        self._variables: dict[MemoryBlock, list[str]] = collections.defaultdict(list)
        self._inputs: set[Operand] = set()
        self._lines: list[str] = []

    def function(self, inputs: list[Operand], calls: list[OpCall], outputs: list[Operand]) -> Callable:
        self._inputs = set(inputs)
        head = f"def replay({', '.join(map(self._variable, inputs))}):"
        last_use = {x.block: call for call in calls for x in (*call.operands, *call.results) if x}
        kept = {x.block for x in outputs}
        for call in calls:
            self._write(call)
            done = {x.block for x in (*call.operands, *call.results) if x and last_use[x.block] is call}
            if names := [name for block in done - kept for name in self._variables[block]]:
                self._lines.append(f"del {', '.join(names)}")
        self._lines.append(f"return {self._text(outputs)}")
        exec(compile("\n ".join([head, *self._lines]), "<replay>", "exec"), self._globals)
        return self._globals.pop("replay")

    def _write(self, call: OpCall) -> None:
        arguments = [*map(self._text, call.args), *(f"{k}={self._text(x)}" for k, x in call.kwargs.items())]
        text = f"{self._global(call.function)}({', '.join(arguments)})"
        if call.expected:
            self._lines.append(f"if {text} != {self._global(call.expected[0])}: raise Unexpected")
            return
        names = [self._variable(x) if x else "_" for x in call.results]
        self._lines.append(f"{', '.join(names)}{'' if call.is_single else ','} = {text}")
        for name, x in zip(names, call.results, strict=True):
            if x and call.may_vary:
                self._lines.append(f"{name} = as_recorded({name}, {self._global(x.geometry)})")

    def _text(self, x: Any) -> str:
        if isinstance(x, Operand):
            return self._names.get(x) or self._view(x)
        if isinstance(x, (list, tuple)) and trees.find(Operand, x):
            return f"[{', '.join(map(self._text, x))}]"
        return self._global(x)

    def _view(self, x: Operand) -> str:
        root = x.block.roots[x.geometry.dtype]
        shape, strides, offset, _ = x.geometry
        if root in self._known:
            self._names[x] = self._global(self._known[root].as_strided(shape, strides, offset))
            return self._names[x]
        base = self._names[root]
        # An input may start anywhere in its memory.
        start = f"{base}.storage_offset() + {offset}" if root in self._inputs else offset
        self._lines.append(f"{self._variable(x)} = as_strided({base}, {shape}, {strides}, {start})")
        return self._names[x]

    def _variable(self, x: Operand) -> str:
        self._names[x] = f"t{len(self._names)}"
        self._variables[x.block].append(self._names[x])
        return self._names[x]

    def _global(self, value: Any) -> str:
        name = f"g{len(self._globals)}"
        self._globals[name] = value
        return name

"""Checks a backward chain against its tensors, and lays it out for the kernel. Each plan is made once."""

import functools
import math
import struct
from array import array
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from uqkernels.backends.buffers import ceil_div
from uqkernels.backends.cpu.native import ACTIVATIONS
from uqkernels.backends.interface.chains import ONE_ROW, STEP_KINDS, Axis, ChainStep

# So many examples at most go through each step together, and their values may take so many floats.
_LARGEST_GROUP, _GROUP_FLOATS = 32, 1 << 15
# Each value starts at a multiple of so many floats, which is a cache line.
_LINE = 16
# `ChainStep` of csrc/cpu/chains/step.h: the kind, and the lengths of its lists.
_ROW, _LISTS = struct.Struct("28qd"), (2, 3, 4, 18)


class ChainPlan(NamedTuple):
    table: array
    counts: tuple[int, ...]  # The fields of `BackwardChain` that follow its two addresses.
    copied: list[int]  # The tensors that the kernel cannot read as they are.


class _Layout(NamedTuple):
    shape: torch.Size
    strides: tuple[int, ...]
    dtype: torch.dtype
    is_neg: bool
    is_cpu: bool


class _Footprint(NamedTuple):
    """The sizes of the values that a step reads and writes, and the elements of its tensors."""

    reads: list[int]
    writes: list[int]
    tensors: Sequence[int] = ()
    required: Sequence[int] = ()  # Which of its tensors may not be absent.


def plan_of(steps: Sequence[ChainStep], tensors: Sequence[Tensor], shape: torch.Size) -> ChainPlan:
    """`shape` is that of the covariance."""
    layouts = tuple([(x.shape, x.stride(), x.dtype, x.is_neg(), x.is_cpu) for x in tensors])
    return _plan(tuple(steps), layouts, *shape[:2])


@functools.lru_cache(256)
def _plan(steps: tuple[ChainStep, ...], given: tuple[tuple, ...], examples: int, count: int) -> ChainPlan:
    layouts = [_Layout(*x) for x in given]
    footprints = [_footprint(step, examples, count) for step in steps]
    sizes: list[int] = []
    for step, footprint in zip(steps, footprints, strict=True):
        _check(step, footprint, sizes, layouts, examples)
        sizes += footprint.writes

    # Only attention takes strides. Every other step reads dense tensors.
    flat = {i for step in steps if step.kind != "attention" for i in step.tensors}
    copied = [i for i, x in enumerate(layouts) if not _is_readable(x, i in flat)]
    starts, kept = _starts(steps, footprints)
    table, made, outputs = array("B"), 0, len(layouts)
    for step, footprint in zip(steps, footprints, strict=True):
        kind, tensors, own_sizes = step.kind, step.tensors, list(step.sizes)
        if kind in ACTIVATIONS:
            kind, own_sizes = "activation", [*own_sizes, ACTIVATIONS[kind]]
        elif kind == "store":
            tensors, outputs = (outputs,), outputs + 1
        elif kind == "attention":
            for i in tensors:
                own_sizes += (0, 0, 0) if i < 0 else _strides(layouts[i], i in copied)[:3]
        writes, made = starts[made : made + len(footprint.writes)], made + len(footprint.writes)
        lists = [starts[i] for i in step.reads], writes, tensors, own_sizes
        fields = [n for x, length in zip(lists, _LISTS, strict=True) for n in [*x, *[-1] * (length - len(x))]]
        table.frombytes(_ROW.pack(STEP_KINDS.index(kind), *fields, step.number))
    group = max(min(_GROUP_FLOATS // (count * kept), _LARGEST_GROUP, examples), 1)
    return ChainPlan(table, (len(steps), count, examples, group, kept), copied)


def _footprint(step: ChainStep, examples: int, count: int) -> _Footprint:
    match step.kind, step.sizes:
        case "load", [size]:
            return _Footprint([], [size], [count * examples * size], [0])
        case "store", [size]:
            return _Footprint([size], [])
        case "sum", [size]:
            return _Footprint([size, size], [size])
        case "move", [size, new_size, start, *window] if len(window) == 12:
            read, written = (_last_element(window[:4], x) for x in (window[4:8], window[8:]))
            if read < size and start + written < new_size:
                return _Footprint([size], [new_size])
        case "transpose", [rows, columns]:
            return _Footprint([rows * columns], [rows * columns])
        case "scale" | "mask" | "gain", [rows, columns, layout]:
            size = rows * columns
            factors = columns if layout == ONE_ROW else examples * size
            if step.kind == "gain":
                return _Footprint([size], [], [factors, columns], [1])
            return _Footprint([size], [size], [factors], [0])
        case name, [rows, columns, layout] if name in ACTIVATIONS and layout != ONE_ROW:
            return _Footprint([rows * columns], [rows * columns], [examples * rows * columns], [0])
        case "norm", [rows, columns, _]:
            return _Footprint([rows * columns], [rows * columns], [examples * rows * columns, columns], [0])
        case "linear", [tokens, outputs, inputs]:
            return _of_product(step, tokens * outputs, tokens * inputs, outputs * inputs, examples)
        case "convolution", [outputs, inputs, _, *axes]:
            down, across = Axis(*axes[:6]), Axis(*axes[6:])
            results, pixels = down.results * across.results, down.size * across.size
            weight = outputs * inputs * down.window * across.window
            if _fits(down) and _fits(across):
                return _of_product(step, results * outputs, pixels * inputs, weight, examples)
        case "attention", [heads, queries, keys, *_]:
            q, k, v, bias = (heads * rows * columns for rows, columns in _matrices(step))
            tensors = [examples * x for x in (q, k, v, bias)]
            return _Footprint([v // keys * queries], [q, k, v], tensors, [0, 1, 2])
    raise ValueError(f"{step} is no step of a chain")


def _of_product(step: ChainStep, result: int, input: int, weight: int, examples: int) -> _Footprint:
    has_weight, _, has_var = (i >= 0 for i in step.tensors)
    return _Footprint([result], [input] * has_weight, [weight, examples * input, weight], [1] * has_var)


def _matrices(step: ChainStep) -> list[tuple[int, int]]:
    """The shapes of one head's q, k, v and bias."""
    _, queries, keys, features, width, _ = step.sizes
    return [(queries, features), (keys, features), (keys, width), (queries, keys)]


def _last_element(shape: Sequence[int], strides: Sequence[int]) -> int:
    return sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))


def _fits(axis: Axis) -> bool:
    reach = _last_element((axis.results, axis.window), (axis.stride, axis.dilation))
    return reach < axis.size + 2 * axis.padding


def _check(
    step: ChainStep, footprint: _Footprint, sizes: list[int], layouts: list[_Layout], examples: int
) -> None:
    """The kernel would otherwise read past the end of a tensor. `sizes` are those of the earlier values."""
    given = [(layouts[i], n) for i, n in zip(step.tensors, footprint.tensors, strict=True) if i >= 0]
    agrees = (
        min(step.sizes) >= 0
        and [sizes[i] for i in step.reads] == footprint.reads
        and all(step.tensors[i] >= 0 for i in footprint.required)
        and all(x.is_cpu and x.shape.numel() == elements for x, elements in given)
    )
    if step.kind == "attention":
        pairs = zip(given, _matrices(step), strict=False)
        agrees &= all(x.shape == (examples, step.sizes[0], *matrix) for (x, _), matrix in pairs)
    if not agrees:
        raise ValueError(f"the operands disagree with {step}")


def _strides(x: _Layout, is_dense: bool) -> tuple[int, ...]:
    return tuple(math.prod(x.shape[d + 1 :]) for d in range(len(x.shape))) if is_dense else x.strides


def _is_readable(x: _Layout, must_be_dense: bool) -> bool:
    is_dense = [n == 1 or a == b for n, a, b in zip(x.shape, x.strides, _strides(x, True), strict=True)]
    return x.dtype == torch.float32 and not x.is_neg and all(is_dense if must_be_dense else is_dense[-1:])


def _starts(steps: Sequence[ChainStep], footprints: Sequence[_Footprint]) -> tuple[list[int], int]:
    """Where each value starts, and the floats that all take. Each takes the first gap that is wide enough."""
    last_reader = {value: n for n, step in enumerate(steps) for value in step.reads}
    starts: list[int] = []
    live: dict[int, tuple[int, int]] = {}
    kept = _LINE
    for n, footprint in enumerate(footprints):
        for size in footprint.writes:
            start, room = 0, ceil_div(size, _LINE) * _LINE
            for taken, end in sorted(live.values()):
                if start + room <= taken:
                    break
                start = end
            live[len(starts)] = start, start + room
            starts.append(start)
            kept = max(kept, start + room)
        live = {value: span for value, span in live.items() if last_reader.get(value, 0) > n}
    return starts, kept

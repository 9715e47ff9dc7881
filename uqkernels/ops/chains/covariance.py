"""Gradients through a chain of small steps and into the covariance, in one CPU kernel.

A graph holds the steps as text, in which each size that may vary is a place in a list of sizes.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from uqkernels.backends.interface.chains import ChainCovariance, ChainStep
from uqkernels.backends.reference import chains as reference
from uqkernels.backends.selection import kernels
from uqkernels.ops.adaptive import AdaptiveOp
from uqkernels.ops.fused import Outputs, needs_grad, runs_natively


def chain_covariance(
    steps: Sequence[ChainStep], tensors: Sequence[Tensor], count: int, examples: int
) -> tuple[Tensor, ...]:
    """The covariance of `count` outputs, [B, K, K], and the values that the steps store, [K, B, size].

    The first step is a "load" of the first tensor, which is float32.
    """
    varying = [count, examples]
    places: dict[str, int] = {}

    def spelled(size: Any) -> str:
        if isinstance(size, int):
            return str(int(size))
        if str(size) not in places:
            places[str(size)] = len(varying)
            varying.append(size)
        return f"s{places[str(size)]}"

    lines = []
    for kind, reads, own, sizes, number in steps:
        lists = map(str, reads), map(str, own), map(spelled, sizes)
        lines.append(":".join([kind, *map(" ".join, lists), repr(float(number))]))
    return tuple(_CHAIN(ChainCovariance(list(tensors), ";".join(lines), varying)))


def _parsed(text: str, varying: Sequence[int]) -> tuple[tuple[ChainStep, ...], list[int]]:
    """The steps, and the sizes of the values that they store."""

    def numbers(words: str) -> tuple[int, ...]:
        return tuple(varying[int(x[1:])] if x[0] == "s" else int(x) for x in words.split())

    lines = (line.split(":") for line in text.split(";"))
    steps = tuple(
        ChainStep(kind, numbers(reads), numbers(tensors), numbers(sizes), float(number))
        for kind, reads, tensors, sizes, number in lines
    )
    return steps, [step.sizes[0] for step in steps if step.kind == "store"]


_parsed_once = functools.lru_cache(256)(_parsed)


def _read(a: ChainCovariance) -> tuple[tuple[ChainStep, ...], list[int]]:
    # A symbolic size cannot be a cache's key.
    parse = _parsed_once if set(map(type, a.sizes)) == {int} else _parsed
    return parse(a.steps, tuple(a.sizes))


def _covariance(a: ChainCovariance) -> Outputs:
    tensors: Any = a.tensors
    steps, _ = _read(a)
    if needs_grad(tensors) or not runs_natively("chains", tensors[0]) or not all(map(Tensor.numel, tensors)):
        return reference.chain_covariance(steps, tensors, *a.sizes[:2])
    covariance, *stored = outputs = _blanks(a)
    kernels("cpu").chain_covariance(steps, tensors, covariance, stored)
    return outputs


def _blanks(a: ChainCovariance) -> Outputs:
    like: Any = a.tensors[0]
    count, examples = a.sizes[:2]
    shapes = [(examples, count, count), *((count, examples, size) for size in _read(a)[1])]
    return tuple([like.new_empty(shape, dtype=torch.float32) for shape in shapes])


_CHAIN = AdaptiveOp("chain_covariance", ChainCovariance, 1, _covariance, _blanks)

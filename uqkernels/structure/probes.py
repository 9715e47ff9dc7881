"""Runs recorded steps again on random numbers, to learn what holds whatever a model's layers give."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from uqkernels.structure.constants import stand_in
from uqkernels.structure.steps import Step


def ancestors(last: Step) -> list[Step]:
    """The steps from the last layers to `last`, in the order in which they ran."""
    seen, waiting = {last}, [last]
    while waiting:
        new = set(waiting.pop().parents) - seen
        seen |= new
        waiting += new
    return sorted(seen, key=lambda x: x.order)


def replayed(steps: list[Step], probes: dict[Step, Tensor]) -> Tensor | None:
    """The result of the last of the `steps`, or None if it needs more than the `probes`."""
    results = {step: x.clone() for step, x in probes.items()}  # A step may work in place.
    for step in steps:
        if step not in results and step.parents and all(x in results for x in step.parents):
            results[step] = step.on_probes(results)
    return results.get(steps[-1])


def extremes(last: Step) -> Iterator[Tensor]:
    """Values of `last` where the layers give large numbers, which drive a bounded function to its bounds."""
    steps = ancestors(last)
    for scale in 1e4, 10:  # At the first, a formula with an exponential may overflow and give NaN.
        yield _outcome(steps, scale, "random")
        # An average over positions reaches its bounds only if all positions agree.
        for pattern in "equal", "by last dimension", "by channel":
            yield _outcome(steps, scale, pattern)
            yield _outcome(steps, -scale, pattern)


def summing_dim(last: Step) -> int | None:
    """The dimension along which `last` always sums to 1, except in rows that are masked to 0."""
    steps = ancestors(last)
    dims = class_dims(last.shape)
    for scale in 1, 2, 3:
        outcome = _outcome(steps, scale, "equal")
        dims = [dim for dim in dims if sums_to_one(outcome, dim)]
    return dims[0] if dims else None


def sums_to_one(x: Tensor, dim: int) -> bool:
    sums = x.sum(dim)
    is_one = (sums - 1).abs() < 0.01
    return bool(is_one.any() and (is_one | (sums == 0)).all())


def class_dims(shape: tuple[int, ...]) -> list[int]:
    """The dimensions that could hold classes, from the last. The first of several holds the examples."""
    return [dim for dim in range(-1, -max(len(shape), 2), -1) if shape and shape[dim] > 1]


def _outcome(steps: list[Step], scale: float, pattern: str) -> Tensor:
    """The last step's result on probes. Inputs, such as masks, keep their values if a layer can vary."""
    starts = [x for x in steps if not x.parents]
    has_layer = any(x.value is None for x in starts)
    probes = {
        x: stand_in(x.value) if has_layer and x.value is not None else _probe(x.shape, pattern) * scale
        for x in starts
    }
    outcome = replayed(steps, probes)
    assert outcome is not None
    return outcome


def _probe(shape: tuple[int, ...], pattern: str) -> Tensor:
    """Random numbers whose sizes lie from 1 to 4, and whose signs follow the `pattern`."""
    sizes = 1 + 3 * torch.rand(shape, dtype=torch.float32)
    if pattern == "random":
        return sizes * torch.randn(shape).sign()
    if pattern == "equal" or len(shape) < 2 or not math.prod(shape):
        return sizes
    sizes.transpose(0, 1 if pattern == "by channel" else -1)[1::2].neg_()
    return sizes

"""Rules for views, which follow each example to wherever it was moved."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from uqkernels._core.trees import find
from uqkernels.engines.adjoint.gradients import Placed, Split
from uqkernels.engines.adjoint.graph import Recorded, record
from uqkernels.engines.linearization import IDENTITIES
from uqkernels.tracing.shapes import VIEWS, Move
from uqkernels.tracing.tables import spellings

_RESHAPES = IDENTITIES | set(spellings("view view_as reshape reshape_as flatten unflatten squeeze unsqueeze"))
_EXPANSIONS = frozenset(spellings("expand expand_as broadcast_to"))
_BASIC_INDICES = (int, slice, type(None), type(...))


def view(move: Move, input: Recorded) -> Any:
    """The value or values of `move(input)`, or NotImplemented if it is not a view."""
    shape = input.mean.shape
    if move.func in _RESHAPES:
        return record(move(input.mean), (input, lambda g: g.reshaped(shape)))
    if move.func in _EXPANSIONS:
        return record(move(input.mean), (input, lambda g: g.summed_to(shape)))
    if move.func not in VIEWS or find(Tensor, move.settings):
        return NotImplemented
    if move.func is Tensor.__getitem__:
        (index,), _ = move.settings
        if any(type(x) not in _BASIC_INDICES for x in (index if isinstance(index, tuple) else [index])):
            return NotImplemented

    # On a contiguous tensor without memory, a view's strides spell out where each element came from.
    source = torch.empty(shape, device="meta")
    means, windows = move(input.mean), move(source)
    if not isinstance(means, Tensor):
        return tuple(record(x, (input, _undo(source, w))) for x, w in zip(means, windows, strict=True))
    out = record(means, (input, _undo(source, windows)))
    if len(shape) == 2 and (windows.shape, windows.stride()) == (shape[::-1], source.stride()[::-1]):
        out.transposes = input
    return out


def _undo(source: Tensor, window: Tensor) -> Callable[[Split], Split | Placed | None]:
    """The pull of a view that slices and permutes the dimensions of `source`."""
    size, strides = source.numel(), window.stride()

    def pull(g: Split) -> Split | Placed | None:
        block = size
        if g.examples > 1:
            if (place := g.locate()) is None:
                return None
            dim, run = place
            if (window.shape[dim], strides[dim]) not in zip(source.shape, source.stride(), strict=True):
                return None  # The dimension that holds the examples was sliced.
            block = run * strides[dim]
        count = len(g.grad)
        if window.numel() == size:
            order = sorted(range(window.dim()), key=lambda d: -strides[d])
            grad = g.grad.permute(0, *(1 + d for d in order)).reshape(count, *source.shape)
            return replace(g, grad=grad, block=block)
        return Placed(g.grad, window, source.shape, g.examples, block)

    return pull

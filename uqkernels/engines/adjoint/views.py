"""Rules for views, which follow each example to wherever it was moved."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from uqkernels._core.sizes import numel, same_shape, surely
from uqkernels._core.torch_internals import concrete
from uqkernels._core.trees import find
from uqkernels.engines.adjoint.chains import links
from uqkernels.engines.adjoint.gradients import PerExampleGrad, Placed
from uqkernels.engines.adjoint.graph import Recorded, record
from uqkernels.engines.linearization import IDENTITIES
from uqkernels.tracing.rules.shapes import VIEWS, Move
from uqkernels.tracing.rules.tables import spellings
from uqkernels.tracing.trace import piece

_RESHAPES = IDENTITIES | set(spellings("view view_as reshape reshape_as flatten unflatten squeeze unsqueeze"))
_EXPANSIONS = frozenset(spellings("expand expand_as broadcast_to"))
_BASIC_INDICES = (int, torch.SymInt, slice, type(None), type(...))


def view(move: Move, input: Recorded) -> Any:
    """The value or values of `move(input)`, or NotImplemented if it is not a view."""
    shape = input.mean.shape
    if move.func in _RESHAPES:
        mean = move(input.mean)
        if mean is input.mean:
            return input
        return record(mean, (input, lambda g: g.reshaped(shape))).linked(links.ReshapeLink())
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

    def recorded(mean: Tensor, take: Callable, window: Tensor) -> Recorded:
        return record(mean, (input, _undo(shape, take, window))).linked(links.WindowLink(window))

    if not isinstance(means, Tensor):
        return tuple(recorded(x, partial(piece, move, n), windows[n]) for n, x in enumerate(means))
    out = recorded(means, move, windows)
    if len(shape) == 2 and same_shape(
        (*windows.shape, *windows.stride()), (*shape[::-1], *source.stride()[::-1])
    ):
        out.transposes = input
    return out


def _undo(
    shape: torch.Size, take: Callable, window: Tensor
) -> Callable[[PerExampleGrad], PerExampleGrad | Placed | None]:
    """The pull of a view that slices and permutes the dimensions of a tensor of this `shape`."""

    def pull(g: PerExampleGrad) -> PerExampleGrad | Placed | None:
        block, strides = numel(shape), window.stride()
        if g.examples > 1:
            if (place := g.locate()) is None:
                return None
            dim, run = place
            sources = ((size, numel(shape[d + 1 :])) for d, size in enumerate(shape))
            kept = [x for x in sources if same_shape(x, (window.shape[dim], strides[dim]))]
            if not kept:
                return None  # The dimension that holds the examples was sliced.
            block = run * kept[0][1]
        if surely(numel(window.shape) == numel(shape)):
            order = sorted(range(window.dim()), key=lambda d: -concrete(strides[d]))
            grad = g.grad.permute(0, *(1 + d for d in order)).reshape(g.count, *shape)
            return PerExampleGrad(grad, g.examples, block, g.is_sparse)
        return Placed(g.grad, take, window, shape, g.examples, block)

    return pull

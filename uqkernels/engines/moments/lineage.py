"""Which elements a value is an elementwise function of.

The rules for sums and products assume independent operands. That is the method's approximation for values
that a linear layer has mixed, and simply wrong for x + relu(x). Each value therefore remembers its sources,
back to the last mixing step. Positions are worked out only when two values do share a source, which keeps
x[:, 1] - x[:, 0] legal and costs an ordinary model nothing.
"""

import functools
import math
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from uqkernels._core import torch_internals
from uqkernels._core.sizes import same_shape
from uqkernels.tracing.errors import UnsupportedOpError

NONE = -1
_DEPENDENT = (
    "a step combines functions of the same uncertain elements, which are not independent. "
    "The Predictor names the step when it runs uncompiled, on a CPU."
)

T = TypeVar("T")


class _Pending(threading.local):
    flags: list[Tensor] | None = None


_pending = _Pending()


@dataclass(eq=False)
class NoiseSource:
    """A tensor whose elements count as independent: an input, a parameter or the result of mixing."""

    shape: torch.Size
    device: torch.device
    is_parameter: bool

    def positions(self) -> Tensor:
        return torch.arange(math.prod(self.shape), device=self.device).view(self.shape)


class SourceLink(NamedTuple):
    """Says that each element of a value is a function of one element of `source`."""

    source: NoiseSource
    # For each element of the value, after broadcasting, its position in the source or NONE.
    positions: Callable[[], Tensor]
    was_moved: bool = False


Lineage = tuple[SourceLink, ...]


def fresh(mean: Tensor, *, is_parameter: bool = False) -> Lineage:
    """The lineage of a value that is a source itself."""
    source = NoiseSource(mean.shape, mean.device, is_parameter)
    return (SourceLink(source, source.positions),)


def moved(func: Callable[..., Tensor], lineages: Sequence[Lineage], shapes: Sequence[torch.Size]) -> Lineage:
    """The lineage of `func(*operands)`, which moves elements, from the operands' lineages and shapes."""

    def positions(link: SourceLink, slot: int) -> Tensor:
        own = link.positions()
        blank = own.new_full((), NONE)
        return func(*((own if i == slot else blank).expand(shape) for i, shape in enumerate(shapes)))

    return tuple(
        SourceLink(link.source, functools.partial(positions, link, slot), was_moved=True)
        for slot, lineage in enumerate(lineages)
        for link in lineage
    )


def meet(a: Lineage, b: Lineage) -> bool:
    """Whether two values depend on the same element at the same position."""
    return any(_any((p == q) & (p != NONE)) for _, p, q in _common(a, b))


def intersect(a: Lineage, b: Lineage) -> bool:
    """Whether two values depend on the same element anywhere. Uses of a tied parameter do not count."""
    for source, p, q in _common(tuple(link for link in a if not link.source.is_parameter), b):
        used = torch.zeros(math.prod(source.shape) + 1, dtype=torch.bool, device=p.device)
        # The last entry stands for NONE.
        used.index_fill_(0, p.flatten() % used.shape[0], True)
        used[NONE:].fill_(False)
        if _any(used[q]):
            return True
    return False


def repeats_along(lineage: Lineage, shape: torch.Size, dims: Sequence[int]) -> bool:
    """Whether an element of a source occurs at two places that a reduction over `dims` would add.

    Parameters do not count: the method takes their uses as independent, as it does in a linear layer.
    """
    suspects = {link.source for link in lineage if link.was_moved or not same_shape(link.source.shape, shape)}
    for source in (source for source in suspects if not source.is_parameter):
        links = torch.stack([link.positions().expand(shape) for link in lineage if link.source is source], -1)
        reduced = [*dims, len(shape)]
        groups = links.movedim(reduced, list(range(-len(reduced), 0))).flatten(-len(reduced)).sort().values
        if _any((groups[..., 1:] == groups[..., :-1]) & (groups[..., 1:] != NONE)):
            return True
    return False


def _any(shared: Tensor) -> bool:
    """`shared.any()`, or False if the check is put off: in a graph until it runs, on a GPU until the end."""
    if torch_internals.is_fake(shared):
        torch_internals.require_later(~shared.any(), _DEPENDENT)
        return False
    if not shared.is_cpu and _pending.flags is not None:
        _pending.flags.append(shared.any())
        return False
    return bool(shared.any())


def checked_once(run: Callable[[], T], may_repeat: bool) -> T:
    """`run()`, with one wait for the device in place of one for each check that it makes.

    If a check has failed, a second run waits at each check, so that its error can name the step.
    """
    previous = _pending.flags
    flags: list[Tensor] = []
    try:
        _pending.flags = flags
        result = run()
        _pending.flags = None
        if flags and is_capturing(flags[0].device):
            torch_internals.require_later(~torch.stack(flags).any(), _DEPENDENT)
        elif flags and torch.stack([x.to(flags[0].device) for x in flags]).any():
            if may_repeat:
                run()
            raise UnsupportedOpError(_DEPENDENT)
        return result
    finally:
        _pending.flags = previous


def is_capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def _common(a: Lineage, b: Lineage) -> Iterator[tuple[NoiseSource, Tensor, Tensor]]:
    return ((x.source, x.positions(), y.positions()) for x in a for y in b if x.source is y.source)

"""Tensors that share memory outside a trace's sight, such as a view of a weight made before the call."""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor, nn

from uqkernels._core.torch_internals import storage_id
from uqkernels.tracing.errors import Refusal


class Aliases:
    """Tells which of some `weights` a tensor is a view of. Another parameter is a weight of its own."""

    def __init__(self, weights: Iterable[Tensor]) -> None:
        self._by_storage: dict[int | None, list[Tensor]] = {}
        for x in weights:
            if (key := storage_id(x)) is not None:
                self._by_storage.setdefault(key, []).append(x)

    def behind(self, x: Tensor) -> list[Tensor]:
        """The weights that share memory with `x`."""
        weights = self._by_storage.get(storage_id(x))
        if weights is None or isinstance(x, nn.Parameter):
            return []
        return [weight for weight in weights if overlap(weight, x)]

    def rebuilt(self, view: Tensor, stand_in: Callable[[Tensor], Tensor]) -> Tensor:
        """What `view` would hold if each weight behind it held its `stand_in`."""
        out = view
        for weight in self.behind(view):
            out = overlaid(out, view, weight, stand_in(weight))
        return out


def overlaid(out: Tensor, view: Tensor, base: Tensor, value: Tensor) -> Tensor:
    """`out`, with `value` wherever `view` shares an element with `base`."""
    if contains(base, view):
        return window(base, view)(value)
    slots = _slots(base, view)
    return torch.where(slots >= 0, value.reshape(-1)[slots], out)


def window(base: Tensor, view: Tensor) -> Callable[[Tensor], Tensor]:
    """The function that takes from a tensor shaped like `base` what `view` takes of it."""
    own, other = (list(zip(x.shape, x.stride(), strict=True)) for x in (base, view))
    if base.dtype == view.dtype and _span(base) == _span(view):
        # Engines have faster routes for a weight and for its transpose.
        if own == other:
            return lambda x: x
        if len(own) == 2 and own[::-1] == other:
            return torch.t
    slots = _slots(base, view)
    return lambda x: x.reshape(-1)[slots]


def overlap(a: Tensor, b: Tensor) -> bool:
    """Whether the stretches of memory meet, for two tensors of one storage."""
    return max(_span(a)[0], _span(b)[0]) < min(_span(a)[1], _span(b)[1])


def contains(base: Tensor, view: Tensor) -> bool:
    """Whether `base` fills a stretch of memory in which `view` lies."""
    (start, stop), (first, last) = _span(base), _span(view)
    return stop - start == base.numel() * base.element_size() and start <= first and last <= stop


def covering(*tensors: Tensor) -> Tensor:
    """A tensor whose memory contains that of all the `tensors`, which share one storage."""
    if whole := [x for x in tensors if all(contains(x, other) for other in tensors)]:
        return whole[0]
    starts, stops = zip(*map(_span, tensors), strict=True)
    size = tensors[0].element_size()
    return tensors[0].detach().as_strided(((max(stops) - min(starts)) // size,), (1,), min(starts) // size)


def _span(x: Tensor) -> tuple[int, int]:
    """The first byte of `x` in its storage, and the one after its last."""
    length = 1 + sum((n - 1) * step for n, step in zip(x.shape, x.stride(), strict=True)) if x.numel() else 0
    start = int(x.storage_offset())
    return start * x.element_size(), (start + length) * x.element_size()


def _slots(base: Tensor, view: Tensor) -> Tensor:
    """For each element of `view`, its position in `base`, or -1."""
    if base.dtype != view.dtype:
        raise Refusal("the bits of an uncertain value cannot be read as another dtype.")
    whole = covering(base, view)
    memory = torch.full((whole.numel(),), -1, device=base.device)
    own, other = (
        memory.as_strided(x.shape, x.stride(), x.storage_offset() - whole.storage_offset())
        for x in (base, view)
    )
    own.copy_(torch.arange(base.numel(), device=base.device).view(base.shape))
    return other.contiguous()

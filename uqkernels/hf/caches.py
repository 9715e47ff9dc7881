"""How the passes of a call get their key-value caches, and the caches that a caller passes in."""

import copy
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from uqkernels._core import torch_internals
from uqkernels.tracing.errors import UnsupportedOpError
from uqkernels.tracing.traced import Owner, Traced

_CANNOT_HOLD = (
    "the keys or values of this model are uncertain, and a cache that is passed in cannot hold their "
    "uncertainty. Use uqkernels.generate, or pass the whole sequence without a cache."
)


class Caches:
    """Gives the passes of a call their caches. This base class is for a call that has none."""

    # The number of steps of generation before this call.
    step = 0

    def hand_over(self, trace: Owner) -> None:
        """Lets `trace`, which is about to make the next pass, read the uncertain values in its cache."""

    def run(self, model: Callable, args: tuple, kwargs: dict[str, Any]) -> Any:
        return model(*args, **kwargs)


class GivenCaches(Caches):
    """The caches among a call's arguments. They advance as in one ordinary pass, or not at all.

    Each pass fills copies. Those replace the caller's contents only if they are certain: they hold no
    `Traced`, and every pass fills them alike.
    """

    def __init__(self, caches: Sequence[Any], has_uncertain_parameters: bool) -> None:
        for cache in caches:
            # Cross-attention writes its keys once, so a later pass could not show that they are uncertain.
            is_opaque = has_uncertain_parameters and hasattr(cache, "cross_attention_cache")
            if is_opaque or _is_uncertain(cache):
                raise UnsupportedOpError(_CANNOT_HOLD)
        # By its id: each of the caller's caches, and a copy of it as it was before the call.
        self._caches = {id(cache): (cache, copy.copy(cache)) for cache in caches}
        self._filled: list[Tensor] | None = None

    def run(self, model: Callable, args: tuple, kwargs: dict[str, Any]) -> Any:
        copies = {key: with_tensors(before, Tensor.clone) for key, (_, before) in self._caches.items()}
        args, kwargs = torch_internals.map_leaves(lambda x: copies.get(id(x), x), (args, kwargs), Tensor)
        kept = {key: before for key, (_, before) in self._caches.items()}
        try:
            result = model(*args, **kwargs)
            filled = list(tensors_in(copies))
            if _is_uncertain(filled) or not all(map(torch.equal, filled, self._filled or ())):
                raise UnsupportedOpError(_CANNOT_HOLD)
            self._filled = filled
            kept = copies
            return result
        finally:
            for key, (cache, _) in self._caches.items():
                cache.__dict__ = dict(vars(kept[key]))


def is_cache(x: Any) -> bool:
    """Whether `x` is a cache of transformers, which need not be imported to tell."""
    return hasattr(type(x), "get_seq_length")


def is_overwritten(x: Tensor) -> bool:
    """Whether the running trace has written an uncertain value into this ordinary tensor."""
    return not isinstance(x, Traced) and isinstance(x.detach(), Traced)


def _is_uncertain(cache: Any) -> bool:
    return any(isinstance(x, Traced) or is_overwritten(x) for x in tensors_in(cache))


def tensors_in(x: Any) -> Iterator[Tensor]:
    """The tensors that `x` holds, in containers and in the attributes of objects."""
    if isinstance(x, Tensor):
        yield x
    else:
        for _, part in parts_of(x):
            yield from tensors_in(part)


def with_tensors(x: Any, change: Callable[[Tensor], Tensor]) -> Any:
    """A deep copy of `x`, with `change` applied to each of its tensors."""
    return copy.deepcopy(x, {id(tensor): change(tensor) for tensor in tensors_in(x)})


def parts_of(x: Any) -> Iterable[tuple[Any, Any]]:
    """The items of a container, or the attributes of an object, each with its key. A tensor has none."""
    if isinstance(x, Mapping):
        return x.items()
    if isinstance(x, (tuple, list)):
        return enumerate(x)
    if not hasattr(x, "__dict__") or callable(x) or isinstance(x, Tensor):
        return ()
    slots = [(name, getattr(x, name, None)) for name in getattr(type(x), "__slots__", ())]
    return [*vars(x).items(), *slots]

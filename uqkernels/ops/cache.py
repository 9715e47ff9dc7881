"""The one cache for what is derived from weights or a posterior: packed weights, W² + S, signs, draws."""

import weakref
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from uqkernels._core import torch_internals
from uqkernels._core.listening_internals import is_only_listened_to
from uqkernels.backends.selection import kernels, obstacle
from uqkernels.ops.fused import is_observed, needs_grad

T = TypeVar("T")

# From a weight with fewer elements, deriving a value again is faster than checking the cached one.
_SMALLEST_WEIGHT = 1 << 15
# The entries of one posterior that state a size may have this many elements in all.
_BUDGET = 1 << 26
# Other tensors may have no storage.
_PLAIN = Tensor, torch.nn.Parameter


class _Entry(NamedTuple):
    """`value` is valid while its sources still give this `stamp`."""

    stamp: Any
    value: Any
    size: int = 0


class _Source:
    """What the cache knows of a storage, a tensor or a form."""

    def __init__(self, reference: weakref.ref) -> None:
        self.reference = reference
        self.is_constant = False
        self.entries: dict[Hashable, _Entry] = {}


class WeightCache:
    """An entry lives as long as its source, and is never stale.

    It is found through the source alone, so an op in a graph finds what an eager call has packed. Threads may
    share the cache, as they only ever replace a whole entry.
    """

    def __init__(self) -> None:
        # By id. A record leaves as its source dies, so a new object at an old address starts with no entries.
        self._sources: dict[int, _Source] = {}

    def of_weights(self, weights: Sequence[Tensor], name: Hashable, derive: Callable[[], T]) -> T:
        """`derive()`, which reads only the `weights`, and gives no view of them.

        Torch counts no write through `.data` or NumPy, so each lookup takes a checksum of every weight that
        was not declared constant. A GPU's host would wait for that checksum, so there only constants count.
        """
        if self.may_hold(weights):
            return self.held(weights, name, derive)
        if (
            not torch.compiler.is_compiling()
            and is_only_listened_to()
            and all(map(self.is_constant, weights))
        ):
            with torch_internals.without_modes():
                if self.may_hold(weights):
                    return self.held(weights, name, derive)
        return derive()

    def held(self, weights: Sequence[Tensor], name: Hashable, derive: Callable[[], T]) -> T:
        """`of_weights`, for a caller who knows that the cache `may_hold` them."""
        stamp = [self._stamp(x) for x in weights]
        return self._lookup(weights[0].untyped_storage(), (name, stamp[0][0]), stamp, derive)

    def of_posterior(
        self, source: Any, name: Hashable, derive: Callable[[], T], *, seed: int = 0, size: int = 0
    ) -> T:
        """`derive()`, which reads only `source`: a form or one of its tensors, which never change.

        The value must not refer to `source` itself, or neither would ever be freed.

        Args:
            seed: another seed replaces the entry.
            size: the value's elements. Past the source's budget, a value is derived anew in each call.
        """
        if torch.compiler.is_compiling():
            return derive()
        if not torch_internals.dispatch_mode_active():
            return self._lookup(source, name, seed, derive, size)
        if not is_only_listened_to():
            return derive()
        # A recording holds the value, and not the steps that made it.
        with torch_internals.without_modes():
            return self._lookup(source, name, seed, derive, size)

    def may_hold(self, weights: Sequence[Tensor]) -> bool:
        """Whether `of_weights` would cache. Its values lie outside every graph, autograd's among them."""
        if all(torch_internals.concrete(x.numel()) < _SMALLEST_WEIGHT for x in weights):
            return False
        if is_observed(weights) or needs_grad(weights) or torch_internals.transform_active():
            return False
        if all(map(self.is_constant, weights)):
            # What a CUDA graph allocates while it is captured has no values yet.
            return not (weights[0].is_cuda and torch.cuda.is_current_stream_capturing())
        return weights[0].is_cpu and obstacle("cpu", "cpu") is None

    def declare_constant(self, tensors: Iterable[Tensor]) -> None:
        """The caller owns these tensors and never writes to them, so they need no checksum."""
        for x in tensors:
            self._record(x.untyped_storage()).is_constant = True

    def is_constant(self, x: Tensor) -> bool:
        """Whether its storage was declared constant."""
        if (
            torch.compiler.is_dynamo_compiling()
            or type(x) not in _PLAIN
            or torch_internals.transform_active()
        ):
            return False
        record = self._sources.get(id(x.untyped_storage()))
        return record is not None and record.is_constant

    def forget(self, sources: Iterable[Any]) -> None:
        """Frees what was derived from these tensors or forms."""
        for source in sources:
            is_dense = type(source) in _PLAIN and source.layout is torch.strided
            for key in (source, source.untyped_storage()) if is_dense else (source,):
                if record := self._sources.get(id(key)):
                    record.entries = {}

    def _record(self, source: Any) -> _Source:
        key, sources = id(source), self._sources
        if record := sources.get(key):
            return record
        return sources.setdefault(key, _Source(weakref.ref(source, lambda _: sources.pop(key, None))))

    def _lookup(self, source: Any, name: Hashable, stamp: Any, derive: Callable[[], T], size: int = 0) -> T:
        entries = self._record(source).entries
        entry = entries.get(name)
        if entry is not None and entry.stamp == stamp:
            return entry.value
        # Free the old value before the new one is made.
        del entry
        entries.pop(name, None)
        # Tensors made in inference mode could not serve a later call that wants gradients.
        with torch.inference_mode(False), torch.no_grad():
            value = derive()
        if size == 0 or size + sum(x.size for x in list(entries.values())) <= _BUDGET:
            entries[name] = _Entry(stamp, value, size)
        return value

    def _stamp(self, weight: Tensor) -> tuple:
        """Its place, and what differs whenever its values do."""
        if self.is_constant(weight):
            writes = 0 if weight.is_inference() else torch_internals.writes_to(weight)
            return _place(weight), weakref.ref(weight.untyped_storage()), writes
        in_memory_order = weight
        if not weight.is_contiguous():
            in_memory_order = weight.detach().permute(
                sorted(range(weight.dim()), key=weight.stride, reverse=True)
            )
        return _place(weight), kernels("cpu").checksum(in_memory_order)


def _place(x: Tensor) -> tuple:
    return x.storage_offset(), x.dtype, x.shape, x.stride()


weight_cache = WeightCache()

"""What is derived from a model's weights and outlives a call: W² + S, and weights packed in 8 bits."""

import copy
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from uqkernels._core import torch_internals
from uqkernels._core.locks import cached_property
from uqkernels.backends.selection import kernels, obstacle
from uqkernels.ops.fused import is_observed, needs_grad

T = TypeVar("T")

# A smaller weight is worked on again sooner than it is checked.
_SMALLEST = 1 << 15


class _Entry(NamedTuple):
    checksum: bytes
    source: Any
    value: Any


class Kept:
    """Each call reads the weight's bits once, as torch counts no write through `.data` or NumPy.

    So nothing here can be stale. Threads may share one: they only ever replace a whole entry.
    """

    def __init__(self) -> None:
        self._entries: dict[tuple, _Entry] = {}
        self._parameters: Sequence[Tensor] = ()
        self._checksums: dict[tuple, bytes] = {}

    def for_call(self, parameters: Sequence[Tensor]) -> "Kept":
        """With the same entries, for one call of a model that has these parameters."""
        own = Kept()
        own._entries, own._parameters = self._entries, parameters
        return own

    def get(self, weight: Tensor, name: Hashable, source: Any, derive: Callable[[], T]) -> T | None:
        """`derive()`, which reads only `weight` and a `source` that never changes. None if it cannot be kept.

        The weight is a parameter or a view of one. On a GPU, the check would make the host wait.
        """
        if not _may_keep(weight) or (storage := torch_internals.storage_id(weight)) not in self._storages:
            return None
        place = storage, weight.storage_offset(), weight.dtype, weight.shape, weight.stride()
        state = *place, 0 if weight.is_inference() else torch_internals.writes_to(weight)
        if state not in self._checksums:
            order = sorted(range(weight.dim()), key=weight.stride, reverse=True)
            cpu: Any = kernels("cpu")
            self._checksums[state] = cpu.checksum(weight.detach().permute(order))
        checksum, entry = self._checksums[state], self._entries.get(key := (*place, name))
        if entry is None or entry.checksum != checksum or entry.source is not source:
            entry = None
            self._entries.pop(key, None)
            # Tensors made in inference mode could not serve a later call that wants gradients.
            with torch.inference_mode(False), torch.no_grad():
                entry = self._entries[key] = _Entry(checksum, source, derive())
        return entry.value

    @cached_property
    def _storages(self) -> set[int | None]:
        """Those of the parameters. Entries for any other are dropped."""
        storages = set(map(torch_internals.storage_id, self._parameters))
        for key in copy.copy(self._entries):
            if key[0] not in storages:
                self._entries.pop(key, None)
        return storages


def _may_keep(x: Tensor) -> bool:
    # What is kept lies outside every graph, autograd's among them.
    if is_observed((x,)) or needs_grad((x,)) or torch_internals.transform_active():
        return False
    return x.is_cpu and x.numel() >= _SMALLEST and obstacle("cpu", "cpu") is None

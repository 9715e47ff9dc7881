"""Whether tensors still lie where they did."""

import operator
from typing import Any

import torch
from torch import Tensor, nn

from uqkernels._core.torch_internals import storage_id

_PLACE = operator.attrgetter("shape", "dtype")


class TensorPlaces:
    """Where some tensors lie, and in what form. Assigning to `.data` changes that, and keeps the object."""

    def __init__(self, tensors: list[Tensor]) -> None:
        self._tensors = [x for x in tensors if _is_dense(x)]
        self._places = self._read()
        # They are held so that no other memory can take their addresses.
        self._storages = {storage_id(x): x.untyped_storage() for x in self._tensors}

    def is_current(self) -> bool:
        return self._read() == self._places

    def shares_memory(self, others: list[Tensor]) -> bool:
        return not self._storages.keys().isdisjoint(map(storage_id, others))

    def _read(self) -> list[Any]:
        tensors = self._tensors
        return [*map(Tensor.data_ptr, tensors), *map(Tensor.stride, tensors), *map(_PLACE, tensors)]


def _is_dense(x: Tensor) -> bool:
    return type(x) in (Tensor, nn.Parameter) and x.layout is torch.strided and not x.is_nested

"""How large the data are, in multiples of their first batch."""

import math
from collections.abc import Iterable
from typing import Any, NamedTuple

from torch import Tensor
from torch.utils.data import DataLoader

from uqkernels._core.data import Batch, Data
from uqkernels._core.torch_internals import leaves


class Extent(NamedTuple):
    """All `targets`, all `inputs`, and the inputs of the `largest` batch. An unknown total is infinite."""

    targets: float = math.inf
    inputs: float = math.inf
    largest: float = 1.0


def from_length(loader: Any, first: Batch | None) -> Extent | None:
    """That of a DataLoader with a length, whose batches may be too dear to read twice."""
    if first is None or not isinstance(loader, DataLoader):
        return None
    try:
        count = len(loader.sampler) / len(first.targets) if loader.batch_size else len(loader)  # type: ignore[arg-type]
    except TypeError:
        return None
    return Extent(count, count)


def from_reading(data: Data, first: Batch | None, rest: Iterable[Batch]) -> Extent:
    """Over all ranks. The first batch is that of the first rank that has one."""
    own = [_elements(first), *map(_elements, rest)] if first else []
    if not (sizes := [size for each in data.gathered(own) for size in each]):
        raise ValueError("loader yielded no examples")
    targets, inputs = zip(*sizes, strict=True)
    return Extent(sum(targets) / targets[0], sum(inputs) / inputs[0], max(inputs) / inputs[0])


def _elements(batch: Batch) -> tuple[int, int]:
    inputs = sum(x.numel() for x in leaves((batch.args, batch.kwargs), Tensor) if isinstance(x, Tensor))
    return batch.targets.numel(), inputs or batch.targets.numel()

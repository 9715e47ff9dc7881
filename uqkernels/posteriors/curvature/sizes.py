"""How large a fit is, from its first batch and the lengths of the others."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch.utils.data import DataLoader

from uqkernels._core.arguments import tensors_of
from uqkernels._core.data import Batch, Data
from uqkernels.engines.jacobians.subspace import Subspace
from uqkernels.engines.tangents.dual import SAMPLES_PER_PASS
from uqkernels.posteriors.curvature.batches import SWEEP_ELEMENTS, LinearBatch
from uqkernels.posteriors.curvature.linear_model import LinearModel

# A recorded pass holds about this many times the inputs and outputs of its layers.
_ACTIVATIONS = 4


class Extent(NamedTuple):
    """The size of the data, in multiples of the first batch. An unknown size is infinite."""

    targets: float = math.inf
    inputs: float = math.inf
    largest_inputs: float = 1.0  # Those of the largest batch.

    @classmethod
    def from_length(cls, loader: Any, first: Batch | None) -> "Extent | None":
        """From the length of a DataLoader, whose batches may be slow to load twice. None if it has none."""
        if first is None or not isinstance(loader, DataLoader):
            return None
        try:
            count = len(loader.sampler) / len(first.targets) if loader.batch_size else len(loader)  # type: ignore[arg-type]
        except TypeError:
            return None
        return cls(count, count)

    @classmethod
    def from_reading(cls, data: Data, first: Batch | None, rest: Iterable[Batch]) -> "Extent":
        """From the batches of all ranks. The unit is the first batch of the first rank that has one."""
        own = [] if first is None else [_elements(first), *map(_elements, rest)]
        sizes = [size for of_rank in data.gathered(own) for size in of_rank]
        if not sizes:
            raise ValueError("loader yielded no examples")
        targets, inputs = zip(*sizes, strict=True)
        return cls(sum(targets) / targets[0], sum(inputs) / inputs[0], max(inputs) / inputs[0])


@dataclass(frozen=True)
class Sizes:
    subspace: Subspace
    extent: Extent
    itemsize: int  # The bytes of an element.
    examples: int  # In the first batch.
    outputs: int  # For each example.
    rank: int  # The rows of G for each example.
    elements: int  # Of one cotangent's per-example gradients on the first batch, as they are factored.
    tokens: int  # The outer products among those gradients, in the layer that has the most.
    held: float  # The elements that it takes to keep the first batch's Jacobian, or infinity.

    @classmethod
    def of(cls, model: LinearModel, first: LinearBatch, extent: Extent) -> "Sizes":
        mean = first.jacobian.mean
        elements, tokens = first.gradient_sizes()
        return cls(
            model.subspace,
            extent,
            model.dtype.itemsize,
            examples=len(mean),
            outputs=mean[0].numel(),
            rank=first.root.rank,
            elements=elements,
            tokens=tokens,
            held=first.held_elements,
        )

    @property
    def rows(self) -> float:
        """About how many rows G has."""
        return self.examples * self.rank * self.extent.targets

    @property
    def all_outputs(self) -> float:
        return self.examples * self.outputs * self.extent.targets

    @property
    def all_tokens(self) -> float:
        """Those of all rows of G."""
        return self.tokens * self.rank * self.extent.inputs

    @property
    def per_sweep(self) -> int:
        """How many cotangents share a backward pass."""
        per_cotangent = max(int(self.elements * self.extent.largest_inputs), 1)
        return max(min(SWEEP_ELEMENTS // per_cotangent, SAMPLES_PER_PASS), 1)

    @property
    def cache_bytes(self) -> float:
        """What it takes to keep the Jacobians of all the data, with the outputs, targets and Λ^½."""
        return (self.held + 5 * self.examples * self.outputs) * self.extent.inputs * self.itemsize

    def pass_bytes(self, cotangents: int | None = None) -> float:
        """What a recorded pass takes with this many cotangents. The default is those of one sweep."""
        if cotangents is None:
            cotangents = min(self.per_sweep, self.rank)
        return self.elements * self.extent.largest_inputs * self.itemsize * _ACTIVATIONS * (1 + cotangents)


def _elements(batch: Batch) -> tuple[int, int]:
    """The number of its targets, and of its inputs' elements."""
    inputs = sum(x.numel() for x in tensors_of((batch.args, batch.kwargs)))
    return batch.targets.numel(), inputs or batch.targets.numel()

"""How large a fit is, from its first batch and the lengths of the others."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch.utils.data import DataLoader

from uqkernels._core.arguments import tensors_of
from uqkernels._core.data import Batch, Data
from uqkernels._core.precision import widened
from uqkernels.curvature.linear_model import LinearBatch
from uqkernels.engines.adjoint.gradients import Gradient, Lookup, Outer, Patches
from uqkernels.engines.tangents.dual import SAMPLES_PER_PASS
from uqkernels.jacobians.jacobian import Head
from uqkernels.jacobians.subspace import Subspace
from uqkernels.jacobians.terms import terms_of
from uqkernels.ops.noise import normals

# Cotangents that share a sweep hold about this many elements of the Jacobian, or of its factors.
SWEEP = 1 << 24
# A recorded pass holds about this many times the inputs and outputs of its layers.
_ACTIVATIONS = 4


class Extent(NamedTuple):
    """All `targets`, all `inputs`, and the `largest` batch's, in first batches. Unknown is infinite."""

    targets: float = math.inf
    inputs: float = math.inf
    largest: float = 1.0

    @classmethod
    def from_length(cls, loader: Any, first: Batch | None) -> "Extent | None":
        """That of a DataLoader with a length, whose batches may be too dear to read twice."""
        if first is None or not isinstance(loader, DataLoader):
            return None
        try:
            count = len(loader.sampler) / len(first.targets) if loader.batch_size else len(loader)  # type: ignore[arg-type]
        except TypeError:
            return None
        return cls(count, count)

    @classmethod
    def from_reading(cls, data: Data, first: Batch | None, rest: Iterable[Batch]) -> "Extent":
        """Over all ranks. The first batch is that of the first rank that has one."""
        own = [_elements(first), *map(_elements, rest)] if first else []
        if not (sizes := [size for each in data.gathered(own) for size in each]):
            raise ValueError("loader yielded no examples")
        targets, inputs = zip(*sizes, strict=True)
        return cls(sum(targets) / targets[0], sum(inputs) / inputs[0], max(inputs) / inputs[0])


@dataclass(frozen=True)
class Sizes:
    """The first batch's `examples`, and the elements that one cotangent's gradients take there as `terms`.

    Each example has so many `outputs`, and `rank` rows of G. An element takes `item` bytes. Off the
    fast path, `layers` has each product's tokens in that batch, and its two widths.
    """

    subspace: Subspace
    extent: Extent
    item: int
    examples: int
    outputs: int
    rank: int
    terms: int
    layers: tuple[tuple[int, int, int], ...]

    @classmethod
    def of(cls, first: LinearBatch, subspace: Subspace, extent: Extent, item: int) -> "Sizes":
        jacobian, mean = first.jacobian, first.jacobian.mean
        terms, layers = 0, []
        if isinstance(jacobian, Head):
            terms = jacobian.features.numel() + mean.numel()
        else:
            for name, gradients, _, examples in jacobian.gradients(normals(widened(mean), 0, 0, 0, 1)):
                terms += sum(
                    x.numel() for term in terms_of(gradients, 0, examples) for x in term if x is not None
                )
                layers.append(_layer(gradients, examples, *subspace.blocks[name]))
        return cls(subspace, extent, item, len(mean), mean[0].numel(), first.root.rank, terms, tuple(layers))

    @property
    def rows(self) -> float:
        """About how many G has."""
        return self.examples * self.rank * self.extent.targets

    @property
    def all_outputs(self) -> float:
        return self.examples * self.outputs * self.extent.targets

    @property
    def per_sweep(self) -> int:
        """The cotangents that share a backward pass."""
        return max(min(SWEEP // max(int(self.terms * self.extent.largest), 1), SAMPLES_PER_PASS), 1)

    def recorded(self, cotangents: int | None = None) -> float:
        """The bytes of a recorded pass with so many cotangents. The default is those of one sweep."""
        cotangents = min(self.per_sweep, self.rank) if cotangents is None else cotangents
        return self.terms * self.extent.largest * self.item * _ACTIVATIONS * (1 + cotangents)


def _layer(gradients: Sequence[Gradient], examples: int, rows: int, columns: int) -> tuple[int, int, int]:
    """A table's token meets one row. Any parameter without factors counts as one token for each example."""
    if all(isinstance(x, Lookup) for x in gradients):
        rows = 1
    tokens = 0
    for x in gradients:
        if isinstance(x, (Outer, Lookup)):
            tokens += x.grads.shape[1:3].numel()
        elif isinstance(x, Patches):
            tokens += x.grads[0].numel() // rows
    return max(tokens, examples), rows, columns


def _elements(batch: Batch) -> tuple[int, int]:
    inputs = sum(x.numel() for x in tensors_of(batch[:2]))
    return batch.targets.numel(), inputs or batch.targets.numel()

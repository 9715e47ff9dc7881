"""A bounded sample of the training data, kept from the first pass: the examples with the least hashes.

So the sample does not depend on the batches, their order or the ranks, and it holds a repeated example once.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from uqkernels._core.arguments import map_tensors, tensors_of, with_contents
from uqkernels._core.data import Batch, Data
from uqkernels._core.locks import cached_property
from uqkernels.engines.jacobians.jacobian import Head
from uqkernels.posteriors.curvature.batches import HeadBatch, LinearBatch
from uqkernels.posteriors.curvature.linear_model import LinearModel

# For classes and labels, the sample has between these numbers of output rows, with about _OUTPUTS elements.
_FEWEST_ROWS, _MOST_ROWS = 64, 256
_OUTPUTS = 1 << 18
# For real targets, it has this many examples.
_EXAMPLES = 1024
# The examples hold at most this many input elements, unless that leaves fewer than _FEWEST_EXAMPLES.
_INPUTS = 1 << 23
_FEWEST_EXAMPLES = 4
# Hashes lie below _HASHES. Those of one example's rows are _STRIDE apart: _HASHES over the golden ratio.
_HASHES = 2**32
_STRIDE = 0x9E3779B9


class Examples(NamedTuple):
    """A batch, with a hash for each example and the `tail` of its output, by which to check a rerun.

    A classifier's last layer needs no rerun. Its batch holds rows of (output, features), and has no `tail`.
    """

    batch: Batch
    hashes: list[int]
    tail: Tensor | None = None

    def with_hashes(self, hashes: list[int]) -> "Examples":
        """A copy of the examples with these hashes, in that order."""
        place_of = {key: place for place, key in enumerate(self.hashes)}
        places = [place_of[key] for key in hashes]
        batch, tail = map_tensors(lambda x: x[places] if x.dim() else x, (self.batch, self.tail))
        return Examples(batch, hashes, tail)


class Subsample(NamedTuple):
    """Batches about as large as the loader's, and the share of the training data that they hold."""

    batches: list[Examples]
    share: float

    @property
    def size(self) -> int:
        return sum(len(examples.batch.targets) for examples in self.batches)

    def at_most(self, count: int) -> "Subsample":
        """The smaller sample of `count` examples, if these can be cut down to that."""
        hashes = sorted(key for examples in self.batches for key in examples.hashes)
        if len(hashes) <= count:
            return self
        batch_size = max(len(examples.hashes) for examples in self.batches)
        return Subsample(_rebatched(self.batches, hashes[count], batch_size), hashes[count] / _HASHES)


class TrainingSample:
    """All ranks must make the same calls, and then have the same sample."""

    def __init__(self, model: LinearModel, data: Data, seed: int) -> None:
        self.model, self.data = model, data
        self._seed = seed
        # The kept examples are all those seen so far with a hash below the bound.
        self._kept: list[Examples] = []
        self._hashes: set[int] = set()
        self._bound = _HASHES
        self._capacity = self._batch_size = self._seen = 0
        # The batch with the least hash, after that hash. It serves if inputs cannot be cut into examples.
        self._fallback: tuple[int, Batch | None] = _HASHES, None

    def add(self, batch: LinearBatch) -> None:
        jacobian, likelihood = batch.jacobian, self.model.likelihood
        size = len(batch.targets)
        self._seen += size
        hashes = batch.keys(self._seed)
        rows, targets = as_rows(jacobian.mean, likelihood.hard(batch.targets))
        is_counted = likelihood.counted(targets).reshape(size, len(rows) // size, -1).any(2)
        if isinstance(jacobian, Head) and likelihood.has_logits:
            hashes = [(key + _STRIDE * row) % _HASHES for key in hashes for row in range(len(rows) // size)]
            features = jacobian.features.reshape(len(rows), -1, jacobian.shape[1])
            self._capacity = self._batch_size = wanted_rows(rows.shape[1])
            self._keep(Examples(Batch((rows, features), {}, targets), hashes), is_counted.flatten())
        elif is_counted.any():
            tensors = [x for x in tensors_of(batch.source) if x.dim()]
            wanted = wanted_rows(rows.shape[1]) * size // len(rows) if likelihood.has_logits else _EXAMPLES
            affordable = _INPUTS * size // max(sum(x.numel() for x in tensors), 1)
            self._capacity = max(self._capacity, min(wanted, affordable), _FEWEST_EXAMPLES)
            self._batch_size = max(self._batch_size, size, _FEWEST_EXAMPLES)
            if min(hashes) < self._fallback[0]:
                self._fallback = min(hashes), batch.source
            if all(len(x) == size and x.layout == torch.strided for x in tensors):
                self._keep(Examples(batch.source, hashes, _tail(jacobian.mean)), is_counted.any(1))

    def _keep(self, examples: Examples, is_counted: Tensor) -> None:
        counted = zip(examples.hashes, is_counted.tolist(), strict=True)
        new = {key for key, has_target in counted if has_target and key < self._bound} - self._hashes
        self._hashes |= new
        # Dropping examples copies all the others, so it waits until there are twice too many.
        if len(self._hashes) > 2 * self._capacity:
            self._bound = sorted(self._hashes)[self._capacity]
            self._hashes = {key for key in self._hashes if key < self._bound}
            self._kept = _rebatched(self._kept, self._bound, self._capacity)
            new &= self._hashes
        if new:
            self._kept.append(examples.with_hashes(sorted(new)))

    def __iter__(self) -> Iterator[LinearBatch]:
        for batch, _, tail in self.selection.batches:
            if tail is None:
                head = Head(self.model.subspace, *batch.args)
                yield HeadBatch(head, batch.targets, self.model.likelihood, None, batch, 0)
            else:
                yield self.model.linearize(batch, 0)

    def head_rows(self) -> list[Head]:
        """The rows that a classifier's last layer has kept."""
        rows = (batch.args for batch, _, tail in self.selection.batches if tail is None)
        return [Head(self.model.subspace, mean, features) for mean, features in rows]

    @cached_property
    def selection(self) -> Subsample:
        """The sample of all ranks. Read it only after the first pass."""
        own = self._kept, self._fallback, self._bound, self._seen, self._batch_size, self._capacity
        everyone = self.data.gathered(map_tensors(Tensor.cpu, own) if self.data.ranks > 1 else own)
        kept_by_rank, fallbacks, bounds, seen, batch_sizes, capacities = zip(*everyone, strict=True)
        kept = [examples for of_rank in kept_by_rank for examples in of_rank]
        count = max(capacities)
        if self.model.likelihood.has_logits and any(examples.tail is not None for examples in kept):
            # The model runs on these again under each prior, which must cost little beside the fit.
            count = min(count, max(_FEWEST_ROWS, sum(seen) // 8))
        hashes = sorted({key for examples in kept for key in examples.hashes})
        bound = min(*bounds, *hashes[count:], _HASHES)
        batches = _rebatched(kept, bound, max(batch_sizes))
        _, fallback = min(fallbacks, key=lambda pair: pair[0])
        batches, fallback = map_tensors(lambda x: x.to(self.model.device), (batches, fallback))
        if batches and self._gives_same_output(batches[0]):
            return Subsample(batches, bound / _HASHES)
        return Subsample([Examples(fallback, [], torch.empty(0))], len(fallback.targets) / sum(seen))

    def inputs(self) -> list[Tensor]:
        """The input tensors of the largest batch that have several rows."""
        batch = max((examples.batch for examples in self.selection.batches), key=lambda x: len(x.targets))
        tensors = tensors_of((batch.args, batch.kwargs))
        return [x for x in tensors if x.layout == torch.strided and x.dim() and len(x) > 1]

    def _gives_same_output(self, examples: Examples) -> bool:
        """It does if the inputs really had their examples in the first dimension."""
        if examples.tail is None:
            return True
        try:
            tail = _tail(self.model.linearize(examples.batch, 0).jacobian.mean)
            return bool((tail - examples.tail).norm() <= 0.05 * examples.tail.norm())
        except (MemoryError, torch.OutOfMemoryError):
            raise
        except Exception:  # A model may raise anything on inputs that were cut up wrongly.
            return False


def wanted_rows(width: int) -> int:
    """How many output rows of this width a classifier's sample has."""
    return min(max(_OUTPUTS // width, _FEWEST_ROWS), _MOST_ROWS)


def as_rows(mean: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """An output as [rows, last dimension], and the targets of each row."""
    if mean.dim() == 1:
        return mean[:, None], targets[:, None]
    return mean.flatten(0, -2), targets.flatten(0, mean.dim() - 2)


def _tail(output: Tensor) -> Tensor:
    return output.reshape(len(output), -1)[:, -8:].float().nan_to_num(0, 0, 0)


def _rebatched(kept: list[Examples], bound: int, size: int) -> list[Examples]:
    """The examples below the bound, in batches of one shape each, in the order of their hashes."""
    by_shape: dict[tuple, list[Examples]] = {}
    for examples in sorted(kept, key=lambda x: min(x.hashes)):
        shapes = tuple((x.shape[1:], x.dtype) for x in tensors_of((examples.batch, examples.tail)))
        by_shape.setdefault(shapes, []).append(examples)
    batches = []
    for group in by_shape.values():
        trees = [(examples.batch, examples.tail) for examples in group]
        columns = zip(*map(tensors_of, trees), strict=True)
        joined = {id(x[0]): torch.cat(x) for x in columns if x[0].dim()}
        batch, tail = with_contents(trees[0], joined)
        whole = Examples(batch, [key for examples in group for key in examples.hashes], tail)
        hashes = sorted({key for key in whole.hashes if key < bound})
        batches += [whole.with_hashes(hashes[n : n + size]) for n in range(0, len(hashes), size)]
    return batches

"""A bounded sample of the training data, kept from the first pass: the examples with the least hashes.

So it does not depend on the batches, their order or the ranks, and it holds a repeated example once.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from uqkernels._core.arguments import map_tensors, tensors_of, with_contents
from uqkernels._core.data import Batch, Data
from uqkernels._core.locks import cached_property
from uqkernels.curvature.linear_model import LinearBatch, LinearModel
from uqkernels.jacobians.jacobian import Head

# For classes and labels, it has from so many to so many rows of the output, about _OUTPUTS elements in all.
_FEWEST_ROWS, _MOST_ROWS, _OUTPUTS = 64, 256, 1 << 18
# For real targets, it has so many examples.
_EXAMPLES = 1024
# Examples hold at most so many input elements, unless that leaves fewer than _FEWEST_EXAMPLES.
_INPUTS, _FEWEST_EXAMPLES = 1 << 23, 4
# Hashes lie below _HASHES. The odd _STRIDE, that over the golden ratio, spreads those of an example's rows.
_HASHES, _STRIDE = 2**32, 0x9E3779B9


class _Item(NamedTuple):
    """An example with the `ends` of its output. Without them, a head's row: (features, output)."""

    batch: Batch
    ends: Tensor | None = None


class Sample:
    """All ranks must make the same calls, and then have the same sample.

    Attributes:
        share: the part of the data that it holds, once `batches` has been read.
    """

    def __init__(self, model: LinearModel, data: Data, seed: int) -> None:
        self.model, self.data, self._seed, self.share = model, data, seed, 1.0
        self._items: dict[int, _Item] = {}
        self._bound = _HASHES
        # The batch with the least hash serves where inputs cannot be cut into examples.
        self._spare: tuple[int, Batch | None, int] = _HASHES, None, 0
        self._seen = self._batch_size = self._room = 0

    def add(self, batch: LinearBatch) -> None:
        jacobian, likelihood, size = batch.jacobian, self.model.likelihood, len(batch.targets)
        targets = likelihood.hard(batch.targets)
        keys = torch.tensor(batch.source._replace(targets=targets).keys(size, self._seed), device="cpu")
        mean, targets = as_rows(jacobian.mean, targets)
        is_counted = likelihood.counted(targets).reshape(size, len(mean) // size, -1).any(2).cpu()
        self._seen += size
        if isinstance(jacobian, Head) and likelihood.has_logits:
            keys = (keys[:, None] + _STRIDE * torch.arange(is_counted.shape[1], device="cpu")) % _HASHES
            features = jacobian.features.reshape(len(mean), -1, jacobian.shape[1])
            self._room = self._batch_size = wanted_rows(mean.shape[1])
            self._keep(_Item(Batch((features, mean), {}, targets)), keys.flatten(), is_counted.flatten())
        elif is_counted.any():
            tensors = [x for x in tensors_of(batch.source) if x.dim()]
            wanted = wanted_rows(mean.shape[1]) * size // len(mean) if likelihood.has_logits else _EXAMPLES
            affordable = _INPUTS * size // max(sum(x.numel() for x in tensors), 1)
            self._room = max(self._room, min(wanted, affordable), _FEWEST_EXAMPLES)
            self._batch_size = max(self._batch_size, size, _FEWEST_EXAMPLES)
            if (least := int(keys.min())) < self._spare[0]:
                self._spare = least, batch.source, size
            if all(len(x) == size and x.layout == torch.strided for x in tensors):
                self._keep(_Item(batch.source, _ends(jacobian.mean)), keys, is_counted.any(1))

    def _keep(self, whole: _Item, keys: Tensor, is_counted: Tensor) -> None:
        places = {
            key: n for n, key in enumerate(keys.where(is_counted, _HASHES).tolist()) if key < self._bound
        }
        ranked = sorted(places.keys() | self._items.keys())
        if len(ranked) > self._room:
            self._bound = ranked[self._room]
        self._items = {key: self._items.get(key) or _cut(whole, places[key]) for key in ranked[: self._room]}

    def __iter__(self) -> Iterator[LinearBatch]:
        for batch, ends in self.batches:
            if ends is not None:
                yield self.model.at(batch, 0)
                continue
            features, mean = batch.args
            root = self.model.likelihood.root(mean, batch.targets)
            yield LinearBatch(Head(self.model.subspace, mean, features), batch.targets, root, batch, 0)

    @cached_property
    def batches(self) -> list[_Item]:
        """The sample, in batches about as large as the loader's."""
        own = self._items, self._bound, self._spare, self._seen, self._batch_size, self._room
        everyone = self.data.gathered(map_tensors(Tensor.cpu, own) if self.data.ranks > 1 else own)
        kept, bounds, spares, seen, batch_sizes, rooms = zip(*everyone, strict=True)
        items, count = {key: item for each in kept for key, item in each.items()}, max(rooms)
        if self.model.likelihood.has_logits and any(item.ends is not None for item in items.values()):
            # The model runs on these again under each prior, which must cost little beside the fit.
            count = min(count, max(_FEWEST_ROWS, sum(seen) // 8))
        keys = sorted(items)
        self.share = min(*bounds, *keys[count:], _HASHES) / _HASHES
        batches = _stacked([items[key] for key in keys[:count]], max(batch_sizes))
        _, spare, size = min(spares, key=lambda x: x[0])
        batches, spare = map_tensors(lambda x: x.to(self.model.device), (batches, spare))
        if batches and self._is_as_before(*batches[0]):
            return batches
        self.share = size / sum(seen)
        return [_Item(spare, torch.empty(0))]

    def inputs(self) -> list[Tensor]:
        """Those of the largest batch that have several rows."""
        batch = max((item.batch for item in self.batches), key=lambda x: len(x.targets))
        return [x for x in tensors_of(batch[:2]) if x.layout == torch.strided and x.dim() and len(x) > 1]

    def _is_as_before(self, batch: Batch, ends: Tensor | None) -> bool:
        """Whether the inputs really had their examples in the first dimension."""
        if ends is None:
            return True
        try:
            return bool((_ends(self.model.at(batch, 0).jacobian.mean) - ends).norm() <= 0.05 * ends.norm())
        except (MemoryError, torch.OutOfMemoryError):
            raise
        except Exception:  # A model may raise anything on inputs that were cut up wrongly.
            return False


def wanted_rows(width: int) -> int:
    return min(max(_OUTPUTS // width, _FEWEST_ROWS), _MOST_ROWS)


def as_rows(mean: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """An output as [rows, last dimension], and the targets of each row."""
    if mean.dim() == 1:
        return mean[:, None], targets[:, None]
    return mean.flatten(0, -2), targets.flatten(0, mean.dim() - 2)


def _cut(whole: _Item, place: int) -> _Item:
    return map_tensors(lambda x: x[place : place + 1].clone() if x.dim() else x, whole)


def _ends(output: Tensor) -> Tensor:
    return output.reshape(len(output), -1)[:, -8:].float().nan_to_num(0, 0, 0)


def _stacked(items: list[_Item], size: int) -> list[_Item]:
    """Those of like shapes, joined up to `size` at a time."""
    groups: dict[str, list[_Item]] = {}
    for item in items:
        shapes = [(x.shape, x.dtype) for x in tensors_of(item)]
        groups.setdefault(repr(shapes), []).append(item)
    return [_joined(each[n : n + size]) for each in groups.values() for n in range(0, len(each), size)]


def _joined(items: list[_Item]) -> _Item:
    columns = zip(*map(tensors_of, items), strict=True)
    return with_contents(items[0], {id(x[0]): torch.cat(x) for x in columns if x[0].dim()})

"""A bounded sample of the training data, kept from the first pass: the examples with the least hashes.

So it does not depend on the batches, their order or the ranks. Of a head it keeps single rows of features.
"""

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from uqkernels._core.data import Batch, Data
from uqkernels._core.locks import cached_property
from uqkernels._core.torch_internals import leaves, map_leaves
from uqkernels.curvature.linear_model import LinearBatch, LinearModel
from uqkernels.jacobians.jacobian import Head

# It describes between so many rows of the output, and more than the first only up to so many elements.
FEWEST_ROWS, MOST_ROWS, _ELEMENTS = 64, 512, 1 << 18
# Examples that the model must run on again are fewer: this share of the data, within so many input elements.
_SHARE, _INPUTS, _FEWEST_EXAMPLES = 1 / 8, 1 << 23, 4
# This odd number, 2³² over the golden ratio, spreads the keys of an example's rows evenly.
_STRIDE = 0x9E3779B9


class _Some(NamedTuple):
    """Examples with the `ends` of their outputs, or a head's rows as the arguments (features, output)."""

    keys: Tensor
    batch: Batch
    ends: Tensor | None = None

    def at(self, places: Tensor) -> "_Some":
        return _mapped(lambda x: x[places] if x.dim() else x, self)


class Probe:
    """All ranks must make the same calls, and then have the same sample."""

    def __init__(self, model: LinearModel, data: Data, seed: int) -> None:
        self.model, self._data, self._seed, self._bound = model, data, seed, 2**32
        self._kept: list[_Some] = []
        self._spare: list[tuple[int, Batch]] = []
        self._seen = self._batch_size = self._room = 0

    def add(self, batch: LinearBatch) -> None:
        jacobian, likelihood, size = batch.jacobian, self.model.likelihood, len(batch.targets)
        mean, targets = as_rows(jacobian.mean, batch.targets)
        is_counted = likelihood.counted(targets).reshape(size, len(mean) // size, -1).any(2).cpu()
        keys = torch.tensor(batch.source._replace(targets=batch.targets).keys(size, self._seed), device="cpu")
        rows = wanted_rows(mean.shape[1])
        self._seen, self._batch_size = self._seen + size, max(self._batch_size, size)
        if isinstance(jacobian, Head):
            keys = (keys[:, None] + _STRIDE * torch.arange(is_counted.shape[1], device="cpu")) % 2**32
            features = jacobian.features.reshape(len(mean), -1, jacobian.shape[1])
            self._room = rows * (2 if likelihood.has_noise else 1)
            self._keep(_Some(keys.flatten(), Batch((features, mean), {}, targets)), is_counted.flatten())
        elif is_counted.any():
            tensors = [x for x in leaves(batch.source, Tensor) if isinstance(x, Tensor) and x.dim()]
            fitting = min(rows * size // len(mean), _INPUTS * size // sum(x.numel() for x in tensors))
            self._room = max(self._room, fitting, _FEWEST_EXAMPLES)
            self._spare = [min([(int(keys.min()), batch.source), *self._spare], key=lambda x: x[0])]
            if all(len(x) == size for x in tensors):
                self._keep(_Some(keys, batch.source, _ends(jacobian.mean)), is_counted.any(1))

    def _keep(self, some: _Some, is_counted: Tensor) -> None:
        keys, order = some.keys.where(is_counted, 2**32).sort()
        if len(places := order[keys < self._bound][: self._room]):
            self._kept.append(some.at(places))
            if sum(len(x.keys) for x in self._kept) > 2 * self._room:
                self._kept = _least(self._kept, self._room)
                self._bound = max(int(x.keys.max()) for x in self._kept)

    def agreed(self, x: float) -> float:
        """The first rank's finding, so that rounding cannot set the ranks on different ways."""
        return self._data.gathered(x)[0]

    def __iter__(self) -> Iterator[LinearBatch]:
        for batch, is_rows in self.batches:
            if is_rows:
                features, mean = batch.args
                head = Head(self.model.subspace, mean, features)
                yield LinearBatch(
                    head, batch.targets, self.model.likelihood.root(mean, batch.targets), batch, 0
                )
            else:
                yield self.model.at(batch, 0)

    @cached_property
    def batches(self) -> list[tuple[Batch, bool]]:
        """The sample, in batches no larger than the loader's, and whether each holds a head's rows."""
        own = self._kept, self._spare, self._seen, self._batch_size, self._room
        everyone = self._data.gathered(_mapped(Tensor.cpu, own) if self._data.ranks > 1 else own)
        kept, spare, seen, sizes, room = zip(*everyone, strict=True)
        some, count, step = list(itertools.chain(*kept)), max(room), max(sizes)
        if any(x.ends is None for x in some):
            some, step = [x for x in some if x.ends is None], count
        else:
            count = min(count, max(FEWEST_ROWS, int(_SHARE * sum(seen))))
        pieces = [x.at(places) for x in _least(some, count) for places in x.keys.argsort().split(step)]
        pieces, spare = _mapped(lambda x: x.to(self.model.device), (pieces, list(itertools.chain(*spare))))
        if pieces and (pieces[0].ends is None or self._is_as_before(pieces[0].batch, pieces[0].ends)):
            return [(x.batch, x.ends is None) for x in pieces]
        return [(min(spare, key=lambda x: x[0])[1], False)] if spare else []

    def _is_as_before(self, batch: Batch, ends: Tensor) -> bool:
        """Whether the inputs really had their examples in the first dimension. If not, one batch serves."""
        try:
            return bool((_ends(self.model.at(batch, 0).jacobian.mean) - ends).norm() <= 0.05 * ends.norm())
        except (MemoryError, torch.OutOfMemoryError):
            raise
        except Exception:  # A model may raise anything on inputs that were cut up wrongly.
            return False


def wanted_rows(width: int) -> int:
    return min(max(_ELEMENTS // width, FEWEST_ROWS), MOST_ROWS)


def as_rows(mean: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """An output as [rows, last dimension], and the targets of each row."""
    if mean.dim() == 1:
        return mean[:, None], targets[:, None]
    return mean.flatten(0, -2), targets.flatten(0, mean.dim() - 2)


def _mapped(func: Any, tree: Any) -> Any:
    return map_leaves(lambda x: func(x) if isinstance(x, Tensor) else x, tree, Tensor)


def _ends(output: Tensor) -> Tensor:
    return output.reshape(len(output), -1)[:, -8:].float().nan_to_num(0, 0, 0)


def _least(kept: list[_Some], count: int) -> list[_Some]:
    """The `count` with the least keys, with those of like shapes joined."""
    groups: dict[str, list[_Some]] = {}
    for some in kept:
        groups.setdefault(repr(_mapped(lambda x: (x.shape[1:], x.dtype), some)), []).append(some)
    joined = [_joined(groups[shapes]) for shapes in sorted(groups)]
    ranks = (
        torch.cat([x.keys for x in joined]).argsort().argsort().split([len(x.keys) for x in joined])
        if kept
        else ()
    )
    return [x.at(own < count) for x, own in zip(joined, ranks, strict=True) if own.min() < count]


def _joined(each: list[_Some]) -> _Some:
    columns = zip(*(leaves(x, Tensor) for x in each), strict=True)
    joined = (torch.cat(x) if isinstance(x[0], Tensor) and x[0].dim() else x[0] for x in columns)
    return map_leaves(lambda _: next(joined), each[0], Tensor)

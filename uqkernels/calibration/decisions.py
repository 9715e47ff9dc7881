"""The held-out decisions on which the parameters are searched, in a small form and a bounded number."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from uqkernels._core.data import Data
from uqkernels._core.precision import widened
from uqkernels.calibration import tails
from uqkernels.covariances import Blocks, Covariance, Independent
from uqkernels.estimators.base import Family
from uqkernels.likelihoods import Likelihood
from uqkernels.prediction.estimate import Estimate, deviations

# The elements that all ranks keep together, and the fewest that one decision counts for. With more decisions
# than that allows, a random share serves: at least 5,000, for a few parameters.
_BUDGET, _LEAST_SIZE = 1 << 26, 1 << 10


class Decisions(NamedTuple):
    """R decisions of K outputs each, under G priors.

    Attributes:
        mean: [R, K].
        noise: variances [R, G, K], covariances [R, G, K, K], or sampled deviations [R, G, S, K].
        tail: as in `tails.Cut`, or empty.
        column: which output of the last dimension each is, as that decides a regression's noise.
        example, number: tell the examples, and the decisions, of all batches and ranks apart.
        lot: uniform random numbers, of which the lowest are kept.
    """

    mean: Tensor
    noise: Tensor
    targets: Tensor
    tail: Tensor
    column: Tensor
    example: Tensor
    number: Tensor
    lot: Tensor

    def take(self, which: Tensor) -> "Decisions":
        return Decisions(*(x[which] for x in self))


class Targets(NamedTuple):
    """The targets of a batch, with an `example` and a `number` for each. All have one shape."""

    values: Tensor
    example: Tensor
    number: Tensor


class Selection:
    """Some rows of a batch's last dimension, and the outputs chosen in each. It is a `Sink` too."""

    needs_mean = True

    def __init__(
        self, mean: Tensor, batch: Targets, likelihood: Likelihood, rows: Tensor, lots: Tensor
    ) -> None:
        self._matrix = mean.reshape(-1, mean.shape[-1] if mean.dim() > 1 else 1)
        self._tail: Tensor | None
        self._likelihood, self._draws, self.rows, self._lots = likelihood, list[Tensor](), rows, lots
        self._batch = Targets(*(x.reshape(len(self._matrix), -1)[rows] for x in batch))
        if likelihood.couples_outputs and mean.shape[-1] > tails.TOP + tails.BINS:
            self._chosen, self._mean, targets, self._tail = tails.cut(
                self._matrix, rows, self._batch.values[:, 0]
            )
            self._batch = self._batch._replace(values=targets[:, None])
        else:
            self._chosen = torch.arange(self._matrix.shape[1], device=mean.device).expand(len(rows), -1)
            self._mean, self._tail = widened(self._matrix[rows]), None

    def afresh(self) -> "Selection":
        self._draws = []
        return self

    def add(self, deviations: Tensor) -> None:
        self._draws.append(self._of(deviations))

    def _noise(self, family: Family) -> tuple[Tensor, bool]:
        likelihood = self._likelihood
        if family.covariances is not None:
            return torch.stack(
                [self._split(x) for x in family.covariances(self.rows, self._chosen)], 1
            ), False
        estimate: Estimate = family.only()
        factors = estimate.factors
        if self._draws or (estimate.samples is not None and factors is None):
            samples: Any = estimate.samples
            draws = (
                torch.cat(self._draws) if self._draws else deviations(widened(self._of(samples)), self._mean)
            )
            return likelihood.decisions(draws).flatten(1, -2).transpose(0, 1)[:, None], True
        if not likelihood.couples_outputs and factors is not None and factors.table.dim() == 3:
            return factors.table.view(len(self._matrix), -1, 2, 2)[self.rows].flatten(0, 1)[:, None], False
        covariance = factors if likelihood.couples_outputs and factors is not None else estimate.within_rows()
        chosen = self._chosen
        if estimate.indices is None:
            return self._split(covariance.select(self.rows, chosen))[:, None], False
        is_known, places = (chosen[..., None] == estimate.indices.flatten(0, -2)[self.rows, None]).max(-1)
        blocks = covariance.select(self.rows, places).table * (is_known[:, :, None] & is_known[:, None])
        return self._split(Blocks(blocks))[:, None], False

    def decisions(self, family: Family | None) -> tuple[Decisions, bool]:
        """With the noise of a family, if any, and whether that is sampled."""
        targets, example, number = self._batch
        mean = self._likelihood.decisions(self._mean).flatten(0, -2)
        noise, is_sampled = (mean[:, None, :0], False) if family is None else self._noise(family)
        column = torch.arange(targets.shape[1], device=mean.device).expand_as(targets)
        tail = mean[:, :0] if self._tail is None else self._tail
        lot = self._lots[:, None].expand_as(targets)
        whole = Decisions(
            mean,
            noise.to(mean),
            targets.flatten(),
            tail,
            *(x.flatten() for x in (column, example, number, lot)),
        )
        return Decisions(*(x.detach().cpu() for x in whole)).take(
            self._likelihood.counted(targets).flatten().cpu()
        ), is_sampled

    def _of(self, draws: Tensor) -> Tensor:
        return draws.reshape(len(draws), *self._matrix.shape)[:, self.rows[:, None], self._chosen]

    def _split(self, covariance: Covariance) -> Tensor:
        """A row's table as those of its decisions."""
        places = self._likelihood.decisions(
            torch.arange(self._chosen.shape[1], device=self.rows.device)[None]
        )
        places = places.flatten(0, -2)
        if isinstance(covariance, Independent) or places.shape[1] == 1:
            return covariance.variances()[:, places].flatten(0, 1)
        return covariance.table[:, places[:, :, None], places[:, None]].flatten(0, 1)


class Sample:
    """Gathers `Decisions` batch by batch. Those of one shape and one kind of noise make a group."""

    def __init__(self, likelihood: Likelihood, data: Data, priors: int) -> None:
        self._likelihood, self._data, self._priors = likelihood, data, priors
        self._groups: dict[tuple, list[Decisions]] = {}
        self._lots, self._share, self._size = torch.Generator().manual_seed(data.rank), 1.0, 0
        self.columns: set[int] = set()

    def select(self, mean: Tensor, batch: Targets) -> Selection:
        counted = self._likelihood.counted(batch.values).reshape(
            mean.shape[: max(mean.dim() - 1, 1)].numel(), -1
        )
        rows, size = counted.any(1).nonzero()[:, 0], counted.shape[1] * _LEAST_SIZE
        self.columns.add(counted.shape[1])
        if self._likelihood.couples_outputs:
            size = max(size, self._priors * min(mean.shape[-1], tails.TOP + tails.BINS) ** 2)
        lots = torch.rand(len(rows), generator=self._lots, dtype=torch.float64, device="cpu")
        # A wide row is never too large to be kept a few dozen times.
        size = min(size, _BUDGET >> 6)
        while self._size + size * int((lots < self._share).sum()) > _BUDGET / self._data.ranks:
            self._share, self._size = self._share * 0.8, int(self._size * 0.8)
            for pieces in self._groups.values():
                pieces[:] = [x.take(x.lot < self._share) for x in pieces]
        is_kept = lots < self._share
        self._size += size * int(is_kept.sum())
        return Selection(mean, batch, self._likelihood, rows[is_kept], lots[is_kept])

    def add(self, decisions: Decisions, is_sampled: bool) -> None:
        key = is_sampled, *(tuple(x.shape[1:]) for x in decisions)
        self._groups.setdefault(key, []).append(decisions)

    def groups(self) -> Iterator[tuple[Decisions, bool]]:
        """Those of all ranks, each with whether its noise is sampled. All ranks must call this."""
        everyone = self._data.gathered(self._groups)
        for key in sorted({key for groups in everyone for key in groups}):
            pieces = [x for groups in everyone for x in groups.get(key, ())]
            if len((whole := Decisions(*map(torch.cat, zip(*pieces, strict=True)))).mean):
                yield whole, key[0]

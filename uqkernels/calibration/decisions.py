"""The held-out decisions on which the parameters are searched, in a small form and a bounded number."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from uqkernels._core.data import Data
from uqkernels._core.precision import widened
from uqkernels.calibration import tails
from uqkernels.estimators.base import EstimatesByPrior
from uqkernels.prediction.covariances import Blocks, Covariance, Independent
from uqkernels.prediction.estimate import Estimate, deviations
from uqkernels.prediction.likelihoods import Likelihood

# The elements that all ranks keep together, and the fewest that one decision counts for. Of more decisions, a
# random share is kept. That is at least 5,000, which is plenty for a few unknowns.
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
    """Some rows of a batch's output, with the outputs that the search reads in each.

    It is also a `Sink`, which keeps only the draws of those outputs.

    Attributes:
        targets: those of the whole batch.
        rows: indices into the output, seen as a matrix with its last dimension for the columns.
    """

    needs_mean = True

    def __init__(
        self, mean: Tensor, targets: Targets, likelihood: Likelihood, rows: Tensor, lots: Tensor
    ) -> None:
        self.targets, self.rows = targets, rows
        self._likelihood, self._lots = likelihood, lots
        self._draws: list[Tensor] = []
        self._matrix = mean.reshape(-1, mean.shape[-1] if mean.dim() > 1 else 1)
        self._own = Targets(*(x.reshape(len(self._matrix), -1)[rows] for x in targets))
        self._tail: Tensor | None = None
        if likelihood.couples_outputs and mean.shape[-1] > tails.TOP + tails.BINS:
            cut = tails.cut(self._matrix, rows, self._own.values[:, 0])
            self._chosen, self._mean, self._tail = cut.chosen, cut.logits, cut.tail
            self._own = self._own._replace(values=cut.targets[:, None])
        else:
            self._chosen = torch.arange(self._matrix.shape[1], device=mean.device).expand(len(rows), -1)
            self._mean = widened(self._matrix[rows])

    def without_draws(self) -> "Selection":
        self._draws = []
        return self

    def add(self, deviations: Tensor) -> None:
        self._draws.append(self._selected(deviations))

    def decisions(self, estimates: EstimatesByPrior | None) -> tuple[Decisions, bool]:
        """Those that have a target, with the noise of the `estimates`, and whether that noise is sampled."""
        targets, example, number = self._own
        mean = self._likelihood.decisions(self._mean).flatten(0, -2)
        noise, is_sampled = (mean[:, None, :0], False) if estimates is None else self._noise(estimates)
        found = Decisions(
            mean=mean,
            noise=noise.to(mean),
            targets=targets.flatten(),
            tail=mean[:, :0] if self._tail is None else self._tail,
            column=torch.arange(targets.shape[1], device=mean.device).repeat(len(targets)),
            example=example.flatten(),
            number=number.flatten(),
            lot=self._lots.repeat_interleave(targets.shape[1]),
        )
        has_target = self._likelihood.counted(targets).flatten().cpu()
        return Decisions(*(x.detach().cpu()[has_target] for x in found)), is_sampled

    def _noise(self, estimates: EstimatesByPrior) -> tuple[Tensor, bool]:
        """`Decisions.noise`, and whether it is sampled."""
        if estimates.covariances is not None:
            each = estimates.covariances(self.rows, self._chosen)
            return torch.stack([self._by_decision(x) for x in each], 1), False
        estimate = estimates.only()
        if self._draws:
            draws = torch.cat(self._draws)
        elif estimate.samples is not None and estimate.factors is None:
            draws = deviations(widened(self._selected(estimate.samples)), self._mean)
        else:
            return self._covariance(estimate)[:, None], False
        return self._likelihood.decisions(draws).flatten(1, -2).transpose(0, 1)[:, None], True

    def _covariance(self, estimate: Estimate) -> Tensor:
        """The variances or the covariance matrix of each decision."""
        factors, is_softmax = estimate.factors, self._likelihood.couples_outputs
        if not is_softmax and isinstance(factors, Blocks):  # Each is of a mean and its log-variance.
            return factors.table.view(len(self._matrix), -1, 2, 2)[self.rows].flatten(0, 1)
        covariance = factors if is_softmax and factors is not None else estimate.within_rows()
        if estimate.indices is None:
            return self._by_decision(covariance.select(self.rows, self._chosen))
        # Outside `top_k`, an output has no noise.
        top = estimate.indices.flatten(0, -2)[self.rows]
        is_known, places = (self._chosen[..., None] == top[:, None]).max(-1)
        blocks = covariance.select(self.rows, places).table * (is_known[:, :, None] & is_known[:, None])
        return self._by_decision(Blocks(blocks))

    def _selected(self, draws: Tensor) -> Tensor:
        return draws.reshape(len(draws), *self._matrix.shape)[:, self.rows[:, None], self._chosen]

    def _by_decision(self, covariance: Covariance) -> Tensor:
        """Splits each row's covariance into those of the decisions in that row."""
        outputs = torch.arange(self._chosen.shape[1], device=self.rows.device)
        places = self._likelihood.decisions(outputs[None]).flatten(0, -2)
        if isinstance(covariance, Independent) or places.shape[1] == 1:
            return covariance.variances()[:, places].flatten(0, 1)
        return covariance.table[:, places[:, :, None], places[:, None]].flatten(0, 1)


class DecisionSample:
    """Gathers `Decisions` batch by batch. Those of one shape and one kind of noise make a group.

    Each row draws a random lot, and is kept while that is below a share. The share falls as the budget fills.

    Attributes:
        columns: the numbers of decisions that a row has had.
    """

    def __init__(self, likelihood: Likelihood, data: Data, priors: int) -> None:
        self._likelihood, self._data, self._priors = likelihood, data, priors
        self._groups: dict[tuple, list[Decisions]] = {}
        self._generator = torch.Generator().manual_seed(data.rank)
        self._share = 1.0
        self._size = 0
        self.columns: set[int] = set()

    def select(self, mean: Tensor, targets: Targets) -> Selection:
        """Makes room for some rows of a batch, which `add` then takes."""
        row_count = mean.shape[: max(mean.dim() - 1, 1)].numel()
        counted = self._likelihood.counted(targets.values).reshape(row_count, -1)
        rows = counted.any(1).nonzero()[:, 0]
        self.columns.add(counted.shape[1])
        row_size = counted.shape[1] * _LEAST_SIZE
        if self._likelihood.couples_outputs:
            row_size = max(row_size, self._priors * min(mean.shape[-1], tails.TOP + tails.BINS) ** 2)
        row_size = min(row_size, _BUDGET // 64)  # However wide they are, a few dozen rows are kept.

        lots = torch.rand(len(rows), generator=self._generator, dtype=torch.float64, device="cpu")
        while self._size + row_size * int((lots < self._share).sum()) > _BUDGET / self._data.ranks:
            self._share *= 0.8
            self._size = int(self._size * 0.8)
            for pieces in self._groups.values():
                pieces[:] = [x.take(x.lot < self._share) for x in pieces]
        is_kept = lots < self._share
        self._size += row_size * int(is_kept.sum())
        return Selection(mean, targets, self._likelihood, rows[is_kept], lots[is_kept])

    def add(self, selection: Selection, estimates: EstimatesByPrior | None) -> None:
        """Without `estimates`, the decisions have no noise."""
        if len(selection.rows):
            decisions, is_sampled = selection.decisions(estimates)
            key = is_sampled, *(tuple(x.shape[1:]) for x in decisions)
            self._groups.setdefault(key, []).append(decisions)

    def groups(self) -> Iterator[tuple[Decisions, bool]]:
        """Those of all ranks, each with whether its noise is sampled. All ranks must call this."""
        everyone = self._data.gathered(self._groups)
        for key in sorted({key for groups in everyone for key in groups}):
            pieces = [x for groups in everyone for x in groups.get(key, ())]
            whole = Decisions(*map(torch.cat, zip(*pieces, strict=True)))
            if len(whole.mean):
                yield whole, key[0]

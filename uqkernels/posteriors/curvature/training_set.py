"""The training data, linearized batch by batch. They must be the same examples on every pass."""

import math
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from uqkernels._core.arguments import tensors_of
from uqkernels._core.data import Batch, Data
from uqkernels._core.memory import parts
from uqkernels._core.precision import widened
from uqkernels._core.torch_internals import leaves
from uqkernels.posteriors.curvature.batches import LinearBatch
from uqkernels.posteriors.curvature.linear_model import LinearModel
from uqkernels.posteriors.curvature.noise import SquaredErrors, without_zeros
from uqkernels.posteriors.curvature.sample import as_rows
from uqkernels.posteriors.features import FeatureStatistics

# The outputs' weights in H are estimated from the first batches, until those hold this many elements.
_LOOK_AHEAD = 1 << 24


class Totals(NamedTuple):
    """Counts over one pass of all ranks."""

    batches: float = 0.0
    examples: float = 0.0
    decisions: float = 0.0  # Those that have a target.
    missing: float = 0.0  # Those that have none.
    checksum: float = 0.0  # Of the targets, in any order.


class TrainingLoss(NamedTuple):
    """The NLL at s = 1, a regression's weighted squared errors, and the number of decisions in both."""

    nll: float
    squares: float
    decisions: int


class TrainingSet:
    """This rank's share of the data. All ranks must make the same calls.

    Attributes:
        errors: sums the squared errors on the first pass, if the noise is to be chosen.
        observers: are called with each batch of the first pass.
        caches: whether the next pass is kept in memory, to serve all later ones.
        totals: those of the last pass.
        features: the statistics of the last layer's features, from the first pass.
        first_batch: the batch on which the fit was planned, until a pass has used it.
        unfinished_pass: the batches after that one, if the next pass is to go on with them.
    """

    def __init__(self, model: LinearModel, data: Data, errors: SquaredErrors | None) -> None:
        self.model, self.data, self.errors = model, data, errors
        self.observers: list[Callable[[LinearBatch], None]] = [errors.add] if errors else []
        self.caches = False
        self.totals = Totals()
        self.features: FeatureStatistics | None = None
        self.first_batch: LinearBatch | None = None
        self.unfinished_pass: Iterator[Batch] | None = None
        self._cache: list[LinearBatch] | None = None
        self._loss: TrainingLoss | None = None

    def read(self, description: str | None) -> Iterator[Batch]:
        """One pass over the loader, without running the model."""
        return (batch for batch in self.data.batches(description) if batch.targets.numel())

    def batches(self, description: str | None = None, may_differ: bool = False) -> Iterator[LinearBatch]:
        """One pass, with a progress bar if it has a `description`.

        A pass whose results replace those of the one before `may_differ` from it in its examples.
        """
        if self._cache is not None:
            yield from self._cache
            return
        is_first_pass = self._loss is None
        batches = self._linearized(description)
        if is_first_pass and self.errors:
            batches = self._weighted_by_errors(batches)
        counts = torch.zeros(len(self.totals), dtype=torch.float64, device=self.model.device)
        losses = counts.new_zeros(2)
        cache = []
        for batch in batches:
            counts += self._counts(batch).to(counts)
            if is_first_pass:
                losses += self._losses(batch).to(losses)
                for observer in self.observers:
                    observer(batch)
                self._add_features(batch)
            if self.caches:
                cache.append(replace(batch, source=Batch((), {}, None)))
            yield batch
        self._cache = cache if self.caches else None

        *sums, nll, squares = self.data.total(torch.cat([counts, losses])).tolist()
        before, self.totals = self.totals, Totals(*sums)
        if is_first_pass:
            self._loss = TrainingLoss(nll, squares, int(self.totals.decisions))
            feature_sums, self.model.feature_sums = self.model.feature_sums, None
            self.features = feature_sums.statistics(self.data) if feature_sums else None
        elif not may_differ and not math.isclose(self.totals.checksum, before.checksum, rel_tol=1e-12):
            raise ValueError(
                "this fit reads the loader more than once, and got other examples than before. It may "
                "shuffle, but not resample. Pass list(loader) to fix one pass."
            )
        if not self.totals.decisions:
            raise ValueError(
                "loader has no target, so nothing to fit: it is empty, or every label is -100 or NaN"
            )

    @property
    def loss(self) -> TrainingLoss:
        """Takes a pass, if there has been none."""
        if self._loss is None:
            for _ in self.batches():
                pass
        assert self._loss is not None
        if not math.isfinite(self._loss.nll):
            raise ValueError("the model's output, or its loss, is not finite on some of the data")
        return self._loss

    def _linearized(self, description: str | None) -> Iterator[LinearBatch]:
        """Runs the model on each batch but the one on which it has run already."""
        if self.unfinished_pass is None:
            batches, start = self.read(description), 0
        else:
            batches, start = self.unfinished_pass, 1
            assert self.first_batch is not None
            yield self.first_batch
            self.first_batch = self.unfinished_pass = None
        for number, batch in enumerate(batches, start):
            if self.first_batch is not None and _is_same_batch(batch, self.first_batch.source):
                yield self.first_batch
            else:
                yield self.model.linearize(batch, self.data.rank + self.data.ranks * number)
            self.first_batch = None

    def _weighted_by_errors(self, batches: Iterator[LinearBatch]) -> Iterator[LinearBatch]:
        """The first pass of a regression, in which each output's noise is in proportion to its errors."""
        errors = SquaredErrors()
        held = deque[LinearBatch | tuple[Batch, int]]()
        if self.data.ranks == 1:
            held = _look_ahead(batches, errors)
        else:  # Ranks can share their errors only between passes, so they take a pass for that.
            for source in self.read(None):
                if not errors.is_noise_shared:
                    errors.add(self.model.linearize(source, 0))
        ratios = errors.ratios(self.data.gathered)
        if ratios is not None:
            self.model.noise_ratios = without_zeros(ratios).to(self.model.device)

        def weighted(batch: LinearBatch | tuple[Batch, int]) -> LinearBatch:
            if not isinstance(batch, LinearBatch):
                batch = self.model.linearize(*batch)
            return replace(batch, noise=self.model.noise(batch.jacobian.mean))

        while held:
            yield weighted(held.popleft())
        yield from map(weighted, batches)

    def _add_features(self, batch: LinearBatch) -> None:
        if batch.tap and self.model.feature_sums:
            likelihood = self.model.likelihood
            is_counted = likelihood.counted(likelihood.hard(batch.targets))
            self.model.feature_sums.add(batch.tap.take(), is_counted, batch.source)

    def _counts(self, batch: LinearBatch) -> Tensor:
        """The batch's share of the `Totals`."""
        targets = self.model.likelihood.hard(batch.targets)
        is_counted = self.model.likelihood.counted(targets)
        checksum = (targets.double().cos() + 2).where(is_counted, 0).sum()
        one = torch.ones_like(checksum)
        return torch.stack([one, one * len(targets), is_counted.sum(), (~is_counted).sum(), checksum])

    def _losses(self, batch: LinearBatch) -> Tensor:
        """The batch's NLL, and its weighted squared errors."""
        output, likelihood = batch.jacobian.mean, self.model.likelihood
        if likelihood.has_noise:
            nll = likelihood.nll(output.double(), batch.targets, batch.noise).sum()
            squares = batch.root.apply(batch.errors()).square().sum()
        else:
            rows, targets = as_rows(output, batch.targets)
            losses = [likelihood.nll(widened(rows[part]), targets[part]) for part in parts(*rows.shape)]
            nll = torch.cat(losses).double().sum()
            squares = torch.zeros_like(nll)
        # An infinite logit may leave the loss finite.
        nll = nll.where(output.max() < math.inf, math.nan)
        return torch.stack([nll, squares])


def _look_ahead(
    batches: Iterator[LinearBatch], errors: SquaredErrors
) -> deque[LinearBatch | tuple[Batch, int]]:
    """Adds the first batches to `errors`, and holds them: whole, or as the arguments of `linearize`."""
    held = deque[LinearBatch | tuple[Batch, int]]()
    elements = 0.0
    for batch in batches:
        errors.add(batch)
        # Recorded passes are too large to hold, so all but the last will be run again.
        if held and isinstance(held[-1], LinearBatch) and math.isinf(held[-1].held_elements):
            held[-1] = held[-1].source, held[-1].number
        held.append(batch)
        elements += sum(x.numel() for x in tensors_of(batch.source))
        elements += 0 if math.isinf(batch.held_elements) else batch.held_elements
        if errors.is_noise_shared or elements > _LOOK_AHEAD:
            break
    return held


def _is_same_batch(a: Batch, b: Batch) -> bool:
    first, second = leaves(tuple(a), Tensor), leaves(tuple(b), Tensor)
    return len(first) == len(second) and all(map(_is_equal, first, second))


def _is_equal(x: object, y: object) -> bool:
    """Missing targets count as equal. Sparse tensors never do, which only costs a pass over one batch."""
    if not (isinstance(x, Tensor) and isinstance(y, Tensor)):
        return x is y
    if x.shape != y.shape or x.dtype != y.dtype or not x.layout == y.layout == torch.strided:
        return False
    return bool(((x == y) | (x.isnan() & y.isnan())).all())

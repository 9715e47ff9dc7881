"""Passes of a linear model over its training data, which must be the same on each."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from uqkernels._core.data import Batch, Data
from uqkernels._core.locks import cached_property
from uqkernels._core.torch_internals import leaves
from uqkernels.curvature.linear_model import LinearBatch, LinearModel


class TrainingLoss(NamedTuple):
    """The NLL at s = 1. For regression, also the squared errors in it, and their number."""

    nll: float
    squares: float
    targets: int


class Passes:
    """All ranks must make the same calls.

    Attributes:
        begun: the rest of a pass whose first batch was looked at. The next pass goes on with it.
        first: that batch, until a pass has used it.
        count: how many batches all ranks have together, once a pass has ended.
        keeps: whether the next pass is kept for all later ones.
    """

    def __init__(self, model: LinearModel, data: Data) -> None:
        self.model, self.data, self.count, self.keeps = model, data, 0.0, False
        self.begun: Iterator[Batch] | None = None
        self.first: LinearBatch | None = None
        self._kept: list[LinearBatch] | None = None
        self._sums: list[float] = []

    def read(self, description: str | None) -> Iterator[Batch]:
        return (batch for batch in self.data.batches(description) if batch.targets.numel())

    def __call__(self, description: str | None = None) -> Iterator[LinearBatch]:
        """One pass over this rank's batches."""
        if self._kept is not None:
            yield from self._kept
            return
        kept, sums = [], torch.zeros(5, dtype=torch.float64, device=self.model.device)
        for batch in self._linearized(description):
            is_counted = self.model.likelihood.counted(batch.targets)
            marks = (batch.targets.double().cos() + 2).where(is_counted, 0).sum()
            sums[:3] += torch.stack([torch.ones_like(marks), is_counted.sum(), marks]).to(sums)
            if not self._sums:
                sums[3:] += self._score(batch).to(sums)
            if self.keeps:
                kept.append(batch._replace(source=Batch((), {}, None)))
            yield batch
        self._kept = kept if self.keeps else None
        self.count, decisions, checksum, *_ = totals = self.data.total(sums).tolist()
        self._sums = self._sums or totals
        if not math.isclose(checksum, self._sums[2], rel_tol=1e-12):
            raise ValueError(
                "this fit reads the loader more than once, and got other examples than before. It may "
                "shuffle, but not resample. Pass list(loader) to fix one pass."
            )
        if not decisions:
            raise ValueError("loader has no target, so nothing to fit: it is empty, or every label is -100")

    @cached_property
    def loss(self) -> TrainingLoss:
        for _ in () if self._sums else self():
            pass
        _, decisions, _, nll, squares = self._sums
        if not math.isfinite(nll):
            raise ValueError("the model's output, or its loss, is not finite on some of the data")
        return TrainingLoss(nll, squares, int(decisions) * self.model.likelihood.has_noise)

    def _linearized(self, description: str | None) -> Iterator[LinearBatch]:
        rest, self.begun = self.begun, None
        if rest is not None:
            assert self.first is not None
            yield self.first
            self.first = None
        for number, batch in enumerate(rest or self.read(description), rest is not None):
            if self.first is not None and _same(batch, self.first.source):
                yield self.first
            else:
                yield self.model.at(batch, self.data.rank + self.data.ranks * number)
            self.first = None

    def _score(self, batch: LinearBatch) -> Tensor:
        output, likelihood = batch.jacobian.mean.double(), self.model.likelihood
        # An infinite logit may leave the loss finite.
        nll = likelihood.nll(output, batch.targets, self.model.noise).sum()
        nll = nll.where((output < math.inf).all(), math.nan)
        errors = batch.root.apply(batch.targets - output) if likelihood.has_noise else torch.zeros_like(nll)
        return torch.stack([nll, errors.square().sum()])


def _same(a: Batch, b: Batch) -> bool:
    first, second = (leaves(tuple(x), Tensor) for x in (a, b))
    return len(first) == len(second) and all(
        torch.equal(x, y) if isinstance(x, Tensor) and isinstance(y, Tensor) else x is y
        for x, y in zip(first, second, strict=True)
    )

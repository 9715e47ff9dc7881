"""Passes of a linear model over its training data, which must be the same on each."""

import itertools
import math
from collections import deque
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from uqkernels._core.arguments import tensors_of
from uqkernels._core.data import Batch, Data
from uqkernels._core.locks import cached_property
from uqkernels._core.memory import parts
from uqkernels._core.torch_internals import leaves
from uqkernels.curvature.linear_model import LinearBatch, LinearModel
from uqkernels.curvature.noise import Errors, positive
from uqkernels.curvature.sample import as_rows
from uqkernels.jacobians.jacobian import Head

# The outputs' weights in H come from the first batches, as far as they hold this many elements.
_LOOK_AHEAD = 1 << 24


class TrainingLoss(NamedTuple):
    """The NLL at s = 1, and the number of decisions in it. For regression, also its squared errors."""

    nll: float
    squares: float
    decisions: int


class Passes:
    """All ranks must make the same calls.

    Attributes:
        begun: the rest of a pass whose first batch was looked at. The next pass goes on with it.
        first: that batch, until a pass has used it.
        count: how many batches all ranks have together, once a pass has ended.
        examples: how many examples those have.
        missing: how many of their decisions have no target.
        keeps: whether the next pass is kept for all later ones.
        observers: are shown each batch of the first pass.
        errors: are summed on that pass, if the noise is to be chosen.
    """

    def __init__(self, model: LinearModel, data: Data, errors: Errors | None) -> None:
        self.errors = errors
        self.observers: list[Callable[[LinearBatch], None]] = [errors.add] if errors else []
        self.model, self.data, self.count, self.keeps = model, data, 0.0, False
        self.examples = self.missing = 0.0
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
        kept, sums = [], torch.zeros(7, dtype=torch.float64, device=self.model.device)
        batches = self._linearized(description)
        for batch in self._weighted(batches) if self.errors and not self._sums else batches:
            targets = self.model.likelihood.hard(batch.targets)
            is_counted = self.model.likelihood.counted(targets)
            marks = (targets.double().cos() + 2).where(is_counted, 0).sum()
            one = torch.ones_like(marks)
            counts = [one, is_counted.sum(), marks, one * len(targets), (~is_counted).sum()]
            sums[:5] += torch.stack(counts).to(sums)
            if not self._sums:
                sums[5:] += self._score(batch).to(sums)
                for observer in self.observers:
                    observer(batch)
            if self.keeps:
                kept.append(batch._replace(source=Batch((), {}, None)))
            yield batch
        self._kept = kept if self.keeps else None
        totals = self.data.total(sums).tolist()
        self.count, decisions, checksum, self.examples, self.missing, *_ = totals
        self._sums = self._sums or totals
        if not math.isclose(checksum, self._sums[2], rel_tol=1e-12):
            raise ValueError(
                "this fit reads the loader more than once, and got other examples than before. It may "
                "shuffle, but not resample. Pass list(loader) to fix one pass."
            )
        if not decisions:
            raise ValueError(
                "loader has no target, so nothing to fit: it is empty, or every label is -100 or NaN"
            )

    @cached_property
    def loss(self) -> TrainingLoss:
        if not self._sums:
            for _ in self():
                pass
        _, decisions, *_, nll, squares = self._sums
        if not math.isfinite(nll):
            raise ValueError("the model's output, or its loss, is not finite on some of the data")
        return TrainingLoss(nll, squares, int(decisions))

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

    def _weighted(self, batches: Iterator[LinearBatch]) -> Iterator[LinearBatch]:
        """The first pass, with each output weighted by its errors, for which it looks ahead."""
        errors, held, room = Errors(), deque[LinearBatch | tuple[Batch, int]](), _LOOK_AHEAD
        # Ranks can share their errors only between passes.
        for raw in self.read(None) if self.data.ranks > 1 else ():
            if not errors.is_shared:
                errors.add(self.model.at(raw, 0))
        for batch in batches if self.data.ranks == 1 else ():
            errors.add(batch)
            # A recorded pass is too large to hold, and is run again.
            if held and isinstance(last := held[-1], LinearBatch) and not isinstance(last.jacobian, Head):
                held[-1] = last[-2:]
            held.append(batch)
            own = batch.source, getattr(batch.jacobian, "features", None)
            room -= sum(x.numel() for x in tensors_of(own))
            if errors.is_shared or room < 0:
                break
        if (ratios := errors.ratios(self.data.gathered)) is not None:
            self.model.ratios = positive(ratios).to(self.model.device)
        for x in itertools.chain((held.popleft() for _ in range(len(held))), batches):
            batch = x if isinstance(x, LinearBatch) else self.model.at(*x)
            yield batch._replace(root=self.model.root(batch.jacobian.mean, batch.targets))

    def _score(self, batch: LinearBatch) -> Tensor:
        output, likelihood = batch.jacobian.mean, self.model.likelihood
        if likelihood.has_noise:
            nll = likelihood.nll(output.double(), batch.targets, self.model.noise(output)).sum()
            errors = batch.root.apply(batch.errors())
        else:
            rows, targets = as_rows(output, batch.targets)
            nll = torch.stack(
                [likelihood.nll(rows[x].double(), targets[x]).sum() for x in parts(*rows.shape)]
            ).sum()
            errors = torch.zeros_like(nll)
        # An infinite logit may leave the loss finite.
        nll = nll.where(output.max() < math.inf, math.nan)
        return torch.stack([nll, errors.square().sum()])


def _same(a: Batch, b: Batch) -> bool:
    first, second = (leaves(tuple(x), Tensor) for x in (a, b))
    return len(first) == len(second) and all(map(_equal, first, second))


def _equal(x: object, y: object) -> bool:
    """Missing targets count as equal. Sparse tensors never do, which only costs a pass over one batch."""
    if not (isinstance(x, Tensor) and isinstance(y, Tensor)):
        return x is y
    if x.shape != y.shape or x.dtype != y.dtype or not x.layout == y.layout == torch.strided:
        return False
    return bool(((x == y) | (x.isnan() & y.isnan())).all())

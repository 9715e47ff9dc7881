"""One pass over the held-out data, which keeps what the search and the final scoring need of it."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn

from uqkernels._core.data import Batch, Data
from uqkernels._core.precision import in_float64
from uqkernels._core.torch_internals import leaves
from uqkernels.calibration.decisions import Sample, Selection, Targets
from uqkernels.calibration.search import PRIOR_FACTORS
from uqkernels.engines.moments.scales import Fitted, Scales
from uqkernels.estimators.auto import for_input_noise, for_output, most_general
from uqkernels.estimators.base import Family, Request
from uqkernels.likelihoods import likelihood_named
from uqkernels.pipeline import Pipeline
from uqkernels.prediction.estimate import Estimate

# So many elements of estimates are kept. Past that, inputs are kept if smaller, and run again.
_KEPT = 1 << 26


class Kept(NamedTuple):
    """A batch's estimates or its inputs, its targets, and which examples the layers' scales see."""

    source: Family | Batch
    targets: Targets
    is_seen: Tensor


class HeldOut:
    """Takes batches through an uncalibrated pipeline.

    Attributes:
        pipeline: has the method that serves every batch so far.
        is_mixed: whether "auto" has had to change its method, so that the pass must be made again.
        priors: the prior precisions to choose from, if the form knows its own.
        sample, plain: the decisions with their noise, and those of the model alone.
        totals: the number of decisions, and the sum of the plain model's NLL.
        bulk_sums: those of each batch's `Family`.
    """

    def __init__(self, pipeline: Pipeline, model: nn.Module, data: Data) -> None:
        self.pipeline, self._model, self._data = pipeline, model, data
        self._likelihood, precision = (
            likelihood_named(pipeline.likelihood),
            getattr(pipeline.posterior.form, "precision", None),
        )
        self.priors = [precision * x for x in PRIOR_FACTORS] if precision else []
        self.sample, self.plain = (
            Sample(self._likelihood, data, len(self.priors)),
            Sample(self._likelihood, data, 1),
        )
        self.totals = torch.zeros(2, dtype=torch.float64, device="cpu")
        self.bulk_sums: list[Tensor] = []
        self._kept: list[Kept] = []
        self._size = self._examples = self._decisions = 0
        self._requested, self.is_mixed = pipeline.estimator, False

    @property
    def batches(self) -> int:
        return len(self._kept)

    def offer(self, batch: Batch, scales: Scales | None) -> None:
        """`add`, after "auto" has seen the batch. Once the methods are mixed, it only goes on choosing."""
        request = self.pipeline.request(self._model, *batch.copied(None))
        wanted, request = for_output(self._requested, request)
        estimator = most_general([self.pipeline.estimator, wanted])
        self.is_mixed |= self.batches > 0 and estimator.name != self.pipeline.estimator.name
        self.pipeline = replace(self.pipeline, estimator=estimator)
        if not self.is_mixed:
            self._add(batch, request, scales, with_plain=True)

    def add(self, batch: Batch, scales: Scales | None = None, *, with_plain: bool = True) -> Kept:
        """With `Fitted` scales, the estimate that is returned has its graph."""
        request = self.pipeline.request(self._model, *batch.copied(None))
        return self._add(batch, request, scales, with_plain)

    def _add(self, batch: Batch, request: Request, scales: Scales | None, with_plain: bool) -> Kept:
        estimator = for_input_noise(self.pipeline.estimator, request)
        found: list[tuple[Targets, Selection]] = []

        def select(mean: Tensor) -> Selection:
            targets = (
                found[0][0]
                if found
                else self._numbered(self._likelihood.targets(mean, request.call.targets(batch.targets)))
            )
            found[:] = [
                (targets, found[0][1].afresh() if found else self.sample.select(mean.detach(), targets))
            ]
            return found[0][1]

        request = replace(request, layer_scales=scales, sink=request.sink and select)
        family = estimator.by_prior(request, self.priors)
        self.bulk_sums += [] if family.bulk_sums is None else [family.bulk_sums]
        is_summarized, mean = bool(found), family.mean.detach()
        selection, targets = found[0][1] if found else select(mean), found[0][0]
        if (
            estimator.top_k is not None
            and estimator.top_k < mean.shape[-1]
            and not self._likelihood.couples_outputs
        ):
            raise ValueError(
                f'top_k leaves outputs without a variance, which "{self._likelihood.name}" needs. '
                "Calibrate a Predictor without top_k."
            )
        with torch.no_grad():
            self.totals[0] += int(self._likelihood.counted(targets.values).sum())
            if len(selection.rows):
                self.sample.add(*selection.decisions(family))
            if with_plain and mean.numel():
                plain = estimator.plain(request, mean)
                self.totals[1] -= float(in_float64(self._likelihood.log_prob(plain, targets.values)).sum())
                if len((own := selection if plain is mean else self.plain.select(plain, targets)).rows):
                    self.plain.add(*own.decisions(None))
        examples = mean.shape[:1].numel()
        keys = (
            batch._replace(targets=None).keys(examples, 0) if isinstance(scales, Fitted) else [0] * examples
        )
        kept = Kept(
            family,
            targets,
            torch.tensor([key >> 8 & 1 for key in keys], dtype=torch.bool, device=mean.device),
        )
        inputs = sum(x.numel() for x in leaves(batch[:2], Tensor) if isinstance(x, Tensor))
        if is_summarized or (self._size + family.size > _KEPT and inputs < family.size):
            self._kept.append(kept._replace(source=batch))
        else:
            self._size += family.size
            self._kept.append(
                kept._replace(source=_detached(family) if isinstance(scales, Fitted) else family)
            )
        return kept

    def estimates(self, pipeline: Pipeline, place: int | None) -> Iterator[tuple[Estimate, Kept]]:
        """Those of the calibrated `pipeline`, whose prior has that place. Each is given up as it is read."""
        while self._kept:
            kept = self._kept.pop()
            if isinstance(kept.source, Batch):
                request = pipeline.request(self._model, *kept.source)
                request = replace(request, sink=request.sink and partial(request.sink, has_probs_var=False))
                used, request = pipeline.for_call(request)
                yield used.estimate(request), kept
            else:
                request = pipeline.request(self._model, (), {})
                yield pipeline.calibrated(kept.source.estimate(place or 0, request)), kept

    def _numbered(self, targets: Tensor) -> Targets:
        def numbers(first: int, count: int) -> Tensor:
            return (
                torch.arange(first, first + count, device=targets.device) * self._data.ranks + self._data.rank
            )

        examples = targets.shape[:1].numel()
        example = numbers(self._examples, examples).view(targets.shape[:1] + (1,) * (targets.dim() - 1))
        number = numbers(self._decisions, targets.numel()).view(targets.shape)
        self._examples, self._decisions = self._examples + examples, self._decisions + targets.numel()
        return Targets(targets, example.expand(targets.shape), number)


def _detached(family: Family) -> Family:
    return Family.of([Estimate._make(x.detach() if isinstance(x, Tensor) else x for x in family.only())])

"""One pass over the held-out data, which keeps what the search and the final scoring need of it."""

import hashlib
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn

from uqkernels._core.arguments import tensors_of
from uqkernels._core.data import Batch, Data
from uqkernels._core.precision import in_float64
from uqkernels.calibration.decisions import Sample, Selection, Targets
from uqkernels.calibration.examples import examples_of_rows
from uqkernels.calibration.search import PRIOR_FACTORS
from uqkernels.engines.moments.scales import Fitted, Scales
from uqkernels.estimators.auto import for_input_noise, for_output, most_general
from uqkernels.estimators.base import Family, Request
from uqkernels.estimators.monte_carlo import ordinary_pass
from uqkernels.likelihoods import likelihood_named
from uqkernels.pipeline import Pipeline
from uqkernels.prediction.estimate import Estimate

# So many elements of estimates are kept. Past that, inputs are kept if smaller, and run again.
_KEPT = 1 << 26
# For the draws from soft labels. It is no seed with which a user would have made the data.
_LABEL_SEED = 0x5EED1ABE


class Kept(NamedTuple):
    """A batch's estimates or its inputs, its targets, and which of those the layers' scales see."""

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
        self._label_draws = torch.Generator().manual_seed(_LABEL_SEED + data.rank)
        self._repeats = Counter[int]()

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
            targets = found[0][0] if found else self._targets(batch, request, mean)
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
        is_seen = torch.zeros_like(targets.values, dtype=torch.bool)
        kept = Kept(family, targets, self._half(batch, targets) if isinstance(scales, Fitted) else is_seen)
        inputs = sum(x.numel() for x in tensors_of(batch[:2]))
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

    def _targets(self, batch: Batch, request: Request, mean: Tensor) -> Targets:
        """The batch's targets, numbered across all batches and ranks. A soft label gives one draw."""
        values = self._likelihood.targets(mean, request.call.targets(batch.targets))
        values = self._likelihood.hard(values, self._label_draws)

        example = examples_of_rows(batch, values.shape[:1].numel(), self._output).to(values.device)
        example = self._examples + example.view(values.shape[:1] + (1,) * (values.dim() - 1))
        number = self._decisions + torch.arange(values.numel(), device=values.device).view(values.shape)
        self._examples += len(example.flatten())
        self._decisions += values.numel()
        ranks, rank = self._data.ranks, self._data.rank
        return Targets(values, example.expand(values.shape) * ranks + rank, number * ranks + rank)

    def _output(self, batch: Batch) -> Tensor:
        """The model's ordinary output. Of an ensemble, the first member's shows the layout."""
        call = self.pipeline.request(self._model, *batch.copied(None)).call
        model = call.model[0] if type(call.model) is nn.ModuleList else call.model
        with ordinary_pass(call.with_model(model)) as run:
            return run().detach()

    def _half(self, batch: Batch, targets: Targets) -> Tensor:
        """Marks the decisions of a random half of the examples, which does not depend on their order.

        Each example is hashed with the number of its earlier copies. Otherwise equal examples would all
        fall in one half, and the other half would be no sample of the data.
        """
        examples, places = targets.example.unique(return_inverse=True)
        is_by_example = targets.values.shape[:1] == examples.shape
        is_seen = []
        for key in batch._replace(targets=targets.values if is_by_example else None).keys(len(examples), 0):
            self._repeats[key] += 1
            is_seen.append(hashlib.sha256(b"%d %d" % (key, self._repeats[key])).digest()[0] < 128)
        return torch.tensor(is_seen, dtype=torch.bool, device=places.device)[places]


def _detached(family: Family) -> Family:
    return Family.of([Estimate._make(x.detach() if isinstance(x, Tensor) else x for x in family.only())])

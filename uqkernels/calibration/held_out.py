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
from uqkernels.calibration.decisions import DecisionSample, Selection, Targets
from uqkernels.calibration.examples import examples_of_rows
from uqkernels.calibration.search import PRIOR_FACTORS
from uqkernels.engines.moments.scales import Fitted, Scales
from uqkernels.estimators.auto import for_input_noise, for_output, most_general
from uqkernels.estimators.base import EstimatesByPrior, Request
from uqkernels.estimators.monte_carlo import ordinary_pass
from uqkernels.estimators.pipeline import Pipeline
from uqkernels.posteriors.features import FeatureSums
from uqkernels.prediction.estimate import Estimate
from uqkernels.prediction.likelihoods import likelihood_named
from uqkernels.structure.features import Features, FeatureTap

# The most elements of estimates that are held. Beyond that a batch is run again, if its inputs are smaller.
_MOST_HELD = 1 << 26
# For the draws from soft labels. A common seed, such as 0, could be the one that made the user's data.
_LABEL_SEED = 0x5EED1ABE


class HeldBatch(NamedTuple):
    """A batch's estimates or its inputs, its targets, and which of those the layers' scales are fitted to.

    Attributes:
        has_novelty: the decisions that set the threshold of `unfamiliar`.
        features: their distance, or until there are statistics to measure it from, the features themselves.
    """

    source: EstimatesByPrior | Batch
    targets: Targets
    is_seen: Tensor
    has_novelty: Tensor
    features: Features | Tensor | None = None


class HeldOut:
    """Takes batches through an uncalibrated pipeline.

    Attributes:
        pipeline: has the method that serves every batch so far.
        is_mixed: whether "auto" has had to change its method, so that the pass must be made again.
        priors: the prior precisions to choose from, if the form knows its own.
        sample, plain: the decisions with their noise, and those of the model alone.
        totals: the number of decisions, and the sum of the plain model's NLL.
        feature_sums: over half of the examples, if the posterior has no statistics of its features.
    """

    def __init__(self, pipeline: Pipeline, model: nn.Module, data: Data) -> None:
        self.pipeline, self._model, self._data = pipeline, model, data
        self._likelihood = likelihood_named(pipeline.likelihood)
        self._requested = pipeline.estimator
        self.is_mixed = False
        precision = getattr(pipeline.posterior.form, "precision", None)
        self.priors = [precision * x for x in PRIOR_FACTORS] if precision else []
        self.sample = DecisionSample(self._likelihood, data, len(self.priors))
        self.plain = DecisionSample(self._likelihood, data, 1)
        self.totals = torch.zeros(2, dtype=torch.float64, device="cpu")
        lacks_features = pipeline.features is None and bool(pipeline.posterior.form.subspace.shapes)
        self.feature_sums = FeatureSums(model) if lacks_features else None
        self._state_sums: list[Tensor] = []
        self._held: list[HeldBatch] = []
        self._size = self._examples = self._decisions = 0
        self._label_draws = torch.Generator().manual_seed(_LABEL_SEED + data.rank)
        self._repeats = Counter[int]()

    @property
    def batches(self) -> int:
        return len(self._held)

    def choose_and_add(self, batch: Batch, scales: Scales | None) -> None:
        """Lets "auto" choose a method for the batch, and adds it unless the methods are mixed by then."""
        wanted, request = for_output(self._requested, self._request(batch))
        estimator = most_general([self.pipeline.estimator, wanted])
        self.is_mixed |= self.batches > 0 and estimator.name != self.pipeline.estimator.name
        self.pipeline = replace(self.pipeline, estimator=estimator)
        if not self.is_mixed:
            self._add(batch, request, scales, with_plain=True)

    def add(self, batch: Batch, scales: Scales | None = None, *, with_plain: bool = True) -> HeldBatch:
        """With `Fitted` scales, the estimate that is returned is differentiable in them."""
        return self._add(batch, self._request(batch), scales, with_plain)

    def fitted_state(self, prior: int) -> Tensor | None:
        """The method's own state under the prior with that index, if it has one. All ranks must call this."""
        sums = [x[prior % len(x)] for each in self._data.gathered(self._state_sums) for x in each]
        return self.pipeline.estimator.fit_state(torch.stack(sums).sum(0)) if sums else None

    def estimates(self, pipeline: Pipeline, prior: int) -> Iterator[tuple[Estimate, HeldBatch]]:
        """Those of the calibrated `pipeline`, whose prior has that index. Each is freed once it is read."""
        while self._held:
            held = self._held.pop()
            if isinstance(held.source, Batch):
                request = pipeline.with_distance(pipeline.request(self._model, *held.source))
                if request.sink:
                    request = replace(request, sink=partial(request.sink, has_probs_var=False))
                used, request = pipeline.for_call(request)
                yield used.estimate(request), held
            else:
                request = pipeline.request(self._model, (), {})
                estimate = pipeline.calibrated(held.source.estimate(prior, request))
                if isinstance(held.features, Features):
                    distance = pipeline.features.distance(held.features) if pipeline.features else None
                else:
                    distance = held.features
                yield estimate._replace(distance=distance), held

    def _request(self, batch: Batch) -> Request:
        request = self.pipeline.with_distance(self.pipeline.request(self._model, *batch.copied(None)))
        if self.feature_sums:
            request.call.tap = FeatureTap(self.feature_sums.layer)
        return request

    def _add(self, batch: Batch, request: Request, scales: Scales | None, with_plain: bool) -> HeldBatch:
        estimator = for_input_noise(self.pipeline.estimator, request)
        selection: Selection | None = None

        def select(mean: Tensor) -> Selection:
            # If the draws are too many to keep, the estimator calls this for a sink, maybe twice.
            nonlocal selection
            if selection is None:
                selection = self.sample.select(mean.detach(), self._targets(batch, request, mean))
            return selection.without_draws()

        request = replace(request, layer_scales=scales, sink=select if request.sink else None)
        estimates = estimator.by_prior(request, self.priors)
        if estimates.state_sums is not None:
            self._state_sums.append(estimates.state_sums)
        mean = estimates.mean.detach()
        is_summarized = selection is not None
        selection = selection or select(mean)
        targets = selection.targets
        if estimator.top_k and estimator.top_k < mean.shape[-1] and not self._likelihood.couples_outputs:
            raise ValueError(
                f'top_k leaves outputs without a variance, which "{self._likelihood.name}" needs. '
                "Calibrate a Predictor without top_k."
            )

        is_counted = self._likelihood.counted(targets.values)
        with torch.no_grad():
            self.totals[0] += int(is_counted.sum())
            self.sample.add(selection, estimates)
            if with_plain and mean.numel():
                plain = estimator.plain(request, mean)
                self.totals[1] -= float(in_float64(self._likelihood.log_prob(plain, targets.values)).sum())
                self.plain.add(selection if plain is mean else self.plain.select(plain, targets), None)

        is_fitted = isinstance(scales, Fitted)
        half = torch.zeros_like(is_counted)
        if is_fitted or self.feature_sums:
            half = self._half(batch, targets)
        held = HeldBatch(estimates, targets, half & is_fitted, is_counted & ~half)

        features, size = request.call.tap and request.call.tap.take(), estimates.size
        if features and self.feature_sums:
            self.feature_sums.add(features, is_counted & half, batch)
            # The rows may be a view of far more.
            held = held._replace(features=features._replace(rows=features.rows.clone()))
            size += features.rows.numel()
        elif features and self.pipeline.features:
            held = held._replace(features=self.pipeline.features.distance(features))

        input_size = sum(x.numel() for x in tensors_of(batch[:2]))
        if is_summarized or (self._size + size > _MOST_HELD and input_size < size):
            self._held.append(held._replace(source=batch, features=None))
        else:
            self._size += size
            self._held.append(held._replace(source=_detached(estimates)) if is_fitted else held)
        return held

    def _targets(self, batch: Batch, request: Request, mean: Tensor) -> Targets:
        """The batch's targets, numbered across all batches and ranks. A soft label gives one draw."""
        values = self._likelihood.targets(mean, request.call.targets(batch.targets))
        values = self._likelihood.hard(values, self._label_draws)

        example = examples_of_rows(batch, values.shape[:1].numel(), self._output).to(values.device)
        example = self._examples + example.view(values.shape[:1] + (1,) * (values.dim() - 1))
        number = self._decisions + torch.arange(values.numel(), device=values.device).view(values.shape)
        self._examples += len(example.flatten())
        self._decisions += values.numel()
        # The ranks take turns with the numbers.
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
        batch = batch._replace(targets=targets.values if is_by_example else None)
        for key in batch.keys(len(examples), 0):
            self._repeats[key] += 1
            is_seen.append(hashlib.sha256(b"%d %d" % (key, self._repeats[key])).digest()[0] < 128)
        return torch.tensor(is_seen, dtype=torch.bool, device=places.device)[places]


def _detached(estimates: EstimatesByPrior) -> EstimatesByPrior:
    fields = (x.detach() if isinstance(x, Tensor) else x for x in estimates.only())
    return EstimatesByPrior.of([Estimate._make(fields)])

"""The steps of `Predictor.calibrate`: a pass over the data, the search, and the bounds."""

import math
from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor, nn
from tqdm.auto import tqdm

from uqkernels._core.data import Data
from uqkernels.calibration.bounds import bounds
from uqkernels.calibration.decisions import DecisionSample
from uqkernels.calibration.held_out import HeldBatch, HeldOut
from uqkernels.calibration.layers import fit_layers
from uqkernels.calibration.novelty import HeldNovelties
from uqkernels.calibration.result import Calibration
from uqkernels.calibration.search import Search
from uqkernels.calibration.watch import model_fingerprint
from uqkernels.engines.linearization import differentiating
from uqkernels.engines.moments.scales import Scales
from uqkernels.estimators.auto import most_general
from uqkernels.estimators.pipeline import Derived, Pipeline
from uqkernels.prediction.likelihoods import likelihood_named
from uqkernels.prediction.predictives.base import Predictive
from uqkernels.prediction.predictives.choice import predictive


@differentiating()
def calibrate(pipeline: Pipeline, model: nn.Module, data: Data, layer_steps: int) -> Pipeline:
    """The pipeline with its method chosen and a new calibration, whatever the data's order and the ranks."""
    likelihood = likelihood_named(pipeline.likelihood)
    pipeline = replace(pipeline, calibration=None, derived=Derived())
    # The first pass asks this dict for the scale of each layer, and so leaves the layers' names in it.
    sites: dict[str, None] = {}
    first = _first_pass(pipeline, model, data, sites.setdefault if layer_steps else None)
    pipeline, estimator = first.pipeline, first.pipeline.estimator
    count, plain_total = data.total(first.totals.clone()).tolist()
    if not count:
        raise ValueError("loader holds no targets: every one is -100 or NaN")
    # Each output gets its own noise, unless their number varies, as it does along a sequence.
    widths = set().union(*data.gathered(first.sample.columns))
    noises = widths.pop() if likelihood.has_noise and len(widths) == 1 else 1

    def searched(sample: DecisionSample, start: Tensor | None = None) -> Search:
        is_plain = sample is first.plain
        has_variance = estimator.has_variance and not is_plain
        has_temperature = estimator.has_temperature or is_plain
        groups = list(sample.groups())
        return Search(groups, likelihood, estimator.seed, noises, has_variance, has_temperature, start)

    # The plain model's temperature or noise is reported for comparison, and the main search starts from it.
    search = plain = searched(first.plain)
    if estimator.has_variance or not estimator.has_temperature:
        shares_temperature = likelihood.has_logits and estimator.has_temperature
        search = searched(first.sample, plain.logs if shares_temperature else None)
    held_out, layer_scales = first, dict[str, float]()
    names = list({site: None for each in data.gathered(sites) for site in each})
    if names:
        layer_scales, logs, held_out = fit_layers(first, search, names, model, data, layer_steps)
        search = searched(held_out.sample, logs)

    plain_nll, temperature_nll = plain.mean_nll(plain.logs), math.nan
    if likelihood.has_logits:
        # The search saw only a sample, so its gain is taken off the NLL of all decisions.
        gain = plain.mean_nll(torch.zeros_like(plain.logs)) - plain_nll
        temperature_nll = plain_total / count - gain
    found = Calibration(
        scale=float(search.logs[0].exp()),
        layer_scales=layer_scales,
        temperature=float(search.logs[1].exp()) if likelihood.has_logits else 1.0,
        noise_var=search.noise_var(search.logs),
        prior_precision=held_out.priors[search.prior] if search.has_priors else None,
        plain_nll=plain_nll if likelihood.has_noise else plain_total / count,
        temperature_nll=temperature_nll,
        bulk=first.fitted_state(search.prior),
        features=held_out.feature_sums.statistics(data) if held_out.feature_sums else None,
    )

    novelties = HeldNovelties()
    batches = _predictives(replace(pipeline, calibration=found), held_out, search.prior, novelties)
    shown = tqdm(batches, "score", held_out.batches, leave=False, disable=True if data.rank else None)
    nll, risks, quantiles = bounds(shown, search.optimism(), likelihood, data, noises)
    fingerprint = model_fingerprint(model)
    pipeline.derived.watch.accept(model, fingerprint)
    found = replace(found, risks=risks, nll=nll, quantiles=quantiles, fingerprint=fingerprint)
    return replace(pipeline, calibration=replace(found, **novelties.threshold(data)._asdict()))


def _first_pass(pipeline: Pipeline, model: nn.Module, data: Data, scales: Scales | None) -> HeldOut:
    """All batches through one method. If "auto" chooses several, the data are read again with one for all."""
    held_out = HeldOut(pipeline, model, data)
    for batch in data.batches("calibrate"):
        held_out.choose_and_add(batch, scales)
    # A rank that got no batch has neither chosen a method nor seen the output.
    estimator = most_general(data.gathered(held_out.pipeline.estimator))
    pipeline = replace(pipeline, estimator=estimator, readout=pipeline.readout.agreed(data.gathered))
    used_another = held_out.batches > 0 and estimator.name != held_out.pipeline.estimator.name
    if any(data.gathered(held_out.is_mixed or used_another)):
        held_out = HeldOut(pipeline, model, data)
        for batch in data.batches("calibrate"):
            held_out.add(batch, scales)
    held_out.pipeline = pipeline
    return held_out


def _predictives(
    pipeline: Pipeline, held_out: HeldOut, prior: int, novelties: HeldNovelties
) -> Iterator[tuple[Predictive, HeldBatch]]:
    """What the calibrated `pipeline` predicts for each held-out batch. Each is added to `novelties` too."""
    assert pipeline.likelihood is not None
    assert pipeline.calibration is not None
    noise_var, seed = pipeline.calibration.noise_var, pipeline.estimator.seed
    for estimate, batch in held_out.estimates(pipeline, prior):
        found = predictive(pipeline.likelihood, estimate, noise_var, seed, pipeline.temperature)
        novelties.add(found, batch.targets.example, batch.has_novelty)
        yield found, batch

"""The steps of `Predictor.calibrate`: a pass over the data, the search, and the bounds."""

import math
from dataclasses import replace

import torch
from torch import Tensor, nn
from tqdm.auto import tqdm

from uqkernels._core.data import Data
from uqkernels._core.precision import without_autocast
from uqkernels.calibration.bounds import bounds
from uqkernels.calibration.decisions import Sample
from uqkernels.calibration.held_out import HeldOut
from uqkernels.calibration.layers import fit_layers
from uqkernels.calibration.result import Calibration
from uqkernels.calibration.search import Search
from uqkernels.calibration.watch import model_fingerprint
from uqkernels.engines.linearization import differentiating
from uqkernels.engines.moments.scales import Scales
from uqkernels.estimators.auto import most_general
from uqkernels.estimators.margin.measurement import fitted_lines
from uqkernels.likelihoods import likelihood_named
from uqkernels.pipeline import Derived, Pipeline
from uqkernels.prediction.predictives import predictive


@differentiating()
def calibrate(pipeline: Pipeline, model: nn.Module, data: Data, layer_steps: int) -> Pipeline:
    """With its method chosen and a new calibration. Neither the data's order nor the ranks change that."""
    likelihood, sites = likelihood_named(pipeline.likelihood), dict[str, None]()
    pipeline = replace(pipeline, calibration=None, derived=Derived())
    first = held_out = _first_pass(pipeline, model, data, sites.setdefault if layer_steps else None)
    pipeline, (count, plain_total) = first.pipeline, data.total(first.totals.clone()).tolist()
    if not count:
        raise ValueError("loader holds no targets: every one is -100 or NaN")
    # Outputs whose last dimension varies, such as sequences, share one noise.
    widths = set().union(*data.gathered(first.sample.columns))
    columns = widths.pop() if likelihood.has_noise and len(widths) == 1 else 1

    def searched(
        sample: Sample, has_variance: bool, start: Tensor | None = None
    ) -> tuple[Search, int | None, Tensor]:
        has_temperature = pipeline.estimator.has_temperature or sample is first.plain
        search = Search(
            list(sample.groups()), likelihood, pipeline.estimator.seed, columns, has_variance, has_temperature
        )
        with without_autocast(torch.device("cpu")):
            return search, *search.run(start)

    plain, _, alone = searched(first.plain, False)
    if pipeline.estimator.has_variance or not pipeline.estimator.has_temperature:
        search, place, logs = searched(
            first.sample,
            pipeline.estimator.has_variance,
            alone if likelihood.has_logits and pipeline.estimator.has_temperature else None,
        )
    else:
        search, place, logs = plain, None, alone
    layer_scales: dict[str, float] = {}
    if names := list({site: None for each in data.gathered(sites) for site in each}):
        layer_scales, logs, held_out = fit_layers(first, search, logs, names, model, data, layer_steps)
        search, place, logs = searched(held_out.sample, True, logs)

    sums = [x[(place or 0) % len(x)] for each in data.gathered(first.bulk_sums) for x in each]
    found = Calibration(
        float(logs[0].exp()),
        layer_scales,
        float(logs[1].exp()) if likelihood.has_logits else 1.0,
        search.noise_var(logs),
        prior_precision=None if place is None else held_out.priors[place],
        bulk=fitted_lines(torch.stack(sums).sum(0)) if sums else None,
        plain_nll=plain.mean_nll(alone) if likelihood.has_noise else plain_total / count,
    )
    pipeline = replace(pipeline, calibration=found)
    batches = (
        (
            predictive(
                likelihood.name, estimate, found.noise_var, pipeline.estimator.seed, pipeline.temperature
            ),
            kept,
        )
        for estimate, kept in held_out.estimates(pipeline, place)
    )
    shown = tqdm(batches, "score", held_out.batches, leave=False, disable=True if data.rank else None)
    with without_autocast(torch.device("cpu")):
        optimism, gain = search.optimism(), plain.mean_nll(0 * alone) - plain.mean_nll(alone)
    nll, risks, quantiles = bounds(shown, optimism, likelihood, data, columns)
    tempered = found.plain_nll - gain if likelihood.has_logits else math.nan
    fingerprint = model_fingerprint(model)
    pipeline.derived.watch.accept(model, fingerprint)
    found = replace(found, risks=risks, nll=nll, quantiles=quantiles, temperature_nll=tempered)
    return replace(pipeline, calibration=replace(found, fingerprint=fingerprint))


def _first_pass(pipeline: Pipeline, model: nn.Module, data: Data, scales: Scales | None) -> HeldOut:
    """All batches through one method. If "auto" chooses several, the data are read again with one for all."""
    held_out = HeldOut(pipeline, model, data)
    for batch in data.batches("calibrate"):
        held_out.offer(batch, scales)
    # A rank that got no batch has neither chosen a method nor seen the output.
    estimator = most_general(data.gathered(held_out.pipeline.estimator))
    pipeline = replace(pipeline, estimator=estimator, readout=pipeline.readout.agreed(data.gathered))
    is_other = held_out.batches > 0 and estimator.name != held_out.pipeline.estimator.name
    if any(data.gathered(held_out.is_mixed or is_other)):
        held_out = HeldOut(pipeline, model, data)
        for batch in data.batches("calibrate"):
            held_out.add(batch, scales)
    held_out.pipeline = pipeline
    return held_out

"""The held-out novelties, from which `Prediction.unfamiliar` takes its threshold. No target is read."""

import math
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor, nn

from uqkernels._core.data import Batch, Data
from uqkernels.calibration.examples import examples_of_rows
from uqkernels.calibration.result import Calibration
from uqkernels.calibration.watch import model_fingerprint
from uqkernels.estimators.pipeline import Pipeline
from uqkernels.prediction.conformal import Quantiles
from uqkernels.prediction.prediction import NO_FEATURES
from uqkernels.prediction.predictives.base import Predictive, novelty
from uqkernels.prediction.predictives.choice import predictive

# The usual doubt is that which this share of the held-out decisions exceeds.
_ABOVE_USUAL = 0.1


class Threshold(NamedTuple):
    """The fields of a `Calibration` that `novelty` and `unfamiliar` read."""

    usual_doubt: float | None = None
    novelties: Quantiles | None = None


class HeldNovelties:
    """Takes the calibrated predictor's distance and doubt for each held-out decision."""

    def __init__(self) -> None:
        self._batches: list[list[Tensor]] = []

    def add(self, predictive: Predictive, example: Tensor, is_scored: Tensor) -> None:
        if predictive.output.distance is not None:
            columns = predictive.distance(), predictive.doubt(), example
            self._batches.append([x.expand(is_scored.shape)[is_scored].detach().cpu() for x in columns])

    def threshold(self, data: Data) -> Threshold:
        """All ranks must call this."""
        everyone = [x for each in data.gathered(self._batches) for x in each if len(x[0])]
        if not everyone:
            return Threshold()
        distance, doubt, example = map(torch.cat, zip(*everyone, strict=True))
        # With a new decision among these, the usual doubt would lie between two neighbours. The held-out
        # decisions take the lower and later ones the higher, so the data need no split.
        largest = doubt.topk(math.ceil(_ABOVE_USUAL * len(doubt))).values.tolist()
        lower, higher = largest[-1], largest[-2:][0]
        if not lower > 0:  # The posterior has next to no doubt, so the distance stands alone.
            lower = higher = None
        most_per_example = int(example.unique(return_counts=True)[1].max())
        return Threshold(higher, Quantiles.fit(novelty(distance, doubt, lower), most_per_example))


@torch.no_grad()
def calibrate_novelty(pipeline: Pipeline, model: nn.Module, data: Data) -> Pipeline:
    """The pipeline with a new threshold from unlabelled data, and otherwise with the calibration it has."""
    if pipeline.is_stale(model):
        raise ValueError(
            "the model has changed since it was calibrated, and labelled=False would keep that calibration. "
            "Calibrate with targets, or make a new Predictor."
        )
    found = pipeline.calibration or Calibration(noise_var=pipeline.posterior.noise_var)
    novelties, examples = HeldNovelties(), 0

    def output(batch: Batch) -> Tensor:
        return pipeline.answer(model, *batch.copied(None)[:2]).estimate.mean

    for batch in data.batches("calibrate"):
        estimate, reading, *_ = pipeline.answer(model, *batch.copied(None)[:2])
        if reading.objection or estimate.distance is None:
            raise ValueError(reading.objection or NO_FEATURES.format("labelled=False"))
        noise, seed = pipeline.prediction(estimate, reading).noise_var, pipeline.estimator.seed
        own = predictive(str(pipeline.likelihood), estimate, noise, seed, pipeline.temperature)
        is_scored = torch.ones_like(own.decision(), dtype=torch.bool)
        mask, rank = batch.kwargs.get("attention_mask"), is_scored.dim()
        if isinstance(mask, Tensor) and mask.shape == reading.shape[:2] == is_scored.shape[:2]:
            is_scored &= (mask != 0).view(*mask.shape, *[1] * (rank - 2))
        example = examples + examples_of_rows(batch, len(is_scored), output).to(is_scored.device)
        novelties.add(own, example.view(-1, *[1] * (rank - 1)) * data.ranks + data.rank, is_scored)
        examples += len(is_scored)
    fingerprint = model_fingerprint(model)
    found = replace(found, fingerprint=fingerprint, **novelties.threshold(data)._asdict())
    return replace(pipeline, calibration=found)

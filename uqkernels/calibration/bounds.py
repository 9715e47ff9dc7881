"""The calibrated predictor's scores on the held-out data, and the risk bound and quantiles that follow."""

import math
from collections.abc import Iterable
from dataclasses import replace

import torch
from torch import Tensor

from uqkernels._core.data import Data
from uqkernels.calibration.held_out import HeldBatch
from uqkernels.prediction.conformal import Quantiles
from uqkernels.prediction.likelihoods import Likelihood
from uqkernels.prediction.predictives.base import Predictive
from uqkernels.prediction.risks import RiskCurve

# Another batch or device may round a confidence differently, by up to this share of it.
_ROUNDING = 1e-5


def bounds(
    batches: Iterable[tuple[Predictive, HeldBatch]],
    optimism: tuple[Tensor, Tensor],
    likelihood: Likelihood,
    data: Data,
    noises: int,
) -> tuple[float, RiskCurve, Quantiles]:
    """The mean NLL, and what `abstain`, `interval` and `prediction_set` read.

    Args:
        optimism: as `Search.optimism` gives it.
        noises: how many noise variances were fitted.
    """
    own = []
    for predictive, held in batches:
        targets, is_seen = held.targets, held.is_seen
        counted = likelihood.counted(targets.values)
        columns = *predictive.scores(targets.values), targets.example, targets.number, is_seen
        own.append([x[counted].cpu() for x in columns])
    everyone = [x for each in data.gathered(own) for x in each]
    joined = [torch.cat(column) for column in zip(*everyone, strict=True)]
    confidence, loss, nll, nonconformity, example, number, is_seen = joined
    if not nll.isfinite().all():
        raise ValueError("the held-out log-likelihood is not finite")

    # The confidences get no jackknife correction. It depends on the labels, so it would sort ties by error.
    independent = _one_per_example(example, confidence, ~is_seen)
    risks = RiskCurve.fit(confidence, loss, independent=independent, is_real=not likelihood.has_logits)
    risks = replace(risks, thresholds=_below_rounding(risks.thresholds))
    if noises > 1:
        # An output whose held-out errors were small by luck gets a small noise, and so is answered first.
        # That biases a test by up to half a standard error. Half the chance of a false rejection offsets it.
        risks = replace(risks, chance_factor=0.5)

    # The decisions that the search saw have scores that are too low, by these factors.
    searched, factors = optimism
    ordered, order = number.sort()
    nonconformity[order[torch.searchsorted(ordered, searched)]] *= factors
    is_scored = ~is_seen & ~nonconformity.isnan()
    most_per_example = max(example[is_scored].unique(return_counts=True)[1].tolist(), default=1)
    return float(nll.double().mean()), risks, Quantiles.fit(nonconformity[is_scored], most_per_example)


def _below_rounding(thresholds: Tensor) -> Tensor:
    """Each a little lower, so that it keeps a tie whole after rounding, but at most halfway to the next."""
    gaps = -thresholds.diff(append=thresholds.new_tensor([-math.inf]))
    return thresholds - torch.minimum(_ROUNDING * thresholds.abs(), gaps / 2)


def _one_per_example(example: Tensor, confidence: Tensor, is_allowed: Tensor) -> Tensor:
    """Marks independent decisions, each as likely as any other, since those of one example may err together.

    Each example draws a position below the length of the longest, and gives the decision there if it has one.
    The draws are dealt in the order of the confidences, so that they do not depend on the loader's order.
    """
    by_confidence = confidence.argsort(stable=True)
    order = by_confidence[example[by_confidence].argsort(stable=True)]
    counts = example[order].unique_consecutive(return_counts=True)[1]
    firsts = counts.cumsum(0) - counts
    generator = torch.Generator().manual_seed(0)
    draws = torch.randint(int(counts.max()), counts.shape, generator=generator, device="cpu")
    rank_of_example = confidence[order[firsts]].argsort(stable=True).argsort()
    places = draws[rank_of_example]
    is_marked = torch.zeros_like(is_allowed)
    is_marked[order[(firsts + places)[places < counts]]] = True
    return is_marked & is_allowed

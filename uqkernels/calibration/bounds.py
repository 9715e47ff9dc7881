"""The calibrated predictor's scores on the held-out data, and the risk bound and quantiles that follow."""

from collections.abc import Iterable

import torch
from torch import Tensor

from uqkernels._core.data import Data
from uqkernels.calibration.held_out import Kept
from uqkernels.likelihoods import Likelihood
from uqkernels.prediction.conformal import Quantiles
from uqkernels.prediction.predictives import Predictive, Scores
from uqkernels.prediction.risks import RiskCurve


def bounds(
    batches: Iterable[tuple[Predictive, Kept]],
    left_out: tuple[Tensor, Scores, Scores],
    likelihood: Likelihood,
    data: Data,
) -> tuple[float, RiskCurve, Quantiles]:
    """The mean NLL, and what `abstain`, `interval` and `prediction_set` read.

    Args:
        left_out: as `Search.left_out` gives it.
    """
    own = []
    for predictive, (_, targets, is_seen) in batches:
        is_seen = is_seen.view(targets.values.shape[:1] + (1,) * (targets.values.dim() - 1)).expand(
            targets.values.shape
        )
        counted = likelihood.counted(targets.values)
        own.append(
            [
                x[counted].cpu()
                for x in (*predictive.scores(targets.values), targets.example, targets.number, is_seen)
            ]
        )
    everyone = [x for each in data.gathered(own) for x in each]
    *columns, example, number, is_seen = map(torch.cat, zip(*everyone, strict=True))
    scores = Scores(*columns)
    if not scores.nll.isfinite().all():
        raise ValueError("the held-out log-likelihood is not finite")
    _unflatter(scores, number, *left_out, likelihood.has_logits)

    independent = _one_per_example(example, scores.confidence, ~is_seen)
    risks = RiskCurve.fit(
        scores.confidence, scores.loss, independent=independent, is_real=not likelihood.has_logits
    )
    is_scored = ~is_seen & ~scores.nonconformity.isnan()
    most = max(example[is_scored].unique(return_counts=True)[1].tolist(), default=1)
    return float(scores.nll.double().mean()), risks, Quantiles.fit(scores.nonconformity[is_scored], most)


def _unflatter(
    scores: Scores, number: Tensor, searched: Tensor, before: Scores, after: Scores, has_logits: bool
) -> None:
    """Moves the scores of the `searched` decisions as leaving out their examples moved them in the search."""
    ordered, order = number.sort()
    places = order[torch.searchsorted(ordered, searched)]

    def ratio(new: Tensor, old: Tensor) -> Tensor:
        return (new / old).where((new != 0) & (old != 0), 1).nan_to_num(1).to(scores.nll.dtype)

    scores.nonconformity[places] *= ratio(after.nonconformity, before.nonconformity)
    confidence = scores.confidence[places]
    if has_logits:
        odds = ratio(after.confidence, before.confidence) * ratio(1 - before.confidence, 1 - after.confidence)
        scores.confidence[places] = (confidence * odds / (1 - confidence + confidence * odds)).where(
            odds != 1, confidence
        )
        gained = (after.loss - before.loss).clamp_min(0).to(scores.loss.dtype)
        scores.loss[places] = (scores.loss[places] + gained).clamp_max(1)
    else:
        scores.confidence[places] *= ratio(after.confidence, before.confidence)


def _one_per_example(example: Tensor, confidence: Tensor, is_allowed: Tensor) -> Tensor:
    """Marks independent decisions, each as likely as any other, since those of one example may err together.

    An example takes a place at random among as many as the longest has, and gives none if that one is empty.
    The lots follow the confidences' order, so that they do not depend on the loader's.
    """
    by_confidence = confidence.argsort(stable=True)
    order = by_confidence[example[by_confidence].argsort(stable=True)]
    counts = example[order].unique_consecutive(return_counts=True)[1]
    firsts = counts.cumsum(0) - counts
    lots = torch.randint(
        int(counts.max()), counts.shape, generator=torch.Generator().manual_seed(0), device="cpu"
    )
    places = lots[confidence[order[firsts]].argsort(stable=True).argsort()]
    is_marked = torch.zeros_like(is_allowed)
    is_marked[order[(firsts + places)[places < counts]]] = True
    return is_marked & is_allowed

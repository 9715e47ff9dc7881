"""Does a Predictor agree with Monte Carlo on this model and this data?"""

import functools
import math
import time
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from uqkernels._core import checks
from uqkernels._core.data import Data
from uqkernels.estimators.monte_carlo import MonteCarlo, ordinary_pass
from uqkernels.estimators.pipeline import Derived, Pipeline
from uqkernels.ops.variances import RankOne
from uqkernels.posteriors.diagonal import DiagonalPosterior
from uqkernels.prediction.likelihoods import likelihood_named
from uqkernels.prediction.prediction import Prediction
from uqkernels.predictor import Predictor

_T = TypeVar("_T")

# A faithful method reaches this share of the best possible rank correlation.
_RANK_SHARE = 0.9
# Its error bars are within this factor of Monte Carlo's.
_SCALE_FACTOR = 1.25
# Its probabilities may be this far off, beyond twice Monte Carlo's own error.
_PROBABILITY = 0.01
# With a lower best possible rank correlation, or fewer outputs, Monte Carlo's order is too noisy to judge by.
_LEAST_CEILING, _FEWEST_OUTPUTS = 0.7, 8

_MEANINGS = {
    "faithful": "the error bars agree with Monte Carlo in order and in size",
    "miscalibrated": "the error bars or the probabilities have the wrong size",
    "unfaithful": "the error bars put the outputs in the wrong order",
    "inconclusive": "Monte Carlo cannot order these outputs, so use more samples or more varied data",
}


class Agreement(NamedTuple):
    """How some positive numbers agree with those that they stand for.

    Attributes:
        rank_correlation: Spearman's.
        rank_ceiling: what the true numbers would score, given the noise of the reference.
        ratio, low, high: the median of the ratios to the reference, and their 5% and 95% quantiles.
    """

    rank_correlation: float
    rank_ceiling: float
    ratio: float
    low: float
    high: float

    def __str__(self) -> str:
        order = f"rank correlation {self.rank_correlation:.2f} of about {self.rank_ceiling:.2f} possible"
        return f"{order}, ratio {self.ratio:.2f} ({self.low:.2f} to {self.high:.2f})"


@dataclass(frozen=True)
class Audit:
    """A comparison with Monte Carlo. A field that does not apply is None.

    The verdict is the first of these that applies, and otherwise "faithful":

    - "unfaithful": Monte Carlo can order the outputs, and the rank correlation is below 0.9 of the ceiling.
    - "miscalibrated": beyond Monte Carlo's own error, the sd is off by more than a factor of 1.25, or the
      mutual information by its square. Or `probs_error` is 0.01 above twice `probs_noise`.
    - "inconclusive": the ceiling is below 0.7, or there are fewer than 8 outputs.

    Attributes:
        method: the predictor's method.
        verdict: "faithful", "miscalibrated", "unfaithful" or "inconclusive". For classes and labels it judges
            the mutual information and the probabilities, and otherwise the standard deviations (sd).
        rank_correlation, rank_ceiling, sd_ratio: as in an `Agreement`, for the sd of every described output.
        cost: the time of the predictor, in ordinary passes.
        mutual_information: the agreement of each decision's.
        probs_error, probs_noise: the mean total variation distance from Monte Carlo's probabilities, and
            how much of it their own noise would explain.
        precision: with precision="fast", how the sd agree with those of "full".
        compression: how the sd agree with those from the `uncompressed` posterior, both at "full".
        is_compressed: whether the predictor's posterior is.
    """

    method: str
    verdict: str
    rank_correlation: float
    rank_ceiling: float
    sd_ratio: float
    cost: float
    mutual_information: Agreement | None = None
    probs_error: float | None = None
    probs_noise: float | None = None
    precision: Agreement | None = None
    compression: Agreement | None = None
    is_compressed: bool = False

    def __str__(self) -> str:
        order = f"rank correlation {self.rank_correlation:.2f} of about {self.rank_ceiling:.2f} possible"
        probabilities = None
        if self.mutual_information:
            probabilities = (
                f"off by {self.probs_error:.4f}, where Monte Carlo's own are off by {self.probs_noise:.4f}"
            )
        unknown = "not measured: pass uncompressed=, the posterior as it was" if self.is_compressed else None
        lines = {
            "mutual information": self.mutual_information,
            "probabilities": probabilities,
            "sd": f"{order}, ratio {self.sd_ratio:.2f}",
            'sd, "fast" to "full"': self.precision,
            "sd, compressed to not": self.compression or unknown,
            "cost": f"{self.cost:.1f} ordinary passes",
        }
        title = f'method="{self.method}" is {self.verdict}: {_MEANINGS[self.verdict]}.'
        return "\n".join([title, *(f"  {name:<23}{x}" for name, x in lines.items() if x)])


@torch.no_grad()
def audit(
    predictor: Predictor,
    loader: Iterable[Any],
    *,
    num_samples: int = 64,
    seed: int = 0,
    uncompressed: DiagonalPosterior | None = None,
) -> Audit:
    """Compares a predictor's results with those of `num_samples` Monte Carlo passes.

    Monte Carlo takes a calibration's prior precision and temperature, but not its scale.

    Args:
        loader: yields `(inputs, targets)` pairs, mappings of keyword arguments, or bare inputs. Targets and
            `labels` are not used. Tensors are moved to the model's device.
        seed: decides Monte Carlo's draws, which are new for each batch and differ from the predictor's.
        uncompressed: the posterior whose `compress` gave the predictor's. Monte Carlo then samples this one.
    """
    if not isinstance(predictor, Predictor):
        raise TypeError(f"predictor must be a Predictor, got {type(predictor).__name__}")
    if checks.count("num_samples", num_samples) < 4:
        raise ValueError(f"num_samples must be at least 4, got {num_samples}")
    form, model = predictor.pipeline.posterior.form, predictor.model
    is_compressed = any(isinstance(x, RankOne) for x in (form.independent() or {}).values())
    if uncompressed is not None and not (
        is_compressed
        and isinstance(uncompressed, DiagonalPosterior)
        and uncompressed.form.subspace.shapes == form.subspace.shapes
    ):
        raise ValueError("uncompressed must be the DiagonalPosterior whose compress() gave the predictor's")
    seeds = torch.Generator().manual_seed(int(checks.count("seed", seed)))
    counts = num_samples // 2, num_samples - num_samples // 2
    found: dict[str, list[Tensor]] = defaultdict(list)
    spent = plain = 0.0
    for args, kwargs, _ in Data(loader, model, labelled=False, distributed=False).batches("audit"):
        if not found:
            predictor(*args, **kwargs)  # Choices and caches of the first call are no part of the cost.
            first, _ = predictor.pipeline.for_call(predictor.pipeline.request(model, args, kwargs))
            exact = _exact_pipelines(predictor.pipeline, first.estimator.takes_shortcuts(form), uncompressed)
        own, seconds = _timed(functools.partial(predictor, *args, **kwargs))
        spent += seconds
        # Two independent halves, whose disagreement measures Monte Carlo's noise.
        sampled = exact.get("uncompressed", predictor.pipeline)
        halves = []
        for count in counts:
            draws = MonteCarlo(count, seed=int(torch.randint(2**62, (), generator=seeds, device="cpu")))
            halves.append(_sampled(sampled, draws, model, args, kwargs))
        call = sampled.request(model, args, kwargs).call
        with ordinary_pass(call.with_model(sampled.estimator.sampled_model(call.model))) as run:
            plain += _timed(run)[1]
        others = {name: _predicted(x, model, args, kwargs) for name, x in exact.items()}
        for name, x in {"own": own, "first": halves[0], "second": halves[1], **others}.items():
            found[name].append(_described(x.var, own))
        if own.likelihood and likelihood_named(own.likelihood).has_logits:
            found["decisions"].append(_decisions(own, halves, counts))
    joined = {name: torch.cat(x, -1).cpu().double() for name, x in found.items()}
    return replace(_judge(predictor.method, joined, spent / plain), is_compressed=is_compressed)


def _exact_pipelines(
    pipeline: Pipeline, is_fast: bool, uncompressed: DiagonalPosterior | None
) -> dict[str, Pipeline]:
    """The pipeline without its shortcuts, and then without its compression too."""
    full = replace(pipeline, estimator=replace(pipeline.estimator, precision="full"), derived=Derived())
    exact = {"full": full} if is_fast else {}
    if uncompressed is not None:
        exact["uncompressed"] = replace(full, posterior=uncompressed, derived=Derived())
    return exact


def _predicted(pipeline: Pipeline, model: nn.Module, args: tuple, kwargs: dict[str, Any]) -> Prediction:
    used, request = pipeline.for_call(pipeline.request(model, args, kwargs))
    return used.prediction(used.estimate(request), request.call.reading)


def _sampled(
    pipeline: Pipeline, draws: MonteCarlo, model: nn.Module, args: tuple, kwargs: dict[str, Any]
) -> Prediction:
    """Monte Carlo's prediction, with the calibration's prior and temperature but without its scale."""
    calibration = pipeline.calibration and replace(pipeline.calibration, scale=1.0)
    reference = replace(pipeline, estimator=draws, calibration=calibration)
    request = reference.request(model, args, kwargs)
    call = request.call.with_model(pipeline.estimator.sampled_model(request.call.model))
    likelihood = request.likelihood if request.likelihood and request.likelihood.has_logits else None
    estimate = draws.estimate(replace(request, call=call, likelihood=likelihood))
    return reference.prediction(estimate, call.reading)


def _described(x: Tensor, own: Prediction) -> Tensor:
    """The elements of an output that are within its `top_k`."""
    return (x if own.indices is None else x.gather(own.class_dim or -1, own.indices)).flatten()


def _decisions(own: Prediction, halves: list[Prediction], counts: tuple[int, int]) -> Tensor:
    """[5, decisions]: the mutual information of `own` and of each half, and two errors of probabilities.

    The first error is that of `own` against Monte Carlo, and the second is Monte Carlo's own.
    """
    # Few draws underestimate it by the same factor as they do a variance.
    information = [x.mutual_information() * (n / (n - 1)) for x, n in zip(halves, counts, strict=True)]
    first, second = (x.probs() for x in halves)
    gaps = (own.probs() - (first + second) / 2).abs(), (first - second).abs() / 2
    if information[0].shape == first.shape:  # Each label is a decision.
        return torch.stack([_described(x, own) for x in (own.mutual_information(), *information, *gaps)])
    distances = (x.sum(own.class_dim or -1) / 2 for x in gaps)
    return torch.stack([x.flatten() for x in (own.mutual_information(), *information, *distances)])


def _judge(method: str, found: dict[str, Tensor], cost: float) -> Audit:
    if not all(x.isfinite().all() for x in found.values()):
        raise ValueError("the predictor or Monte Carlo gave variances that are not finite")
    own, first, second = (found[name] for name in ("own", "first", "second"))
    if not (own.any() or first.any()):
        raise ValueError("nothing is uncertain: the predictor and Monte Carlo both give zero variance")
    sd, verdict = _compared(own, first, second, 0.5)
    changes: dict[str, Any] = {}
    if "full" in found:
        changes["precision"] = _compared(own, found["full"], found["full"], 0.5)[0]
    if "uncompressed" in found:
        whole = found["uncompressed"]
        changes["compression"] = _compared(found.get("full", own), whole, whole, 0.5)[0]
    decisions = found.get("decisions")
    if decisions is not None and decisions[:3].any():
        information, verdict = _compared(decisions[0], decisions[1], decisions[2], 1)
        error, noise = decisions[3:].mean(1).tolist()
        changes |= {"mutual_information": information, "probs_error": error, "probs_noise": noise}
        if verdict != "unfaithful" and error > 2 * noise + _PROBABILITY:
            verdict = "miscalibrated"
    return Audit(method, verdict, sd.rank_correlation, sd.rank_ceiling, sd.ratio, cost, **changes)


def _compared(own: Tensor, first: Tensor, second: Tensor, power: float) -> tuple[Agreement, str]:
    """The agreement and the verdict for variances or mutual informations, given two estimates of the truth.

    The ratios are reported to the `power`, which is 0.5 to make variances standard deviations.
    """
    is_uncertain = (own != 0) | (first != 0) | (second != 0)
    own, first, second = (x[is_uncertain] for x in (own, first, second))
    truth = (first + second) / 2
    rank = rank_correlation(own, truth)
    ratios = (own / truth).sort().values
    ratio, low, high = (
        float(ratios[int(q * (len(own) - 1))]) if len(own) else 1.0 for q in (0.5, 0.05, 0.95)
    )

    # Spearman-Brown: halves that agree to r make a whole of reliability 2r / (1 + r). A score that is free
    # of noise correlates with it by the square root of that.
    halves = max(rank_correlation(first, second), 0.0)
    ceiling = math.sqrt(2 * halves / (1 + halves))
    # Half the gap between the halves is one draw of the error of their mean.
    scale_noise = abs(float((first / second).log().nanmedian())) / 4
    is_sized = ratio > 0 and abs(math.log(ratio)) / 2 <= math.log(_SCALE_FACTOR) + scale_noise
    can_order = ceiling >= _LEAST_CEILING and len(truth) >= _FEWEST_OUTPUTS

    if can_order and rank < _RANK_SHARE * ceiling:
        verdict = "unfaithful"
    elif not is_sized:
        verdict = "miscalibrated"
    else:
        verdict = "faithful" if can_order else "inconclusive"
    return Agreement(rank, ceiling, ratio**power, low**power, high**power), verdict


def rank_correlation(a: Tensor, b: Tensor) -> float:
    """Spearman's, with ties at their mean rank. It is 0 if either vector is constant."""

    def ranks(x: Tensor) -> Tensor:
        _, inverse, counts = x.unique(return_inverse=True, return_counts=True)
        return (counts.cumsum(0) - counts.double() / 2)[inverse]

    return float(torch.corrcoef(torch.stack([ranks(a), ranks(b)]))[0, 1].nan_to_num()) if len(a) > 1 else 0.0


def _timed(work: Callable[[], _T]) -> tuple[_T, float]:
    def now() -> float:
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        return time.perf_counter()

    start = now()
    return work(), now() - start

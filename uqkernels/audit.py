"""Does a Predictor agree with Monte Carlo on this model and this data?"""

import functools
import math
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import torch
from torch import Tensor

from uqkernels._core import checks
from uqkernels._core.data import Data
from uqkernels.estimators.monte_carlo import MonteCarlo, ordinary_pass
from uqkernels.predictor import Predictor

_T = TypeVar("_T")

# A faithful method reaches this share of the best possible rank correlation, with error bars within this
# factor of Monte Carlo's. Below the last figure, Monte Carlo's own order is too noisy to judge by.
_RANK_SHARE, _SCALE_FACTOR, _LEAST_CEILING = 0.9, 1.25, 0.7
_FEWEST_OUTPUTS = 8

_MEANINGS = {
    "faithful": "the error bars agree with Monte Carlo in order and in size",
    "miscalibrated": "the error bars have the wrong size",
    "unfaithful": "the error bars put the outputs in the wrong order",
    "inconclusive": "Monte Carlo cannot order these outputs, so use more samples or more varied data",
}


@dataclass(frozen=True)
class Audit:
    """A comparison of standard deviations, over every output element that the predictor describes.

    Attributes:
        method: the predictor's method.
        verdict: "faithful", "miscalibrated", "unfaithful" or "inconclusive".
        rank_correlation: Spearman's, with Monte Carlo.
        rank_ceiling: what the true variances would score against a Monte Carlo run this noisy.
        sd_ratio: the median of the predictor's standard deviation over Monte Carlo's.
        cost: the time of the predictor, in ordinary passes.
    """

    method: str
    verdict: str
    rank_correlation: float
    rank_ceiling: float
    sd_ratio: float
    cost: float

    def __str__(self) -> str:
        return (
            f'method="{self.method}" is {self.verdict}: {_MEANINGS[self.verdict]}.\n'
            f"  rank correlation  {self.rank_correlation:.2f} "
            f"(Monte Carlo's noise allows about {self.rank_ceiling:.2f})\n"
            f"  median sd ratio   {self.sd_ratio:.2f}\n"
            f"  cost              {self.cost:.1f} ordinary passes"
        )


def audit(predictor: Predictor, loader: Iterable[Any], *, num_samples: int = 64, seed: int = 0) -> Audit:
    """Compares a predictor's standard deviations with those of `num_samples` Monte Carlo passes.

    Args:
        loader: yields `(inputs, targets)` pairs, mappings of keyword arguments, or bare inputs. Targets and
            `labels` are not used. Tensors are moved to the model's device.
        seed: decides Monte Carlo's draws, which are new for each batch and differ from the predictor's.
    """
    if not isinstance(predictor, Predictor):
        raise TypeError(f"predictor must be a Predictor, got {type(predictor).__name__}")
    if checks.count("num_samples", num_samples) < 4:
        raise ValueError(f"num_samples must be at least 4, got {num_samples}")
    seeds = torch.Generator().manual_seed(int(checks.count("seed", seed)))
    data = Data(loader, predictor.model, labelled=False, distributed=False)
    variances: list[Tensor] = []
    spent = plain = 0.0
    with torch.no_grad():
        for args, kwargs, _ in data.batches("audit"):
            request = predictor.pipeline.request(predictor.model, args, kwargs)
            call = request.call.with_model(predictor.pipeline.estimator.sampled_model(request.call.model))
            request = replace(request, call=call, likelihood=None, sink=None)
            if not variances:
                predictor(*args, **kwargs)  # Choices and caches of the first call are no part of the cost.
            # Two independent halves, whose disagreement measures Monte Carlo's noise.
            halves = []
            for count in num_samples // 2, num_samples - num_samples // 2:
                own_seed = int(torch.randint(2**62, (), generator=seeds, device="cpu"))
                halves.append(MonteCarlo(count, seed=own_seed).estimate(request).var)
            with ordinary_pass(call) as run:
                plain += _timed(run)[1]
            prediction, seconds = _timed(functools.partial(predictor, *args, **kwargs))
            spent += seconds
            dim = call.reading.class_dim
            stacked = torch.stack([prediction.var.movedim(dim, -1), *halves])
            if prediction.indices is not None:
                indices = prediction.indices.movedim(dim, -1)
                stacked = stacked.gather(-1, indices.expand(3, *indices.shape))
            variances.append(stacked.reshape(3, -1).cpu().double())
    return _judge(predictor.method, torch.cat(variances, 1), spent / plain)


def _judge(method: str, variances: Tensor, cost: float) -> Audit:
    if not variances.isfinite().all():
        raise ValueError("the predictor or Monte Carlo gave variances that are not finite")
    if not variances.any():
        raise ValueError("nothing is uncertain: the predictor and Monte Carlo both give zero variance")
    own, first, second = variances[:, variances.any(0)]
    truth = (first + second) / 2
    rank, ratio = rank_correlation(own, truth), float((own / truth).sqrt().median())

    # Spearman-Brown: halves that agree to r make a whole of reliability 2r / (1 + r). A score that is free
    # of noise correlates with it by the square root of that.
    agreement = max(rank_correlation(first, second), 0.0)
    ceiling = math.sqrt(2 * agreement / (1 + agreement))
    # Half the gap between the halves is one draw of the error of their mean.
    scale_noise = abs(float((first / second).log().nanmedian())) / 4
    is_sized = ratio > 0 and abs(math.log(ratio)) <= math.log(_SCALE_FACTOR) + scale_noise
    can_order = ceiling >= _LEAST_CEILING and len(truth) >= _FEWEST_OUTPUTS

    if can_order and rank < _RANK_SHARE * ceiling:
        verdict = "unfaithful"
    elif not is_sized:
        verdict = "miscalibrated"
    else:
        verdict = "faithful" if can_order else "inconclusive"
    return Audit(method, verdict, rank, ceiling, ratio, cost)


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

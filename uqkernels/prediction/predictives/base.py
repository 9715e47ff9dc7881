"""What the predictive distributions of all likelihoods share."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from uqkernels._core.precision import widened
from uqkernels._core.torch_internals import constant_when_compiled
from uqkernels.prediction import mixtures
from uqkernels.prediction.estimate import Estimate

# Sets and intervals are wider by this share, so that rounding cannot exclude a tie at their edge.
ROUNDING = 1e-5


class Scores(NamedTuple):
    """All that calibration reads of each decision. `nonconformity` is NaN where no set need hold a target."""

    confidence: Tensor
    loss: Tensor
    nll: Tensor
    nonconformity: Tensor


@dataclass(frozen=True)
class Predictive(ABC):
    """Methods take the targets that the likelihood has checked."""

    output: Estimate
    noise_var: Tensor | None
    seed: int

    @property
    def samples(self) -> Tensor | None:
        """The draws to average over, unless the output is known to be Gaussian."""
        return self.output.samples if self.output.factors is None else None

    def statistic(self, name: str) -> Tensor:
        """One of those of `ClassDraws`, for each decision."""
        raise ValueError(
            f"{name} is for classes and labels. For real targets, use epistemic, aleatoric or interval"
        )

    def mixture(self, noise: bool) -> tuple[mixtures.Mixture, torch.Size]:
        """What an interval is of, and the shape of its ends."""
        mean = widened(self.output.mean)
        return mixtures.equal_parts(mean[None], widened(self.output.var)[None]), mean.shape

    def entropy(self) -> Tensor:
        return self.statistic("entropy")

    def mutual_information(self) -> Tensor:
        return self.statistic("mutual_information")

    def epistemic(self) -> Tensor:
        return self.mutual_information()

    def aleatoric(self) -> Tensor:
        return self.statistic("expected_entropy")

    def confidence(self) -> Tensor:
        return self.statistic("max_prob")

    def doubt(self) -> Tensor:
        """The posterior's part in the novelty. It has no unit."""
        return self.statistic("mutual_information")

    def distance(self) -> Tensor:
        """The features' part in the novelty, in a shape that expands to the decisions."""
        assert self.output.distance is not None
        return self.output.distance

    def scores(self, targets: Tensor) -> Scores:
        nll = -self.log_likelihood(targets)
        return Scores(self.confidence(), self.loss(targets), nll, self.nonconformity(targets))

    def nonconformity(self, targets: Tensor) -> Tensor:
        return -self.log_likelihood(targets)

    def conformal_set(self, score: float) -> Tensor:
        """The classes or labels whose nonconformity is at most `score`, up to rounding."""
        return ~(self.statistic("probs") < _least_probability(score))

    @abstractmethod
    def decision(self) -> Tensor: ...

    @abstractmethod
    def log_likelihood(self, targets: Tensor) -> Tensor: ...

    @abstractmethod
    def loss(self, targets: Tensor) -> Tensor: ...


def novelty(distance: Tensor, doubt: Tensor, usual_doubt: float | None) -> Tensor:
    """The distance, raised where the doubt is unusual. Less doubt says little, as a softmax may saturate."""
    factor = torch.ones_like(doubt) if usual_doubt is None else 1 + doubt / usual_doubt
    return (distance * factor).detach()


@constant_when_compiled
def _least_probability(score: float) -> float:
    return math.exp(-score * (1 + ROUNDING)) * (1 - ROUNDING)

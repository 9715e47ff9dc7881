"""The predictive distributions of classes and of labels."""

import math
import warnings
from abc import abstractmethod
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from uqkernels._core.graphs import is_in_graph
from uqkernels._core.locks import cached_property
from uqkernels._core.precision import widened
from uqkernels.ops.fused import is_observed
from uqkernels.prediction import class_draws
from uqkernels.prediction.covariances import Independent
from uqkernels.prediction.likelihoods import (
    Classification,
    Multilabel,
)
from uqkernels.prediction.predictives.base import Predictive, Scores
from uqkernels.prediction.summary import GaussianSummary, SoftmaxSummary

# Below this log-probability, a sum of probabilities may have lost draws to underflow.
_LEAST_SUMMED = -70.0
_MORE_SAMPLES = "Raise num_samples, in the fit too if the posterior stores its draws, or enlarge an ensemble."
_OTHER_METHOD = 'This method takes a fixed number. For more, pass method="tangents" and a larger num_samples.'


@dataclass(frozen=True)
class DrawnPredictive(Predictive):
    """Of classes or labels, whose statistics are averages over draws of their probabilities."""

    _draws: list[class_draws.ClassDraws] = field(default_factory=list, init=False, repr=False)

    @abstractmethod
    def _source(self) -> class_draws.DrawSource: ...

    def _by_row(self, name: str, *extras: Tensor) -> Tensor:
        """A method of `ClassDraws`. A graph draws for all rows at once, so its statistics share the draws."""
        if not is_in_graph(self.output.mean):
            return self._source().statistic(name, *extras)
        if not self._draws:
            source = self._source()
            self._draws.append(source.draw(*source.tables))
        return getattr(self._draws[0], name)(*extras)


class Categorical(DrawnPredictive):
    """One of several classes, by a softmax."""

    likelihood = Classification()

    def statistic(self, name: str) -> Tensor:
        return self._each(name)

    def distance(self) -> Tensor:
        return super().distance().mean(-1)

    def mutual_information(self) -> Tensor:
        """S draws can show no more than log S, and within a nat of that they show too little."""
        found = super().mutual_information()
        count = self._draw_count()
        most = math.log(count)
        may_saturate = count < self.output.mean.shape[-1] and not is_observed((found,))
        if may_saturate and (found > max(most - 1, most / 2)).any():
            are_methods_draws = self.samples is not None or isinstance(self.output.factors, SoftmaxSummary)
            warnings.warn(
                f"some mutual information is near {most:.2f} nats, the most that {count} draws can show, so "
                f"read it as a lower bound. {_MORE_SAMPLES if are_methods_draws else _OTHER_METHOD}",
                stacklevel=3,
            )
        return found

    def _draw_count(self) -> int:
        if self.samples is not None:
            return len(self.samples)
        return class_draws.draw_count(self.output.mean.shape[-1])

    def decision(self) -> Tensor:
        return self._each("decision")

    def log_likelihood(self, targets: Tensor) -> Tensor:
        if targets.is_floating_point():
            shares = targets.flatten(0, -2)
            labels = torch.arange(shares.shape[1], device=shares.device).expand_as(shares)
            return self._each("log_likelihood", labels, shares)
        column = targets.reshape(-1, 1)
        return self._each("log_likelihood", column.clamp(min=0), self.likelihood.counted(column))

    def loss(self, targets: Tensor) -> Tensor:
        if targets.is_floating_point():
            return 1 - targets.gather(-1, self.decision()[..., None])[..., 0]
        return widened(self.decision() != targets).where(self.likelihood.counted(targets), math.nan)

    def scores(self, targets: Tensor) -> Scores:
        column = targets.reshape(-1, 1)
        found = self._each("scores", column.clamp(min=0), self.likelihood.counted(column))
        confidence, decision, log_likelihood = found.unbind(-1)
        return Scores(confidence, (decision != targets).to(found.dtype), -log_likelihood, -log_likelihood)

    def _each(self, name: str, *extras: Tensor) -> Tensor:
        result = self._by_row(name, *extras)
        return result.view(*self.output.mean.shape[:-1], *result.shape[1:])

    def _source(self) -> class_draws.DrawSource:
        output = self.output
        mean = widened(output.mean).reshape(-1, self.likelihood.classes(output.mean))
        if self.samples is not None:
            return class_draws.from_samples(self.samples, mean.shape)
        indices = None if output.indices is None else output.indices.flatten(0, -2)
        return class_draws.from_gaussian(mean, output.factors or output.within_rows(), indices, self.seed)


class Summarized(Categorical):
    """Classes, from a `SoftmaxSummary` of draws that were too many to keep."""

    scores = Predictive.scores

    @property
    def summary(self) -> Any:
        return self.output.factors

    def statistic(self, name: str) -> Tensor:
        result = self.summary.statistic(name)
        mean, var = self.output[:2]
        if var.requires_grad:  # Adding an empty sum makes a backward pass raise, as for `var`.
            result = result + var[:0].sum()
        return result if mean.dim() == 2 else result.view(mean.shape[:-1] + result.shape[1:])

    def decision(self) -> Tensor:
        return self.statistic("probs").argmax(-1)

    def log_likelihood(self, targets: Tensor) -> Tensor:
        probs = self.statistic("probs")
        tiny = torch.finfo(probs.dtype).tiny
        if targets.is_floating_point():
            return (targets * probs.clamp_min(tiny).log()).sum(-1)
        probs = probs.gather(-1, targets.clamp(min=0)[..., None])[..., 0]
        return probs.clamp_min(tiny).log().where(self.likelihood.counted(targets), 0)

    def _draw_count(self) -> int:
        return self.summary.count


@dataclass(frozen=True)
class Swept(Summarized):
    """Classes without a gradient: one sweep over the draws serves every method. `output` is untempered."""

    temperature: float

    @cached_property
    def summary(self) -> SoftmaxSummary | GaussianSummary:
        if self.samples is not None:
            return SoftmaxSummary.of_samples(self.samples.flatten(1, -2), self.temperature)
        output = self.output
        covariance = output.factors or output.within_rows()
        return SoftmaxSummary.of_gaussian(output.mean.flatten(0, -2), covariance, self.seed, self.temperature)

    def log_likelihood(self, targets: Tensor) -> Tensor:
        if not targets.is_floating_point() and not is_in_graph(targets):
            found = super().log_likelihood(targets)
            if (found > _LEAST_SUMMED).all():
                return found
        return Categorical(self.output.tempered(self.temperature), None, self.seed).log_likelihood(targets)


class SweptGaussian(Swept):
    """The same for a few Gaussian logits. Their draws outnumber them, so no ceiling is near."""

    mutual_information = Predictive.mutual_information

    @cached_property
    def summary(self) -> GaussianSummary:
        output = self.output
        covariance = output.factors or output.within_rows()
        return GaussianSummary(output.mean.flatten(0, -2), covariance, self.seed, self.temperature)


class Bernoulli(DrawnPredictive):
    """Each label is a pair of classes, of which the second is "yes"."""

    likelihood = Multilabel()

    def statistic(self, name: str) -> Tensor:
        result = self._each(name)
        return result if result.dim() == self.output.mean.dim() else result[..., 1]

    def decision(self) -> Tensor:
        # Outside `top_k` the probability is NaN, but a Gaussian logit's mean still says which side wins.
        return self.output.mean > 0 if self.samples is None else self.statistic("probs") > 0.5

    def log_likelihood(self, targets: Tensor) -> Tensor:
        column = targets.reshape(-1, 1)
        labels = torch.arange(2, device=column.device).expand(column.shape[0], 2)
        shares = torch.cat([1 - column, column], 1) * self.likelihood.counted(column)
        return self._each("log_likelihood", labels, shares)

    def loss(self, targets: Tensor) -> Tensor:
        return (self.decision().byte() - targets).abs().where(self.likelihood.counted(targets), math.nan)

    def nonconformity(self, targets: Tensor) -> Tensor:
        return -self.log_likelihood(torch.ones_like(targets)).where(targets > 0.5, math.nan)

    def _each(self, name: str, *extras: Tensor) -> Tensor:
        result = self._by_row(name, *extras)
        return result.view(self.output.mean.shape + result.shape[1:])

    def _source(self) -> class_draws.DrawSource:
        mean = widened(self.output.mean).flatten()
        if self.samples is not None:
            return class_draws.from_samples(self.samples, (mean.shape[0], 1))
        return class_draws.from_gaussian(mean[:, None], Independent(self.output.var.reshape(-1, 1)), None, 0)


@dataclass(frozen=True)
class SweptLabels(Bernoulli):
    """Gaussian labels without a gradient: one sweep serves every method. `output` is untempered."""

    temperature: float

    @cached_property
    def summary(self) -> GaussianSummary:
        mean, var = self.output.mean.reshape(-1, 1), self.output.var.reshape(-1, 1)
        return GaussianSummary(mean, Independent(var), self.seed, self.temperature)

    def _by_row(self, name: str, *extras: Tensor) -> Tensor:
        if name != "log_likelihood":
            return self.summary.statistic(name)
        labels, shares = extras
        logs = self.summary.statistic("probs").log().where(shares > 0, 0)
        if not is_in_graph(logs) and (logs > _LEAST_SUMMED).all():
            return (shares * logs).sum(1)
        return Bernoulli(self.output.tempered(self.temperature), None, self.seed)._by_row(
            name, labels, shares
        )

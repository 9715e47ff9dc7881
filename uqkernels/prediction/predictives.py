"""The predictive distribution of the targets, for each likelihood. `Prediction` documents the methods."""

import math
import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from uqkernels._core.graphs import is_in_graph
from uqkernels._core.locks import cached_property
from uqkernels._core.precision import widened
from uqkernels._core.torch_internals import constant_when_compiled, transform_active
from uqkernels.backends.interface.softmax import FEW_CLASSES
from uqkernels.backends.selection import active_backend
from uqkernels.ops.fused import is_observed, needs_grad
from uqkernels.prediction import class_draws, mixtures
from uqkernels.prediction.covariances import Blocks, Certain, Independent
from uqkernels.prediction.estimate import Estimate
from uqkernels.prediction.likelihoods import (
    Classification,
    Heteroscedastic,
    Multilabel,
    Regression,
    likelihood_named,
)
from uqkernels.prediction.summary import GaussianSummary, SoftmaxSummary

# Below this log-probability, a sum of probabilities may have lost draws to underflow.
_LEAST_SUMMED = -70.0
# Sets and intervals are wider by this share, so that rounding cannot exclude a tie at their edge.
_ROUNDING = 1e-5
_MORE_SAMPLES = "Raise num_samples, in the fit too if the posterior stores its draws, or enlarge an ensemble."
_OTHER_METHOD = 'This method takes a fixed number. For more, pass method="tangents" and a larger num_samples.'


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


@dataclass(frozen=True)
class Normal(Predictive):
    """A real target: the output, plus Gaussian noise."""

    is_overfitted: bool = False
    likelihood = Regression()

    def mixture(self, noise: bool) -> tuple[mixtures.Mixture, torch.Size]:
        mean = self.decision()
        if not noise:
            return mixtures.equal_parts(mean[None], self.epistemic()[None]), mean.shape
        self._require_noise()
        if self.samples is not None:
            return mixtures.equal_parts(*self.likelihood.split(self.samples, self.noise_var)), mean.shape
        return self._gaussian_mixture(), mean.shape

    def entropy(self) -> Tensor:
        return (2 * math.pi * math.e * self._variance()).log() / 2

    def mutual_information(self) -> Tensor:
        return (self.epistemic() / self.aleatoric()).log1p() / 2

    def epistemic(self) -> Tensor:
        return self.likelihood.split(self.output.var)[0]

    def aleatoric(self) -> Tensor:
        self._require_noise()
        return self.likelihood.split(self.output.mean, self.noise_var)[1]

    def doubt(self) -> Tensor:
        return self.epistemic() if self.noise_var is None else self.epistemic() / self.aleatoric()

    def confidence(self) -> Tensor:
        return -self._variance() if self._knows_noise() else -self.epistemic()

    def decision(self) -> Tensor:
        return self.likelihood.split(self.output.mean)[0]

    def log_likelihood(self, targets: Tensor) -> Tensor:
        # Missing targets are filled in, since a NaN in a branch that is not taken still reaches the gradient.
        counted = self.likelihood.counted(targets)
        filled = targets.where(counted, self.decision().detach())
        return self.mixture(True)[0].log_prob(filled.flatten()).view(targets.shape).where(counted, 0)

    def loss(self, targets: Tensor) -> Tensor:
        return (self.decision() - targets).square()

    def conformal_set(self, score: float) -> Tensor:
        raise ValueError("prediction_set is for classes and labels. For real targets, use interval")

    def conformal_interval(self, score: float) -> tuple[Tensor, Tensor]:
        """The targets whose nonconformity is at most `score`, up to rounding."""
        mean = self.decision()
        width = score * self._variance().sqrt()
        width = width * (1 + _ROUNDING) + 4 * torch.finfo(mean.dtype).eps * mean.abs()
        return mean - width, mean + width

    def nonconformity(self, targets: Tensor) -> Tensor:
        return (targets - self.decision()).abs() * self._variance().rsqrt()

    def _gaussian_mixture(self) -> mixtures.Mixture:
        return mixtures.equal_parts(self.decision()[None], self._variance()[None])

    def _variance(self) -> Tensor:
        return self.epistemic() + self.aleatoric()

    def _knows_noise(self) -> bool:
        return not self.is_overfitted and (self.noise_var is not None or not self.likelihood.has_noise)

    def _require_noise(self) -> None:
        if not self._knows_noise():
            raise ValueError(
                "the observation noise is unknown, as none was fitted or the model overfits its training "
                "data. Call predictor.calibrate(loader) on held-out data. epistemic() and "
                "interval(noise=False) work without it"
            )


class HeteroscedasticNormal(Normal):
    """The output also holds the log-variance of the noise, which is uncertain too."""

    likelihood: Heteroscedastic = Heteroscedastic()

    def aleatoric(self) -> Tensor:
        self._require_noise()
        if self.samples is not None:
            return self.likelihood.split(self.samples)[1].mean(0)
        return self.likelihood.split(self.output.mean + self.output.var / 2)[1]

    def distance(self) -> Tensor:
        return super().distance().mean(-1, keepdim=True)

    def _gaussian_mixture(self) -> mixtures.Mixture:
        output = self.output
        mean, log_var = self.likelihood.halves(output.mean)
        var, log_var_var = self.likelihood.halves(output.var)
        cov = torch.zeros_like(var)  # Of each mean with its log-variance.
        if isinstance(output.factors, Blocks):
            cov = output.factors.table[:, 0, 1]
        elif output.cov is not None and output.indices is None:
            half = var.shape[-1]
            cov = Blocks.within(output.cov, 2 * half).table.diagonal(half, 1, 2)
        return mixtures.uncertain_noise(mean, var, log_var, log_var_var, cov)


_PREDICTIVES: dict[str, Callable[..., Predictive]] = {
    Classification.name: Categorical,
    Multilabel.name: Bernoulli,
    Regression.name: Normal,
    Heteroscedastic.name: HeteroscedasticNormal,
}


def predictive(
    likelihood: str, output: Estimate, noise_var: Tensor | None, seed: int, temperature: float | None = None
) -> Predictive:
    if isinstance(output.factors, SoftmaxSummary):  # Its sums include the temperature.
        return Summarized(output, noise_var, seed)
    kind = _PREDICTIVES[likelihood_named(likelihood).name]
    if not isinstance(temperature, Tensor) and (swept := _sweep_for(kind, output)):
        return swept(output, noise_var, seed, temperature or 1.0)
    return kind(output.tempered(temperature), noise_var, seed)


def novelty(distance: Tensor, doubt: Tensor, usual_doubt: float | None) -> Tensor:
    """The distance, raised where the doubt is unusual. Less doubt says little, as a softmax may saturate."""
    factor = torch.ones_like(doubt) if usual_doubt is None else 1 + doubt / usual_doubt
    return (distance * factor).detach()


@constant_when_compiled
def _least_probability(score: float) -> float:
    return math.exp(-score * (1 + _ROUNDING)) * (1 - _ROUNDING)


def _sweep_for(kind: Callable[..., Predictive], output: Estimate) -> Callable[..., Predictive] | None:
    """The predictive that finds the statistics of this `kind` in one sweep, if any can."""
    mean, var, cov, indices, samples, factors, _ = output
    if kind not in (Categorical, Bernoulli) or isinstance(factors, Certain):
        return None
    tensors = mean, var, cov, samples, getattr(factors, "table", None)
    if needs_grad(tensors) or transform_active():
        return None
    is_gaussian = samples is None or factors is not None
    if kind is Bernoulli:
        return SweptLabels if is_gaussian else None
    if mean.dim() < 2 or indices is not None:
        return None
    if mean.shape[-1] <= FEW_CLASSES:
        return SweptGaussian if is_gaussian and mean.shape[-1] > 1 else None
    if mean.numel() == 0:
        return None
    if is_in_graph(mean):
        # Without a kernel, as in a portable graph, the reference would unroll its loop over the draws.
        return Swept if active_backend(mean) != "reference" else None
    return None if is_observed(tensors) else Swept

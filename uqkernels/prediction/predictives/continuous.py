"""The predictive distributions of real targets."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from uqkernels.prediction import mixtures
from uqkernels.prediction.covariances import Blocks
from uqkernels.prediction.likelihoods import (
    Heteroscedastic,
    Regression,
)
from uqkernels.prediction.predictives.base import ROUNDING, Predictive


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
        width = width * (1 + ROUNDING) + 4 * torch.finfo(mean.dtype).eps * mean.abs()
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

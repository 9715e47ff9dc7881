"""The predictive distribution of the held-out decisions, as a function of what calibration searches for."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from uqkernels.calibration import tails
from uqkernels.calibration.decisions import Decisions
from uqkernels.prediction.class_draws import standard_normals
from uqkernels.prediction.covariances import Blocks, Certain, Independent
from uqkernels.prediction.estimate import Estimate
from uqkernels.prediction.likelihoods import Likelihood
from uqkernels.prediction.predictives.base import Predictive
from uqkernels.prediction.predictives.choice import predictive
from uqkernels.prediction.predictives.classes import Categorical

# The search takes fewer draws than a prediction does, as their error averages out over the decisions.
_DRAWS = 64


class Unscaled(NamedTuple):
    """A group of decisions under one prior, before the scale and the temperature.

    Attributes:
        deviations: draws of the noise, [S, R, K], unless quadrature serves.
        tail_var: the variance of the logits in each bin of the tail.
    """

    decisions: Decisions
    estimate: Estimate
    deviations: Tensor | None = None
    tail_var: Tensor | float = 0.0

    @classmethod
    def of(cls, x: Decisions, is_sampled: bool, prior: int | None, seed: int) -> "Unscaled":
        """`prior` is an index into the decisions' noise. With None, the outputs are certain."""
        size = tails.TOP if x.tail.numel() else x.mean.shape[1]
        mean = x.mean[:, :size]
        if prior is None:
            var = torch.zeros_like(mean)
            return cls(x, Estimate(mean, var, factors=Certain(var)))

        noise = x.noise[:, min(prior, x.noise.shape[1] - 1)]
        if not is_sampled:
            covariance = Blocks(noise) if noise.dim() == 3 else Independent(noise)
            if size <= 2:
                return cls(x, Estimate(mean, covariance.variances(), factors=covariance))
            normals = standard_normals(_DRAWS, x.mean.shape[1], seed).to(mean)
            noise = covariance.noise(covariance.where(x.mean > -math.inf).root(), normals).mT
        deviations = noise.transpose(0, 1)
        deviations, tail_var = tails.centred(x.mean, deviations) if x.tail.numel() else (deviations, 0.0)
        # With the draws innermost in memory, the loops over them vectorize.
        deviations = deviations.movedim(0, -1).contiguous().movedim(-1, 0)
        return cls(x, Estimate(mean, deviations.square().mean(0)), deviations, tail_var)

    def predictive(
        self,
        likelihood: Likelihood,
        scale: Tensor,
        temperature: Tensor | None,
        noise: Tensor | None,
        seed: int,
    ) -> tuple[Predictive, Tensor]:
        """The distribution and its targets. The three tensors have an element for each decision, [R, 1]."""
        x = self.decisions
        estimate = self.estimate.scaled(scale).tempered(temperature)
        if self.deviations is not None:
            # The draws are most of the work, so they take both factors in one step.
            factor = scale.sqrt() if temperature is None else scale.sqrt() / temperature
            estimate = estimate._replace(samples=torch.addcmul(estimate.mean, self.deviations, factor))
        if not x.tail.numel():
            targets = x.targets if likelihood.couples_outputs else x.targets[:, None]
            return predictive(likelihood.name, estimate, noise, seed), targets

        # The whole tail becomes one more class.
        assert temperature is not None
        rest = tails.tail_logit(x.mean, x.tail, self.tail_var * scale, temperature)
        top = estimate.mean[None] if estimate.samples is None else estimate.samples
        parts = [part.movedim(0, -1) for part in (top, rest.expand(len(top), -1, -1))]
        draws = torch.cat(parts, 1).movedim(-1, 0)
        return Categorical(Estimate(draws[0], draws[0], samples=draws), None, seed), x.targets

"""What a Predictor returns."""

import math
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import Any

import torch
from torch import Tensor

from uqkernels._core import torch_internals
from uqkernels._core.precision import widened
from uqkernels.likelihoods import (
    Classification,
    Heteroscedastic,
    Likelihood,
    Regression,
    likelihood_named,
)
from uqkernels.prediction import categorical, continuous
from uqkernels.prediction.pieces import blocks
from uqkernels.prediction.risks import RiskCurve

__all__ = ["Prediction", "RiskCurve"]


@dataclass(frozen=True, eq=False)
class Prediction:
    """The distribution of a model's output, and the decisions that follow from it.

    A decision is a row of class logits, one label of several, or one real number. Methods return an element
    for each, in float32 or wider. They average over `samples` if there are any, and otherwise over a Gaussian
    with `cov` or `var`. With `top_k`, a softmax holds the other logits at their means, and the other labels
    or numbers get NaN.

    Attributes:
        mean: the expected output, in the output's shape and dtype. For "adjoint" and "tangents", that is
            the model's ordinary output.
        var: its variance from uncertain parameters and inputs, in float32 or wider. It does not include
            observation noise. Outside `top_k` it is NaN.
        cov: [B, K, K], the covariance within each example of the K elements of `mean.flatten(1)`, or of
            those that `indices` names. It is None for "moments", and for K above 128 without `top_k`.
        indices: with `top_k`, the [B, ..., top_k] indices of the largest means along the last dimension.
        likelihood: "classification", "multilabel", "regression" or "heteroscedastic".
        noise_var: for "regression", the variance of the observation noise.
        samples: [S, *mean.shape], draws of the output.
        seed: decides the Gaussian draws, which are the same for every example.
        risks: what `abstain` takes its threshold from.
    """

    mean: Tensor
    var: Tensor
    cov: Tensor | None = None
    indices: Tensor | None = None
    _: KW_ONLY
    likelihood: str | None = None
    noise_var: Tensor | None = None
    samples: Tensor | None = None
    seed: int = 0
    risks: RiskCurve | None = None

    def probs(self) -> Tensor:
        """The expected softmax or sigmoid, in the output's shape."""
        return self._per_class("probs", categorical.probs)

    def probs_var(self) -> Tensor:
        """The variance of the softmax or sigmoid, in the output's shape."""
        return self._per_class("probs_var", categorical.probs_var)

    def max_prob(self) -> Tensor:
        """The probability of the likeliest class, or of the likelier answer for each label."""
        return self._per_decision("max_prob", lambda *draws: categorical.probs(*draws).amax(-1))

    def entropy(self) -> Tensor:
        """In nats: of `probs`, or of a Gaussian with a real target's predictive variance."""
        if isinstance(self._kind("entropy"), Regression):
            return (2 * math.pi * math.e * (self.epistemic() + self.aleatoric())).log() / 2
        return self._per_decision("entropy", categorical.entropy)

    def mutual_information(self) -> Tensor:
        """Between the target and the parameters, in nats. A real target is taken to be Gaussian."""
        if isinstance(self._kind("mutual_information"), Regression):
            return (self.epistemic() / self.aleatoric()).log1p() / 2
        return self._per_decision("mutual_information", categorical.mutual_information)

    def epistemic(self) -> Tensor:
        """What more data could remove: the mutual information, or the variance of a real target's mean."""
        kind = self._kind("epistemic")
        return kind.split(self.var)[0] if isinstance(kind, Regression) else self.mutual_information()

    def aleatoric(self) -> Tensor:
        """What it could not: the expected entropy, or the expected variance of a real target's noise."""
        kind = self._kind("aleatoric")
        if not isinstance(kind, Regression):
            return self._per_decision("aleatoric", categorical.expected_entropy)
        if not isinstance(kind, Heteroscedastic):
            return kind.split(self.mean, self._noise())[1]
        if self.samples is not None:
            return kind.split(self.samples)[1].mean(0)
        return kind.split(self.mean + self.var / 2)[1]

    def interval(self, level: float = 0.95, noise: bool = True) -> tuple[Tensor, Tensor]:
        """The ends of a central interval for a real target.

        With `noise=False` it is for the target's mean, and Gaussian. Logits have no noise, so for classes
        and labels it is that of the logits either way.
        """
        if not 0 < level < 1:
            raise ValueError(f"level must lie between 0 and 1, as 0.95 does, got {level}")
        kind = None if self.likelihood is None and not noise else self._kind("interval")
        mean, var = widened(self.mean), widened(self.var)
        if isinstance(kind, Regression):
            mean, var = kind.split(mean)[0], self.epistemic()
        if isinstance(kind, Regression) and noise:
            mixture = self._mixture(kind)
        else:
            mixture = continuous.equal_parts(mean[None], var[None])
        low, high = (mixture.quantile((1 - level) / 2, side).view(mean.shape) for side in (-1, 1))
        return low, high

    def log_likelihood(self, targets: Any) -> Tensor:
        """The log of each target's predictive probability or density, differentiably. Ignored ones get 0."""
        kind = self._kind("log_likelihood")
        targets = kind.targets(self.mean, targets)
        if isinstance(kind, Regression):
            return self._mixture(kind).log_prob(targets.flatten()).view(targets.shape)
        column = targets.reshape(-1, 1)
        if isinstance(kind, Classification):
            labels, shares = column.clamp(min=0), kind.counted(column)
        else:
            labels = torch.arange(2, device=column.device).expand(len(column), 2)
            shares = torch.cat([1 - column, column], 1) * kind.counted(column)
        return self._per_decision("log_likelihood", categorical.log_likelihood, labels, shares)

    def decision(self) -> Tensor:
        """The likeliest class, whether each label is likelier than not, or a real target's mean."""
        kind = self._kind("decision")
        if isinstance(kind, Regression):
            return kind.split(self.mean)[0]
        if isinstance(kind, Classification):
            return self._per_decision("decision", lambda *draws: categorical.probs(*draws).argmax(-1))
        # Outside `top_k` the probability is NaN, but a Gaussian logit's mean still says which side wins.
        return self.mean > 0 if self.samples is None else self.probs() > 0.5

    def confidence(self) -> Tensor:
        """What abstention ranks by: `max_prob`, or minus a real target's predictive variance."""
        if not isinstance(self._kind("confidence"), Regression):
            return self.max_prob()
        if self.likelihood == "regression" and self.noise_var is None:
            return -self.epistemic()
        return -(self.epistemic() + self.aleatoric())

    def loss(self, targets: Any) -> Tensor:
        """What risk averages: 1 for a wrong `decision`, or its squared error. Ignored targets get NaN."""
        kind = self._kind("loss")
        targets, decision = kind.targets(self.mean, targets), self.decision()
        if isinstance(kind, Regression):
            return (decision - targets).square()
        wrong = decision != targets if isinstance(kind, Classification) else (decision.byte() - targets).abs()
        return widened(wrong).where(kind.counted(targets), math.nan)

    def abstain(self, risk: float) -> Tensor:
        """True for the decisions to withhold, so that on held-out data the rest lost at most `risk` each."""
        if self.risks is None:
            raise ValueError("abstain needs a threshold from held-out data: call predictor.calibrate(loader)")
        return ~(self.confidence() >= self.risks.threshold(risk))

    def _kind(self, method: str) -> Likelihood:
        if self.likelihood is None:
            raise ValueError(
                f"{method} needs to know what the output means: give the Predictor likelihood="
                '"classification", "multilabel", "regression" or "heteroscedastic"'
            )
        return likelihood_named(self.likelihood)

    def _noise(self) -> Tensor:
        if self.noise_var is None:
            raise ValueError(
                "the observation noise is unknown until predictor.calibrate(loader) fits it. "
                "epistemic() and interval(noise=False) work without it"
            )
        return self.noise_var

    def _per_class(self, method: str, statistic: Callable[..., Tensor]) -> Tensor:
        result = self._per_decision(method, statistic)
        return result if self.likelihood == "classification" else result[..., 1]

    def _per_decision(self, method: str, statistic: Callable[..., Tensor], *extras: Tensor) -> Tensor:
        kind = self._kind(method)
        if isinstance(kind, Regression):
            raise ValueError(
                f'{method} is for classes and labels. For "{kind.name}", use epistemic, aleatoric or interval'
            )
        is_softmax = isinstance(kind, Classification)
        classes = kind.classes(self.mean) if isinstance(kind, Classification) else 1
        mean = widened(self.mean).reshape(-1, classes)
        var = self.var.to(mean.dtype).reshape(mean.shape)
        if self.samples is not None:
            logits = widened(self.samples).reshape(len(self.samples), *mean.shape)
            source = categorical.from_samples(logits.transpose(0, 1))
        elif not is_softmax:
            source = categorical.from_margin(mean[:, 0], var[:, 0])
        else:
            indices = None if self.indices is None else self.indices.flatten(0, -2)
            spread = var if indices is None else var.gather(1, indices)
            if self.cov is not None:
                spread = blocks(self.cov.to(mean.dtype), spread.shape[1])
            source = categorical.from_gaussian(mean, spread, indices, self.seed)
        result = source.each(statistic, *extras)
        return result.view(self.mean.shape[: -1 if is_softmax else None] + result.shape[1:])

    def _mixture(self, kind: Regression) -> continuous.Mixture:
        noise = None if isinstance(kind, Heteroscedastic) else self._noise()
        if self.samples is not None:
            return continuous.equal_parts(*kind.split(self.samples, noise))
        if not isinstance(kind, Heteroscedastic):
            mean, noise = kind.split(self.mean, noise)
            return continuous.equal_parts(mean[None], (self.var + noise)[None])
        (mean, log_var), (var, log_var_var) = kind.halves(self.mean), kind.halves(self.var)
        cov, half = torch.zeros_like(var), var.shape[-1]
        if self.cov is not None and self.indices is None:
            cov = blocks(self.cov, 2 * half).diagonal(half, 1, 2)
        return continuous.uncertain_noise(mean, var, log_var, log_var_var, cov)


# So that an exported program can return them.
torch_internals.register_container(Prediction, "uqkernels.Prediction", ("likelihood", "seed"))
torch_internals.register_container(RiskCurve, "uqkernels.RiskCurve")

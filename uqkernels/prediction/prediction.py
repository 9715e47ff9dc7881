"""What a Predictor returns."""

import math
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any

import torch
from torch import Tensor

from uqkernels._core import torch_internals
from uqkernels._core.graphs import is_in_graph, look_up
from uqkernels._core.precision import without_autocast
from uqkernels._core.sizes import surely
from uqkernels.prediction.conformal import Quantiles
from uqkernels.prediction.estimate import Estimate
from uqkernels.prediction.likelihoods import Multilabel, as_tensor, likelihood_named, with_classes_last
from uqkernels.prediction.predictives.base import Predictive, novelty
from uqkernels.prediction.predictives.choice import predictive
from uqkernels.prediction.predictives.classes import Swept, SweptLabels
from uqkernels.prediction.predictives.continuous import Normal
from uqkernels.prediction.risks import NEEDS_TOLERANCE, RiskCurve

# With so few outputs, another sweep is cheaper than the sums that would show that nothing has changed.
_FEW_OUTPUTS = 256
# Another batch or device may round a novelty differently. This share keeps a tie at the threshold familiar.
_ROUNDING = 1e-3
NO_FEATURES = (
    "{} needs statistics of the last layer's features, and there are none. A posterior from a file of format "
    "1, 2 or 3 needs a new fit. One that was not fitted takes them from predictor.calibrate(loader), with "
    "targets. It takes a posterior, more than a few examples, and an output from a linear or conv layer."
)


@dataclass(frozen=True, eq=False)
class Prediction:
    """The distribution of a model's output, and the decisions that follow from it.

    A decision is a row of class logits, one label of several, or one real number. Methods return an element
    for each, in float32 or wider. They average over `samples` if there are any, and otherwise over a Gaussian
    with `cov` or `var`. With `top_k`, a softmax lets the other logits move only together, and the other
    labels or numbers get NaN.

    Attributes:
        mean: the expected output, in the output's shape and dtype. For the linearized methods, that is
            the model's ordinary output.
        var: its variance from uncertain parameters and inputs, in float32 or wider. It does not include
            observation noise. Outside `top_k` it is NaN.
        cov: [B, K, K], the covariance within each example of the K elements of `mean.flatten(1)`, or of
            those that `indices` names. It is None for "moments", and for K above 128 without `top_k`.
            "margin" has it for any K, and forms it when it is read.
        indices: with `top_k`, the [B, ..., top_k] indices of the largest means, along `class_dim`.
        likelihood: "classification", "multilabel", "regression" or "heteroscedastic".
        noise_var: for "regression", the variance of the observation noise.
        samples: [S, *mean.shape], draws of the output.
        seed: decides the Gaussian draws, which are the same for every example.
        risks: what `abstain` takes its threshold from.
        quantiles: what `interval` and `prediction_set` take theirs from.
        factors: the covariance within each decision, where `cov` does not hold it. Its form is private.
        class_dim: the dimension of the classes, if it is not the last. `mean`, `probs` and all else that
            has an element for each output keep the model's layout.
        temperature: divides the logits, with their noise, before the softmax or sigmoid.
        objection: why the Predictor's likelihood does not apply to this output, so that there is none.
        is_stale: whether the model had changed since `calibrate` when this was predicted. All that has a
            guarantee then raises. On a GPU or in a compiled graph it is a tensor.
        is_overfitted: whether the model overfits its real targets, so that its noise is unknown.
        distance: the features' part in `novelty`, in a shape that expands to that of `mean`.
        usual_doubt: what `novelty` compares the posterior's doubt with.
        novelties: the held-out ones, which `unfamiliar` takes its threshold from.
    """

    # `_held` is for `_shared`. As a slot it is no field, and no part of a copy.
    __slots__ = ("__dict__", "__weakref__", "_held")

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
    quantiles: Quantiles | None = None
    factors: Any = None
    class_dim: int | None = None
    temperature: float | None = None
    objection: str | None = None
    is_stale: bool | Tensor | None = None
    is_overfitted: bool | None = None
    distance: Tensor | None = None
    usual_doubt: float | None = None
    novelties: Quantiles | None = None

    def probs(self) -> Tensor:
        """The expected softmax or sigmoid, in the output's shape."""
        return self._laid_out(self._predictive("probs").statistic("probs"))

    def probs_var(self) -> Tensor:
        """The variance of the softmax or sigmoid, in the output's shape."""
        return self._laid_out(self._predictive("probs_var").statistic("probs_var"))

    def max_prob(self) -> Tensor:
        """The probability of the likeliest class, or of the likelier answer for each label."""
        return self._laid_out(self._predictive("max_prob").statistic("max_prob"))

    def entropy(self) -> Tensor:
        """In nats: of `probs`, or of a Gaussian with a real target's predictive variance."""
        return self._laid_out(self._predictive("entropy").entropy())

    def mutual_information(self) -> Tensor:
        """Between the target and the parameters, in nats. A real target is taken to be Gaussian."""
        return self._laid_out(self._predictive("mutual_information").mutual_information())

    def epistemic(self) -> Tensor:
        """What more data could remove: the mutual information, or the variance of a real target's mean."""
        return self._laid_out(self._predictive("epistemic").epistemic())

    def aleatoric(self) -> Tensor:
        """What it could not: the expected entropy, or the expected variance of a real target's noise."""
        return self._laid_out(self._predictive("aleatoric").aleatoric())

    def interval(self, level: float = 0.95, noise: bool = True) -> tuple[Tensor, Tensor]:
        """The ends of a central interval for a real target.

        After `calibrate` it is conformal: a multiple of the predictive standard deviation that covers at
        that level on data like the held-out data. With `noise=False` it is for the target's mean, and
        Gaussian. Logits have no noise, so for classes and labels it is that of the logits either way.
        """
        _check_level(level)
        calibrated = self._predictive("interval") if noise and self.quantiles else None
        if isinstance(calibrated, Normal):
            self._require_same_model("interval")
            low, high = calibrated.conformal_interval(look_up(self.quantiles, "at", level))
            return self._laid_out(low), self._laid_out(high)
        # The interval of the output itself is the same for every likelihood.
        own = replace(self, likelihood=Multilabel.name) if self.likelihood is None and not noise else self
        mixture, shape = own._predictive("interval", is_tempered=False).mixture(noise)
        low, high = (mixture.quantile((1 - level) / 2, side).view(shape) for side in (-1, 1))
        return self._laid_out(low), self._laid_out(high)

    def prediction_set(self, level: float = 0.9) -> Tensor:
        """Booleans in the shape of `probs`: classes, or labels, that hold a true one at that level."""
        _check_level(level)
        predictive = self._predictive("prediction_set")
        if self.quantiles is None:
            raise ValueError(
                "prediction_set needs scores from held-out data: call predictor.calibrate(loader)"
            )
        self._require_same_model("prediction_set")
        return self._laid_out(predictive.conformal_set(look_up(self.quantiles, "at", level)))

    def log_likelihood(self, targets: Any) -> Tensor:
        """The log of each target's predictive probability or density, differentiably. Ignored ones get 0.

        Where logits have a variance of exactly zero, the gradient in that variance is given as zero.
        """
        return self._laid_out(self._predictive("log_likelihood").log_likelihood(self._targets(targets)))

    def decision(self) -> Tensor:
        """The likeliest class, whether each label is likelier than not, or a real target's mean."""
        return self._laid_out(self._predictive("decision").decision())

    def confidence(self) -> Tensor:
        """What abstention ranks by: `max_prob`, or minus a real target's predictive variance."""
        return self._laid_out(self._predictive("confidence").confidence())

    def loss(self, targets: Any) -> Tensor:
        """The chance that `decision` is wrong, or its squared error. Missing targets get NaN."""
        return self._laid_out(self._predictive("loss").loss(self._targets(targets)))

    def abstain(self, risk: float, confidence: float = 0.9, tolerance: float | None = None) -> Tensor:
        """True for the decisions to withhold, so that at most the share `risk` of the others are wrong.

        That holds with this `confidence` over the draw of the held-out data, for data like them.
        Real targets need a `tolerance`: an answer is wrong if it misses its target by more.
        """
        own = self.confidence()
        risks = self.risks
        is_real = not likelihood_named(self.likelihood).has_logits
        if risks is None:
            raise ValueError("abstain needs a threshold from held-out data: call predictor.calibrate(loader)")
        self._require_same_model("abstain")
        if is_real and tolerance is None:
            raise ValueError(NEEDS_TOLERANCE)
        method = "threshold"
        if risks.counts is None and not is_real and all(surely(n == 1) for n in own.shape[1:]):
            method = "_threshold_of_single_decisions"
        return ~(own >= look_up(risks, method, risk, confidence, tolerance))

    def novelty(self) -> Tensor:
        """How far each decision's input is from the training data. It has no gradient.

        It is the squared Mahalanobis distance of the last layer's features, scaled to unit length, over their
        number. On the training data that is at most 1 on average. After `calibrate` it is multiplied by
        1 + doubt / usual doubt. The doubt is `epistemic`, for "regression" over the noise, and the usual one
        is what a tenth of the held-out decisions exceed.

        Both Laplace fits gather the features' statistics. Any other posterior, and one from a file of format
        1 to 3, takes them from half of the data of `calibrate`. Where the model pools or stacks the last
        layer's results, an example's decisions share the mean of its features, padding included. The steps
        of `generate` have no novelty.
        """
        predictive = self._predictive("novelty")
        if self.distance is None:
            raise ValueError(NO_FEATURES.format("novelty"))
        return self._laid_out(novelty(predictive.distance(), predictive.doubt(), self.usual_doubt))

    def unfamiliar(self, false_alarm: float = 0.05) -> Tensor:
        """True for the decisions whose `novelty` is above a conformal threshold from `calibrate`, or is NaN.

        Args:
            false_alarm: the most that are flagged of the decisions on data like the held-out data, as a share
                and on average over the draw of those data. It takes 1 / false_alarm − 1 held-out examples,
                or about twice as many if `calibrate` gathers the statistics or fits per-layer scales. With
                fewer, it warns and flags none.
        """
        if not 0 < false_alarm < 1:
            raise ValueError(f"false_alarm must lie between 0 and 1, as 0.05 does, got {false_alarm}")
        if self.distance is None:
            raise ValueError(NO_FEATURES.format("unfamiliar"))
        if self.novelties is None:
            raise ValueError(
                "unfamiliar needs a threshold from held-out data: call predictor.calibrate(loader)"
            )
        self._require_same_model("unfamiliar")
        return ~(self.novelty() <= look_up(self.novelties, "at", 1 - false_alarm) * (1 + _ROUNDING))

    def _require_same_model(self, method: str) -> None:
        message = (
            f"{method} has no guarantee, because the model's weights, buffers or layers are not those "
            "that were calibrated. Call predictor.calibrate(loader) again, or restore the model"
        )
        if isinstance(self.is_stale, Tensor) and is_in_graph(self.is_stale):
            # The check runs on the host, because one that fails on a GPU ends all work there.
            torch_internals.require_later(~self.is_stale.cpu(), message)
        elif self.is_stale:
            raise ValueError(message)

    def _predictive(self, method: str, is_tempered: bool = True) -> Predictive:
        if self.likelihood is None and self.objection:
            raise ValueError(f"{method} needs the likelihood, but {self.objection}")
        if self.likelihood is None:
            raise ValueError(
                f"{method} needs to know what the output means: give the Predictor likelihood="
                '"classification", "multilabel", "regression" or "heteroscedastic"'
            )
        held_cov = vars(self)["cov"]  # A `FactoredPrediction` must not form its own.
        output = Estimate(
            self.mean, self.var, held_cov, self.indices, self.samples, self.factors, self.distance
        )
        output = output.with_classes_at(-1, self.class_dim) if self.class_dim else output
        temperature = self.temperature if is_tempered else None
        found = predictive(self.likelihood, output, self.noise_var, self.seed, temperature)
        if self.is_overfitted and isinstance(found, Normal):
            return replace(found, is_overfitted=True)
        is_worth_holding = isinstance(found, (Swept, SweptLabels)) or is_in_graph(self.mean)
        return self._shared(found, output) if is_worth_holding and is_tempered else found

    def _shared(self, new: Predictive, output: Estimate) -> Predictive:
        """An earlier method's predictive, which has its draws already, unless a field was written to."""
        if torch.compiler.is_dynamo_compiling():
            return new
        if self.mean.is_inference() and surely(self.mean.numel() <= _FEW_OUTPUTS) and self.samples is None:
            return new
        writes = [_write_mark(x) for x in output[:5] if x is not None]
        if None in writes:
            return new
        held = getattr(self, "_held", None)
        if held is None or held[0] != writes:
            held = writes, new
            object.__setattr__(self, "_held", held)
        return held[1]

    def __getstate__(self) -> dict[str, Any]:
        return vars(self)

    def _laid_out(self, x: Tensor) -> Tensor:
        """A result with the classes last, in the model's layout."""
        return x.movedim(-1, self.class_dim) if self.class_dim and x.dim() == self.mean.dim() else x

    def _targets(self, targets: Any) -> Tensor:
        mean = self.mean
        if self.class_dim:
            targets = with_classes_last(as_tensor(targets), mean.shape, self.class_dim)
            mean = mean.movedim(self.class_dim, -1)
        return likelihood_named(self.likelihood).targets(mean, targets)


class FactoredPrediction(Prediction):
    """A Prediction whose `cov` is formed from its `factors`, each time that it is read."""

    @property
    def cov(self) -> Tensor:
        with without_autocast(self.mean.device):
            return self.factors.whole()

    @cov.setter
    def cov(self, _: Any) -> None:
        vars(self)["cov"] = None

    def __repr__(self) -> str:
        return repr(Prediction(**vars(self)))


def _write_mark(x: Tensor) -> float | None:
    """A number that changes when `x` is written to, or None if finding one would cost too much."""
    if not x.is_inference():
        return torch_internals.writes_to(x)
    # Torch counts no writes to a tensor that was made in inference mode, so its sum stands in.
    if not x.is_cpu or is_in_graph(x):
        return None
    total = float(x.sum())
    return total if math.isfinite(total) else float(x.nan_to_num(0, 0, 0).sum())


def _check_level(level: float) -> None:
    if not 0 < level < 1:
        raise ValueError(f"level must lie between 0 and 1, as 0.95 does, got {level}")


# So that an exported program can return it.
torch_internals.register_container(Prediction, "uqkernels.Prediction", ("likelihood", "seed"))
torch_internals.register_container(FactoredPrediction, "uqkernels.FactoredPrediction", ("likelihood", "seed"))

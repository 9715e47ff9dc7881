"""All that a Predictor is made of but its model, and the steps from a call's arguments to a Prediction."""

import functools
import weakref
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from uqkernels._core.precision import without_autocast
from uqkernels._core.torch_internals import without_modes
from uqkernels.calibration.result import Calibration
from uqkernels.calibration.watch import Watch
from uqkernels.engines import registry
from uqkernels.engines.linearization import differentiating
from uqkernels.estimators.auto import for_input_noise, for_output
from uqkernels.estimators.base import Estimator, Request
from uqkernels.estimators.margin.template import TemplateCovariance
from uqkernels.ops.cache import weight_cache
from uqkernels.ops.rounded import Rounding
from uqkernels.posteriors.base import Posterior
from uqkernels.posteriors.features import FeatureStatistics
from uqkernels.posteriors.forms.base import Form
from uqkernels.posteriors.sources.bayes import without_own_noise
from uqkernels.prediction.estimate import Estimate
from uqkernels.prediction.likelihoods import LIKELIHOODS
from uqkernels.prediction.prediction import FactoredPrediction, Prediction
from uqkernels.prediction.summary import SoftmaxSummary
from uqkernels.serving.replay.replayer import Replayer
from uqkernels.structure.features import FeatureTap
from uqkernels.structure.readout import Reading, Readout
from uqkernels.tracing.call import Call
from uqkernels.tracing.tree import ModelTree


@dataclass
class Derived:
    """What calls keep: the form for one prior, device and dtype, and the last check."""

    placed: tuple[list[Any], Form] | None = None
    compiled: dict[int, Any] = field(default_factory=dict)  # What `torch.compile` has made of it.
    watch: Watch = field(default_factory=Watch)
    tree: ModelTree | None = None  # That of the latest call's model.
    # For one model, and for the pipeline whose settings they hold.
    replays: tuple[nn.Module, weakref.ref, Replayer] | None = None

    def __reduce__(self) -> tuple:
        """A copy has other parameters, maybe on other devices, so it starts afresh."""
        return Derived, ()


class Answer(NamedTuple):
    """What one call has found, by which method, and in which state of the model."""

    estimate: Estimate
    reading: Reading
    method: str
    tree: ModelTree


@dataclass(frozen=True, eq=False)
class Pipeline:
    """It never changes, so threads may share one, and an interrupted change leaves the old one whole."""

    posterior: Posterior
    estimator: Estimator
    readout: Readout
    calibration: Calibration | None = None
    derived: Derived = field(default_factory=Derived)

    @property
    def likelihood(self) -> str | None:
        return self.readout.likelihood

    @property
    def features(self) -> FeatureStatistics | None:
        """What `novelty` measures from: the calibration's statistics, or else the fit's."""
        return (self.calibration and self.calibration.features) or self.posterior.record.features

    def tree_of(self, model: nn.Module | ModelTree) -> ModelTree:
        """The model's tree, which is built again only if the model has changed since the last call."""
        if isinstance(model, ModelTree):
            return model
        tree = self.derived.tree
        if tree is None or tree.model is not model or not tree.is_current():
            tree = self.derived.tree = ModelTree(model)
        return tree

    def replayed(self, model: nn.Module, args: tuple, kwargs: dict[str, Any]) -> Answer:
        """`answer`, from a record of its ops once calls of that shape have come several times."""
        if not self.estimator.is_traceable:
            return self.answer(model, args, kwargs)
        replays = self.derived.replays
        if replays is None or replays[0] is not model or replays[1]() is not self:
            replayer = Replayer(model, self.readout.output, self.estimator, registry.HISTORY)
            replays = self.derived.replays = model, weakref.ref(self), replayer
        return replays[2](functools.partial(self.answer, model), (args, kwargs))

    def answer(self, model: nn.Module, args: tuple, kwargs: dict[str, Any]) -> Answer:
        tree = self.tree_of(model)
        pipeline, request = self.for_call(self.with_distance(self.request(tree, args, kwargs)))
        return Answer(pipeline.estimate(request), request.call.reading, pipeline.estimator.name, tree)

    def request(
        self, model: nn.Module | ModelTree, args: tuple, kwargs: dict[str, Any], targets: Tensor | None = None
    ) -> Request:
        """`targets` help to find the classes. After a pass, `call.targets` lays them out."""
        tree = self.tree_of(model)
        parameters = tree.derived(self.posterior.form.subspace.parameters)
        found, likelihood = self.calibration or Calibration(), LIKELIHOODS.get(self.likelihood or "")
        form = self._placed_form(parameters)
        call = Call(without_own_noise(tree, parameters), args, kwargs, self.readout, parameters, targets)
        if call.inputs and form.independent() is None:
            raise TypeError(
                "a LinearizedPosterior takes certain inputs, not Moments. A DiagonalPosterior carries both."
            )
        scales = found.layer_scales.get if found.layer_scales else None
        sink = functools.partial(SoftmaxSummary, scale=found.scale, temperature=found.temperature)
        is_softmax = likelihood is not None and likelihood.couples_outputs
        return Request(
            call,
            form,
            likelihood,
            Rounding(call.all_parameters),
            scales,
            sink if is_softmax else None,
            found.bulk,
        )

    def with_distance(self, request: Request) -> Request:
        """Prepares a request before any pass, so that its estimate has a `distance` from the `features`."""
        if self.features and self.likelihood:
            request.call.tap = FeatureTap(self.features.layer)
        return request

    def placed_form(self, model: nn.Module) -> Form:
        """The posterior's form, with the calibration's prior and on the device of the model's parameters."""
        return self._placed_form(self.posterior.form.subspace.parameters(model))

    def place(self, model: nn.Module) -> list[Any]:
        """All that `placed_form` depends on."""
        return self._place(self.posterior.form.subspace.parameters(model))

    def for_call(self, request: Request) -> tuple["Pipeline", Request]:
        """This pipeline with the method that "auto" takes for one call, and the request to give it."""
        estimator, request = for_output(self.estimator, request)
        estimator = for_input_noise(estimator, request)
        return self if estimator is self.estimator else replace(self, estimator=estimator), request

    def estimate(self, request: Request) -> Estimate:
        estimate = self.calibrated(self.estimator.estimate(request))
        if (inputs := request.call.differentiated()) and not any(x.requires_grad for x in estimate[:2]):
            estimate = estimate.refusing_gradients(inputs, self.estimator.name)
        if self.features and request.call.tap and (features := request.call.tap.take()):
            return estimate._replace(distance=self.features.distance(features))
        return estimate

    def calibrated(self, estimate: Estimate) -> Estimate:
        found = self.calibration or Calibration()
        if not self.estimator.tempers_mean:
            return estimate.scaled(found.scale)
        return estimate._replace(mean=estimate.tempered(found.temperature).mean.to(estimate.mean.dtype))

    @property
    def temperature(self) -> float | None:
        """That which is left for the probabilities, as the mean stays the model's own."""
        return (
            None if self.calibration is None or self.estimator.tempers_mean else self.calibration.temperature
        )

    def prediction(
        self, estimate: Estimate, reading: Reading, is_stale: bool | Tensor | None = None
    ) -> Prediction:
        """In the model's layout, from an estimate with the classes last."""
        found = self.calibration or Calibration(noise_var=self.posterior.noise_var)
        class_dim = None if reading.class_dim == -1 else reading.class_dim
        noise = reading.noise_with_classes_last(found.noise_var)
        if noise is not None and noise.dim() == 1 and noise.shape != estimate.mean.shape[-1:]:
            noise = noise.mean()  # It was fitted along a sequence of another length.
        return (FactoredPrediction if isinstance(estimate.factors, TemplateCovariance) else Prediction)(
            **estimate.with_classes_at(class_dim)._asdict(),
            likelihood=None if reading.objection else self.likelihood,
            noise_var=noise,
            seed=self.estimator.seed,
            risks=found.risks,
            quantiles=found.quantiles,
            temperature=self.temperature,
            class_dim=class_dim,
            objection=reading.objection,
            is_stale=is_stale,
            is_overfitted=self.posterior.is_overfitted and found.risks is None,
            usual_doubt=found.usual_doubt,
            novelties=found.novelties,
        )

    def is_stale(self, model: nn.Module | ModelTree) -> bool | Tensor | None:
        """Whether `model` is another than the calibrated one. Without a calibration it is None."""
        if self.calibration is None or self.calibration.fingerprint is None:
            return None
        return self.derived.watch.is_stale(self.tree_of(model), self.calibration.fingerprint)

    def _place(self, parameters: dict[str, Tensor]) -> list[Any]:
        prior = self.calibration and self.calibration.prior_precision
        return [prior, *((x.device, x.dtype) for x in parameters.values())]

    def _placed_form(self, parameters: dict[str, Tensor]) -> Form:
        place, placed = self._place(parameters), self.derived.placed
        if placed is None or placed[0] != place:
            device = next(iter(parameters.values())).device if parameters else torch.device("cpu")
            # Tensors made in inference mode could not serve a later call that wants gradients, and those made
            # while export runs would have no values.
            with without_modes(), differentiating(), without_autocast(device):
                placed = self.derived.placed = place, self._form(place[0]).to(parameters)
                weight_cache.declare_constant(x for x in placed[1].tensors() if x.is_cpu)
        return placed[1]

    def _form(self, prior_precision: float | None) -> Form:
        form = self.posterior.form
        if prior_precision is None or prior_precision == getattr(form, "precision", None):
            return form
        if (changed := form.with_prior(prior_precision)) is None:
            raise ValueError("the calibration has a prior precision, which this posterior cannot take")
        return changed

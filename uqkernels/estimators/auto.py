"""The methods by name, and the rule by which "auto" chooses among them."""

from dataclasses import asdict, replace
from typing import Any

from torch import Tensor, nn

from uqkernels.engines.adjoint.engine import Recording
from uqkernels.estimators.adjoint import Adjoint
from uqkernels.estimators.base import Estimator, Request
from uqkernels.estimators.margin.method import Margin, is_one_decision
from uqkernels.estimators.moments import MomentPropagation
from uqkernels.estimators.monte_carlo import MonteCarlo, draws_noise, is_linear_in_inputs, ordinary_pass
from uqkernels.estimators.reverse_mode import ReverseMode
from uqkernels.estimators.tangents import Tangents
from uqkernels.hf.caches import GivenCaches
from uqkernels.posteriors.forms.base import Form
from uqkernels.prediction.estimate import Estimate, examples_and_outputs
from uqkernels.tracing.errors import UnsupportedOpError

# Each method after "margin" serves every call that the one before it does, though it may cost more.
_METHODS: dict[str, type[Estimator]] = {
    x.name: x for x in (MomentPropagation, Margin, Adjoint, Tangents, MonteCarlo)
}


class Auto(Estimator):
    """The cheapest method that is faithful. It keeps nothing from one call to the next."""

    name = "auto"

    def estimate(self, request: Request) -> Estimate:
        estimator, request = self.for_output(request)
        return estimator.estimate(request)

    def for_model(self, model: nn.Module, form: Form) -> Estimator:
        if self.top_k is not None:
            return self._as(Adjoint)
        if not form.subspace.shapes and draws_noise(model):
            return self._as(MonteCarlo)
        if not form.has_covariance:
            return self._as(Tangents)
        return self._as(Adjoint) if form.subspace.is_head else self

    def for_output(self, request: Request) -> tuple[Estimator, Request]:
        """The method that suits the call's output, and the request with the pass that showed that output."""
        call = request.call
        estimator = self.for_model(call.model, request.form)
        if estimator is not self:
            return estimator, request
        recording = _recorded(request)
        if recording:
            estimator = self._by_shape(recording.mean, request)
            if isinstance(estimator, ReverseMode):
                request = replace(request, recording=recording)
            return estimator, request
        with ordinary_pass(call) as run:
            output = run()
            # Noise that no module declares, such as that of `F.dropout`, shows in a second pass.
            if not call.parameters and not output.allclose(run(), 0, 0, equal_nan=True):
                return self._as(MonteCarlo), request
        return self._by_shape(output, request), request

    def restored(self, name: str) -> Estimator | None:
        return self._as(_METHODS[name]) if name in _METHODS else super().restored(name)

    def for_generation(self, form: Form) -> Estimator:
        return self._as(Adjoint).for_generation(form)

    def _by_shape(self, output: Tensor, request: Request) -> Estimator:
        is_classes = request.applied is not None and request.applied.couples_outputs
        if is_classes and request.call.parameters and is_one_decision(output):
            return self._as(Margin)
        # A backward pass for an output costs as much as a tangent.
        return self._as(Adjoint if examples_and_outputs(output)[1] <= self.count else Tangents)

    def _as(self, method: type[Estimator]) -> Estimator:
        return replace(method(**asdict(self)), is_chosen=True)


def _recorded(request: Request) -> Recording | None:
    """Records the call. "margin" and "adjoint" reuse the record, so choosing them costs no extra pass."""
    if not request.call.parameters or isinstance(request.call.caches, GivenCaches):
        return None
    try:
        return Recording(request.call, repeats=True)
    except UnsupportedOpError:  # Another method may serve, or else will say why not.
        return None


def for_output(estimator: Estimator, request: Request) -> tuple[Estimator, Request]:
    """`Auto.for_output`. A calibration keeps its method, unless that is "margin" and does not apply."""
    if isinstance(estimator, Margin) and estimator.is_chosen:
        estimator = Auto(**asdict(estimator))
    return estimator.for_output(request) if isinstance(estimator, Auto) else (estimator, request)


def for_input_noise(estimator: Estimator, request: Request) -> Estimator:
    """The last step of the rule: "mc" in place of a linearized method, if the input's noise is too large."""
    is_linearized = isinstance(estimator, (ReverseMode, Tangents)) and estimator.top_k is None
    is_tested = estimator.is_chosen and is_linearized and request.call.inputs
    if is_tested and not is_linear_in_inputs(request.call, estimator.seed):
        return MonteCarlo(**asdict(estimator))
    return estimator


def most_general(estimators: list[Estimator]) -> Estimator:
    """Of the methods that "auto" chose for several calls, the one that serves them all."""
    return max(estimators, key=lambda x: list(_METHODS).index(x.name) if x.is_chosen else -1)


def estimator_for(method: str | Estimator, form: Form, precision: str | None, **options: Any) -> Estimator:
    """The method with these options, after checking that it can use them and serves the form."""
    methods: dict[str, type[Estimator]] = {Auto.name: Auto, **_METHODS}
    if not isinstance(method, Estimator) and method not in tuple(methods):
        raise ValueError(f"method must be one of {', '.join(map(repr, methods))}, got {method!r}")
    if precision is not None:
        if precision not in ("fast", "full"):
            raise ValueError(f'precision must be "fast", "full" or None, got {precision!r}')
        options["precision"] = precision
    estimator = replace(method if isinstance(method, Estimator) else methods[method](), **options)
    if not estimator.serves(form):
        served = " or ".join(repr(name) for name, x in _METHODS.items() if x().serves(form))
        raise ValueError(f"this posterior serves method {served}, not {estimator.name!r}")
    if estimator.num_samples is not None and not isinstance(estimator, (Auto, Tangents, MonteCarlo)):
        raise ValueError(f'num_samples is for method="tangents" or "mc": "{estimator.name}" draws no samples')
    if estimator.directions is not None and (estimator.top_k or not isinstance(estimator, (Auto, Margin))):
        raise ValueError('directions is for method="margin", which takes no top_k')
    if estimator.top_k is not None and not isinstance(estimator, (Auto, Adjoint)):
        raise ValueError(f'top_k is for method="adjoint": "{estimator.name}" gives all outputs at one cost')
    return estimator

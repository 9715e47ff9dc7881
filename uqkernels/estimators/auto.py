"""The methods by name, and the rule by which "auto" chooses among them."""

import contextlib
import math
from dataclasses import asdict, replace
from typing import Any

from torch import nn

from uqkernels.engines.adjoint.engine import Recording
from uqkernels.estimators.adjoint import Adjoint
from uqkernels.estimators.base import Estimator, Request
from uqkernels.estimators.margin import Margin, is_one_decision
from uqkernels.estimators.moments import MomentPropagation
from uqkernels.estimators.monte_carlo import MonteCarlo, draws_noise, is_linear_in_inputs, ordinary_pass
from uqkernels.estimators.tangents import Tangents
from uqkernels.forms.base import Form
from uqkernels.likelihoods import LIKELIHOODS
from uqkernels.prediction.estimate import Estimate, examples_and_outputs
from uqkernels.tracing.caches import GivenCaches
from uqkernels.tracing.call import Call
from uqkernels.tracing.errors import UnsupportedOpError

_METHODS: dict[str, type[Estimator]] = {
    x.name: x for x in (MomentPropagation, Margin, Adjoint, Tangents, MonteCarlo)
}


class Auto(Estimator):
    """The cheapest method that is faithful. If the number of outputs decides, the first call counts them."""

    name = "auto"

    def estimate(self, request: Request) -> Estimate:
        return self.chosen(request.call.model, request.form, request.call).estimate(request)

    def chosen(
        self, model: nn.Module, form: Form, call: Call | None, outputs: int | None = None
    ) -> Estimator:
        if self.top_k is not None:
            return self._as(Adjoint)
        if not form.subspace.shapes and draws_noise(model):
            return self._as(MonteCarlo)
        if call is not None and (recording := _recorded(call, form)):
            is_margin = is_one_decision(recording.mean) and not call.reading.objection
            outputs = examples_and_outputs(recording.mean)[1]
            chosen = self._as(Margin) if is_margin else self.chosen(model, form, None, outputs)
            call.recording = recording if isinstance(chosen, Adjoint) else None
            return chosen
        if outputs is None and call is not None:
            with ordinary_pass(call) as run:
                outputs = examples_and_outputs(first := run())[1]
                # Noise that no module declares, such as that of `F.dropout`, shows in a second pass.
                if not form.subspace.shapes and not first.allclose(run(), 0, 0, equal_nan=True):
                    return self._as(MonteCarlo)
        able = [self._as(x) for x in _METHODS.values() if x().serves(form) and x().cost(form, 0) < math.inf]
        few, many = (
            min(able, key=lambda x: x.cost(form, n if outputs is None else outputs)) for n in (0, math.inf)
        )
        return few if few is many else self

    def restored(self, name: str) -> Estimator | None:
        return self._as(_METHODS[name]) if name in _METHODS else super().restored(name)

    def for_generation(self, form: Form) -> Estimator:
        return self._as(Adjoint).for_generation(form)

    def _as(self, method: type[Estimator]) -> Estimator:
        return replace(method(**asdict(self)), is_chosen=True)


def _recorded(call: Call, form: Form) -> Recording | None:
    """Where the call may be one for "margin", its pass, which that method then need not repeat."""
    likelihood, subspace = LIKELIHOODS.get(call.readout.likelihood or ""), form.subspace
    is_classes = likelihood is not None and likelihood.couples_outputs
    if is_classes and subspace.shapes and form.has_covariance and not isinstance(call.caches, GivenCaches):
        with contextlib.suppress(UnsupportedOpError):  # Another method may serve, or else say why not.
            return Recording(call, repeats=True)
    return None


def for_call(estimator: Estimator, call: Call) -> Estimator:
    """The rule's last step, which each call takes anew: input noise may be too large to linearize."""
    is_linearized = (
        estimator.is_chosen and isinstance(estimator, (Adjoint, Tangents)) and estimator.top_k is None
    )
    if is_linearized and call.inputs and not is_linear_in_inputs(call, estimator.seed):
        return MonteCarlo(**asdict(estimator))
    return estimator


def for_one_graph(estimator: Estimator, form: Form) -> Estimator:
    """Where a program must be one graph, "auto" has only "moments" for noisy inputs."""
    is_free = isinstance(estimator, Auto) or (estimator.is_chosen and not isinstance(estimator, MonteCarlo))
    moments = MomentPropagation(seed=estimator.seed, precision=estimator.precision)
    return moments if is_free and not form.subspace.shapes else estimator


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
    if estimator.top_k is not None and (
        estimator.name == Margin.name or not isinstance(estimator, (Auto, Adjoint))
    ):
        raise ValueError(f'top_k is for method="adjoint": "{estimator.name}" gives all outputs at one cost')
    return estimator

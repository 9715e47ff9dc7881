"""Draws through the linearized model. Their mean is known to be the model's own output."""

from collections.abc import Iterator
from contextlib import AbstractContextManager
from dataclasses import asdict

from torch import Tensor

from uqkernels.engines.linearization import differentiating
from uqkernels.engines.tangents.dual import LazyDual
from uqkernels.estimators.base import Estimator, Request
from uqkernels.estimators.sample_moments import gaussian_moments
from uqkernels.forms.base import Form
from uqkernels.forms.signs import Signs
from uqkernels.jacobians.jacobian import jacobian_at
from uqkernels.prediction.estimate import Estimate
from uqkernels.tracing.call import Call


class Tangents(Estimator):
    name, keeps_mean = "tangents", True

    def for_generation(self, form: Form) -> Estimator:
        return _OfTokens(**asdict(self))

    @differentiating()
    def estimate(self, request: Request) -> Estimate:
        jacobian = jacobian_at(request.form.subspace, request.call)
        source = (self.is_fast and request.form.signs) or request.form

        def pieces() -> Iterator[tuple[Tensor, Tensor]]:
            for parameters, inputs, count in perturbations(source, request.call, self.seed, self.count):
                output = jacobian.tangents(parameters, inputs, count, repeats=count < self.count)
                for _, piece in output.pieces():
                    yield output.mean, piece
                    del piece
                del output

        with self.rounding(request):
            estimate = gaussian_moments(pieces(), self.count, request)
        return estimate._replace(mean=estimate.mean.detach().clone())


class _OfTokens(Tangents):
    """Rounded tangents would differ with the tokens that share a pass, and so with and without a cache."""

    def rounding(self, request: Request, *, of_weights: bool = True) -> AbstractContextManager:
        return super().rounding(request, of_weights=False)


def perturbations(
    form: Form | Signs, call: Call, seed: int, total: int
) -> Iterator[tuple[dict[str, LazyDual], dict[int, LazyDual], int]]:
    """Draws of the parameters and of the inputs, and their number, for one pass after another."""
    for first in range(0, total, form.draws_per_pass):
        count = min(form.draws_per_pass, total - first)
        inputs = {
            key: LazyDual.gaussian(*x, seed, call.streams[key], first, count)
            for key, x in call.inputs.items()
        }
        yield form.perturbations(call, seed, first, count), inputs, count

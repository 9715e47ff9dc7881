"""Draws through the linearized model. Their mean is known to be the model's own output."""

from collections.abc import Iterator

from torch import Tensor

from uqkernels.engines.linearization import differentiating
from uqkernels.engines.tangents.dual import LazyDual
from uqkernels.estimators.base import Estimator, Request
from uqkernels.estimators.sample_moments import gaussian_moments
from uqkernels.forms.base import Form
from uqkernels.jacobians.jacobian import jacobian_at
from uqkernels.ops import int8
from uqkernels.prediction.estimate import Estimate
from uqkernels.tracing.call import Call


class Tangents(Estimator):
    name = "tangents"

    def cost(self, form: Form, outputs: float) -> float:
        return 1 + 2 * self.count

    @differentiating()
    def estimate(self, request: Request) -> Estimate:
        jacobian = jacobian_at(request.form.subspace, request.call)

        def pieces() -> Iterator[tuple[Tensor, Tensor]]:
            for parameters, inputs, count in perturbations(request.form, request.call, self.seed, self.count):
                output = jacobian.tangents(parameters, inputs, count, repeats=count < self.count)
                for _, piece in output.pieces():
                    yield output.mean, piece
                    del piece
                del output

        # Also inside the adjoint. A norm can remove most of a tangent, and would leave its rounding errors.
        with int8.allowed(False):
            estimate = gaussian_moments(pieces(), self.count, request)
        return estimate._replace(mean=estimate.mean.detach().clone())


def perturbations(
    form: Form, call: Call, seed: int, total: int
) -> Iterator[tuple[dict[str, LazyDual], dict[int, LazyDual], int]]:
    """Draws of the parameters and of the inputs, and their number, for one pass after another."""
    for first in range(0, total, form.draws_per_pass):
        count = min(form.draws_per_pass, total - first)
        inputs = {
            key: LazyDual.gaussian(*x, seed, call.streams[key], first, count)
            for key, x in call.inputs.items()
        }
        yield form.perturbations(call, seed, first, count), inputs, count

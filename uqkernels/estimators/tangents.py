"""Draws through the linearized model. Their mean is known to be the model's own output."""

from collections.abc import Iterator

import torch

from uqkernels._core.precision import widened
from uqkernels.engines.linearization import differentiating
from uqkernels.engines.tangents.dual import LazyDual
from uqkernels.estimators.base import Estimator, Request
from uqkernels.estimators.sample_moments import SecondMoments
from uqkernels.forms.base import Form
from uqkernels.jacobians.jacobian import jacobian_at
from uqkernels.prediction.estimate import MAX_JOINT_OUTPUTS, Estimate, examples_and_outputs
from uqkernels.tracing.call import Call


class Tangents(Estimator):
    name = "tangents"

    def cost(self, form: Form, outputs: float) -> float:
        return 1 + 2 * self.count

    @differentiating()
    def estimate(self, request: Request) -> Estimate:
        jacobian, samples = jacobian_at(request.form.subspace, request.call), []
        passes = perturbations(request.form, request.call, self.seed, self.count)
        for n, (parameters, inputs, count) in enumerate(passes):
            mean, tangents = jacobian.tangents(parameters, inputs, count, repeats=count < self.count)
            if n == 0:
                sums = SecondMoments(mean)
            sums.add(tangents)
            # Where there is a covariance, it says all that the draws would.
            if request.keeps_samples and examples_and_outputs(mean)[1] > MAX_JOINT_OUTPUTS:
                samples.append(widened(mean) + tangents)
        return sums.estimate(mean, self.count)._replace(samples=torch.cat(samples) if samples else None)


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

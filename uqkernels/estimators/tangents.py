"""Draws through the linearized model. Their mean is known to be the model's own output."""

from collections.abc import Iterator
from dataclasses import asdict, replace

from torch import Tensor

from uqkernels.engines.jacobians.jacobian import jacobian_at
from uqkernels.engines.linearization import differentiating
from uqkernels.estimators.base import Estimator, Request
from uqkernels.estimators.perturbations import perturbations
from uqkernels.estimators.sample_moments import gaussian_moments
from uqkernels.ops.rounded import Rounding
from uqkernels.posteriors.forms.base import Form
from uqkernels.prediction.estimate import Estimate

# From few draws, an output's sd can be far below its expectation, and rounding noise then moves it by a large
# share. So a CPU takes its 8-bit products only from so many draws on. A GPU's operands keep 16 bits.
FEWEST_ROUNDED_DRAWS = 32


class Tangents(Estimator):
    name = "tangents"
    keeps_mean = True

    def for_generation(self, form: Form) -> Estimator:
        return _OfTokens(**asdict(self))

    def rounding(self, request: Request) -> Rounding | None:
        rounding = super().rounding(request)
        if rounding and self.count < FEWEST_ROUNDED_DRAWS and any(x.is_cpu for x in rounding.parameters):
            return None
        return rounding

    @differentiating()
    def estimate(self, request: Request) -> Estimate:
        jacobian = jacobian_at(request.form.subspace, request.call, rounding=self.rounding(request))
        passes = perturbations(request.form, request.call, self.seed, self.count, may_use_signs=self.is_fast)

        def pieces() -> Iterator[tuple[Tensor, Tensor]]:
            for parameters, inputs, count in passes:
                output = jacobian.tangents(parameters, inputs, count, repeats=count < self.count)
                for _, piece in output.pieces():
                    yield output.mean, piece
                    del piece  # Free each before the next is computed.
                del output

        estimate = gaussian_moments(pieces(), self.count, request)
        return estimate._replace(mean=estimate.mean.detach().clone())


class _OfTokens(Tangents):
    """For generation, which must give the same result with and without a cache.

    Products with the weights stay unrounded, as their rounding depends on which tokens share a pass.
    """

    def rounding(self, request: Request) -> Rounding | None:
        rounding = Estimator.rounding(self, request)  # With any number of draws.
        return rounding and replace(rounding, of_weights=False)

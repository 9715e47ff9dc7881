"""Which backward passes "margin" takes for a call.

With the logits Wφ + b, the last layer's own share of the covariance has a closed form. The other parameters
reach the logits only through W, so their share is taken to be a multiple of the template WWᵀ. Backward passes
measure the directions that decide the probabilities, and that multiple.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from uqkernels.engines.jacobians.jacobian import Jacobian
from uqkernels.estimators.adjoint import Adjoint
from uqkernels.estimators.base import EstimatesByPrior, Request
from uqkernels.estimators.margin.measurement import DirectionCounts, fitted_lines, measure, measured_estimate
from uqkernels.estimators.reverse_mode import ReverseMode
from uqkernels.prediction.covariances import Covariance
from uqkernels.prediction.estimate import Estimate, examples_and_outputs

# Up to so many classes, every difference between two logits is measured, so the probabilities are exact.
_FEW_CLASSES = 4
# Without a last product the template says little. So the differences among the likeliest classes are
# measured, and more random directions.
_LIKELIEST, _RANDOM_WITHOUT_PRODUCT = 5, 2


def is_one_decision(mean: Tensor) -> bool:
    """Whether each example of an output with its classes last is one row of them."""
    return mean.dim() > 1 and examples_and_outputs(mean)[1] == mean.shape[-1] > 1


@dataclass(frozen=True)
class Margin(ReverseMode):
    """Where a closed form or its passes cover every direction, it gives the adjoint's exact covariance."""

    name = "margin"

    def from_jacobian(self, request: Request, jacobian: Jacobian) -> Estimate:
        if not self._needs_template(request, jacobian):
            return Adjoint(seed=self.seed).from_jacobian(request, jacobian)
        steps, classes = jacobian.last_steps(), jacobian.mean.shape[-1]
        counts = self._counts(classes, steps.product is not None, request.fitted_state)
        if counts.passes >= classes:
            return Adjoint(seed=self.seed).from_jacobian(request, jacobian)
        return measured_estimate(request.form, jacobian, steps, counts, self.seed, request.fitted_state)

    def from_jacobian_by_prior(
        self, request: Request, jacobian: Jacobian, priors: Sequence[float]
    ) -> EstimatesByPrior:
        mean = jacobian.mean
        if not self._needs_template(request, jacobian) or (self.directions or 0) >= mean.shape[-1]:
            return Adjoint(seed=self.seed).from_jacobian_by_prior(request, jacobian, priors)
        steps = jacobian.last_steps()
        has_product = steps.product is not None
        counts = self._counts(mean.shape[-1], has_product, None).every()
        # Random directions that later calls take too must be the same here.
        counts = counts._replace(is_varied=(self.directions or 1) == 1)
        each = measure(request.form, jacobian, steps, counts, self.seed, priors)

        def estimate(place: int, calibrated: Request | None) -> Estimate:
            measurement = each[place % len(each)]
            if calibrated is None:
                return measurement.estimate(None)
            lines = calibrated.fitted_state
            count = self._counts(mean.shape[-1], has_product, lines).passes
            return measurement.first(min(count, counts.passes)).estimate(lines)

        def covariances(rows: Tensor, chosen: Tensor) -> list[Covariance]:
            return [x.covariance(None).select(rows, chosen) for x in each]

        sums = torch.stack([x.sums() for x in each])
        size = mean.numel() * (4 + 3 * counts.passes)
        return EstimatesByPrior(mean, covariances if len(each) > 1 else None, estimate, size, sums)

    def fit_state(self, sums: Tensor) -> Tensor:
        return fitted_lines(sums)

    def _counts(self, classes: int, has_product: bool, lines: Tensor | None) -> DirectionCounts:
        """A calibration's `lines` replace the passes for the random direction and the shift."""
        if self.directions is not None:
            count = self.directions
            ranked = count if count == classes - 1 else 1
        elif lines is not None and len(lines) == 2:  # Format 2 stored one line, fitted for the margin alone.
            count = ranked = 1
        else:
            ranked, random = (1, 1) if has_product else (_LIKELIEST - 1, _RANDOM_WITHOUT_PRODUCT)
            ranked = classes - 1 if classes <= max(_FEW_CLASSES, ranked + 1) else ranked
            count = ranked + random + 1 if lines is None else ranked
        random = 0 if ranked == classes - 1 else max(count - ranked - 1, 1)
        return DirectionCounts(ranked, random, count)

    def _needs_template(self, request: Request, jacobian: Jacobian) -> bool:
        mean, likelihood = jacobian.mean, request.applied
        if not is_one_decision(mean) or (likelihood and not likelihood.couples_outputs):
            raise ValueError(
                f'method="margin" is for one decision among classes per example, but the output is '
                f'{list(mean.shape)}, under the likelihood {likelihood and likelihood.name!r}. Use "auto".'
            )
        return mean.numel() > 0 and request.form.closed_form(jacobian) is None

"""Lower bounds on a chosen ridge τ = λs, for where the marginal likelihood's choice cannot be trusted.

- Rounding in G adds small eigenvalues to H, which must not pass for what the data determine. That matters
  where an input far from zero cancels against a bias, as ‖θ‖² is then huge.
- A regression that determines γ parameters from N targets predicts 1/(1 − γ/N)² times its training error.
  That is right only for the true γ, and only if the weights were fitted to these targets.
"""

import math

import torch
from torch import Tensor

from uqkernels._core.data import Batch
from uqkernels._core.locks import cached_property
from uqkernels._core.torch_internals import map_leaves
from uqkernels.curvature.evidence import Measure
from uqkernels.curvature.gauss_newton import GaussNewton
from uqkernels.curvature.probe import FEWEST_ROWS, Probe
from uqkernels.jacobians.jacobian import Head
from uqkernels.ops.noise import normals

# The largest γ/N where the errors are as good as held out. It costs 0.015 nats.
_UNFITTED = 0.12
# An approximation of H counts correlated weights over and over. Past the first γ/N, it gets the second.
_RUNAWAY, _ROUGH = 0.75, 0.25
# Fitting leaves less than this share of the usual error along the directions that the data determine.
_FITTED = 0.5


class Floors:
    """At least `rounding` times the precision's last digit is rounding in H. With None, nothing cancels."""

    def __init__(self, operator: GaussNewton, probe: Probe, rounding: float | None) -> None:
        self._operator, self._probe, self._least_rounding = operator, probe, rounding

    def __call__(self, eigenvalues: Measure, ridge: float, is_rough: bool) -> float:
        trace, targets = eigenvalues.nodes @ eigenvalues.weights, self._operator.batches.loss.targets
        ridges = trace * torch.logspace(-140, 4, 577, 2, dtype=torch.float64, device="cpu")
        determined = torch.cat([eigenvalues.determined(x) for x in ridges.split(64)])
        # Rounding adds its trace over τ to γ, and may make up a quarter.
        is_low = ridges * determined < min(4 * self._rounding, 0.1) * trace
        share = float(eigenvalues.determined(ridges.new_tensor([ridge]))) / targets if targets else 0.0
        if share > _UNFITTED and self._is_unfitted(share, targets):
            is_low |= determined > _UNFITTED * targets
        elif share > _RUNAWAY and is_rough:
            is_low |= determined > _ROUGH * targets
        return float(ridges[is_low.sum().clamp_max(len(ridges) - 1)])

    @cached_property
    def _rounding(self) -> float:
        if self._least_rounding is None:
            return 0.0
        least = self._least_rounding * torch.finfo(self._operator.dtype).eps
        return max(_rounding_share(self._probe, self._operator.zeros(1)[0]), least)

    def _is_unfitted(self, share: float, targets: int) -> bool:
        """Whether a head's errors are as large along its leading `share` of directions as elsewhere."""
        if self._errors is None or self._errors.numel() < targets or len(self._errors) < FEWEST_ROWS:
            return False
        leading = round(min(share, 0.5) * len(self._errors))
        ratio = self._probe.agreed(float(self._errors[-leading:].mean() / self._errors[:-leading].mean()))
        # Far above 1, they are an optimizer's noise.
        return _FITTED < ratio < 1 / _FITTED

    @cached_property
    def _errors(self) -> Tensor | None:
        """A head's relative squared errors along the rising eigenvectors of its features' kernel."""
        if not self._operator.subspace.is_head or len(batches := list(self._probe)) != 1:
            return None
        head, targets, *_ = batches[0]
        if not isinstance(head, Head) or head.features.shape[1] > 1:
            return None
        features, errors = head.features[:, 0].double(), (targets - head.mean).double()
        squares = (torch.linalg.eigh(features @ features.T)[1].T @ errors).square()
        return (squares / squares.mean(0)).nan_to_num()


def _rounding_share(probe: Probe, like: Tensor) -> float:
    """‖δG‖²/‖G‖² on the probe, where δG is the change as each input moves on by its last digit.

    It is between two moved inputs, so that a model's test for an exact value fails on both alike.
    """
    errors = squares = 0.0
    vector = normals(like, 0, 0, 0, 1)
    for batch in [batch for batch, is_rows in probe.batches if not is_rows][:1]:
        first, second = (probe.model.at(_moved(batch, steps), 0) for steps in (1, 2))
        a, b = (first.root.transpose(x.jacobian.push(vector)[1]).double() for x in (first, second))
        errors, squares = float((a - b).square().sum()), float(a.square().sum())
    measured = errors / squares if 0 < squares < math.inf and errors < math.inf else 0.0
    return max(probe.agreed(measured), 16 * torch.finfo(like.dtype).eps ** 2)


def _moved(batch: Batch, steps: int) -> Batch:
    def move(x: object) -> object:
        if not (isinstance(x, Tensor) and x.is_floating_point()):
            return x
        moved = x * (1 + steps * torch.finfo(x.dtype).eps)
        # Masks stay what they are.
        return moved.where(moved.isfinite() & (x.abs() != 1), x)

    return batch._replace(
        args=map_leaves(move, batch.args, Tensor), kwargs=map_leaves(move, batch.kwargs, Tensor)
    )

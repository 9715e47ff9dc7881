"""Minibatch gradient descent with momentum, on all draws at once.

Each rank descends on its own batches, and the ranks are averaged after every epoch.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from uqkernels.engines.tangents.dual import SAMPLES_PER_PASS
from uqkernels.posteriors.curvature.batches import LinearBatch
from uqkernels.posteriors.curvature.gauss_newton import GaussNewton, finite
from uqkernels.posteriors.curvature.solvers.base import Settings, Solver
from uqkernels.posteriors.curvature.solvers.conjugate_gradients import ConjugateGradients

MOMENTUM = 0.9
NOISE_FREE_TOLERANCE = 0.01


class _LearningRate:
    """`gain` divided by the largest curvature met so far. The products of each step show that at no cost."""

    def __init__(self) -> None:
        self.gain = 1.0
        self._curvature = 0.0

    def update(self, vectors: Tensor, products: Tensor) -> float:
        squares = float(products.norm()) ** 2
        inner = _dot(vectors, products)
        if inner > 0 and math.isfinite(squares):
            self._curvature = max(self._curvature, squares / inner)
        return self.gain / self._curvature if self._curvature else 0.0


class _Epoch:
    """One epoch towards (H + τ)⁻¹ times each residual, from zero.

    The residuals are of the whole data, so the minibatches' noise shrinks with them, as in SVRG (Johnson and
    Zhang, 2013). The caller's exact line search then takes what is good in the result, and cannot diverge.
    """

    def __init__(self, operator: GaussNewton, ridge: float) -> None:
        self._operator, self._ridge = operator, ridge
        self._rate = _LearningRate()

    def __call__(self, residuals: Tensor) -> Tensor:
        operator = self._operator
        x, velocity = residuals.clone(), torch.zeros_like(residuals)
        objective = 0.0  # ½xᵀ(H + τ)x − xᵀr, summed over the steps. It is 0 at x = 0.
        has_started = False
        for batch in operator.batches():
            products = torch.zeros_like(x)
            operator.add_product(batch, x, products)
            products.mul_(operator.training.totals.batches).add_(x, alpha=self._ridge)
            rate = self._rate.update(x, products)
            if not has_started:
                # The first step from zero goes along the residuals, on which the rate was just measured.
                x.mul_(rate)
                products.mul_(rate)
                velocity = x.clone()
                has_started = True
            objective += _dot(x, products) / 2 - _dot(x, residuals)
            x += velocity.mul_(MOMENTUM).add_(products.sub_(residuals), alpha=-rate)
        if not objective <= 0:  # The epoch was worse than standing still, or has overflowed.
            self._rate.gain /= 2
        if not (has_started and x.norm().isfinite()):
            x.zero_()
        x = operator.total(x)
        return x if x.any() else residuals.clone()


class SGD(ConjugateGradients):
    name = "sgd"
    _is_preconditioned_by_factors = False

    def _preconditioner(self, ridge: float) -> Callable[[Tensor], Tensor]:
        return _Epoch(self.operator, ridge)


class NoiseFree(SGD):
    """The prior's draws, moved down ‖Jδ‖², whose limit is their projection onto the null space of J.

    This is the sampler of NUQLS (Wilson et al., 2025). Its residual is ‖Jδ‖ over its first value.
    """

    name = "noise_free"
    _vectors_per_draw = 4

    def __init__(self, operator: GaussNewton, settings: Settings) -> None:
        super().__init__(operator, settings._replace(probes=0))

    def stand_in(self) -> Solver:
        """These draws have no variance on the training data, whatever they have elsewhere."""
        return self._factors

    def _draws(self, ridge: float) -> tuple[Tensor, float, int]:
        tolerance = self.settings.tolerance or NOISE_FREE_TOLERANCE
        rate = _LearningRate()
        x = self._prior_draws()
        velocity = torch.zeros_like(x)
        initial = self._squares(x)
        with self.progress("noise-free") as bar:
            for epoch in bar:
                x, velocity, squares = self._epoch(x, velocity, rate)
                if not squares <= 2 * initial:  # It diverges, so start again with smaller steps.
                    x = self._prior_draws()
                    velocity.zero_()
                    rate.gain /= 2
                residual = math.sqrt(squares / initial) if initial else 0.0
                if initial and (residual <= tolerance or epoch == self.settings.max_iterations):
                    residual = math.sqrt(self._squares(x) / initial)
                bar.set_postfix(residual=residual, refresh=False)
                if residual <= tolerance:
                    break
            else:
                self.shortfalls.append(
                    f"‖Jδ‖ is {residual:.3g} of its first value, above the tolerance of {tolerance:.3g}"
                )
        return finite(x).div_(ridge**0.5), residual, epoch

    def _epoch(self, x: Tensor, velocity: Tensor, rate: _LearningRate) -> tuple[Tensor, Tensor, float]:
        """The draws and their velocity after one epoch, and the ‖Jδ‖² that it met on the way."""
        operator = self.operator
        squares = x.new_zeros(1, dtype=torch.float64)
        has_batches = False
        for batch in operator.batches():
            has_batches = True
            products = torch.zeros_like(x)
            for part, out in zip(x.split(SAMPLES_PER_PASS), products.split(SAMPLES_PER_PASS), strict=True):
                tangents = self._tangents(batch, part)
                batch.jacobian.pull(tangents, out)
                squares += tangents.square().sum()
            x += velocity.mul_(MOMENTUM).add_(products, alpha=-rate.update(x, products))
        if operator.ranks > 1:  # The mean over the ranks that have any batches.
            ranks = sum(operator.gathered(has_batches))
            x = operator.total(x * has_batches) / ranks
            velocity = operator.total(velocity * has_batches) / ranks
        return x, velocity, float(operator.total(squares))

    def _tangents(self, batch: LinearBatch, draws: Tensor) -> Tensor:
        """Jδ, with zeros for the outputs that have no target."""
        likelihood = self.operator.likelihood
        _, tangents = batch.jacobian.push(draws)
        is_counted = likelihood.counted(batch.targets)
        if is_counted.all():
            return tangents
        if likelihood.couples_outputs:
            return tangents * is_counted[..., None]
        # A model that predicts its noise has two outputs for each target.
        return tangents * is_counted.tile(tangents.shape[-1] // is_counted.shape[-1])

    def _squares(self, draws: Tensor) -> float:
        """‖Jδ‖², over all draws and all the data."""
        squares = draws.new_zeros(1, dtype=torch.float64)
        for batch in self.operator.batches():
            for part in draws.split(SAMPLES_PER_PASS):
                squares += self._tangents(batch, part).square().sum()
        return float(self.operator.total(squares))


def _dot(a: Tensor, b: Tensor) -> float:
    return float(a.flatten() @ b.flatten())

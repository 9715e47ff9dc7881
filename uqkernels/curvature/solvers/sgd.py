"""Minibatch gradient descent with momentum, on all draws at once.

Each rank descends on its own batches, and the ranks are averaged after every epoch.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from uqkernels.curvature.gauss_newton import GaussNewton, finite
from uqkernels.curvature.linear_model import LinearBatch
from uqkernels.curvature.solvers.base import Settings, Solver
from uqkernels.curvature.solvers.conjugate_gradients import ConjugateGradients
from uqkernels.engines.tangents.dual import SAMPLES_PER_PASS

MOMENTUM = 0.9
NOISE_FREE_TOLERANCE = 0.01


class _Rate:
    """A `gain` over the largest curvature met so far, which the products of each step show at no cost."""

    def __init__(self) -> None:
        self.gain, self._curvature = 1.0, 0.0

    def after(self, vectors: Tensor, products: Tensor) -> float:
        squares, inner = float(products.norm()) ** 2, float(vectors.flatten() @ products.flatten())
        if inner > 0 and math.isfinite(squares):
            self._curvature = max(self._curvature, squares / inner)
        return self.gain / self._curvature if self._curvature else 0.0


class _Epoch:
    """One epoch towards (H + τ)⁻¹ times each residual, from zero.

    The residuals are of the whole data, so the minibatches' noise shrinks with them, as in SVRG (Johnson and
    Zhang, 2013). The caller's exact line search then takes what is good in the result, and cannot diverge.
    """

    def __init__(self, operator: GaussNewton, ridge: float) -> None:
        self._operator, self._ridge, self._rate = operator, ridge, _Rate()

    def __call__(self, residuals: Tensor) -> Tensor:
        operator, x, velocity = self._operator, residuals.clone(), torch.zeros_like(residuals)
        excess, started = 0.0, False
        for batch in operator.batches():
            products = torch.zeros_like(x)
            operator.add_product(batch, x, products)
            rate = self._rate.after(x, products.mul_(operator.batches.count).add_(x, alpha=self._ridge))
            if not started:
                # At zero the gradient is known without a product. This one has measured the curvature.
                for each in x, products:
                    each.mul_(rate)
                velocity, started = x.clone(), True
            excess += float(x.flatten() @ products.flatten()) / 2 - float(x.flatten() @ residuals.flatten())
            x += velocity.mul_(MOMENTUM).add_(products.sub_(residuals), alpha=-rate)
        if not excess <= 0:  # On average it was worse than zero.
            self._rate.gain /= 2
        if not (started and x.norm().isfinite()):
            x.zero_()
        x = operator.total(x)
        return x if x.any() else residuals.clone()


class SGD(ConjugateGradients):
    name, _always_factors = "sgd", False

    def _preconditioner(self, ridge: float) -> Callable[[Tensor], Tensor]:
        return _Epoch(self.operator, ridge)


class NoiseFree(SGD):
    """The prior's draws, moved down ‖Jδ‖², whose limit is their projection onto the null space of J.

    This is the sampler of NUQLS (Wilson et al., 2025). Its residual is ‖Jδ‖ over its first value.
    """

    name, _vectors = "noise_free", 4

    def __init__(self, operator: GaussNewton, settings: Settings) -> None:
        super().__init__(operator, settings._replace(probes=0))

    def stand_in(self) -> Solver:
        """These draws have no variance on the training data, whatever they have elsewhere."""
        return self._factors

    def _draws(self, ridge: float) -> tuple[Tensor, float, int]:
        operator, rate, x = self.operator, _Rate(), self._prior_draws()
        tolerance = self.settings.tolerance or NOISE_FREE_TOLERANCE
        velocity, initial = torch.zeros_like(x), _squares(operator, x)
        with self.progress("noise-free") as bar:
            for epoch in bar:
                running = x.new_zeros(2, dtype=torch.float64)
                for batch in operator.batches():
                    products = torch.zeros_like(x)
                    for part, out in zip(
                        x.split(SAMPLES_PER_PASS), products.split(SAMPLES_PER_PASS), strict=True
                    ):
                        batch.jacobian.pull(pushed := _pushed(operator, batch, part), out)
                        running[0] += pushed.square().sum()
                        running[1] = 1
                    x += velocity.mul_(MOMENTUM).add_(products, alpha=-rate.after(x, products))
                if operator.ranks > 1:
                    x, velocity = (operator.total(each * running[1].item()) for each in (x, velocity))
                    running = operator.total(running)
                    x, velocity = x / running[1].item(), velocity / running[1].item()
                if not float(running[0]) <= 2 * initial:
                    x, rate.gain = self._prior_draws(), rate.gain / 2
                    velocity.zero_()
                residual = math.sqrt(float(running[0]) / initial) if initial else 0.0
                if initial and (residual <= tolerance or epoch == self.settings.max_iterations):
                    residual = math.sqrt(_squares(operator, x) / initial)
                bar.set_postfix(residual=residual, refresh=False)
                if residual <= tolerance:
                    break
            else:
                self.shortfalls.append(
                    f"‖Jδ‖ is {residual:.3g} of its first value, above the tolerance of {tolerance:.3g}"
                )
        return finite(x).div_(ridge**0.5), residual, epoch


def _pushed(operator: GaussNewton, batch: LinearBatch, vectors: Tensor) -> Tensor:
    pushed, is_counted = batch.jacobian.push(vectors)[1], operator.likelihood.counted(batch.targets)
    if is_counted.all():
        return pushed
    if operator.likelihood.couples_outputs:
        return pushed * is_counted[..., None]
    # A model that predicts its noise has two outputs for each target.
    return pushed * is_counted.tile(pushed.shape[-1] // is_counted.shape[-1])


def _squares(operator: GaussNewton, vectors: Tensor) -> float:
    total = vectors.new_zeros(1, dtype=torch.float64)
    for batch in operator.batches():
        for part in vectors.split(SAMPLES_PER_PASS):
            total += _pushed(operator, batch, part).square().sum()
    return float(operator.total(total))

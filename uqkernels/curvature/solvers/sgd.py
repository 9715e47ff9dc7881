"""Minibatch gradient descent with momentum, on all draws at once.

Each rank descends on its own batches, and the ranks are averaged after every epoch.
"""

import math

import torch
from torch import Tensor

from uqkernels.curvature.gauss_newton import GaussNewton, Step, finite
from uqkernels.curvature.progress import progress, warn
from uqkernels.curvature.solvers.conjugate_gradients import prior_draws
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


class Epoch:
    """One epoch towards (H + τ)⁻¹ times each residual, from zero.

    The residuals are of the whole data, so the minibatches' noise shrinks with them, as in SVRG (Johnson and
    Zhang, 2013). The caller's exact line search then takes what is good in the result, and cannot diverge.
    """

    def __init__(self, problem: GaussNewton, ridge: float) -> None:
        self._problem, self._ridge, self._rate = problem, ridge, _Rate()

    def __call__(self, residuals: Tensor) -> Tensor:
        problem, x, velocity = self._problem, residuals.clone(), torch.zeros_like(residuals)
        excess, started = 0.0, False
        for step in problem.steps():
            products = torch.zeros_like(x)
            problem.add_product(step, x, products)
            rate = self._rate.after(x, products.mul_(problem.batches).add_(x, alpha=self._ridge))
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
        x = problem.data.total(x)
        return x if x.any() else residuals.clone()


def noise_free(problem: GaussNewton) -> tuple[Tensor, float, int]:
    """Standard normal draws, moved down ‖Jδ‖². With them, ‖Jδ‖ over its first value, and the epochs.

    The limit is the projection onto the null space of J. This is the sampler of NUQLS (Wilson et al., 2025).
    """
    options, rate = problem.options, _Rate()
    tolerance = options.tolerance or NOISE_FREE_TOLERANCE
    x = prior_draws(problem)
    velocity, initial = torch.zeros_like(x), _squares(problem, x)
    with progress(problem, "noise-free") as bar:
        for epoch in bar:
            running = x.new_zeros(2, dtype=torch.float64)
            for step in problem.steps():
                products = torch.zeros_like(x)
                for part, out in zip(
                    x.split(SAMPLES_PER_PASS), products.split(SAMPLES_PER_PASS), strict=True
                ):
                    step.jacobian.pull(pushed := _pushed(problem, step, part), out)
                    running[0] += pushed.square().sum()
                    running[1] = 1
                x += velocity.mul_(MOMENTUM).add_(products, alpha=-rate.after(x, products))
            if problem.data.ranks > 1:
                x, velocity = (problem.data.total(each * running[1].item()) for each in (x, velocity))
                running = problem.data.total(running)
                x, velocity = x / running[1].item(), velocity / running[1].item()
            if not float(running[0]) <= 2 * initial:
                x, rate.gain = prior_draws(problem), rate.gain / 2
                velocity.zero_()
            residual = math.sqrt(float(running[0]) / initial) if initial else 0.0
            if initial and (residual <= tolerance or epoch == options.max_iterations):
                residual = math.sqrt(_squares(problem, x) / initial)
            bar.set_postfix(residual=residual, refresh=False)
            if residual <= tolerance:
                break
        else:
            warn(
                problem, f"‖Jδ‖ is {residual:.3g} of its first value, above the tolerance of {tolerance:.3g}"
            )
    return finite(x), residual, epoch


def _pushed(problem: GaussNewton, step: Step, vectors: Tensor) -> Tensor:
    pushed, is_counted = step.jacobian.push(vectors)[1], problem.likelihood.counted(step.targets)
    if is_counted.all():
        return pushed
    return pushed * (is_counted if is_counted.shape == pushed.shape[1:] else is_counted[..., None])


def _squares(problem: GaussNewton, vectors: Tensor) -> float:
    total = vectors.new_zeros(1, dtype=torch.float64)
    for step in problem.steps():
        for part in vectors.split(SAMPLES_PER_PASS):
            total += _pushed(problem, step, part).square().sum()
    return float(problem.data.total(total))

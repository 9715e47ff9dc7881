"""Sample-then-optimize: the solution x of (H + τ)x = Jᵀε + √τ z is a draw from N(0, (H + τ)⁻¹).

Here ε ~ N(0, Λ) and z ~ N(0, I). The right side is formed once, so a loader may shuffle. All S systems share
their search directions (block conjugate gradients, O'Leary, 1980), which removes S eigenvalues at a step.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from uqkernels.curvature.gauss_newton import GaussNewton, finite
from uqkernels.curvature.progress import progress, warn
from uqkernels.engines.tangents.dual import SAMPLES_PER_PASS
from uqkernels.ops.noise import normals

TOLERANCE = 0.1


def prior_draws(problem: GaussNewton) -> Tensor:
    return normals(problem.zeros(1)[0], problem.options.seed, 0, 0, problem.options.num_samples)


def solve(
    problem: GaussNewton, ridge: float, precondition: Callable[[Tensor], Tensor], directions: float
) -> tuple[Tensor, float, int]:
    """The draws, their residual, and the number of iterations.

    An error e has eᵀ(H + τ)e ≤ ‖r‖²/τ. So ‖r‖/√(τ·directions), the residual reported, bounds the worst
    draw's error in posterior standard deviations, as a root mean square over so many `directions`.

    Args:
        precondition: an approximation of (H + τ)⁻¹ times each vector. It may differ from call to call.
    """
    options = problem.options
    tolerance = options.tolerance or TOLERANCE
    target = torch.zeros_like(x := prior_draws(problem).div_(ridge**0.5))
    for step in problem.steps():
        for n, out in enumerate(target.split(SAMPLES_PER_PASS)):
            step.jacobian.pull(step.noise(options.seed, n * SAMPLES_PER_PASS, len(out)), out)
    target = finite(problem.data.total(target)).add_(x, alpha=ridge)

    def size(missed: Tensor) -> float:
        return float(missed.norm(dim=1).max()) / (ridge * directions) ** 0.5

    def true_residual() -> Tensor:
        return problem.product(x, ridge).neg_().add_(target)

    missed, previous = true_residual(), None
    with progress(problem, options.solver) as bar:
        for iteration in bar:
            search = precondition(missed)
            if previous is not None:
                search.addmm_(search @ previous[1].T, previous[0], alpha=-1)
            previous = None
            search = _orthonormal(search)
            previous = search, curved = _conjugate(search, problem.product(search, ridge))
            lengths = missed @ search.T
            x.addmm_(lengths, search)
            missed.addmm_(lengths, curved, alpha=-1)
            if (residual := size(missed)) <= tolerance or iteration == options.max_iterations:
                # The updated residual drifts from the true one by rounding.
                missed, previous = true_residual(), None
                residual = size(missed)
            bar.set_postfix(residual=residual, refresh=False)
            if residual <= tolerance:
                break
        else:
            warn(
                problem,
                f"the draws have a residual of {residual:.3g}, above the tolerance of {tolerance:.3g}",
            )
    return x, residual, iteration


def _orthonormal(vectors: Tensor) -> Tensor:
    """Nearly so. Residuals turn towards each other, and what tells them apart must not round away in H."""
    return _whitener(vectors @ vectors.T, drops=False) @ vectors


def _conjugate(search: Tensor, curved: Tensor) -> tuple[Tensor, Tensor]:
    """Combinations of `search` that are orthonormal under H + τ, and the same of their products with it."""
    whitener = _whitener(search @ curved.T, drops=True)
    return whitener @ search, whitener @ curved


def _whitener(gram: Tensor, *, drops: bool) -> Tensor:
    """W with W·gram·Wᵀ = I. Directions that rounding hides are dropped, or else left short."""
    wide = gram.double()
    scales = wide.diagonal().rsqrt().nan_to_num(0, 0)
    values, basis = torch.linalg.eigh((wide + wide.T) / 2 * scales * scales[:, None])
    floor = float(values[-1]) * 100 * torch.finfo(gram.dtype).eps
    if drops:
        values, basis = values[values > floor], basis[:, values > floor]
    return (basis.T * scales / values.clamp_min(max(floor, 1e-300)).sqrt()[:, None]).to(gram.dtype)

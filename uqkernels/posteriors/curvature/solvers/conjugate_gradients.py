"""Sample-then-optimize: the solution x of (H + τ)x = Jᵀε + √τ z is a draw from N(0, (H + τ)⁻¹).

Here ε ~ N(0, Λ) and z ~ N(0, I). The right side is formed once, so a loader may shuffle. All S systems share
their search directions (block conjugate gradients, O'Leary, 1980), which removes S eigenvalues at a step.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from uqkernels._core.locks import cached_property
from uqkernels._core.precision import widened
from uqkernels.engines.tangents.dual import SAMPLES_PER_PASS
from uqkernels.ops.noise import normals
from uqkernels.posteriors.curvature.evidence import Evidence, Hyperparameters
from uqkernels.posteriors.curvature.gauss_newton import finite
from uqkernels.posteriors.curvature.sizes import Sizes
from uqkernels.posteriors.curvature.solvers.base import Solution, Solver
from uqkernels.posteriors.curvature.solvers.kronecker import KroneckerSolver, factor_bytes
from uqkernels.posteriors.curvature.solvers.lanczos import LanczosQuadrature
from uqkernels.posteriors.forms.drawn import Drawn

TOLERANCE = 0.1


class ConjugateGradients(Solver):
    name = "cg"
    rounding = 2.0
    _vectors_per_draw = 9  # The solution, the right side, the residual, search directions and their products.
    _is_preconditioned_by_factors = True
    _quadrature: LanczosQuadrature | None = None

    def memory(self, sizes: Sizes, evidence: Evidence) -> float:
        samples, probes = self.settings.num_samples, self.settings.probes
        vectors = max(samples * self._vectors_per_draw, 4 * probes) * sizes.subspace.size * sizes.itemsize
        passes = sizes.pass_bytes(min(max(samples, probes), SAMPLES_PER_PASS))
        needs_factors = self._is_preconditioned_by_factors or (evidence.precision is None and not probes)
        return vectors + passes + (factor_bytes(sizes) if needs_factors else 0)

    def choose(self, evidence: Evidence) -> Hyperparameters:
        if not self.settings.probes:
            return evidence.given or self._factors.choose(evidence)._replace(energy=None)
        if self._quadrature is None:
            self._quadrature = LanczosQuadrature(self, evidence)
        return self._quadrature.choose(self, evidence)

    def solve(self, evidence: Evidence) -> Solution:
        chosen = self.choose(evidence)
        draws, residual, iterations = self._draws(chosen.ridge)
        form = Drawn(self.operator.subspace, draws.mul_(chosen.scale**0.5))
        return Solution(chosen, form, residual, iterations)

    @cached_property
    def _factors(self) -> KroneckerSolver:
        return KroneckerSolver(self.operator, self.settings._replace(columns=None))

    def _preconditioner(self, ridge: float) -> Callable[[Tensor], Tensor]:
        """An approximation of (H + τ)⁻¹ times each vector. It may differ from call to call."""
        return self._factors.inverse(ridge).times

    def _prior_draws(self) -> Tensor:
        return normals(self.operator.zeros(1)[0], self.settings.seed, 0, 0, self.settings.num_samples)

    def _right_sides(self, prior_draws: Tensor, ridge: float) -> Tensor:
        """Jᵀε + √τ z for each draw, where `prior_draws` are z/√τ."""
        sums = torch.zeros_like(prior_draws)
        for batch in self.operator.batches():
            output = widened(batch.jacobian.mean)
            for n, out in enumerate(sums.split(SAMPLES_PER_PASS)):
                # Stream 0 is for the prior's draws, and stream 1 for the probes.
                noise = normals(output, self.settings.seed, 2 + batch.number, n * SAMPLES_PER_PASS, len(out))
                batch.jacobian.pull(batch.root.apply(noise), out)
        return finite(self.operator.total(sums)).add_(prior_draws, alpha=ridge)

    def _draws(self, ridge: float) -> tuple[Tensor, float, int]:
        """The draws at s = 1, their residual, and the number of iterations.

        An error e has eᵀ(H + τ)e ≤ ‖r‖²/τ. So ‖r‖/√(τ·directions), the residual reported, bounds the worst
        draw's error in posterior standard deviations, as a root mean square over the informed directions.
        """
        operator, settings = self.operator, self.settings
        precondition = self._preconditioner(ridge)
        tolerance = settings.tolerance or TOLERANCE
        directions = min(operator.subspace.size, settings.rows)
        x = self._prior_draws().div_(ridge**0.5)
        right_sides = self._right_sides(x, ridge)

        def worst(residuals: Tensor) -> float:
            return float(residuals.norm(dim=1).max()) / (ridge * directions) ** 0.5

        def true_residuals() -> Tensor:
            return operator.product(x, ridge).neg_().add_(right_sides)

        residuals = true_residuals()
        previous = None  # The last step's search directions, and their products with H + τ.
        with self.progress(self.name) as bar:
            for iteration in bar:
                search = precondition(residuals)
                if previous is not None:
                    search.addmm_(search @ previous[1].T, previous[0], alpha=-1)
                previous = None  # Frees their memory.
                search = _orthonormal(search)
                search, products = _conjugate(search, operator.product(search, ridge))
                previous = search, products
                steps = residuals @ search.T
                x.addmm_(steps, search)
                residuals.addmm_(steps, products, alpha=-1)
                residual = worst(residuals)
                if residual <= tolerance or iteration == settings.max_iterations:
                    # The updated residuals drift from the true ones by rounding, so check them and restart.
                    residuals = true_residuals()
                    residual = worst(residuals)
                    previous = None
                bar.set_postfix(residual=residual, refresh=False)
                if residual <= tolerance:
                    break
            else:
                self.shortfalls.append(
                    f"the draws have a residual of {residual:.3g}, above the tolerance of {tolerance:.3g}"
                )
        return x, residual, iteration


def _orthonormal(vectors: Tensor) -> Tensor:
    """Residuals become almost parallel, and a product with H would round their differences away."""
    return _whitener(vectors @ vectors.T, drops=False) @ vectors


def _conjugate(search: Tensor, products: Tensor) -> tuple[Tensor, Tensor]:
    """Combinations of `search` that are orthonormal under H + τ, and the same combinations of `products`."""
    whitener = _whitener(search @ products.T, drops=True)
    return whitener @ search, whitener @ products


def _whitener(gram: Tensor, *, drops: bool) -> Tensor:
    """W with W·gram·Wᵀ = I. Directions that rounding hides are dropped if `drops`, and else stay short."""
    wide = gram.double()
    scales = wide.diagonal().rsqrt().nan_to_num(0, 0)
    values, basis = torch.linalg.eigh((wide + wide.T) / 2 * scales * scales[:, None])
    floor = float(values[-1]) * 100 * torch.finfo(gram.dtype).eps
    if drops:
        values, basis = values[values > floor], basis[:, values > floor]
    return (basis.T * scales / values.clamp_min(max(floor, 1e-300)).sqrt()[:, None]).to(gram.dtype)

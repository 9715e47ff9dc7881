"""Sample-then-optimize: the solution x of (H + τ)x = Jᵀε + √τ z is a draw from N(0, (H + τ)⁻¹).

Here ε ~ N(0, Λ) and z ~ N(0, I). The right side is formed once, so a loader may shuffle. All S systems share
their search directions (block conjugate gradients, O'Leary, 1980), which removes S eigenvalues at a step.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from uqkernels._core.locks import cached_property
from uqkernels._core.precision import widened
from uqkernels.curvature.evidence import Evidence, Hyperparameters
from uqkernels.curvature.gauss_newton import finite
from uqkernels.curvature.sizes import Sizes
from uqkernels.curvature.solvers import lanczos
from uqkernels.curvature.solvers.base import Solution, Solver
from uqkernels.curvature.solvers.kronecker import Factors, factor_bytes
from uqkernels.engines.tangents.dual import SAMPLES_PER_PASS
from uqkernels.forms.drawn import Drawn
from uqkernels.ops.noise import normals

TOLERANCE = 0.1


class ConjugateGradients(Solver):
    """Its `_vectors` per draw are the solution, right side, residual, search directions and products."""

    name, _vectors, _always_factors, rounding = "cg", 9, True, 2.0
    _estimate: Callable[[Evidence], Hyperparameters] | None = None

    def memory(self, sizes: Sizes, evidence: Evidence) -> float:
        samples, probes = self.settings.num_samples, self.settings.probes
        vectors = max(samples * self._vectors, 4 * probes) * sizes.subspace.size * sizes.item
        passes = sizes.recorded(min(max(samples, probes), SAMPLES_PER_PASS))
        factors = self._always_factors or (evidence.precision is None and not probes)
        return vectors + passes + factor_bytes(sizes) * factors

    def choose(self, evidence: Evidence) -> Hyperparameters:
        if self.settings.probes:
            self._estimate = self._estimate or lanczos.run(self, evidence)
            return self._estimate(evidence)
        return evidence.given or self._factors.choose(evidence)._replace(energy=None)

    def solve(self, evidence: Evidence) -> Solution:
        chosen = self.choose(evidence)
        draws, residual, iterations = self._draws(chosen.ridge)
        return Solution(
            chosen, Drawn(self.operator.subspace, draws.mul_(chosen.scale**0.5)), residual, iterations
        )

    @cached_property
    def _factors(self) -> Factors:
        return Factors(self.operator, self.settings)

    def _preconditioner(self, ridge: float) -> Callable[[Tensor], Tensor]:
        """An approximation of (H + τ)⁻¹ times each vector. It may differ from call to call."""
        return self._factors.inverse(ridge).times

    def _prior_draws(self) -> Tensor:
        return normals(self.operator.zeros(1)[0], self.settings.seed, 0, 0, self.settings.num_samples)

    def _draws(self, ridge: float) -> tuple[Tensor, float, int]:
        """The draws at s = 1, their residual, and the number of iterations.

        An error e has eᵀ(H + τ)e ≤ ‖r‖²/τ. So ‖r‖/√(τ·directions), the residual reported, bounds the worst
        draw's error in posterior standard deviations, as a root mean square over the informed directions.
        """
        operator, settings, precondition = self.operator, self.settings, self._preconditioner(ridge)
        tolerance, directions = settings.tolerance or TOLERANCE, min(operator.subspace.size, settings.rows)
        target = torch.zeros_like(x := self._prior_draws().div_(ridge**0.5))
        for jacobian, _, root, _, place in operator.batches():
            for n, out in enumerate(target.split(SAMPLES_PER_PASS)):
                noise = normals(
                    widened(jacobian.mean), settings.seed, 2 + place, n * SAMPLES_PER_PASS, len(out)
                )
                jacobian.pull(root.apply(noise), out)
        target = finite(operator.total(target)).add_(x, alpha=ridge)

        def size(missed: Tensor) -> float:
            return float(missed.norm(dim=1).max()) / (ridge * directions) ** 0.5

        def true_residual() -> Tensor:
            return operator.product(x, ridge).neg_().add_(target)

        missed, previous = true_residual(), None
        with self.progress(self.name) as bar:
            for iteration in bar:
                search = precondition(missed)
                if previous is not None:
                    search.addmm_(search @ previous[1].T, previous[0], alpha=-1)
                previous = None
                search = _orthonormal(search)
                previous = search, curved = _conjugate(search, operator.product(search, ridge))
                lengths = missed @ search.T
                x.addmm_(lengths, search)
                missed.addmm_(lengths, curved, alpha=-1)
                if (residual := size(missed)) <= tolerance or iteration == settings.max_iterations:
                    # The updated residual drifts from the true one by rounding.
                    missed, previous = true_residual(), None
                    residual = size(missed)
                bar.set_postfix(residual=residual, refresh=False)
                if residual <= tolerance:
                    break
            else:
                self.shortfalls.append(
                    f"the draws have a residual of {residual:.3g}, above the tolerance of {tolerance:.3g}"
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

"""The spectrum of H from products alone: stochastic Lanczos quadrature (Ubaru, Chen and Saad, 2017).

One run serves every prior precision and noise. For log(1 + x/τ) and 1/(x + τ), the Gauss rule and the
Gauss-Radau rule err to opposite sides, so their gap bounds the error of stopping early.
"""

import math

import torch
from torch import Tensor

from uqkernels.ops.noise import normals
from uqkernels.posteriors.curvature.evidence import Evidence, Hyperparameters, RidgeRegression, Spectrum
from uqkernels.posteriors.curvature.free_energy import FreeEnergy
from uqkernels.posteriors.curvature.solvers.base import Solver

# A gap of this many nats is small enough, however well the probes agree.
_NEGLIGIBLE = 0.01


class LanczosQuadrature:
    """A tridiagonal matrix for each random probe. For the exact free energy, a last one starts from Gᵀz.

    Making one runs the iteration, until the rules' gap under `evidence` is below the probes' standard error.
    """

    def __init__(self, solver: Solver, evidence: Evidence) -> None:
        operator, settings = solver.operator, solver.settings
        size = operator.subspace.size
        self._probes = min(settings.probes, size)
        self._is_whole_basis = self._probes == size
        if self._is_whole_basis:
            starts = operator.zeros(size).fill_diagonal_(size**0.5)
        else:
            starts = normals(operator.zeros(1)[0], settings.seed, 1, 0, self._probes).sign_()
        self._target_squares = None
        if evidence.is_exact:
            self._target_squares, right_side = operator.normal_equations
            starts = torch.cat([starts, right_side])
        lengths = starts.norm(dim=1)
        self._squared_lengths = lengths.double().square().cpu()
        self._diagonal: list[Tensor] = []
        self._off_diagonal = [torch.zeros_like(lengths)]
        self._iterate(solver, evidence, _normalized(starts, lengths))

    def choose(self, solver: Solver, evidence: Evidence) -> Hyperparameters:
        """Also under a tighter prior than the iteration was run for."""
        chosen, gap, standard_error = self._estimate(evidence)
        if gap > max(standard_error, _NEGLIGIBLE) and len(self._diagonal) == solver.settings.max_iterations:
            solver.shortfalls.append(f"the free energy is known only to within {gap:.3g}")
        assert chosen.energy is not None
        value, rounding = chosen.energy
        return chosen._replace(energy=FreeEnergy(value, math.hypot(standard_error, gap, rounding)))

    def _iterate(self, solver: Solver, evidence: Evidence, current: Tensor) -> None:
        previous = torch.zeros_like(current)
        next_check = 1
        with solver.progress("free energy") as bar:
            for iteration in bar:
                following = solver.operator.product(current)
                # Once a probe's Krylov space is exhausted, only rounding is left of its next vector.
                rounding = following.norm(dim=1) * 10 * torch.finfo(following.dtype).eps
                following.addcmul_(previous, self._off_diagonal[-1][:, None], value=-1)
                self._diagonal.append(torch.linalg.vecdot(following, current))
                lengths = following.addcmul_(current, self._diagonal[-1][:, None], value=-1).norm(dim=1)
                self._off_diagonal.append(lengths.where(lengths > rounding, 0))
                previous, current = current, _normalized(following, self._off_diagonal[-1])
                if iteration < min(next_check, solver.settings.max_iterations):
                    continue
                next_check = iteration + 1 + iteration // 8
                _, gap, standard_error = self._estimate(evidence)
                bar.set_postfix(gap=gap, error=standard_error, refresh=False)
                if gap <= max(standard_error, _NEGLIGIBLE):
                    break

    def _estimate(self, evidence: Evidence) -> tuple[Hyperparameters, float, float]:
        """The hyperparameters under the Gauss rule, the two rules' gap, and the probes' standard error."""
        probes = self._probes
        diagonal = torch.stack(self._diagonal, 1).double().cpu()
        off_diagonal = torch.stack(self._off_diagonal[1:], 1).double().cpu()
        nodes, basis = _eigh_tridiagonal(diagonal, off_diagonal[:, :-1])
        nodes = nodes.clamp_min(0)
        weights = basis[:, 0].square() * self._squared_lengths[:, None]
        regression = None
        if self._target_squares is not None:
            projections = Spectrum(nodes[-1], weights[-1])
            regression = RidgeRegression(self._target_squares, projections, evidence.operator.dtype)
        spectrum = Spectrum(nodes[:probes].flatten(), weights[:probes].flatten() / probes)
        chosen = evidence.choose(spectrum, regression)

        def terms(nodes: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
            """A rule's terms in the free energy: half of each probe's log-determinant, and the fit's."""
            logs = (weights * (nodes / chosen.ridge).log1p())[:probes].sum(1)
            return logs / 2, (weights / (nodes + chosen.ridge))[probes:].sum() / (2 * chosen.scale)

        gauss_logs, gauss_fit = terms(nodes, weights)
        # Radau's rule has one more node, which a last diagonal element fixes just below the spectrum.
        anchor = -chosen.ridge / 100
        last = anchor + off_diagonal[:, -1].square() * (basis[:, -1].square() / (nodes - anchor)).sum(1)
        nodes, basis = _eigh_tridiagonal(torch.cat([diagonal, last[:, None]], 1), off_diagonal)
        weights = basis[:, 0].square() * self._squared_lengths[:, None]
        radau_logs, radau_fit = terms(nodes.clamp_min(anchor), weights)
        gap = float((gauss_logs - radau_logs).mean().abs() + (gauss_fit - radau_fit).abs())
        return chosen, gap, 0.0 if self._is_whole_basis else float(gauss_logs.std()) / probes**0.5


def _normalized(vectors: Tensor, lengths: Tensor) -> Tensor:
    return vectors.mul_(lengths.reciprocal().where(lengths > 0, 0)[:, None])


def _eigh_tridiagonal(diagonal: Tensor, off_diagonal: Tensor) -> tuple[Tensor, Tensor]:
    return torch.linalg.eigh(diagonal.diag_embed() + off_diagonal.diag_embed(-1))

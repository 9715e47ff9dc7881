"""The spectrum of H from products alone: stochastic Lanczos quadrature (Ubaru, Chen and Saad, 2017).

One run serves every prior precision and noise. For log(1 + x/τ) and 1/(x + τ), the Gauss rule and the
Gauss-Radau rule err to opposite sides, so their gap bounds the error of stopping early.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from uqkernels.curvature.evidence import Evidence, Hyperparameters, Measure, Refit
from uqkernels.curvature.free_energy import FreeEnergy
from uqkernels.curvature.solvers.base import Solver
from uqkernels.ops.noise import normals

# A gap of this many nats is small enough, however well the probes agree.
_NEGLIGIBLE = 0.01


def run(solver: Solver, evidence: Evidence) -> Callable[[Evidence], Hyperparameters]:
    """Iterates until the gap is below the standard error. The result chooses, also under a tighter prior."""
    operator, settings, size = solver.operator, solver.settings, solver.operator.subspace.size
    probes = min(settings.probes, size)
    if is_complete := probes == size:
        starts = operator.zeros(size).fill_diagonal_(size**0.5)
    else:
        starts = normals(operator.zeros(1)[0], settings.seed, 1, 0, probes).sign_()
    squares = None
    if evidence.is_exact:
        squares, pulled = operator.refit
        starts = torch.cat([starts, pulled])

    lengths = starts.norm(dim=1)
    masses = lengths.double().square().cpu()
    current, previous = _normalized(starts, lengths), torch.zeros_like(starts)
    diagonals, couplings, due = list[Tensor](), [torch.zeros_like(lengths)], 1

    def estimate(evidence: Evidence) -> tuple[Hyperparameters, float, float]:
        diagonal, coupling = (torch.stack(x, 1).double().cpu() for x in (diagonals, couplings[1:]))
        chosen, samples, gap = _quadrature(evidence, diagonal, coupling, masses, probes, squares)
        return chosen, gap, 0.0 if is_complete else float(samples.std()) / probes**0.5

    def choose(evidence: Evidence) -> Hyperparameters:
        chosen, gap, noise = estimate(evidence)
        if gap > max(noise, _NEGLIGIBLE) and len(diagonals) == settings.max_iterations:
            solver.shortfalls.append(f"the free energy is known only to within {gap:.3g}")
        assert chosen.energy is not None
        return chosen._replace(
            energy=FreeEnergy(chosen.energy.value, math.hypot(noise, gap, chosen.energy.error))
        )

    with solver.progress("free energy") as bar:
        for iteration in bar:
            following = operator.product(current)
            # What is left of a vector whose space is exhausted is rounding.
            floor = following.norm(dim=1) * 10 * torch.finfo(operator.dtype).eps
            following.addcmul_(previous, couplings[-1][:, None], value=-1)
            diagonals.append(torch.linalg.vecdot(following, current))
            length = following.addcmul_(current, diagonals[-1][:, None], value=-1).norm(dim=1)
            couplings.append(length.where(length > floor, 0))
            previous, current = current, _normalized(following, couplings[-1])
            if iteration < min(due, settings.max_iterations):
                continue
            due = iteration + 1 + iteration // 8
            _, gap, noise = estimate(evidence)
            bar.set_postfix(gap=gap, error=noise, refresh=False)
            if gap <= max(noise, _NEGLIGIBLE):
                break
    return choose


def _normalized(vectors: Tensor, lengths: Tensor) -> Tensor:
    return vectors.mul_(lengths.reciprocal().where(lengths > 0, 0)[:, None])


def _quadrature(
    evidence: Evidence, diagonal: Tensor, coupling: Tensor, masses: Tensor, probes: int, squares: float | None
) -> tuple[Hyperparameters, Tensor, float]:
    """The hyperparameters under the Gauss rule, each probe's share of the free energy, and the rules' gap."""
    nodes, basis = _eigen(diagonal, coupling[:, :-1])
    nodes, dtype = nodes.clamp_min(0), evidence.operator.dtype
    weights = basis[:, 0].square() * masses[:, None]
    refit = None if squares is None else Refit(squares, Measure(nodes[-1], weights[-1]), dtype)
    eigenvalues = Measure(nodes[:probes].flatten(), weights[:probes].flatten() / probes)
    chosen = evidence.choose(eigenvalues, refit)

    def shares(nodes: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
        logs = (weights * (nodes / chosen.ridge).log1p())[:probes].sum(1)
        return logs / 2, (weights / (nodes + chosen.ridge))[probes:].sum() / (2 * chosen.scale)

    # Radau's rule has one more node, which the last diagonal element fixes just below the spectrum.
    anchor = -chosen.ridge / 100
    last = anchor + coupling[:, -1].square() * (basis[:, -1].square() / (nodes - anchor)).sum(1)
    others, basis = _eigen(torch.cat([diagonal, last[:, None]], 1), coupling)
    gauss, radau = (
        shares(nodes, weights),
        shares(others.clamp_min(anchor), basis[:, 0].square() * masses[:, None]),
    )
    return chosen, gauss[0], float((gauss[0] - radau[0]).mean().abs() + (gauss[1] - radau[1]).abs())


def _eigen(diagonal: Tensor, coupling: Tensor) -> tuple[Tensor, Tensor]:
    return torch.linalg.eigh(diagonal.diag_embed() + coupling.diag_embed(-1))

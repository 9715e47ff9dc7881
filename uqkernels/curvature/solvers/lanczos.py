"""The spectrum of H from products alone: stochastic Lanczos quadrature (Ubaru, Chen and Saad, 2017).

One run serves every prior precision and noise. For log(1 + x/τ) and 1/(x + τ), the Gauss rule and the
Gauss-Radau rule err to opposite sides, so their gap bounds the error of stopping early.
"""

import math

import torch
from torch import Tensor

from uqkernels.curvature import free_energy as energy
from uqkernels.curvature.free_energy import FreeEnergy, Hyperparameters, Measure, Refit, Spectrum
from uqkernels.curvature.gauss_newton import GaussNewton
from uqkernels.curvature.progress import progress, warn
from uqkernels.ops.noise import normals

# A gap of this many nats is small enough, however well the probes agree.
_NEGLIGIBLE = 0.01


def estimate(problem: GaussNewton) -> Hyperparameters:
    """The hyperparameters and the free energy. It iterates until the gap is below the standard error."""
    options, size = problem.options, problem.subspace.size
    probes = min(options.probes, size)
    if is_complete := probes == size:
        starts = problem.zeros(size).fill_diagonal_(size**0.5)
    else:
        starts = normals(problem.zeros(1)[0], options.seed, 1, 0, probes).sign_()
    squares = None
    if options.free_energy == "exact":
        squares, pulled = problem.refit()
        starts = torch.cat([starts, pulled])

    lengths = starts.norm(dim=1)
    masses = lengths.double().square().cpu()
    current, previous = _normalized(starts, lengths), torch.zeros_like(starts)
    diagonals, couplings, due = [], [torch.zeros_like(lengths)], 1
    with progress(problem, "free energy") as bar:
        for iteration in bar:
            following = problem.product(current)
            # What is left of a vector whose space is exhausted is rounding.
            floor = following.norm(dim=1) * 10 * torch.finfo(problem.dtype).eps
            following.addcmul_(previous, couplings[-1][:, None], value=-1)
            diagonals.append(torch.linalg.vecdot(following, current))
            length = following.addcmul_(current, diagonals[-1][:, None], value=-1).norm(dim=1)
            couplings.append(length.where(length > floor, 0))
            previous, current = current, _normalized(following, couplings[-1])
            if iteration < min(due, options.max_iterations):
                continue
            due = iteration + 1 + iteration // 8
            diagonal, coupling = (torch.stack(x, 1).double().cpu() for x in (diagonals, couplings[1:]))
            choice, samples, gap = _quadrature(problem, diagonal, coupling, masses, probes, squares)
            noise = 0.0 if is_complete else float(samples.std()) / probes**0.5
            bar.set_postfix(gap=gap, error=noise, refresh=False)
            if gap <= max(noise, _NEGLIGIBLE):
                break
        else:
            warn(problem, f"the free energy is known only to within {gap:.3g}")
    assert choice.energy is not None
    return choice._replace(
        energy=FreeEnergy(choice.energy.value, math.hypot(noise, gap, choice.energy.error))
    )


def _normalized(vectors: Tensor, lengths: Tensor) -> Tensor:
    return vectors.mul_(lengths.reciprocal().where(lengths > 0, 0)[:, None])


def _quadrature(
    problem: GaussNewton,
    diagonal: Tensor,
    coupling: Tensor,
    masses: Tensor,
    probes: int,
    squares: float | None,
) -> tuple[Hyperparameters, Tensor, float]:
    """The choice under the Gauss rule, each probe's share of the free energy, and the rules' gap."""
    nodes, basis = _eigen(diagonal, coupling[:, :-1])
    nodes = nodes.clamp_min(0)
    weights = basis[:, 0].square() * masses[:, None]
    refit = None if squares is None else Refit(squares, Measure(nodes[-1], weights[-1]), problem.dtype)
    eigenvalues = Measure(nodes[:probes].flatten(), weights[:probes].flatten() / probes)
    choice = energy.choose(problem, Spectrum(eigenvalues, refit))

    def shares(nodes: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
        logs = (weights * (nodes / choice.ridge).log1p())[:probes].sum(1)
        return logs / 2, (weights / (nodes + choice.ridge))[probes:].sum() / (2 * choice.scale)

    # Radau's rule has one more node, which the last diagonal element fixes just below the spectrum.
    anchor = -choice.ridge / 100
    last = anchor + coupling[:, -1].square() * (basis[:, -1].square() / (nodes - anchor)).sum(1)
    others, basis = _eigen(torch.cat([diagonal, last[:, None]], 1), coupling)
    gauss, radau = (
        shares(nodes, weights),
        shares(others.clamp_min(anchor), basis[:, 0].square() * masses[:, None]),
    )
    return choice, gauss[0], float((gauss[0] - radau[0]).mean().abs() + (gauss[1] - radau[1]).abs())


def _eigen(diagonal: Tensor, coupling: Tensor) -> tuple[Tensor, Tensor]:
    return torch.linalg.eigh(diagonal.diag_embed() + coupling.diag_embed(-1))

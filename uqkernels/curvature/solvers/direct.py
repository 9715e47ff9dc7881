"""The direct solve in parameter space, and what it shares with that in data space."""

from collections.abc import Iterator

import torch
from torch import Tensor

from uqkernels._core.memory import parts
from uqkernels.curvature import free_energy as energy
from uqkernels.curvature.free_energy import Hyperparameters, Measure, Refit, Spectrum
from uqkernels.curvature.gauss_newton import GaussNewton, Step, finite
from uqkernels.forms.dense import Dense
from uqkernels.jacobians.jacobian import Head, full_rows

# Cotangents that share a sweep hold about this many elements of the Jacobian, or of its factors.
SWEEP = 1 << 24


def in_parameter_space(problem: GaussNewton, per_sweep: int) -> tuple[Hyperparameters, Dense, float]:
    size = problem.subspace.size
    curvature = torch.zeros(size, size, dtype=torch.float64, device=problem.device)
    for step in problem.steps("fit"):
        if isinstance(step.jacobian, Head):
            _add_head(curvature, step.jacobian, problem, step)
            continue
        count = max(min(per_sweep, SWEEP // (len(step.targets) * size)), 1)
        for columns in column_chunks(step, count):
            for rows in (
                full_rows(problem.subspace, step.jacobian, columns, problem.dtype).flatten(0, 1).split(1024)
            ):
                rows = rows.double()
                curvature.addmm_(rows.T, rows)
    choice, lower, residual = factorize(problem, problem.data.total(curvature))
    root = torch.eye(size, dtype=lower.dtype, device=lower.device).mul_(choice.scale**0.5)
    root = torch.linalg.solve_triangular(lower.T, root, upper=True)
    return choice, Dense(problem.subspace, root.to(problem.dtype).contiguous()), residual


def factorize(
    problem: GaussNewton, matrix: Tensor, targets: Tensor | None = None
) -> tuple[Hyperparameters, Tensor, float]:
    """The hyperparameters, the Cholesky factor of `matrix` + τ, and the relative residual of a solve with it.

    Args:
        matrix: GᵀG, which is H, or else GGᵀ. It is overwritten.
        targets: for the exact free energy from GGᵀ, z in the order of the rows.
    """
    choice = energy.given(problem)
    finite(matrix)
    if problem.options.free_energy == "exact":
        choice = energy.choose(problem, _with_refit(problem, matrix, targets))
    elif choice is None:
        choice = energy.choose(problem, Spectrum(energy.counted(torch.linalg.eigvalsh(matrix))))
    lower = cholesky(matrix, choice.ridge)
    if choice.energy is None:
        choice = energy.free_energy(
            problem, choice, float((lower.diagonal().square() / choice.ridge).log().sum())
        )
    probe = torch.ones_like(matrix[:, :1])
    half = torch.linalg.solve_triangular(lower, probe, upper=False)
    missed = matrix @ torch.linalg.solve_triangular(lower.T, half, upper=True) - probe
    return choice, lower, float(missed.norm() / probe.norm())


def _with_refit(problem: GaussNewton, matrix: Tensor, targets: Tensor | None) -> Spectrum:
    eigenvalues, basis = torch.linalg.eigh(matrix)
    spectrum = energy.counted(eigenvalues)
    if targets is None:
        squares, pulled = problem.refit()
        weights, dtype = (pulled.double()[0] @ basis).square().cpu(), pulled.dtype
    else:
        squares, dtype = float(targets.square().sum()), targets.dtype
        weights = (targets @ basis).square().cpu() * spectrum.nodes
    return Spectrum(spectrum, Refit(squares, Measure(spectrum.nodes, weights), dtype))


def column_chunks(step: Step, count: int) -> Iterator[Tensor]:
    """The columns of Λ^½, `count` at a time."""
    return (step.root.columns(first, first + count) for first in range(0, step.root.rank, count))


def _add_head(curvature: Tensor, head: Head, problem: GaussNewton, step: Step) -> None:
    """Σ Λ ⊗ φφᵀ, a class at a time. From the rows of G it would cost once more for every class."""
    (classes, width), features = head.shape, head.features.flatten(0, 1).double()
    root, blocks = problem.root(head.mean.double(), step.targets), curvature.view(*head.shape, *head.shape)
    units = torch.eye(classes, dtype=features.dtype, device=features.device)
    for k, unit in enumerate(units):
        hessian = root.apply(root.transpose(unit.expand(head.mean.shape))).reshape(-1, classes, 1)
        for part in parts(len(features), classes * width):
            scaled = (hessian[part] * features[part, None]).flatten(1)
            blocks[k].flatten(1).addmm_(features[part].T, scaled)


def cholesky(matrix: Tensor, ridge: float) -> Tensor:
    """The lower factor of `matrix` + ridge. `matrix` is overwritten."""
    matrix.diagonal().add_(ridge)
    lower, failed = torch.linalg.cholesky_ex(matrix)
    if failed:
        raise ValueError(
            f"prior_precision times noise_var, {ridge:.3g}, is lost beside a curvature of "
            f"{float(matrix.diagonal().max()):.3g}, even in float64. Pass a larger one."
        )
    return lower

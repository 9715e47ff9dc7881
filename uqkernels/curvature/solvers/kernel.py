"""The direct solve in data space, which is a Gaussian process on the neural tangent kernel GGᵀ."""

import torch

from uqkernels.curvature.free_energy import Hyperparameters
from uqkernels.curvature.gauss_newton import GaussNewton
from uqkernels.curvature.progress import progress
from uqkernels.curvature.solvers.direct import column_chunks, factorize
from uqkernels.forms.kernel import Kernel
from uqkernels.jacobians import terms


def in_data_space(problem: GaussNewton, per_sweep: int) -> tuple[Hyperparameters, Kernel, float]:
    own, subspace, data = [], problem.subspace, problem.data
    for step in problem.steps("fit"):
        z = problem.whitened_targets(step) if problem.options.free_energy == "exact" else None
        for n, columns in enumerate(column_chunks(step, per_sweep)):
            some = [] if z is None else [z.reshape(z.shape[1], -1).split(per_sweep, 1)[n].flatten()]
            own.append((step.place, terms.rows_of(step.jacobian, columns), columns.shape[:2].numel(), some))
    everyone = sorted((x for each in data.gathered(own) for x in each), key=lambda x: x[0])
    rows, size = terms.joined((x[1:3] for x in everyone), problem.device)
    targets = [z.to(problem.device, torch.float64) for *_, some in everyone for z in some]
    tiles = terms.tiled(rows)
    with progress(problem, "kernel", list(tiles)[data.rank :: data.ranks]) as names:
        kernel = data.total(terms.gram(tiles, size, subspace, problem.device, names))
    choice, lower, residual = factorize(problem, kernel, torch.cat(targets) if targets else None)
    return choice, Kernel(subspace, rows, lower, choice.precision, choice.ridge), residual

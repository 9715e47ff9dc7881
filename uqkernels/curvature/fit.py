"""From a model and its data to a form, by the solver that the plan names."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from torch import nn

from uqkernels._core.precision import without_autocast
from uqkernels.curvature import free_energy as energy
from uqkernels.curvature.free_energy import FreeEnergy, Hyperparameters
from uqkernels.curvature.gauss_newton import GaussNewton
from uqkernels.curvature.options import Options
from uqkernels.curvature.plan import Plan
from uqkernels.curvature.solvers import conjugate_gradients as iterative
from uqkernels.curvature.solvers import lanczos, sgd
from uqkernels.curvature.solvers.direct import in_parameter_space
from uqkernels.curvature.solvers.kernel import in_data_space
from uqkernels.curvature.solvers.kronecker import Factors
from uqkernels.engines.linearization import differentiating
from uqkernels.forms.base import Form
from uqkernels.forms.drawn import Drawn
from uqkernels.tracing.call import check_model


class Solution(NamedTuple):
    choice: Hyperparameters
    form: Form
    residual: float | None = None
    iterations: int = 0


@contextmanager
def _planned(model: nn.Module, loader: Iterable[Any], options: Options) -> Iterator[tuple[GaussNewton, Plan]]:
    check_model(model, options.output)
    with differentiating():
        problem = GaussNewton(model, loader, options)
        with without_autocast(problem.device):
            plan = Plan(problem)
            problem.keeps_steps = plan.keeps_features
            yield problem, plan


def fit(model: nn.Module, loader: Iterable[Any], options: Options) -> tuple[Plan, Solution]:
    with _planned(model, loader, options) as (problem, plan):
        return plan, _solve(problem, plan)


def least_free_energy(model: nn.Module, loader: Iterable[Any], options: Options) -> FreeEnergy:
    """The free energy of a fit, without its draws."""
    with _planned(model, loader, options) as (problem, plan):
        choice = lanczos.estimate(problem) if plan.solver in ("cg", "sgd") else _solve(problem, plan).choice
    assert choice.energy is not None
    return choice.energy


def _solve(problem: GaussNewton, plan: Plan) -> Solution:
    route, options = plan.route, problem.options
    if route in ("parameters", "data"):
        return Solution(*(in_data_space if route == "data" else in_parameter_space)(problem, plan.per_sweep))
    if route in ("factors", "kronecker"):
        factors = Factors(problem, plan.per_sweep, is_exact=route == "factors")
        choice = factors.choose()
        return Solution(choice, factors.inverse(choice.ridge, choice.scale))

    known = lanczos.estimate(problem) if options.probes and route != "noise_free" else energy.given(problem)
    if known is None or route == "cg":
        factors = Factors(problem, plan.per_sweep)
    choice = known or factors.choose()._replace(energy=None)
    if route == "noise_free":
        draws, residual, iterations = sgd.noise_free(problem)
        draws /= choice.precision**0.5
    else:
        precondition = (
            factors.inverse(choice.ridge).times if route == "cg" else sgd.Epoch(problem, choice.ridge)
        )
        directions = min(problem.subspace.size, plan.rows)
        draws, residual, iterations = iterative.solve(problem, choice.ridge, precondition, directions)
        draws *= choice.scale**0.5
    return Solution(choice, Drawn(problem.subspace, draws), residual, iterations)

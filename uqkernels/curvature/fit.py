"""From a model and its data to the Gauss-Newton operator, and by a solver on to a form."""

import functools
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NamedTuple

from torch import Tensor, nn

from uqkernels._core.data import Data
from uqkernels._core.precision import without_autocast
from uqkernels.curvature.evidence import Evidence
from uqkernels.curvature.exposure import Exposure
from uqkernels.curvature.free_energy import FreeEnergy
from uqkernels.curvature.gauss_newton import GaussNewton
from uqkernels.curvature.linear_model import LinearModel
from uqkernels.curvature.noise import Errors, noise_variances
from uqkernels.curvature.options import ITERATIVE, ConvergenceWarning, Options
from uqkernels.curvature.overfit import estimated_optimism, is_overfitted
from uqkernels.curvature.passes import Passes
from uqkernels.curvature.plan import planned
from uqkernels.curvature.prior_guard import guarded_solution
from uqkernels.curvature.sample import Sample
from uqkernels.curvature.sizes import Extent, Sizes
from uqkernels.curvature.solvers.base import Settings, Solution, Solver
from uqkernels.curvature.solvers.conjugate_gradients import TOLERANCE
from uqkernels.curvature.solvers.diagonal import DiagonalSolver
from uqkernels.curvature.solvers.kronecker import ExactFactors, Factors
from uqkernels.engines.linearization import differentiating
from uqkernels.jacobians.jacobian import find_last_layer
from uqkernels.jacobians.subsets import chosen_parameters
from uqkernels.jacobians.subspace import Subspace
from uqkernels.likelihoods import likelihood_named
from uqkernels.structure.readout import Facts, Readout
from uqkernels.tracing.call import check_model
from uqkernels.tracing.replica import refuse_offloaded

# For the diagonal, at least so many columns of Λ^½ share a sweep.
_COLUMNS_PER_SWEEP = 4


class Fit(NamedTuple):
    """A solution, with the `facts` of how the output was read, and the rest as in a `Posterior`."""

    solution: Solution
    facts: Facts
    noise_var: Tensor | None
    is_overfitted: bool
    holds_examples: bool


def fit_diagonal(model: nn.Module, loader: Iterable[Any], options: Options) -> Fit:
    data = _data(model, loader, options, repeats=False, ranks_repeat=options.fits_noise)
    with _passes(model, data, options) as passes:
        passes.model.vary(Subspace.of(chosen_parameters(model, options.subset)))
        operator = GaussNewton(passes)
        solver = DiagonalSolver(operator, Settings(_COLUMNS_PER_SWEEP, options.num_samples, options.seed))
        return _fitted(solver, _evidence(operator, options), options)


def fit(model: nn.Module, loader: Iterable[Any], options: Options) -> tuple[Fit, str, int]:
    """With the solver's name, and the number of outputs per example."""
    with _planned(model, loader, options) as (solver, evidence, sizes):
        found = _fitted(solver, evidence, options)
    if not _has_met_gaps(solver):
        return found, solver.name, sizes.outputs
    if not isinstance(loader, Iterator):
        return fit(model, loader, replace(options, has_gaps=True))
    if options.solver == "direct" or options.free_energy == "exact":
        raise ValueError(
            "targets are missing only after the first batch, so an exact fit must read the data again. "
            "Pass list(loader)."
        )
    return found, Factors.name, sizes.outputs


def least_free_energy(model: nn.Module, loader: Iterable[Any], options: Options) -> FreeEnergy:
    """The free energy of a fit, without its draws. The loader can be read more than once."""
    with _planned(model, loader, replace(options, compares=True)) as (solver, evidence, _):
        energy = solver.choose(evidence).energy
        _warn(solver)
    if _has_met_gaps(solver):
        return least_free_energy(model, loader, replace(options, has_gaps=True))
    assert energy is not None
    return energy


def _has_met_gaps(solver: Solver) -> bool:
    """Whether it took a regression head's curvature for a Kronecker product, though targets are missing."""
    return isinstance(solver, ExactFactors) and solver.operator.batches.missing > 0


def _fitted(solver: Solver, evidence: Evidence, options: Options) -> Fit:
    operator, passes = solver.operator, solver.operator.batches
    sample, exposure = Sample(passes.model, passes.data, options.seed), Exposure(passes.model, passes.data)
    # A noise that the user gave stands. One that is fitted here, or that the model predicts, is checked.
    checks_noise = not operator.likelihood.has_logits and options.noise_var is None
    guards_prior = options.prior_precision is None
    passes.observers += [exposure.add, sample.add] if guards_prior or checks_noise else [exposure.add]
    # The solver's first pass fills the sample, so this is called only after it.
    optimism = functools.cache(lambda: estimated_optimism(sample, passes.loss.decisions))
    solution = (
        guarded_solution(solver, evidence, sample, optimism) if guards_prior else solver.solve(evidence)
    )
    passes.loss  # noqa: B018 (it raises if it is not finite)
    is_default = options.solver == "auto" and options.max_iterations == Options.max_iterations
    if is_default and solution.iterations and (solution.residual or 0) > (options.tolerance or TOLERANCE):
        raise RuntimeError(
            f'solver="auto" took "{solver.name}", and {solver.shortfalls[-1]}. Raise max_iterations, or '
            "memory_limit for another solver. If the loader augments its data at random, pass list(loader)."
        )
    _warn(solver)
    noise = options.noise_var
    if passes.errors:
        found = passes.errors.ratios(operator.gathered)
        noise = noise_variances(solution.hyperparameters.scale, passes.model.ratios, found)
    leverage = solution.hyperparameters.determined / operator.real_outputs
    return Fit(
        solution,
        passes.model.readout.agreed(operator.gathered).facts(),
        noise,
        is_overfitted=checks_noise and is_overfitted(optimism(), leverage, evidence.fits_noise),
        holds_examples=exposure.holds_examples(is_diagonal=isinstance(solver, DiagonalSolver)),
    )


def _warn(solver: Solver) -> None:
    for shortfall in solver.shortfalls:
        message = (
            f"after max_iterations={solver.settings.max_iterations}, {shortfall}. Raise max_iterations. "
            "If the loader augments its data at random, pass list(loader)."
        )
        warnings.warn(message, ConvergenceWarning, stacklevel=2)


@contextmanager
def _passes(model: nn.Module, data: Data, options: Options) -> Iterator[Passes]:
    check_model(model, options.output)
    refuse_offloaded(model)
    with differentiating():
        likelihood = likelihood_named(options.likelihood)
        readout = Readout(options.output, likelihood.name, options.class_dim)
        linear = LinearModel(model, readout, likelihood, options.noise_var, data.device)
        with without_autocast(linear.device):
            yield Passes(linear, data, Errors() if options.fits_noise else None)


@contextmanager
def _planned(model: nn.Module, loader: Any, options: Options) -> Iterator[tuple[Solver, Evidence, Sizes]]:
    """Runs the model on the first batch alone."""
    # The last layer streams: a generator's batches need not be kept.
    streams = options.is_last_layer and options.solver not in ITERATIVE and options.free_energy != "exact"
    data = _data(model, loader, options, repeats=not streams)

    def agreed(x: Any) -> Any:
        if (found := next((each for each in data.gathered(x) if each is not None), None)) is None:
            raise ValueError("loader yielded no examples")
        return found

    with _passes(model, data, options) as passes:
        passes.begun = rest = passes.read("fit")
        first = next(rest, None)
        extent = Extent.from_length(loader, first) if data.ranks == 1 else None
        if extent is None and (data.ranks > 1 or not streams or not isinstance(loader, Iterator)):
            # This reads to the end before anything else is shared, as a rank without a batch has done.
            extent, passes.begun = Extent.from_reading(data, first, rest), None
        subspace, call, head = None, None, None
        if not options.is_last_layer:
            subspace = Subspace.of(chosen_parameters(model, options.subset))
        elif first:
            subspace, head = find_last_layer(call := passes.model.call(first), options.last_layer)
        passes.model.vary(subspace := agreed(subspace))
        operator, passes.first = GaussNewton(passes), first and passes.model.at(first, data.rank, call, head)
        del first, call, head
        item, evidence = operator.dtype.itemsize, _evidence(operator, options)
        sizes = agreed(passes.first and Sizes.of(passes.first, subspace, extent or Extent(), item))
        if agreed(passes.first and bool(passes.first.targets.isnan().any())):
            options = replace(options, has_gaps=True)
        yield planned(operator, evidence, sizes, options), evidence, sizes


def _data(
    model: nn.Module, loader: Any, options: Options, *, repeats: bool, ranks_repeat: bool = True
) -> Data:
    data = Data(loader, model, repeats=repeats, distributed=options.distributed)
    is_kept = data.ranks > 1 and ranks_repeat and not repeats
    return Data(loader, model, repeats=True, distributed=options.distributed) if is_kept else data


def _evidence(operator: GaussNewton, options: Options) -> Evidence:
    return Evidence(operator, options.prior_precision, options.fits_noise, options.free_energy == "exact")

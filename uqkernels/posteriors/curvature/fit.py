"""A Laplace fit from end to end: the model and its data, the Gauss-Newton operator, a solver, a form."""

import functools
import warnings
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NamedTuple, TypeVar

from torch import Tensor, nn

from uqkernels._core.data import Data
from uqkernels._core.precision import without_autocast
from uqkernels.engines.jacobians.jacobian import find_last_layer
from uqkernels.engines.jacobians.subsets import chosen_parameters
from uqkernels.engines.jacobians.subspace import Subspace
from uqkernels.engines.linearization import differentiating
from uqkernels.posteriors.curvature.evidence import Evidence
from uqkernels.posteriors.curvature.exposure import Exposure
from uqkernels.posteriors.curvature.free_energy import FreeEnergy
from uqkernels.posteriors.curvature.gauss_newton import GaussNewton
from uqkernels.posteriors.curvature.linear_model import LinearModel
from uqkernels.posteriors.curvature.noise import SquaredErrors, noise_variances
from uqkernels.posteriors.curvature.options import ITERATIVE, ConvergenceWarning, Options
from uqkernels.posteriors.curvature.overfit import estimate_optimism, is_overfitted
from uqkernels.posteriors.curvature.plan import choose_solver
from uqkernels.posteriors.curvature.prior_guard import solve_with_guard
from uqkernels.posteriors.curvature.sample import TrainingSample
from uqkernels.posteriors.curvature.sizes import Extent, Sizes
from uqkernels.posteriors.curvature.solvers.base import Settings, Solution, Solver
from uqkernels.posteriors.curvature.solvers.conjugate_gradients import TOLERANCE
from uqkernels.posteriors.curvature.solvers.diagonal import DiagonalSolver
from uqkernels.posteriors.curvature.solvers.kronecker import ExactKroneckerSolver, KroneckerSolver
from uqkernels.posteriors.curvature.solvers.truncation import may_truncate, with_truncation
from uqkernels.posteriors.curvature.training_set import TrainingSet
from uqkernels.posteriors.features import FeatureStatistics, FeatureSums
from uqkernels.posteriors.forms.rescaled import rescaled
from uqkernels.prediction.likelihoods import likelihood_named
from uqkernels.structure.readout import Facts, Readout
from uqkernels.tracing.call import check_model
from uqkernels.tracing.replica import refuse_offloaded

_T = TypeVar("_T")
# In a diagonal fit, at least this many columns of Λ^½ share a backward pass.
_COLUMNS_PER_SWEEP = 4


class Fit(NamedTuple):
    """All that a fit hands to its `Posterior`. `facts` says how the model's output was read."""

    solution: Solution
    solver: str
    prior_precision: float | Mapping[str, float]
    facts: Facts
    noise_var: Tensor | None
    is_overfitted: bool
    holds_examples: bool
    features: FeatureStatistics | None


def fit_diagonal(model: nn.Module, loader: Iterable[Any], options: Options) -> Fit:
    data = Data(loader, model, distributed=options.distributed)
    if data.ranks > 1 and options.fits_noise:  # The ranks take an extra pass to agree on the noise.
        data = Data(loader, model, repeats=True, distributed=options.distributed)
    with _training_set(model, data, options) as training:
        training.model.vary(_named_subspace(model, options), options.layer_priors)
        operator, earlier = GaussNewton(training), options.earlier and options.earlier.form
        settings = Settings(_COLUMNS_PER_SWEEP, options.num_samples, options.seed, earlier=earlier)
        return _solve(DiagonalSolver(operator, settings), _evidence(operator, options), options)


def fit_linearized(model: nn.Module, loader: Iterable[Any], options: Options) -> Fit:
    with _planned(model, loader, options) as (solver, evidence):
        fit = _solve(solver, evidence, options)
    if not _overlooked_missing_targets(solver):
        return fit
    if not isinstance(loader, Iterator):
        return fit_linearized(model, loader, replace(options, has_missing_targets=True))
    if options.solver == "direct" or options.free_energy == "exact":
        raise ValueError(
            "targets are missing only after the first batch, so an exact fit must read the data again. "
            "Pass list(loader)."
        )
    return fit._replace(solver=KroneckerSolver.name)


def least_free_energy(model: nn.Module, loader: Iterable[Any], options: Options) -> FreeEnergy:
    """The free energy of a fit, without its form. The loader must be one that can be read again."""
    with _planned(model, loader, replace(options, is_comparison=True)) as (solver, evidence):
        energy = solver.choose(evidence).energy
        _warn_of_shortfalls(solver)
    if _overlooked_missing_targets(solver):
        return least_free_energy(model, loader, replace(options, has_missing_targets=True))
    assert energy is not None
    return energy


def _overlooked_missing_targets(solver: Solver) -> bool:
    """A regression head's curvature is a Kronecker product only if no target is missing."""
    return isinstance(solver, ExactKroneckerSolver) and solver.operator.training.totals.missing > 0


def _solve(solver: Solver, evidence: Evidence, options: Options) -> Fit:
    """Runs the solver, with the guard on the prior and the checks for overfitting and exposed examples."""
    operator, training = solver.operator, solver.operator.training
    guards_prior = options.prior_precision is None
    # A noise that the user gave stands. One that is fitted here, or that the model predicts, is checked.
    checks_noise = not operator.likelihood.has_logits and options.noise_var is None and not options.earlier
    exposure = Exposure(training.model, training.data)
    training.observers.append(exposure.add)
    sample = TrainingSample(training.model, training.data, options.seed)
    was_truncated = options.earlier is not None and options.earlier.form.has_approximation
    truncates = (options.solver == "auto" or was_truncated) and may_truncate(solver)
    if guards_prior or checks_noise or truncates:
        training.observers.append(sample.add)

    @functools.cache
    def optimism() -> float | None:
        """To be called only after the solver's first pass, which fills the sample."""
        return estimate_optimism(sample, training.loss.decisions)

    solution = (
        solve_with_guard(solver, evidence, sample, optimism) if guards_prior else solver.solve(evidence)
    )
    if truncates:
        solution = solution._replace(form=with_truncation(solution.form, solver, evidence, sample))  # type: ignore[arg-type]
    chosen = solution.hyperparameters
    leverage = chosen.effective_parameters / operator.real_outputs
    _check_convergence(solver, solution, options)
    noise_var = options.noise_var
    if training.errors:
        ratios = training.errors.ratios(operator.gathered)
        noise_var = noise_variances(chosen.scale, training.model.noise_ratios, ratios)
    return Fit(
        solution._replace(form=rescaled(solution.form, training.model.scales)),
        solver.name,
        training.model.priors or chosen.precision,
        training.model.readout.agreed(operator.gathered).facts(),
        noise_var,
        is_overfitted=checks_noise and is_overfitted(optimism(), leverage, evidence.fits_noise),
        holds_examples=exposure.holds_examples(is_diagonal=isinstance(solver, DiagonalSolver)),
        features=training.features,
    )


def _check_convergence(solver: Solver, solution: Solution, options: Options) -> None:
    """Draws that have not converged are an error, unless the user chose the solver or its iterations."""
    is_default = options.solver == "auto" and options.max_iterations == Options.max_iterations
    if is_default and solution.iterations and (solution.residual or 0) > (options.tolerance or TOLERANCE):
        raise RuntimeError(
            f'solver="auto" took "{solver.name}", and {solver.shortfalls[-1]}. Raise max_iterations, or '
            "memory_limit for another solver. If the loader augments its data at random, pass list(loader)."
        )
    _warn_of_shortfalls(solver)


def _warn_of_shortfalls(solver: Solver) -> None:
    for shortfall in solver.shortfalls:
        message = (
            f"after max_iterations={solver.settings.max_iterations}, {shortfall}. Raise max_iterations. "
            "If the loader augments its data at random, pass list(loader)."
        )
        warnings.warn(message, ConvergenceWarning, stacklevel=2)


@contextmanager
def _training_set(model: nn.Module, data: Data, options: Options) -> Iterator[TrainingSet]:
    check_model(model, options.output)
    refuse_offloaded(model)
    with differentiating():
        likelihood = likelihood_named(options.likelihood)
        facts = options.earlier.facts if options.earlier else None
        readout = Readout(options.output, likelihood.name, options.class_dim, facts)
        linear = LinearModel(model, readout, likelihood, options.noise_var, data.device)
        # An update's data alone would be no picture of all the training data.
        if not options.is_comparison and (not options.earlier or options.earlier.features):
            linear.feature_sums = FeatureSums(model, options.earlier and options.earlier.features)
        with without_autocast(linear.device):
            yield TrainingSet(linear, data, SquaredErrors() if options.fits_noise else None)


@contextmanager
def _planned(model: nn.Module, loader: Any, options: Options) -> Iterator[tuple[Solver, Evidence]]:
    """The solver for this fit. To choose it, the model runs on the first batch alone."""
    # The last layer's direct and Kronecker fits take one pass, so a generator's batches need not be kept.
    is_one_pass = options.is_last_layer and options.solver not in ITERATIVE and options.free_energy != "exact"
    data = Data(loader, model, repeats=not is_one_pass, distributed=options.distributed)
    if is_one_pass and data.ranks > 1:
        is_one_pass = False
        data = Data(loader, model, repeats=True, distributed=options.distributed)
    with _training_set(model, data, options) as training:
        is_stream = is_one_pass and isinstance(loader, Iterator)
        sizes, has_missing_targets = _measure(training, loader, options, is_stream)
        if has_missing_targets:
            options = replace(options, has_missing_targets=True)
        operator = GaussNewton(training)
        evidence = _evidence(operator, options)
        yield choose_solver(operator, evidence, sizes, options), evidence


def _measure(training: TrainingSet, loader: Any, options: Options, is_stream: bool) -> tuple[Sizes, bool]:
    """Finds the uncertain parameters. Gives the fit's sizes, and whether its first batch lacks a target."""
    data, model = training.data, training.model
    rest = training.read("fit")
    first = next(rest, None)
    extent = Extent.from_length(loader, first) if data.ranks == 1 else None
    if extent is not None or is_stream:
        training.unfinished_pass = rest
    else:
        # A rank without a batch has read to the end already. All must do so before they share anything else.
        extent = Extent.from_reading(data, first, rest)

    subspace = call = head = None
    if options.earlier or not options.is_last_layer:
        subspace = _named_subspace(model.module, options)
    elif first is not None:
        call = model.call(first)
        subspace, head = find_last_layer(call, options.last_layer)
    model.vary(_from_any_rank(data, subspace), options.layer_priors)

    measured = None
    if first is not None:
        training.first_batch = batch = model.linearize(first, data.rank, call, head)
        measured = Sizes.of(model, batch, extent or Extent()), bool(batch.targets.isnan().any())
    return _from_any_rank(data, measured)


def _named_subspace(model: nn.Module, options: Options) -> Subspace:
    if options.earlier:
        return options.earlier.form.subspace
    return Subspace.of(chosen_parameters(model, options.subset))


def _from_any_rank(data: Data, own: _T | None) -> _T:
    """The value of the first rank that has one. A rank without a batch has none."""
    for value in data.gathered(own):
        if value is not None:
            return value
    raise ValueError("loader yielded no examples")


def _evidence(operator: GaussNewton, options: Options) -> Evidence:
    return Evidence(operator, options.precision, options.fits_noise, options.free_energy == "exact")

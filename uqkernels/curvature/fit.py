"""From a model and its data to the Gauss-Newton operator, and by a solver on to a form."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn

from uqkernels._core.data import Data
from uqkernels._core.precision import without_autocast
from uqkernels.curvature.evidence import Evidence
from uqkernels.curvature.free_energy import FreeEnergy
from uqkernels.curvature.gauss_newton import GaussNewton
from uqkernels.curvature.linear_model import LinearModel
from uqkernels.curvature.options import ITERATIVE, Options
from uqkernels.curvature.passes import Passes
from uqkernels.curvature.plan import planned
from uqkernels.curvature.sizes import Extent, Sizes
from uqkernels.curvature.solvers.base import Settings, Solution, Solver
from uqkernels.curvature.solvers.diagonal import DiagonalSolver
from uqkernels.engines.linearization import differentiating
from uqkernels.jacobians.jacobian import find_last_layer
from uqkernels.jacobians.subsets import chosen_parameters
from uqkernels.jacobians.subspace import Subspace
from uqkernels.likelihoods import likelihood_named
from uqkernels.tracing.call import check_model
from uqkernels.tracing.readout import Facts, Readout

# For the diagonal, the gradients of this many columns of Λ^½ exist at a time.
_COLUMNS_PER_SWEEP = 4


def fit_diagonal(model: nn.Module, loader: Iterable[Any], options: Options) -> tuple[Solution, Facts]:
    with _passes(model, Data(loader, model, distributed=options.distributed), options) as passes:
        passes.model.vary(Subspace.of(chosen_parameters(model, options.subset)))
        operator = GaussNewton(passes)
        solver = DiagonalSolver(operator, Settings(_COLUMNS_PER_SWEEP, options.num_samples, options.seed))
        return solver.solve(_evidence(operator, options)), _facts(operator)


def fit(model: nn.Module, loader: Iterable[Any], options: Options) -> tuple[Solution, Facts, str, int]:
    """With the solver's name, and the number of outputs per example."""
    with _planned(model, loader, options) as (solver, evidence, sizes):
        solution = solver.solve(evidence)
        solver.operator.batches.loss  # noqa: B018 (it raises if it is not finite)
        return solution, _facts(solver.operator), solver.name, sizes.outputs


def least_free_energy(model: nn.Module, loader: Iterable[Any], options: Options) -> FreeEnergy:
    """The free energy of a fit, without its draws."""
    with _planned(model, loader, options) as (solver, evidence, _):
        energy = solver.choose(evidence).energy
    assert energy is not None
    return energy


@contextmanager
def _passes(model: nn.Module, data: Data, options: Options) -> Iterator[Passes]:
    check_model(model, options.output)
    with differentiating():
        likelihood = likelihood_named(options.likelihood)
        readout = Readout(options.output, likelihood.name, options.class_dim)
        linear = LinearModel(model, readout, likelihood, options.noise_var, data.device)
        with without_autocast(linear.device):
            yield Passes(linear, data)


@contextmanager
def _planned(model: nn.Module, loader: Any, options: Options) -> Iterator[tuple[Solver, Evidence, Sizes]]:
    """Runs the model on the first batch alone."""
    # The last layer streams: a generator's batches need not be kept.
    streams = options.is_last_layer and options.solver not in ITERATIVE and options.free_energy != "exact"
    data = Data(loader, model, repeats=not streams, distributed=options.distributed)
    if data.ranks > 1 and streams:
        data = Data(loader, model, repeats=True, distributed=options.distributed)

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
        yield planned(operator, evidence, sizes, options), evidence, sizes


def _facts(operator: GaussNewton) -> Facts:
    return operator.batches.model.readout.agreed(operator.gathered).facts()


def _evidence(operator: GaussNewton, options: Options) -> Evidence:
    fits_noise = operator.likelihood.has_noise and options.noise_var is None
    return Evidence(operator, options.prior_precision, fits_noise, options.free_energy == "exact")

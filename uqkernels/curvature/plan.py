"""Which solver a fit gets, from its sizes and the time and memory that each would take."""

import math

from uqkernels._core.memory import available_bytes
from uqkernels.curvature import work
from uqkernels.curvature.evidence import Evidence
from uqkernels.curvature.gauss_newton import GaussNewton
from uqkernels.curvature.options import ITERATIVE, Options
from uqkernels.curvature.sizes import Sizes
from uqkernels.curvature.solvers.base import Settings, Solver
from uqkernels.curvature.solvers.conjugate_gradients import ConjugateGradients
from uqkernels.curvature.solvers.direct import InDataSpace, InParameterSpace, InSpan
from uqkernels.curvature.solvers.kronecker import ExactFactors, Factors
from uqkernels.curvature.solvers.sgd import SGD, NoiseFree

# "auto" solves directly up to this order. It stops sooner for the last layer, whose factors are cheap.
_DIRECT_ORDER, _LAST_LAYER_ORDER = 8192, 4096
# From so many examples on, "auto" takes minibatch steps.
_MANY_EXAMPLES = 100_000
# An exact solver may take this much work, a few seconds of a CPU, or so many times that of the factors.
_LITTLE_WORK, _PRICE_OF_EXACT = 1e11, 4


def planned(operator: GaussNewton, evidence: Evidence, sizes: Sizes, options: Options) -> Solver:
    """Raises MemoryError, before anything large is allocated, if no acceptable solver fits."""
    iterative = options.probes, options.max_iterations, options.tolerance, sizes.rows
    settings = Settings(sizes.per_sweep, options.num_samples, options.seed, *iterative)
    direct, order = _direct(operator, sizes, options)
    solvers = {x.name: x(operator, settings) for x in (direct, ConjugateGradients, SGD, Factors, NoiseFree)}
    needs = {name: x.memory(sizes, evidence) for name, x in solvers.items()}
    share = 0.8 if operator.device.type == "cuda" else 0.5
    limit = min(operator.gathered(options.memory_limit or share * available_bytes(operator.device)))
    wanted = _automatic(sizes, order, settings, options) if options.solver == "auto" else [options.solver]
    if name := next((name for name in wanted if needs[name] <= limit), None):
        features = (sizes.terms + 4 * sizes.examples * sizes.outputs) * sizes.extent.inputs * sizes.item
        operator.batches.keeps = (
            sizes.subspace.is_head and name in ITERATIVE and needs[name] + features <= limit
        )
        return solvers[name]

    name = min(wanted, key=needs.__getitem__)
    others = ["direct"] + ["cg", "sgd"] * math.isfinite(sizes.rows) + ["kronecker"] * (not evidence.is_exact)
    remedies = [f'solver="{x}" ({_size(needs[x])})' for x in others if needs[x] <= limit]
    for n in range(min(options.num_samples, 1024), 1, -1):
        if type(solvers[name])(operator, settings._replace(num_samples=n)).memory(sizes, evidence) <= limit:
            remedies.append(f"num_samples={n}")
            break
    smaller = "" if options.is_last_layer else 'subset="last_layer", '
    remedy = f"No solver fits. Use {smaller}smaller batches, or memory_limit={math.ceil(needs[name]):_}."
    remedy = f"It fits with {', or with '.join(remedies)}." if remedies else remedy
    raise MemoryError(
        f'solver="{name}" needs about {_size(needs[name])} for {sizes.subspace.size:,} weights, and '
        f"memory_limit is {_size(limit)}. {remedy}"
    )


def _direct(operator: GaussNewton, sizes: Sizes, options: Options) -> tuple[type[Solver], float]:
    """The exact solver with the smallest matrix, and the order of that."""
    subspace, noise = sizes.subspace, options.noise_var
    if subspace.is_head and operator.likelihood.has_noise and (noise is None or noise.dim() <= 1):
        ((outputs, width),) = subspace.blocks.values()
        if outputs > 1 and width <= sizes.rows and not options.has_gaps:
            return ExactFactors, width
    few, order = (InSpan, sizes.all_outputs) if subspace.is_head else (InDataSpace, sizes.rows)
    return (InParameterSpace, subspace.size) if subspace.size <= order else (few, order)


def _automatic(sizes: Sizes, order: float, settings: Settings, options: Options) -> list[str]:
    """In order of preference. The first that fits the memory is taken."""
    if options.is_last_layer and options.free_energy != "exact":
        return ["direct"] * (order <= _LAST_LAYER_ORDER) + ["kronecker"]
    is_small = sizes.examples * sizes.extent.targets < _MANY_EXAMPLES
    exact = ["direct"] * (order <= _DIRECT_ORDER) + ["cg"] * is_small + ["sgd"]
    if options.free_energy == "exact" or options.compares:
        return exact
    limit, iterative = (
        max(_LITTLE_WORK, _PRICE_OF_EXACT * work.kronecker(sizes)),
        work.iterative(sizes, settings),
    )
    quick = [x for x in exact if (work.direct(sizes) if x == "direct" else iterative) <= limit]
    return [*quick, "kronecker", *exact]


def _size(count: float) -> str:
    return f"{count / 1e9:,.1f} GB" if count >= 1e9 else f"{count / 1e6:.3g} MB"

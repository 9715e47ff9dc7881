"""Which solver a fit gets, from its sizes and the memory that each solver would take.

The rules read sizes alone. Nothing is timed, so the same fit always gets the same solver.
"""

import math

from uqkernels._core.memory import available_bytes
from uqkernels.posteriors.curvature.evidence import Evidence
from uqkernels.posteriors.curvature.gauss_newton import GaussNewton
from uqkernels.posteriors.curvature.options import ITERATIVE, Options
from uqkernels.posteriors.curvature.sizes import Sizes
from uqkernels.posteriors.curvature.solvers.base import Settings, Solver
from uqkernels.posteriors.curvature.solvers.conjugate_gradients import ConjugateGradients
from uqkernels.posteriors.curvature.solvers.direct import InDataSpace, InParameterSpace, InSpan
from uqkernels.posteriors.curvature.solvers.kronecker import (
    LARGEST_FACTOR,
    ExactKroneckerSolver,
    KroneckerSolver,
    enough_columns,
)
from uqkernels.posteriors.curvature.solvers.sgd import SGD, NoiseFree
from uqkernels.posteriors.forms.dense import Dense
from uqkernels.posteriors.forms.kernel import Kernel
from uqkernels.posteriors.forms.kronecker import Kronecker

# The largest matrix that "auto" factorizes. It is less for the last layer, whose Kronecker factors are cheap.
_DIRECT_ORDER = 8192
_LAST_LAYER_ORDER = 4096
# From this many examples on, "auto" takes minibatch steps in place of conjugate gradients.
_MANY_EXAMPLES = 100_000
# A small fit takes a CPU a few seconds: see `_is_small`.
_SMALL_ORDER = 3000
_SMALL_PRODUCT = 5e10
_FEW_TOKENS = 16_384


def choose_solver(operator: GaussNewton, evidence: Evidence, sizes: Sizes, options: Options) -> Solver:
    """Raises MemoryError, before anything large is allocated, if no acceptable solver fits."""
    settings = Settings(
        per_sweep=sizes.per_sweep,
        num_samples=options.num_samples,
        seed=options.seed,
        probes=options.probes,
        max_iterations=options.max_iterations,
        tolerance=options.tolerance,
        rows=sizes.rows,
        columns=enough_columns(sizes) if options.solver == "auto" and not options.is_last_layer else None,
        earlier=options.earlier and options.earlier.form,
    )
    direct, order = _direct_solver(operator, sizes, options)
    classes = direct, ConjugateGradients, SGD, KroneckerSolver, NoiseFree
    solvers = {cls.name: cls(operator, settings) for cls in classes}
    needs = {name: solver.memory(sizes, evidence) for name, solver in solvers.items()}
    share = 0.8 if operator.device.type == "cuda" else 0.5
    limit = min(operator.gathered(options.memory_limit or share * available_bytes(operator.device)))
    wanted = _preferences(sizes, order, options) if options.solver == "auto" else [options.solver]
    for name in wanted:
        if needs[name] <= limit:
            # With a head's features cached, the backbone runs once and not in every iteration.
            operator.training.caches = name in ITERATIVE and needs[name] + sizes.cache_bytes <= limit
            return solvers[name]

    name = min(wanted, key=needs.__getitem__)
    if options.earlier:
        advice = f"Pass memory_limit={math.ceil(needs[name]):_}, or fit again with another solver."
    elif remedies := _remedies(solvers[name], needs, limit, sizes, evidence):
        advice = f"It fits with {', or with '.join(remedies)}."
    else:
        subset = "" if options.is_last_layer else 'subset="last_layer", '
        advice = f"No solver fits. Use {subset}smaller batches, or memory_limit={math.ceil(needs[name]):_}."
    raise MemoryError(
        f'solver="{name}" needs about {_format_bytes(needs[name])} for {sizes.subspace.size:,} weights, and '
        f"memory_limit is {_format_bytes(limit)}. {advice}"
    )


def _direct_solver(operator: GaussNewton, sizes: Sizes, options: Options) -> tuple[type[Solver], float]:
    """The direct solver with the smallest matrix, and the order of that matrix."""
    subspace, noise = sizes.subspace, options.noise_var
    if options.earlier:
        return _direct_solver_after(options.earlier.form, sizes, options), subspace.size
    if not subspace.is_head:
        return (InDataSpace, sizes.rows) if sizes.rows < subspace.size else (InParameterSpace, subspace.size)
    if operator.likelihood.has_noise and (noise is None or noise.dim() <= 1):
        ((outputs, width),) = subspace.blocks.values()
        if outputs > 1 and width <= sizes.rows and not options.has_missing_targets:
            return ExactKroneckerSolver, width
    if sizes.all_outputs < subspace.size:
        return InSpan, sizes.all_outputs
    return InParameterSpace, subspace.size


def _direct_solver_after(earlier: object, sizes: Sizes, options: Options) -> type[Solver]:
    """An update keeps the kind of the earlier form, while that is exact and smaller than H."""
    size = sizes.subspace.size
    if isinstance(earlier, Kronecker) and sizes.subspace.is_head and not options.has_missing_targets:
        return ExactKroneckerSolver
    if isinstance(earlier, Kernel) and not sizes.subspace.is_head and len(earlier.lower) + sizes.rows < size:
        return InDataSpace
    if (
        isinstance(earlier, Dense)
        and earlier.span is not None
        and len(earlier.root) + sizes.all_outputs < size
    ):
        return InSpan
    return InParameterSpace


def _preferences(sizes: Sizes, order: float, options: Options) -> list[str]:
    """The solvers that "auto" may take, best first."""
    if options.is_last_layer and options.free_energy != "exact":
        return ["direct", "kronecker"] if order <= _LAST_LAYER_ORDER else ["kronecker"]
    exact = ["direct"] if order <= _DIRECT_ORDER else []
    if sizes.examples * sizes.extent.targets < _MANY_EXAMPLES:
        exact.append("cg")
    exact.append("sgd")
    if options.free_energy == "exact" or options.is_comparison:
        return exact
    return [*exact, "kronecker"] if _is_small(sizes, order) else ["kronecker", *exact]


def _is_small(sizes: Sizes, order: float) -> bool:
    """Whether a direct solve takes seconds, or not much longer than the Kronecker factors would."""
    weights = sizes.subspace.size
    if weights <= sizes.rows:
        return order <= _SMALL_ORDER and sizes.rows * weights**2 <= _SMALL_PRODUCT
    # In data space, the kernel pairs each token with every other. Wide layers make the factors slow too.
    widths = [n for shape in sizes.subspace.blocks.values() for n in shape if n <= LARGEST_FACTOR]
    return order <= max(_SMALL_ORDER, 2 * max(widths, default=0)) and sizes.all_tokens <= _FEW_TOKENS


def _remedies(
    refused: Solver, needs: dict[str, float], limit: float, sizes: Sizes, evidence: Evidence
) -> list[str]:
    """The settings that would each bring the fit within the limit."""
    others = ["direct"]
    if math.isfinite(sizes.rows):  # Otherwise the loader is a stream, which cannot be read again.
        others += ["cg", "sgd"]
    if not evidence.is_exact:
        others.append("kronecker")
    remedies = [f'solver="{name}" ({_format_bytes(needs[name])})' for name in others if needs[name] <= limit]
    for count in range(min(refused.settings.num_samples, 1024), 1, -1):
        smaller = type(refused)(refused.operator, refused.settings._replace(num_samples=count))
        if smaller.memory(sizes, evidence) <= limit:
            return [*remedies, f"num_samples={count}"]
    return remedies


def _format_bytes(count: float) -> str:
    return f"{count / 1e9:,.1f} GB" if count >= 1e9 else f"{count / 1e6:.3g} MB"

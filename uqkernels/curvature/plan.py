"""Which solver a problem gets, and the memory that it will take, from its first batch alone."""

import math
import os
from dataclasses import dataclass

import torch

from uqkernels._core.precision import widened
from uqkernels.curvature.gauss_newton import GaussNewton, Step
from uqkernels.curvature.options import ITERATIVE
from uqkernels.curvature.solvers.direct import SWEEP
from uqkernels.curvature.solvers.kronecker import LARGEST_FACTOR
from uqkernels.engines.tangents.dual import SAMPLES_PER_PASS
from uqkernels.jacobians.jacobian import Head
from uqkernels.jacobians.terms import rows_of
from uqkernels.ops.noise import normals

# "auto" solves directly up to this order. It stops sooner for the last layer, whose factors are cheap.
_DIRECT_ORDER, _LAST_LAYER_ORDER = 8192, 4096
# From so many examples on, "auto" takes minibatch steps.
_MANY_EXAMPLES = 100_000
# A recorded pass holds about this many times the inputs and outputs of its layers.
_ACTIVATIONS = 4


@dataclass(frozen=True)
class _FirstBatch:
    """Its examples, outputs and rows of G, and the elements that one cotangent's gradients take as terms."""

    examples: int
    outputs: int
    rows: int
    terms: int

    @classmethod
    def of(cls, step: Step) -> "_FirstBatch":
        jacobian, mean = step.jacobian, step.jacobian.mean
        if isinstance(jacobian, Head):
            terms = jacobian.features.numel() + mean.numel()
        else:
            probed = rows_of(jacobian, normals(widened(mean), 0, 0, 0, 1)).values()
            terms = sum(x.numel() for each in probed for term in each for x in term if x is not None)
        return cls(len(mean), mean[0].numel(), len(mean) * step.root.rank, terms)


class Plan:
    """Raises MemoryError, before anything large is allocated, if no acceptable solver fits.

    Attributes:
        route: the solver. For "direct" it is "parameters", "data", or "factors" for a regression head, whose
            curvature is exactly a Kronecker product.
        rows: about how many rows G has.
        per_sweep: the cotangents that share a backward pass.
    """

    def __init__(self, problem: GaussNewton) -> None:
        self._problem, options = problem, problem.options
        self._first: _FirstBatch = problem.agreed(problem.first and _FirstBatch.of(problem.first))
        self.outputs, self.rows = self._first.outputs, self._first.rows * problem.extent.targets
        self.per_sweep = max(
            min(SWEEP // max(int(self._first.terms * problem.extent.largest), 1), SAMPLES_PER_PASS), 1
        )
        limit = min(problem.data.gathered(options.memory_limit or _default_limit(problem.device)))

        wanted = self._automatic() if options.solver == "auto" else [options.solver]
        needs = {solver: self.bytes(solver, options.num_samples) for solver in wanted}
        if (solver := next((solver for solver, need in needs.items() if need <= limit), None)) is None:
            solver = min(needs, key=needs.__getitem__)
            raise MemoryError(
                f'solver="{solver}" needs about {_size(needs[solver])} for {problem.subspace.size:,} '
                f"weights, and memory_limit is {_size(limit)}. {self._remedy(solver, limit)}"
            )
        self.solver, self.memory = solver, needs[solver]
        self.route = self._space() if solver == "direct" else solver
        features = (self._first.terms + 4 * self._first.examples * self.outputs) * problem.extent.inputs
        self.keeps_features = (
            problem.subspace.is_head
            and solver in ITERATIVE
            and self.memory + features * problem.dtype.itemsize <= limit
        )

    def _space(self) -> str:
        subspace, options = self._problem.subspace, self._problem.options
        if subspace.is_head and options.likelihood == "regression":
            ((outputs, width),) = subspace.blocks.values()
            is_shared = options.noise_var is None or options.noise_var.dim() <= 1
            if outputs > 1 and is_shared and width <= self.rows:
                return "factors"
        return "parameters" if subspace.size <= self.rows else "data"

    def _order(self) -> float:
        subspace = self._problem.subspace
        return {
            "parameters": subspace.size,
            "data": self.rows,
            "factors": next(iter(subspace.blocks.values()))[1],
        }[self._space()]

    def _automatic(self) -> list[str]:
        options = self._problem.options
        is_exact = options.free_energy == "exact"
        if options.is_last_layer and not is_exact:
            return ["direct", "kronecker"] if self._order() <= _LAST_LAYER_ORDER else ["kronecker"]
        is_large = self._first.examples * self._problem.extent.targets >= _MANY_EXAMPLES
        iterative = ["sgd"] if is_large else ["cg", "sgd"]
        return ["direct", *iterative] if self._order() <= _DIRECT_ORDER else iterative

    def bytes(self, solver: str, samples: int) -> float:
        """What the fit allocates at its peak, beyond the model and its ordinary pass."""
        problem, first, options = self._problem, self._first, self._problem.options
        size, item = problem.subspace.size, problem.dtype.itemsize
        activations = first.terms * problem.extent.largest * item * _ACTIVATIONS
        sweep = activations * (1 + min(self.per_sweep, first.rows / first.examples))
        route = self._space() if solver == "direct" else solver
        # A matrix, its factor or eigenvectors, and the workspace of their routine.
        matrix = 32 * self._order() ** 2
        if route == "parameters":
            return (
                matrix + sweep + (0 if problem.subspace.is_head else max(SWEEP, first.examples * size) * item)
            )
        if route == "data":
            terms = first.terms * problem.extent.inputs * first.rows / first.examples
            return matrix + sweep + 2 * item * terms
        if route == "factors":
            return matrix + activations + 24 * size
        sides = [
            n * n if n <= LARGEST_FACTOR else n for shape in problem.subspace.blocks.values() for n in shape
        ]
        largest = max(map(math.prod, problem.subspace.blocks.values()))
        factors = 8 * sum(sides) + 24 * max(sides) + size * item + 16 * largest
        if route == "kronecker":
            return factors + (4 * activations if problem.subspace.is_head else sweep)
        # The solution, right side and residual, two search directions with their products, and spares.
        vectors = max(samples * (4 if route == "noise_free" else 9), 4 * options.probes) * size * item
        is_chosen = options.prior_precision is None and (route == "noise_free" or not options.probes)
        passes = activations * (1 + min(max(samples, options.probes), SAMPLES_PER_PASS))
        return vectors + passes + factors * (route == "cg" or is_chosen)

    def _remedy(self, refused: str, limit: float) -> str:
        options = self._problem.options
        others = ["direct", "cg", "sgd"] + ["kronecker"] * (options.free_energy != "exact")
        remedies = [
            f'solver="{solver}" ({_size(need)})'
            for solver in others
            if math.isfinite(self.rows) or solver not in ITERATIVE
            if (need := self.bytes(solver, options.num_samples)) <= limit
        ]
        if refused in ITERATIVE:
            fewer = (
                n for n in range(min(options.num_samples, 1024), 1, -1) if self.bytes(refused, n) <= limit
            )
            remedies += [f"num_samples={n}" for n in [next(fewer, None)] if n]
        if remedies:
            return f"It fits with {', or with '.join(remedies)}."
        need = math.ceil(self.bytes(refused, options.num_samples))
        smaller = "" if options.is_last_layer else 'subset="last_layer", '
        return f"No solver fits. Use {smaller}smaller batches, or memory_limit={need:_}."


def _default_limit(device: torch.device) -> float:
    if device.type == "cuda":
        return 0.8 * torch.cuda.mem_get_info(device)[0]
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2


def _size(count: float) -> str:
    return f"{count / 1e9:,.1f} GB" if count >= 1e9 else f"{count / 1e6:.3g} MB"

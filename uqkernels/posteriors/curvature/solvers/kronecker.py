"""Kronecker-factored curvature, after Martens and Grosse (2015) and Ritter, Botev and Barber (2018).

A block's curvature, Σ ggᵀ ⊗ xxᵀ over examples, columns of Λ^½ and tokens, is replaced by the product of its
partial traces over its trace:

    (Σ ‖x‖² ggᵀ) ⊗ (Σ ‖g‖² xxᵀ) / Σ ‖g‖²‖x‖²

That is exact wherever the sum is a Kronecker product, and a token without a gradient, such as padding, has no
effect. Any other parameter enters through its whole gradients G, as Σ GGᵀ and Σ GᵀG.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from uqkernels._core.locks import cached_property
from uqkernels._core.memory import parts
from uqkernels.engines.jacobians.subspace import Subspace
from uqkernels.posteriors.curvature.batches import LinearBatch
from uqkernels.posteriors.curvature.evidence import Evidence, Hyperparameters, RidgeRegression, Spectrum
from uqkernels.posteriors.curvature.gauss_newton import finite
from uqkernels.posteriors.curvature.sizes import Sizes
from uqkernels.posteriors.curvature.solvers.base import Solution, Solver
from uqkernels.posteriors.curvature.solvers.direct import matrix_bytes
from uqkernels.posteriors.curvature.solvers.earlier import add_earlier_factors
from uqkernels.posteriors.curvature.solvers.factors import Factor
from uqkernels.posteriors.forms.kronecker import Kronecker, rotated

# A larger factor, such as that of a vocabulary, is kept as its diagonal.
LARGEST_FACTOR = 4096
# If an example has more than _MOST_COLUMNS columns of Λ^½, then _RANDOM_COLUMNS random sums stand for them.
_MOST_COLUMNS = 128
_RANDOM_COLUMNS = 32
# A head with more classes keeps the diagonal of their factor. The whole would take longer than all the rest.
_MOST_CLASSES = 1024
# The default fit takes this many random columns over all examples, and as many for each output of a layer.
_SAMPLES, _SAMPLES_PER_OUTPUT = 1000, 8
# Weighted by their examples' curvature, they must count for this many. Otherwise the exact columns are taken.
_EFFECTIVE_SAMPLES = 64
# To tell examples apart, their hashes are taken modulo this number.
_HASHES = 1 << 18

# For each block, its factors of output gradients and of inputs.
_Factors = dict[str, tuple[Factor, Factor]]


class _Eigenbasis(NamedTuple):
    """Of one block's two factors. A factor that is kept as its diagonal has no basis."""

    left_basis: Tensor | None
    right_basis: Tensor | None
    left_values: Tensor
    right_values: Tensor


class KroneckerSolver(Solver):
    name = "kronecker"
    _largest_input_factor: float | None = None  # The default is LARGEST_FACTOR.

    def memory(self, sizes: Sizes, evidence: Evidence) -> float:
        return factor_bytes(sizes) + sizes.pass_bytes(3 if sizes.subspace.is_head else None)

    def solve(self, evidence: Evidence) -> Solution:
        chosen = self.choose(evidence)
        return Solution(chosen, replace(self.inverse(chosen.ridge, chosen.scale), precision=chosen.precision))

    def choose(self, evidence: Evidence) -> Hyperparameters:
        return evidence.choose(self._spectrum)

    def inverse(self, ridge: float, scale: float = 1.0) -> Kronecker:
        """s(H + τ)⁻¹."""
        blocks, dtype = {}, self.operator.dtype
        for name, (left_basis, right_basis, left, right) in self._blocks.items():
            precisions = torch.outer(left.to(dtype), (right / scale).to(dtype)).add_(ridge / scale)
            blocks[name] = [left_basis, right_basis, precisions.reciprocal_()]
        return Kronecker(self.operator.subspace, blocks)

    @cached_property
    def _spectrum(self) -> Spectrum:
        return Spectrum.binned(
            torch.outer(left[part], right)
            for _, _, left, right in self._blocks.values()
            for part in parts(len(left), len(right))
        )

    @cached_property
    def _blocks(self) -> dict[str, _Eigenbasis]:
        operator = self.operator
        factors = self._summed_factors()
        blocks = {}
        with self.progress("factors", list(factors)) as names:
            for name in names:
                left, right = factors.pop(name)
                for factor in left, right:
                    factor.sum.copy_(finite(operator.total(factor.sum)))
                if self.settings.earlier is not None:
                    add_earlier_factors(self.settings.earlier, name, left, right)
                left_values, left_basis = left.eigen(operator.dtype)
                right_values, right_basis = right.eigen(operator.dtype)
                trace = left_values.sum().clamp_min(1e-300)
                blocks[name] = _Eigenbasis(left_basis, right_basis, left_values / trace, right_values)
        return blocks

    def _summed_factors(self) -> _Factors:
        """Of this rank's batches. Random columns stand only if many examples share the curvature."""
        count = self.settings.columns
        if count is None:
            return self._one_pass(None)[0]
        factors, traces = self._one_pass(count)
        traces = self.operator.total(traces)
        effective_examples = traces.sum().square() / traces.square().sum()
        has_full_rank = 2 * count * traces.count_nonzero() >= _wanted_samples(self.operator.subspace)
        if has_full_rank and count * effective_examples >= _EFFECTIVE_SAMPLES:
            return factors
        del factors
        return self._one_pass(None)[0]

    def _one_pass(self, count: int | None) -> tuple[_Factors, Tensor]:
        """With a `count` of random columns, also the traces of Λ. Copies of an example share one entry."""
        operator, per_sweep, seed = self.operator, self.settings.per_sweep, self.settings.seed
        traces = torch.zeros(_HASHES if count else 0, dtype=torch.float64, device=operator.device)

        def sweeps(batch: LinearBatch) -> Iterator[Tensor]:
            if count:
                keys = batch.keys(seed)
                places = torch.tensor(keys, device=operator.device) % _HASHES
                for columns in batch.random_columns(per_sweep, count, keys):
                    squares = columns.double().square().reshape(len(columns), len(keys), -1)
                    traces.index_add_(0, places, squares.sum((0, 2)))
                    yield columns
            elif batch.root.rank > _MOST_COLUMNS:
                yield from batch.random_columns(per_sweep, _RANDOM_COLUMNS, batch.keys(seed))
            else:
                yield from batch.columns(per_sweep)

        most_inputs = self._largest_input_factor or LARGEST_FACTOR
        factors = {
            name: (
                Factor(m, m == 1 or m > self._largest_output_factor, operator.device),
                Factor(n, n == 1 or n > most_inputs, operator.device),
            )
            for name, (m, n) in operator.subspace.blocks.items()
        }
        for batch in operator.batches("fit", may_differ=self.settings.columns is not None):
            batch.add_factors(factors, sweeps(batch))
        return factors, traces

    @property
    def _largest_output_factor(self) -> int:
        if not self.operator.subspace.is_head:
            return LARGEST_FACTOR
        return min(_MOST_CLASSES, LARGEST_FACTOR) if self.operator.likelihood.couples_outputs else 0


class ExactKroneckerSolver(KroneckerSolver):
    """For a regression head, whose curvature is exactly a Kronecker product."""

    name = "direct"
    _largest_input_factor = math.inf

    def memory(self, sizes: Sizes, evidence: Evidence) -> float:
        ((_, width),) = sizes.subspace.blocks.values()
        return matrix_bytes(width) + sizes.pass_bytes(0) + 24 * sizes.subspace.size

    def choose(self, evidence: Evidence) -> Hyperparameters:
        if not evidence.is_exact:
            return super().choose(evidence)
        squares, right_side = self.operator.normal_equations
        ((left_basis, right_basis, left, right),) = self._blocks.values()
        spectrum = Spectrum.of(torch.outer(left, right))
        along_basis = rotated(right_side.view(1, len(left), len(right)), left_basis, right_basis)
        projections = Spectrum(spectrum.values, along_basis.double().square().flatten().cpu())
        return evidence.choose(spectrum, RidgeRegression(squares, projections, right_side.dtype))


def enough_columns(sizes: Sizes) -> int | None:
    """How many random columns of Λ^½ for each example determine the factors. None if that saves little."""
    examples = round(sizes.examples * sizes.extent.targets)
    count = math.ceil(_wanted_samples(sizes.subspace) / examples)
    return count if 2 * count <= sizes.rank <= _MOST_COLUMNS else None


def _wanted_samples(subspace: Subspace) -> int:
    return max(_SAMPLES, _SAMPLES_PER_OUTPUT * max(outputs for outputs, _ in subspace.blocks.values()))


def factor_bytes(sizes: Sizes) -> float:
    """All factors in float64, the workspace to decompose the largest, and the variances."""
    shapes = sizes.subspace.blocks.values()
    factors = [n * n if n <= LARGEST_FACTOR else n for shape in shapes for n in shape]
    variances = sizes.subspace.size * sizes.itemsize + 16 * max(map(math.prod, shapes))
    return 8 * sum(factors) + 24 * max(factors) + variances

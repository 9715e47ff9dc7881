"""Kronecker-factored curvature, after Martens and Grosse (2015) and Ritter, Botev and Barber (2018).

A block's curvature, Σ ggᵀ ⊗ xxᵀ over examples, columns of Λ^½ and tokens, is replaced by the product of its
partial traces over its trace:

    (Σ ‖x‖² ggᵀ) ⊗ (Σ ‖g‖² xxᵀ) / Σ ‖g‖²‖x‖²

That is exact wherever the sum is a Kronecker product, and a token without a gradient, such as padding, has no
effect. Any other parameter enters through its whole gradients G, as Σ GGᵀ and Σ GᵀG.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from uqkernels._core.locks import cached_property
from uqkernels._core.memory import parts
from uqkernels._core.precision import widened
from uqkernels.engines.adjoint.gradients import Gradient, factored, outers, whole
from uqkernels.engines.jacobians.jacobian import Head
from uqkernels.posteriors.curvature.evidence import Evidence, Hyperparameters, RidgeRegression, Spectrum
from uqkernels.posteriors.curvature.gauss_newton import finite
from uqkernels.posteriors.curvature.linear_model import LinearBatch
from uqkernels.posteriors.curvature.sizes import Sizes
from uqkernels.posteriors.curvature.solvers.base import Solution, Solver
from uqkernels.posteriors.curvature.solvers.direct import matrix_bytes
from uqkernels.posteriors.forms.kronecker import Kronecker, rotated
from uqkernels.prediction.likelihoods import Likelihood

# A larger factor, such as that of a vocabulary, is kept as its diagonal.
LARGEST_FACTOR = 4096
# If an example has more than _MOST_COLUMNS columns of Λ^½, then _RANDOM_COLUMNS random sums stand for them.
_MOST_COLUMNS = 128
_RANDOM_COLUMNS = 32


class _Eigenbasis(NamedTuple):
    """Of one block's two factors. A factor that is kept as its diagonal has no basis."""

    left_basis: Tensor | None
    right_basis: Tensor | None
    left_values: Tensor
    right_values: Tensor


class _Factor:
    """A sum of weighted outer products, or its diagonal."""

    def __init__(self, size: int, is_diagonal: bool, device: torch.device) -> None:
        self.sum = torch.zeros((size,) * (1 if is_diagonal else 2), dtype=torch.float64, device=device)
        self.diagonal = self.sum if is_diagonal else self.sum.diagonal()

    def add(self, vectors: Tensor, weights: Tensor | None = None) -> None:
        """Adds the outer products of vectors [..., size], formed in the vectors' own precision."""
        rows = widened(vectors) if weights is None else vectors * weights.sqrt()[..., None]
        if self.sum.dim() == 2 and rows.dim() > 2 and rows.shape[-2] > len(self.sum) and rows.stride(-2) == 1:
            # These are an image's few channels. One tall product would need a transpose, and run far slower.
            self.sum += (rows.mT @ rows).flatten(0, -3).sum(0)
            return
        rows = rows.reshape(-1, len(self.sum))
        if self.sum.dim() == 1:
            self.sum += rows.square().sum(0)
        elif rows.dtype == self.sum.dtype:
            self.sum.addmm_(rows.T, rows)
        else:
            self.sum += rows.T @ rows

    def eigen(self, dtype: torch.dtype) -> tuple[Tensor, Tensor | None]:
        if finite(self.sum).dim() == 1:
            return self.sum, None
        values, basis = torch.linalg.eigh(self.sum)
        return values.clamp_min_(0), basis.to(dtype).contiguous()


class KroneckerSolver(Solver):
    name = "kronecker"
    _largest_input_factor: float | None = None  # The default is LARGEST_FACTOR.

    def memory(self, sizes: Sizes, evidence: Evidence) -> float:
        return factor_bytes(sizes) + sizes.pass_bytes(3 if sizes.subspace.is_head else None)

    def solve(self, evidence: Evidence) -> Solution:
        chosen = self.choose(evidence)
        return Solution(chosen, replace(self.inverse(chosen.ridge, chosen.scale), precision=chosen.precision))

    def choose(self, evidence: Evidence) -> Hyperparameters:
        if not (evidence.is_exact and self.operator.subspace.is_head):
            return evidence.choose(self._spectrum)
        squares, right_side = self.operator.normal_equations
        ((left_basis, right_basis, left, right),) = self._blocks.values()
        spectrum = Spectrum.of(torch.outer(left, right))
        along_basis = rotated(right_side.view(1, len(left), len(right)), left_basis, right_basis)
        projections = Spectrum(spectrum.values, along_basis.double().square().flatten().cpu())
        return evidence.choose(spectrum, RidgeRegression(squares, projections, right_side.dtype))

    def inverse(self, ridge: float, scale: float = 1.0) -> Kronecker:
        """s(H + τ)⁻¹."""
        blocks = {}
        for name, (left_basis, right_basis, left, right) in self._blocks.items():
            variances = left.new_empty(len(left), len(right), dtype=self.operator.dtype)
            for part in parts(len(left), len(right)):
                variances[part] = scale / torch.outer(left[part], right).add_(ridge)
            blocks[name] = [left_basis, right_basis, variances]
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
                    factor.sum.copy_(operator.total(factor.sum))
                left_values, left_basis = left.eigen(operator.dtype)
                right_values, right_basis = right.eigen(operator.dtype)
                trace = left_values.sum().clamp_min(1e-300)
                blocks[name] = _Eigenbasis(left_basis, right_basis, left_values / trace, right_values)
        return blocks

    def _summed_factors(self) -> dict[str, tuple[_Factor, _Factor]]:
        """For each block, its factors of output gradients and of inputs, from one pass of this rank."""
        operator, per_sweep = self.operator, self.settings.per_sweep
        has_independent_outputs = operator.subspace.is_head and not operator.likelihood.couples_outputs
        most_inputs = self._largest_input_factor or LARGEST_FACTOR
        factors = {
            name: (
                _Factor(m, m == 1 or m > LARGEST_FACTOR or has_independent_outputs, operator.device),
                _Factor(n, n == 1 or n > most_inputs, operator.device),
            )
            for name, (m, n) in operator.subspace.blocks.items()
        }
        for batch in operator.batches("fit"):
            if isinstance(batch.jacobian, Head):
                _add_head(*factors[batch.jacobian.name], batch.jacobian, operator.likelihood, batch)
                continue
            if batch.root.rank <= _MOST_COLUMNS:
                sweeps = batch.columns(per_sweep)
            else:
                sweeps = batch.random_columns(
                    operator.likelihood, per_sweep, _RANDOM_COLUMNS, self.settings.seed
                )
            for columns in sweeps:
                for name, gradients, _, examples in batch.jacobian.gradients(columns):
                    _add(*factors[name], gradients, examples)
        return factors


class ExactKroneckerSolver(KroneckerSolver):
    """For a regression head, whose curvature is exactly a Kronecker product."""

    name = "direct"
    _largest_input_factor = math.inf

    def memory(self, sizes: Sizes, evidence: Evidence) -> float:
        ((_, width),) = sizes.subspace.blocks.values()
        return matrix_bytes(width) + sizes.pass_bytes(0) + 24 * sizes.subspace.size


def factor_bytes(sizes: Sizes) -> float:
    """All factors in float64, the workspace to decompose the largest, and the variances."""
    shapes = sizes.subspace.blocks.values()
    factors = [n * n if n <= LARGEST_FACTOR else n for shape in shapes for n in shape]
    variances = sizes.subspace.size * sizes.itemsize + 16 * max(map(math.prod, shapes))
    return 8 * sum(factors) + 24 * max(factors) + variances


def _add(left: _Factor, right: _Factor, gradients: Sequence[Gradient], examples: int) -> None:
    """Adds one sweep's gradients of a block to its two factors."""
    outer, lookup = factored(gradients)
    if lookup:  # An embedding table, which may be tied to a linear layer.
        squares = lookup.grads.double().square().sum((0, 3))
        left.diagonal.index_add_(0, lookup.ids.flatten(), squares.flatten())
        right.add(lookup.grads)
    products = ([outer] if outer else []) if lookup else outers(gradients, any_strides=True)
    if products is None:
        for grads in whole(gradients, examples):
            matrices = grads.unflatten(-1, (len(left.sum), len(right.sum)))
            left.add(matrices.mT)
            right.add(matrices)
        return
    for product in products:
        grads, inputs = widened(product.grads), widened(product.inputs)
        of_grads, of_inputs = (right, left) if product.transposed else (left, right)
        of_grads.add(grads, inputs.square().sum(-1))
        of_inputs.add(inputs, grads.square().sum(0).sum(-1))


def _add_head(left: _Factor, right: _Factor, head: Head, likelihood: Likelihood, batch: LinearBatch) -> None:
    """The same for a last layer, from Λ itself and not its columns. Λ is diagonal, or diag(p) − ppᵀ."""
    classes = head.shape[0]
    features = head.features.flatten(0, 1).double()
    is_softmax = likelihood.couples_outputs
    # The logits, or else the diagonal of Λ^½.
    rows = (head.mean if is_softmax else batch.root.apply(torch.ones_like(head.mean))).reshape(-1, classes)
    for part in parts(len(features), classes):
        norms = features[part].square().sum(1)
        if is_softmax:
            is_counted = likelihood.counted(batch.targets).reshape(-1, 1)[part]
            probs = rows[part].double().softmax(1).where(is_counted, 0)
            diagonal = probs * (1 - probs)
            if left.sum.dim() == 2:
                left.sum.addmm_(probs.T * norms, probs, alpha=-1)
                left.diagonal += norms @ probs
            else:
                left.diagonal += norms @ diagonal
        else:
            diagonal = rows[part].double().square()
            left.diagonal += norms @ diagonal
        right.add(features[part], diagonal.sum(1))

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

import torch
from torch import Tensor

from uqkernels._core.locks import cached_property
from uqkernels._core.memory import parts
from uqkernels._core.precision import widened
from uqkernels.curvature.evidence import Evidence, Hyperparameters, Measure, Refit
from uqkernels.curvature.gauss_newton import finite
from uqkernels.curvature.linear_model import LinearBatch
from uqkernels.curvature.sizes import Sizes
from uqkernels.curvature.solvers.base import Solution, Solver
from uqkernels.curvature.solvers.direct import matrix_bytes
from uqkernels.engines.adjoint.gradients import Gradient, factored, outers, whole
from uqkernels.forms.kronecker import Kronecker, rotated
from uqkernels.jacobians.jacobian import Head
from uqkernels.likelihoods import Likelihood

# A larger factor, such as that of a vocabulary, is kept as its diagonal.
LARGEST_FACTOR = 4096
# With more columns of Λ^½ to an example than the first figure, so many random combinations stand for them.
MOST_COLUMNS, RANDOM_COLUMNS = 128, 32


class _Factor:
    """A sum of weighted outer products, or its diagonal."""

    def __init__(self, size: int, is_diagonal: bool, device: torch.device) -> None:
        self.sum = torch.zeros((size,) * (1 if is_diagonal else 2), dtype=torch.float64, device=device)
        self.diagonal = self.sum if is_diagonal else self.sum.diagonal()

    def add(self, vectors: Tensor, weights: Tensor | None = None) -> None:
        """From [..., size], in their own precision."""
        rows = widened(vectors) if weights is None else vectors * weights.sqrt()[..., None]
        if self.sum.dim() == 2 and rows.dim() > 2 and rows.shape[-2] > len(self.sum) and rows.stride(-2) == 1:
            # An image's few channels. One tall product of them would need a transpose, and run far slower.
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


class Factors(Solver):
    """The factors, from one pass. Unless `_is_whole`, a wide factor of inputs is cut to its diagonal."""

    name, _is_whole = "kronecker", False

    def memory(self, sizes: Sizes, evidence: Evidence) -> float:
        return factor_bytes(sizes) + sizes.recorded(3 if sizes.subspace.is_head else None)

    def solve(self, evidence: Evidence) -> Solution:
        chosen = self.choose(evidence)
        return Solution(chosen, replace(self.inverse(chosen.ridge, chosen.scale), precision=chosen.precision))

    def choose(self, evidence: Evidence) -> Hyperparameters:
        if not (evidence.is_exact and self.operator.subspace.is_head):
            return evidence.choose(self._eigenvalues)
        (squares, pulled), ((u, v, a, b),) = self.operator.refit, self._blocks.values()
        spectrum = Measure.counting(torch.outer(a, b))
        weights = rotated(pulled.view(1, len(a), len(b)), u, v).double().square().flatten().cpu()
        return evidence.choose(spectrum, Refit(squares, Measure(spectrum.nodes, weights), pulled.dtype))

    def inverse(self, ridge: float, scale: float = 1.0) -> Kronecker:
        """s(H + τ)⁻¹."""
        blocks = {}
        for name, (u, v, a, b) in self._blocks.items():
            blocks[name] = [u, v, var := a.new_empty(len(a), len(b), dtype=self.operator.dtype)]
            for part in parts(len(a), len(b)):
                var[part] = scale / torch.outer(a[part], b).add_(ridge)
        return Kronecker(self.operator.subspace, blocks)

    @cached_property
    def _eigenvalues(self) -> Measure:
        rows = ((a[part], b) for *_, a, b in self._blocks.values() for part in parts(len(a), len(b)))
        return Measure.binning(torch.outer(*x) for x in rows)

    @cached_property
    def _blocks(self) -> dict[str, tuple]:
        """The eigenvectors of each block's two factors, and then their eigenvalues."""
        operator, (per_sweep, _, seed, *_) = self.operator, self.settings
        has_independent_outputs = operator.subspace.is_head and not operator.likelihood.couples_outputs
        sums = {
            name: (
                _Factor(m, m == 1 or m > LARGEST_FACTOR or has_independent_outputs, operator.device),
                _Factor(n, n == 1 or (n > LARGEST_FACTOR and not self._is_whole), operator.device),
            )
            for name, (m, n) in operator.subspace.blocks.items()
        }
        for batch in operator.batches("fit"):
            if isinstance(batch.jacobian, Head):
                _add_head(*sums[batch.jacobian.name], batch.jacobian, operator.likelihood, batch)
                continue
            random = batch.random_columns(operator.likelihood, per_sweep, RANDOM_COLUMNS, seed)
            for columns in batch.columns(per_sweep) if batch.root.rank <= MOST_COLUMNS else random:
                for name, gradients, _, examples in batch.jacobian.gradients(columns):
                    _add(*sums[name], gradients, examples)
        blocks = {}
        with self.progress("factors", list(sums)) as names:
            for name in names:
                left, right = sums.pop(name)
                for factor in left, right:
                    factor.sum.copy_(operator.total(factor.sum))
                (a, u), (b, v) = left.eigen(operator.dtype), right.eigen(operator.dtype)
                blocks[name] = u, v, a / a.sum().clamp_min(1e-300), b
        return blocks


class ExactFactors(Factors):
    """For a regression head, whose curvature is exactly a Kronecker product."""

    name, _is_whole = "direct", True

    def memory(self, sizes: Sizes, evidence: Evidence) -> float:
        ((_, width),) = sizes.subspace.blocks.values()
        return matrix_bytes(width) + sizes.recorded(0) + 24 * sizes.subspace.size


def factor_bytes(sizes: Sizes) -> float:
    shapes = sizes.subspace.blocks.values()
    sides = [n * n if n <= LARGEST_FACTOR else n for shape in shapes for n in shape]
    return (
        8 * sum(sides) + 24 * max(sides) + sizes.subspace.size * sizes.item + 16 * max(map(math.prod, shapes))
    )


def _add(left: _Factor, right: _Factor, gradients: Sequence[Gradient], examples: int) -> None:
    outer, lookup = factored(gradients)
    if lookup:
        left.diagonal.index_add_(
            0, lookup.ids.flatten(), lookup.grads.double().square().sum((0, 3)).flatten()
        )
        right.add(lookup.grads)
    if (factors := [outer] * bool(outer) if lookup else outers(gradients, any_strides=True)) is None:
        for grads in whole(gradients, examples):
            matrices = grads.unflatten(-1, (len(left.sum), len(right.sum)))
            left.add(matrices.mT)
            right.add(matrices)
        return
    for x in factors:
        assert x is not None
        grads, inputs = widened(x.grads), widened(x.inputs)
        (right if x.transposed else left).add(grads, inputs.square().sum(-1))
        (left if x.transposed else right).add(inputs, grads.square().sum(0).sum(-1))


def _add_head(left: _Factor, right: _Factor, head: Head, likelihood: Likelihood, batch: LinearBatch) -> None:
    """The same sums from Λ itself, which is diagonal, or that less ppᵀ. Its columns are never formed."""
    classes, features = head.shape[0], head.features.flatten(0, 1).double()
    is_softmax = likelihood.couples_outputs
    rows = (head.mean if is_softmax else batch.root.apply(torch.ones_like(head.mean))).reshape(-1, classes)
    for part in parts(len(features), classes):
        norms = features[part].square().sum(1)
        if is_softmax:
            is_counted = likelihood.counted(batch.targets).reshape(-1, 1)[part]
            probs = rows[part].double().softmax(1).where(is_counted, 0)
            diagonal = probs * (1 - probs)
            if left.sum.dim() == 2:
                left.sum.addmm_(probs.T * norms, probs, alpha=-1)
            left.diagonal += norms @ (probs if left.sum.dim() == 2 else diagonal)
        else:
            diagonal = rows[part].double().square()
            left.diagonal += norms @ diagonal
        right.add(features[part], diagonal.sum(1))

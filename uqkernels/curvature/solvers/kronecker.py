"""Kronecker-factored curvature, after Martens and Grosse (2015) and Ritter, Botev and Barber (2018).

A block's curvature, Σ ggᵀ ⊗ xxᵀ over examples, columns of Λ^½ and tokens, is replaced by the product of its
partial traces over its trace:

    (Σ ‖x‖² ggᵀ) ⊗ (Σ ‖g‖² xxᵀ) / Σ ‖g‖²‖x‖²

That is exact wherever the sum is a Kronecker product, and a token without a gradient, such as padding, has no
effect. Any other parameter enters through its whole gradients G, as Σ GGᵀ and Σ GᵀG.
"""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from uqkernels._core.memory import parts
from uqkernels._core.precision import widened
from uqkernels.curvature import free_energy as energy
from uqkernels.curvature.free_energy import Hyperparameters, Measure, Refit, Spectrum
from uqkernels.curvature.gauss_newton import GaussNewton, Step, finite
from uqkernels.curvature.progress import progress
from uqkernels.curvature.solvers.direct import column_chunks
from uqkernels.engines.adjoint.gradients import Gradient, factored, outers, whole
from uqkernels.forms.kronecker import Kronecker, rotated
from uqkernels.jacobians.jacobian import Head

# A larger factor, such as that of a vocabulary, is kept as its diagonal.
LARGEST_FACTOR = 4096
# With more columns of Λ^½ to an example than the first figure, so many random combinations stand for them.
_MOST_COLUMNS, _RANDOM_COLUMNS = 128, 32


class _Factor:
    """A sum of weighted outer products, or its diagonal."""

    def __init__(self, size: int, is_diagonal: bool, device: torch.device) -> None:
        self.sum = torch.zeros((size,) * (1 if is_diagonal else 2), dtype=torch.float64, device=device)
        self.diagonal = self.sum if is_diagonal else self.sum.diagonal()

    def add(self, vectors: Tensor, weights: Tensor | None = None) -> None:
        """From [..., size], in their own precision."""
        rows = widened(vectors) if weights is None else vectors * weights.sqrt()[..., None]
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


class Factors:
    """The curvature of a problem, from one pass. With `is_exact`, no factor is cut to its diagonal."""

    def __init__(self, problem: GaussNewton, per_sweep: int, is_exact: bool = False) -> None:
        self._problem, subspace = problem, problem.subspace
        has_independent_outputs = subspace.is_head and problem.options.likelihood != "classification"
        sums = {
            name: (
                _Factor(rows, rows == 1 or rows > LARGEST_FACTOR or has_independent_outputs, problem.device),
                _Factor(columns, columns == 1 or (columns > LARGEST_FACTOR and not is_exact), problem.device),
            )
            for name, (rows, columns) in subspace.blocks.items()
        }
        for step in problem.steps("fit"):
            if isinstance(step.jacobian, Head):
                _add_head(*sums[step.jacobian.name], step.jacobian, problem, step)
                continue
            for columns in _columns(step, per_sweep, problem.options.seed):
                for name, gradients, _, examples in step.jacobian.gradients(columns):
                    _add(*sums[name], gradients, examples)
        self._blocks = {}
        with progress(problem, "factors", list(sums)) as names:
            for name in names:
                left, right = sums.pop(name)
                for factor in left, right:
                    factor.sum.copy_(problem.data.total(factor.sum))
                (a, u), (b, v) = left.eigen(problem.dtype), right.eigen(problem.dtype)
                self._blocks[name] = u, v, a / a.sum().clamp_min(1e-300), b

    def choose(self) -> Hyperparameters:
        if self._problem.options.free_energy != "exact" or not self._problem.subspace.is_head:
            return energy.choose(self._problem, Spectrum(self._eigenvalues))
        squares, pulled = self._problem.refit()
        ((u, v, a, b),) = self._blocks.values()
        spectrum = energy.counted(torch.outer(a, b))
        weights = rotated(pulled.view(1, len(a), len(b)), u, v).double().square().flatten().cpu()
        refit = Refit(squares, Measure(spectrum.nodes, weights), pulled.dtype)
        return energy.choose(self._problem, Spectrum(spectrum, refit))

    def inverse(self, ridge: float, scale: float = 1.0) -> Kronecker:
        """s(H + τ)⁻¹."""
        blocks = {
            name: [u, v, (scale / torch.outer(a, b).add_(ridge)).to(self._problem.dtype)]
            for name, (u, v, a, b) in self._blocks.items()
        }
        return Kronecker(self._problem.subspace, blocks)

    def _eigenvalues(self) -> Iterator[Tensor]:
        return (
            torch.outer(a[part], b) for *_, a, b in self._blocks.values() for part in parts(len(a), len(b))
        )


def _columns(step: Step, count: int, seed: int) -> Iterator[Tensor]:
    if step.root.rank <= _MOST_COLUMNS:
        return column_chunks(step, count)
    firsts = range(0, _RANDOM_COLUMNS, count)
    return (step.noise(seed + 1, n, min(count, _RANDOM_COLUMNS - n)) / _RANDOM_COLUMNS**0.5 for n in firsts)


def _add(left: _Factor, right: _Factor, gradients: Sequence[Gradient], examples: int) -> None:
    outer, lookup = factored(gradients)
    if lookup:
        left.diagonal.index_add_(
            0, lookup.ids.flatten(), lookup.grads.double().square().sum((0, 3)).flatten()
        )
        right.add(lookup.grads)
    if (factors := [outer] * bool(outer) if lookup else outers(gradients)) is None:
        for grads in whole(gradients, examples):
            matrices = grads.unflatten(-1, (len(left.sum), len(right.sum)))
            left.add(matrices.mT)
            right.add(matrices)
        return
    for x in factors:
        assert x is not None
        grads, inputs = widened(x.grads), widened(x.inputs)
        (right if x.transposed else left).add(grads, inputs.square().sum(-1))
        (left if x.transposed else right).add(inputs, grads.square().sum((0, 3)))


def _add_head(left: _Factor, right: _Factor, head: Head, problem: GaussNewton, step: Step) -> None:
    """The same sums from Λ itself, which is diagonal, or that less ppᵀ. Its columns are never formed."""
    classes, features = head.shape[0], head.features.flatten(0, 1).double()
    is_softmax = problem.options.likelihood == "classification"
    rows = (head.mean if is_softmax else step.root.apply(torch.ones_like(head.mean))).reshape(-1, classes)
    for part in parts(len(features), classes):
        norms = features[part].square().sum(1)
        if is_softmax:
            is_counted = problem.likelihood.counted(step.targets).reshape(-1, 1)[part]
            probs = rows[part].double().softmax(1).where(is_counted, 0)
            diagonal = probs * (1 - probs)
            if left.sum.dim() == 2:
                left.sum.addmm_(probs.T * norms, probs, alpha=-1)
            left.diagonal += norms @ (probs if left.sum.dim() == 2 else diagonal)
        else:
            diagonal = rows[part].double().square()
            left.diagonal += norms @ diagonal
        right.add(features[part], diagonal.sum(1))

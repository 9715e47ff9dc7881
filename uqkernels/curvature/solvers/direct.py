"""The direct solves: from H itself, or in data space from the neural tangent kernel GGᵀ."""

from abc import abstractmethod
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from uqkernels._core.memory import parts
from uqkernels.curvature.evidence import Evidence, Hyperparameters, Measure, Refit
from uqkernels.curvature.gauss_newton import finite
from uqkernels.curvature.sizes import SWEEP, Sizes
from uqkernels.curvature.solvers.base import Solution, Solver
from uqkernels.forms.base import Form
from uqkernels.forms.dense import Dense
from uqkernels.forms.kernel import Kernel
from uqkernels.jacobians import terms
from uqkernels.jacobians.jacobian import Head, full_rows


class _Term(NamedTuple):
    """Rows of G, or a head's features with its output and targets."""

    vectors: Tensor
    mean: Tensor | None = None
    targets: Tensor | None = None


class Direct(Solver):
    """A Cholesky factor of a matrix plus τ."""

    name = "direct"
    _matrix: Tensor | None = None
    _spectrum: tuple[Measure, Refit | None] | None = None

    @abstractmethod
    def _formed(self, is_exact: bool) -> Tensor:
        """The matrix, from one pass."""

    @abstractmethod
    def _refit(self, eigenvalues: Tensor, basis: Tensor) -> Refit: ...

    @abstractmethod
    def _form(self, lower: Tensor, chosen: Hyperparameters) -> Form: ...

    def choose(self, evidence: Evidence) -> Hyperparameters:
        if self._spectrum is None:
            self._spectrum = self._decomposed(self._curvature(evidence), evidence.is_exact)
        return evidence.choose(*self._spectrum)

    def solve(self, evidence: Evidence) -> Solution:
        needs_spectrum = evidence.is_exact or self._spectrum is not None
        chosen = (None if needs_spectrum else evidence.given) or self.choose(evidence)
        matrix = self._curvature(evidence)
        matrix.diagonal().add_(chosen.ridge)
        lower, failed = torch.linalg.cholesky_ex(matrix)
        if failed:
            raise ValueError(
                f"prior_precision times noise_var, {chosen.ridge:.3g}, is lost beside a curvature of "
                f"{float(matrix.diagonal().max()):.3g}, even in float64. Pass a larger one."
            )
        if chosen.energy is None:
            chosen = evidence.at(chosen, float((lower.diagonal().square() / chosen.ridge).log().sum()))
        probe = torch.ones_like(matrix[:, :1])
        half = torch.linalg.solve_triangular(lower, probe, upper=False)
        missed = matrix @ torch.linalg.solve_triangular(lower.T, half, upper=True) - probe
        return Solution(chosen, self._form(lower, chosen), float(missed.norm() / probe.norm()))

    def _curvature(self, evidence: Evidence) -> Tensor:
        """The matrix, without the τ that a solve has added to it in place."""
        if self._matrix is None:
            self._matrix = finite(self._formed(evidence.is_exact))
            self._diagonal = self._matrix.diagonal().clone()
        self._matrix.diagonal().copy_(self._diagonal)
        return self._matrix

    def _decomposed(self, matrix: Tensor, is_exact: bool) -> tuple[Measure, Refit | None]:
        if not is_exact:
            return Measure.counting(torch.linalg.eigvalsh(matrix)), None
        values, basis = torch.linalg.eigh(matrix)
        return (eigenvalues := Measure.counting(values)), self._refit(eigenvalues.nodes, basis)


class InParameterSpace(Direct):
    _span: Tensor | None = None

    def memory(self, sizes: Sizes, evidence: Evidence) -> float:
        size = sizes.subspace.size
        rows = 0 if sizes.subspace.is_head else max(SWEEP, sizes.examples * size) * sizes.item
        return matrix_bytes(size) + sizes.recorded() + rows

    def _formed(self, is_exact: bool) -> Tensor:
        return self._summed(self._terms(), self.operator.subspace.size)

    def _terms(self) -> Iterator[_Term]:
        operator = self.operator
        for batch in operator.batches("fit"):
            if isinstance(head := batch.jacobian, Head):
                yield _Term(head.features.flatten(0, 1), head.mean, batch.targets)
                continue
            count = min(self.settings.per_sweep, SWEEP // (len(batch.targets) * operator.subspace.size))
            for columns in batch.columns(max(count, 1)):
                rows = full_rows(operator.subspace, batch.jacobian, columns, operator.dtype).flatten(0, 1)
                yield from map(_Term, rows.split(1024))

    def _summed(self, each: Iterable[_Term], order: int) -> Tensor:
        curvature = torch.zeros(order, order, dtype=torch.float64, device=self.operator.device)
        for vectors, mean, targets in each:
            if mean is None:
                curvature.addmm_((rows := vectors.double()).T, rows)
            else:
                self._add_head(curvature, vectors.double(), mean.double(), targets)
        return self.operator.total(curvature)

    def _add_head(self, curvature: Tensor, features: Tensor, mean: Tensor, targets: Any) -> None:
        """Σ Λ ⊗ φφᵀ, a class at a time. From the rows of G it would cost once more for every class."""
        root, blocks = self.operator.root(mean, targets), curvature.unflatten(0, (-1, features.shape[1]))
        for block, unit in zip(blocks, torch.eye(len(blocks), device=mean.device).double(), strict=True):
            hessian = root.apply(root.transpose(unit.expand(mean.shape))).reshape(-1, len(blocks), 1)
            for part in parts(len(features), len(curvature)):
                block.addmm_(features[part].T, (hessian[part] * features[part, None]).flatten(1))

    def _refit(self, eigenvalues: Tensor, basis: Tensor) -> Refit:
        squares, pulled = self.operator.refit
        return Refit(squares, Measure(eigenvalues, (pulled.double()[0] @ basis).square().cpu()), pulled.dtype)

    def _form(self, lower: Tensor, chosen: Hyperparameters) -> Form:
        root = torch.eye(len(lower), dtype=lower.dtype, device=lower.device).mul_(chosen.scale**0.5)
        root = torch.linalg.solve_triangular(lower.T, root, upper=True).to(self.operator.dtype)
        span = None if self._span is None else self._span.to(root).contiguous()
        return Dense(self.operator.subspace, root.contiguous(), span, chosen.precision)


class InSpan(InParameterSpace):
    """For a head with fewer examples than features: H in an orthonormal basis of the examples' features.

    That is about as small as the kernel in data space, and its form holds no example.
    """

    def memory(self, sizes: Sizes, evidence: Evidence) -> float:
        return matrix_bytes(sizes.all_outputs) + sizes.recorded() + 32 * sizes.terms * sizes.extent.targets

    def _formed(self, is_exact: bool) -> Tensor:
        operator, ((classes, width),) = self.operator, self.operator.subspace.blocks.values()
        held = list(self._terms())
        everyone = operator.gathered([x.vectors.reshape(-1, width).cpu() for x in held])
        features = finite(torch.cat([x for each in everyone for x in each]).double())
        # Ranks might choose other signs.
        span = operator.gathered(torch.linalg.svd(features, full_matrices=False).Vh.T)[0]
        self._span = span = span.to(operator.device)
        inside = (x._replace(vectors=_within(span, x.vectors)) for x in held)
        return self._summed(inside, classes * span.shape[1])

    def _refit(self, eigenvalues: Tensor, basis: Tensor) -> Refit:
        """In float64, as with so few examples the least squared error is a difference that cancels."""
        operator, squares, pulled = self.operator, basis.new_zeros(1), torch.zeros_like(basis[:1])
        for batch in operator.batches():
            z, count = operator.whitened_targets(batch).double(), self.settings.per_sweep
            squares += z.square().sum()
            for columns, some in zip(
                batch.columns(count), z.view(z.shape[1], -1).split(count, 1), strict=True
            ):
                rows = full_rows(operator.subspace, batch.jacobian, columns.double(), torch.float64)
                pulled += _within(self._span, torch.einsum("kbp,bk->p", rows, some))
        projections = (operator.total(pulled)[0] @ basis).square().cpu()
        return Refit(float(operator.total(squares)), Measure(eigenvalues, projections), torch.float64)


class InDataSpace(Direct):
    def memory(self, sizes: Sizes, evidence: Evidence) -> float:
        factors = sizes.terms * sizes.extent.inputs * sizes.rank
        return matrix_bytes(sizes.rows) + sizes.recorded() + 2 * sizes.item * factors

    def _formed(self, is_exact: bool) -> Tensor:
        own, operator, per_sweep = [], self.operator, self.settings.per_sweep
        for batch in operator.batches("fit"):
            z = operator.whitened_targets(batch) if is_exact else None
            for n, columns in enumerate(batch.columns(per_sweep)):
                some = [] if z is None else [z.reshape(z.shape[1], -1).split(per_sweep, 1)[n].flatten()]
                own.append(
                    (batch.place, terms.rows_of(batch.jacobian, columns), columns.shape[:2].numel(), some)
                )
        everyone = sorted((x for each in operator.gathered(own) for x in each), key=lambda x: x[0])
        self._rows, size = terms.joined((x[1:3] for x in everyone), operator.device)
        self._targets = [z.to(operator.device, torch.float64) for *_, some in everyone for z in some]
        tiles = terms.tiled(self._rows)
        with self.progress("kernel", list(tiles)[operator.rank :: operator.ranks]) as names:
            return operator.total(terms.gram(tiles, size, operator.subspace, operator.device, names))

    def _refit(self, eigenvalues: Tensor, basis: Tensor) -> Refit:
        z = torch.cat(self._targets)
        projections = Measure(eigenvalues, (z @ basis).square().cpu() * eigenvalues)
        return Refit(float(z.square().sum()), projections, z.dtype)

    def _form(self, lower: Tensor, chosen: Hyperparameters) -> Form:
        return Kernel(self.operator.subspace, self._rows, lower, chosen.precision, chosen.ridge)


def _within(span: Any, vectors: Tensor) -> Tensor:
    return (vectors.double().unflatten(-1, (-1, len(span))) @ span).flatten(-2)


def matrix_bytes(order: float) -> float:
    """A matrix, its factor or eigenvectors, and the workspace of their routine."""
    return 32 * order**2

"""The direct solves: from H itself, or in data space from the neural tangent kernel GGᵀ."""

from abc import abstractmethod
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from uqkernels.engines.jacobians import terms
from uqkernels.engines.jacobians.jacobian import full_rows
from uqkernels.posteriors.curvature.batches import SWEEP_ELEMENTS, FeatureRows, GradientRows
from uqkernels.posteriors.curvature.evidence import Evidence, Hyperparameters, RidgeRegression, Spectrum
from uqkernels.posteriors.curvature.gauss_newton import finite
from uqkernels.posteriors.curvature.sizes import Sizes
from uqkernels.posteriors.curvature.solvers.base import Solution, Solver
from uqkernels.posteriors.curvature.solvers.earlier import earlier_matrix, earlier_rows
from uqkernels.posteriors.forms.base import Form
from uqkernels.posteriors.forms.dense import Dense
from uqkernels.posteriors.forms.kernel import Kernel


class Direct(Solver):
    """Factorizes a matrix plus τ by Cholesky. Subclasses say which matrix."""

    name = "direct"
    _matrix: Tensor | None = None
    _decomposition: tuple[Spectrum, RidgeRegression | None] | None = None

    @abstractmethod
    def _build_matrix(self, is_exact: bool) -> Tensor:
        """From one pass over the data."""

    @abstractmethod
    def _regression(self, eigenvalues: Tensor, basis: Tensor) -> RidgeRegression:
        """For the exact free energy, from the matrix's eigendecomposition."""

    @abstractmethod
    def _form(self, lower: Tensor, chosen: Hyperparameters) -> Form:
        """From the Cholesky factor."""

    def choose(self, evidence: Evidence) -> Hyperparameters:
        if self._decomposition is None:
            self._decomposition = self._decompose(self.curvature(evidence), evidence.is_exact)
        return evidence.choose(*self._decomposition)

    def solve(self, evidence: Evidence) -> Solution:
        chosen = evidence.given  # With that, Laplace's free energy needs no eigenvalues.
        if chosen is None or evidence.is_exact or self._decomposition is not None:
            chosen = self.choose(evidence)
        matrix = self.curvature(evidence)
        diagonal = matrix.diagonal().clone()
        matrix.diagonal().add_(chosen.ridge)  # In place, as a copy of the matrix would be large.
        lower, failed = torch.linalg.cholesky_ex(matrix)
        matrix.diagonal().copy_(diagonal)
        if failed:
            raise ValueError(
                f"prior_precision times noise_var, {chosen.ridge:.3g}, is lost beside a curvature of "
                f"{float(matrix.diagonal().max()):.3g}, even in float64. Pass a larger one."
            )
        if chosen.energy is None:
            log_determinant = (lower.diagonal().square() / chosen.ridge).log().sum()
            chosen = evidence.with_energy(chosen, float(log_determinant))
        ones = torch.ones_like(matrix[:, :1])
        half_solved = torch.linalg.solve_triangular(lower, ones, upper=False)
        solved = torch.linalg.solve_triangular(lower.T, half_solved, upper=True)
        residual = matrix @ solved + chosen.ridge * solved - ones
        return Solution(chosen, self._form(lower, chosen), float(residual.norm() / ones.norm()))

    def curvature(self, evidence: Evidence) -> Tensor:
        """The matrix, which is built once."""
        if self._matrix is None:
            self._matrix = finite(self._build_matrix(evidence.is_exact))
        return self._matrix

    def _decompose(self, matrix: Tensor, is_exact: bool) -> tuple[Spectrum, RidgeRegression | None]:
        if not is_exact:
            return Spectrum.of(torch.linalg.eigvalsh(matrix)), None
        values, basis = torch.linalg.eigh(matrix)
        spectrum = Spectrum.of(values)
        return spectrum, self._regression(spectrum.values, basis)


class InParameterSpace(Direct):
    """The matrix is H itself."""

    _span: Tensor | None = None

    def memory(self, sizes: Sizes, evidence: Evidence) -> float:
        size = sizes.subspace.size
        rows = 0 if sizes.subspace.is_head else max(SWEEP_ELEMENTS, sizes.examples * size) * sizes.itemsize
        return matrix_bytes(size) + sizes.pass_bytes() + rows

    def _build_matrix(self, is_exact: bool) -> Tensor:
        return self._gram(self._rows(), self.operator.subspace.size)

    def _rows(self) -> Iterator[GradientRows | FeatureRows]:
        for batch in self.operator.batches("fit"):
            yield from batch.rows(self.operator.subspace, self.settings.per_sweep, self.operator.dtype)

    def _gram(self, rows: Iterable[GradientRows | FeatureRows], order: int) -> Tensor:
        """GᵀG, over all ranks."""
        lower = torch.zeros(order, order, dtype=torch.float64, device=self.operator.device)
        for some in rows:
            some.add_to(lower)
        lower = self.operator.total(lower).tril_()
        if self.settings.earlier is not None:
            lower += earlier_matrix(self.settings.earlier, self._span, lower.device).tril_()
        return lower.add_(lower.tril(-1).T)

    def _regression(self, eigenvalues: Tensor, basis: Tensor) -> RidgeRegression:
        squares, right_side = self.operator.normal_equations
        projections = (right_side.double()[0] @ basis).square().cpu()
        return RidgeRegression(squares, Spectrum(eigenvalues, projections), right_side.dtype)

    def _form(self, lower: Tensor, chosen: Hyperparameters) -> Form:
        root = torch.eye(len(lower), dtype=lower.dtype, device=lower.device).mul_(chosen.scale**0.5)
        root = torch.linalg.solve_triangular(lower.T, root, upper=True, out=root).to(self.operator.dtype)
        span = None if self._span is None else self._span.to(root).contiguous()
        return Dense(self.operator.subspace, root.contiguous(), span, chosen.precision)


class InSpan(InParameterSpace):
    """For a head with fewer examples than features: H in an orthonormal basis of the examples' features.

    That is about as small as the kernel in data space, and its form stores no example's features.
    """

    def memory(self, sizes: Sizes, evidence: Evidence) -> float:
        features = 32 * sizes.elements * sizes.extent.targets
        earlier = 0 if self.settings.earlier is None else len(self.settings.earlier.root)
        return matrix_bytes(sizes.all_outputs + earlier) + sizes.pass_bytes() + features

    def _build_matrix(self, is_exact: bool) -> Tensor:
        operator = self.operator
        ((classes, width),) = operator.subspace.blocks.values()
        held = list(self._rows())
        everyone = operator.gathered([rows.vectors.reshape(-1, width).cpu() for rows in held])
        if self.settings.earlier is not None:
            everyone.append([self.settings.earlier.span.T.cpu()])
        features = finite(torch.cat([x for of_rank in everyone for x in of_rank]).double())
        span = torch.linalg.svd(features, full_matrices=False).Vh.T
        # All take the first rank's basis, as an SVD is free to choose its signs.
        self._span = span = operator.gathered(span)[0].to(operator.device)
        projected = (rows._replace(vectors=_coordinates(span, rows.vectors)) for rows in held)
        return self._gram(projected, classes * span.shape[1])

    def _regression(self, eigenvalues: Tensor, basis: Tensor) -> RidgeRegression:
        """In float64, as with so few examples the least squared error is a difference that cancels."""
        operator, per_sweep = self.operator, self.settings.per_sweep
        squares = basis.new_zeros(1)
        right_side = torch.zeros_like(basis[:1])
        for batch in operator.batches():
            z = operator.whitened_targets(batch).double()
            squares += z.square().sum()
            for columns, targets in zip(batch.columns(per_sweep), _by_sweep(z, per_sweep), strict=True):
                rows = full_rows(operator.subspace, batch.jacobian, columns.double(), torch.float64)
                right_side += _coordinates(self._span, torch.einsum("kbp,bk->p", rows, targets))
        projections = Spectrum(eigenvalues, (operator.total(right_side)[0] @ basis).square().cpu())
        return RidgeRegression(float(operator.total(squares)), projections, torch.float64)


class _SweptRows(NamedTuple):
    """The `size` rows of G from one backward pass, and their whitened targets if those are needed."""

    batch_number: int
    rows: terms.Rows
    size: int
    targets: Tensor | None


class InDataSpace(Direct):
    """The matrix is the kernel GGᵀ."""

    def memory(self, sizes: Sizes, evidence: Evidence) -> float:
        factors = sizes.elements * sizes.extent.inputs * sizes.rank
        earlier = 0 if self.settings.earlier is None else len(self.settings.earlier.lower)
        return matrix_bytes(sizes.rows + earlier) + sizes.pass_bytes() + 2 * sizes.itemsize * factors

    def _build_matrix(self, is_exact: bool) -> Tensor:
        operator, per_sweep = self.operator, self.settings.per_sweep
        own = []
        for batch in operator.batches("fit"):
            z = _by_sweep(operator.whitened_targets(batch), per_sweep) if is_exact else None
            for n, columns in enumerate(batch.columns(per_sweep)):
                swept = terms.rows_of(batch.jacobian, columns)
                targets = None if z is None else z[n].flatten()
                own.append(_SweptRows(batch.number, swept, columns.shape[:2].numel(), targets))
        sweeps = [sweep for of_rank in operator.gathered(own) for sweep in of_rank]
        sweeps.sort(key=lambda sweep: sweep.batch_number)
        earlier = self.settings.earlier
        rows = [] if earlier is None else [earlier_rows(earlier, operator.device)]
        self._rows, size = terms.joined([*rows, *((x.rows, x.size) for x in sweeps)], operator.device)
        self._targets = [
            x.targets.to(operator.device, torch.float64) for x in sweeps if x.targets is not None
        ]
        tiles = terms.tiled(self._rows)
        # The ranks share out the layers.
        with self.progress("kernel", list(tiles)[operator.rank :: operator.ranks]) as names:
            return operator.total(terms.gram(tiles, size, operator.subspace, operator.device, names))

    def _regression(self, eigenvalues: Tensor, basis: Tensor) -> RidgeRegression:
        z = torch.cat(self._targets)
        projections = Spectrum(eigenvalues, (z @ basis).square().cpu() * eigenvalues)
        return RidgeRegression(float(z.square().sum()), projections, z.dtype)

    def _form(self, lower: Tensor, chosen: Hyperparameters) -> Form:
        return Kernel(self.operator.subspace, self._rows, lower, chosen.precision, chosen.ridge)


def _by_sweep(z: Tensor, per_sweep: int) -> tuple[Tensor, ...]:
    """Whitened targets, [1, B, ...], as one [B, per_sweep] for each sweep over the columns of Λ^½."""
    return z.reshape(z.shape[1], -1).split(per_sweep, 1)


def _coordinates(span: Any, vectors: Tensor) -> Tensor:
    """Each class's part of the vectors, in the basis `span`."""
    return (vectors.double().unflatten(-1, (-1, len(span))) @ span).flatten(-2)


def matrix_bytes(order: float) -> float:
    """A matrix, its factor or eigenvectors, and the workspace of their routine."""
    return 32 * order**2

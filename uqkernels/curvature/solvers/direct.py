"""The direct solves: from H itself, or in data space from the neural tangent kernel GGᵀ."""

from abc import abstractmethod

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


class Direct(Solver):
    """A Cholesky factor of a matrix plus τ."""

    name = "direct"

    @abstractmethod
    def _formed(self, is_exact: bool) -> Tensor:
        """The matrix, from one pass."""

    @abstractmethod
    def _refit(self, eigenvalues: Tensor, basis: Tensor) -> Refit: ...

    @abstractmethod
    def _form(self, lower: Tensor, chosen: Hyperparameters) -> Form: ...

    def solve(self, evidence: Evidence) -> Solution:
        matrix, chosen = finite(self._formed(evidence.is_exact)), evidence.given
        if evidence.is_exact or chosen is None:
            chosen = evidence.choose(*self._spectrum(matrix, evidence.is_exact))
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

    def _spectrum(self, matrix: Tensor, is_exact: bool) -> tuple[Measure, Refit | None]:
        if not is_exact:
            return Measure.counting(torch.linalg.eigvalsh(matrix)), None
        values, basis = torch.linalg.eigh(matrix)
        return (eigenvalues := Measure.counting(values)), self._refit(eigenvalues.nodes, basis)


class InParameterSpace(Direct):
    def memory(self, sizes: Sizes, evidence: Evidence) -> float:
        size = sizes.subspace.size
        rows = 0 if sizes.subspace.is_head else max(SWEEP, sizes.examples * size) * sizes.item
        return matrix_bytes(size) + sizes.recorded() + rows

    def _formed(self, is_exact: bool) -> Tensor:
        operator, size = self.operator, self.operator.subspace.size
        curvature = torch.zeros(size, size, dtype=torch.float64, device=operator.device)
        for batch in operator.batches("fit"):
            if isinstance(batch.jacobian, Head):
                self._add_head(curvature, batch.jacobian, batch.targets)
                continue
            count = max(min(self.settings.per_sweep, SWEEP // (len(batch.targets) * size)), 1)
            for columns in batch.columns(count):
                rows = full_rows(operator.subspace, batch.jacobian, columns, operator.dtype).flatten(0, 1)
                for some in map(Tensor.double, rows.split(1024)):
                    curvature.addmm_(some.T, some)
        return operator.total(curvature)

    def _add_head(self, curvature: Tensor, head: Head, targets: Tensor) -> None:
        """Σ Λ ⊗ φφᵀ, a class at a time. From the rows of G it would cost once more for every class."""
        (classes, width), features = head.shape, head.features.flatten(0, 1).double()
        root, blocks = self.operator.root(head.mean.double(), targets), curvature.view(*head.shape, -1)
        for k, unit in enumerate(torch.eye(classes, dtype=features.dtype, device=features.device)):
            hessian = root.apply(root.transpose(unit.expand(head.mean.shape))).reshape(-1, classes, 1)
            for part in parts(len(features), classes * width):
                blocks[k].addmm_(features[part].T, (hessian[part] * features[part, None]).flatten(1))

    def _refit(self, eigenvalues: Tensor, basis: Tensor) -> Refit:
        squares, pulled = self.operator.refit
        return Refit(squares, Measure(eigenvalues, (pulled.double()[0] @ basis).square().cpu()), pulled.dtype)

    def _form(self, lower: Tensor, chosen: Hyperparameters) -> Form:
        root = torch.eye(len(lower), dtype=lower.dtype, device=lower.device).mul_(chosen.scale**0.5)
        root = torch.linalg.solve_triangular(lower.T, root, upper=True)
        return Dense(self.operator.subspace, root.to(self.operator.dtype).contiguous())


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


def matrix_bytes(order: float) -> float:
    """A matrix, its factor or eigenvectors, and the workspace of their routine."""
    return 32 * order**2

"""The covariance within each decision, such as a token's logits, in as little memory as its structure allows.

Each kind holds tables with a row per decision. None drops a correlation, however large the output is.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn import functional as F

from uqkernels._core import torch_internals
from uqkernels._core.graphs import is_in_graph
from uqkernels._core.memory import parts
from uqkernels._core.precision import in_float64
from uqkernels.backends.selection import requested
from uqkernels.ops.fused import is_observed

# What may be added to a matrix's diagonal so that it factors, as shares of its largest element.
_JITTERS = 1e-10, 2e-7, 3e-6, 1e-4, 1e-2

# Tables with a row per decision, and the function from some of their rows to those rows' noise.
Sampler = tuple[tuple[Tensor, ...], Callable[..., Tensor]]


@dataclass(frozen=True, eq=False)
class Covariance(ABC):
    """Of Gaussian noise on the C outputs of each of R decisions. `table` is linear in the covariance."""

    table: Tensor

    @abstractmethod
    def variances(self) -> Tensor:
        """[R, C]."""

    def root(self) -> Tensor:
        """The table's square root, of which `noise` takes some rows."""
        return deviation(self.table)

    def noise(self, root: Tensor, normals: Tensor) -> Tensor:
        """[R, C, S], from standard normal draws [table.shape[1], S] that all rows share."""
        raise NotImplementedError

    def along(self, directions: Tensor) -> Tensor:
        """[R, K, K]: the covariance of each row's products with K directions, [R, K, C]."""
        raise NotImplementedError

    def of_outputs(self, outputs: Tensor | None) -> "Covariance":
        """That of the same `outputs`, [K], in every row. None stands for all."""
        raise NotImplementedError

    def sampler(self, normals: Callable[[int], Tensor], is_live: Tensor) -> Sampler:
        """How to draw the noise. `normals(size)` gives [size, S], and `is_live` is as for `where`."""
        draws = normals(self.table.shape[1])
        return (self.where(is_live).root(),), lambda root: self.noise(root, draws)

    def to(self, like: Tensor) -> "Covariance":
        return type(self)(*(x.to(like) for x in vars(self).values()))

    @abstractmethod
    def select(self, rows: Tensor, chosen: Tensor) -> "Covariance":
        """That of the outputs `chosen`, [rows, K], in some rows."""

    def where(self, is_live: Tensor) -> "Covariance":
        """Without the noise, which may be NaN, of the masked outputs. `is_live` [R, C] is False for those."""
        is_kept = is_live[:, :, None] & is_live[:, None] if self.table.dim() == 3 else is_live
        return replace(self, table=self.table.where(is_kept, 0))

    def times(self, factor: Tensor | float) -> "Covariance":
        """`factor` is a number, or one for each row."""
        if isinstance(factor, Tensor) and factor.dim():
            factor = factor.view(-1, *[1] * (self.table.dim() - 1))
        return replace(self, table=self.table * factor)


class Independent(Covariance):
    """Variances, [R, C]."""

    def variances(self) -> Tensor:
        return self.table

    def noise(self, root: Tensor, normals: Tensor) -> Tensor:
        return root[..., None] * normals

    def along(self, directions: Tensor) -> Tensor:
        return (directions * self.table[:, None]) @ directions.mT

    def of_outputs(self, outputs: Tensor | None) -> Covariance:
        return self if outputs is None else Independent(self.table[:, outputs])

    def select(self, rows: Tensor, chosen: Tensor) -> Covariance:
        return type(self)(self.table[rows[:, None], chosen])


class Certain(Independent):
    """Variances that are known to be zero, so that nothing need be drawn."""


class Blocks(Covariance):
    """Whole matrices, [R, C, C]."""

    @classmethod
    def within(cls, cov: Tensor, size: int) -> "Blocks":
        """The diagonal blocks of each example's covariance, [B, T·size, T·size]."""
        tiles = cov.unflatten(2, (-1, size)).unflatten(1, (-1, size))
        return cls(tiles.diagonal(dim1=1, dim2=3).movedim(-1, 1).flatten(0, 1))

    def variances(self) -> Tensor:
        # Gram matrices and tied weights bring terms of both signs, which can round to below zero.
        return self.table.diagonal(dim1=1, dim2=2).clamp_min(0)

    def root(self) -> Tensor:
        if is_in_graph(self.table):
            # A portable graph is traced with the reference backend.
            return _cholesky_by_columns(self.table) if requested() == "reference" else _cholesky(self.table)
        rows, size = self.table.shape[:2]
        return torch.cat([_cholesky(self.table[part]) for part in parts(max(rows, 1), size**2)])

    def noise(self, root: Tensor, normals: Tensor) -> Tensor:
        return root @ normals

    def select(self, rows: Tensor, chosen: Tensor) -> Covariance:
        return Blocks(self.table[rows[:, None, None], chosen[:, :, None], chosen[:, None]])


@dataclass(frozen=True, eq=False)
class Factors(Covariance):
    """U·diag(table)·Uᵀ, where the `loadings` U are [C, r], the same for all rows."""

    loadings: Tensor

    def variances(self) -> Tensor:
        return self.table @ self.loadings.square().T

    def noise(self, root: Tensor, normals: Tensor) -> Tensor:
        return self.loadings @ (root[..., None] * normals)

    def along(self, directions: Tensor) -> Tensor:
        return Independent(self.table).along(directions @ self.loadings)

    def of_outputs(self, outputs: Tensor | None) -> Covariance:
        return self if outputs is None else Factors(self.table, self.loadings[outputs])

    def where(self, is_live: Tensor) -> Covariance:
        # A column of the table belongs to no one output. Finite noise leaves a logit of −inf as it is.
        return self

    def select(self, rows: Tensor, chosen: Tensor) -> Covariance:
        blocks = []
        for part in parts(rows.shape[0], self.loadings.numel()):
            root = self.loadings[chosen[part]] * self.table[rows[part], None].sqrt()
            blocks.append(root @ root.mT)
        return Blocks(torch.cat(blocks))


def deviation(var: Tensor) -> Tensor:
    """The square root, with a gradient of zero at zero."""
    return var.where(var != 0, 1).sqrt().where(var != 0, 0)


def _cholesky(cov: Tensor) -> Tensor:
    """A factor with finite gradients, also where `cov` is singular or rounds to just below that."""
    wide = in_float64(cov)
    eye = torch.eye(cov.shape[-1], dtype=wide.dtype, device=wide.device)
    largest = wide.detach().abs().amax((1, 2), keepdim=True)
    is_finite = largest.isfinite()
    has_factor = is_finite & (largest > 0)
    wide, largest = wide.where(has_factor, eye), largest.where(has_factor, 1)

    # Each matrix takes the least jitter that lets it factor. Its lowest eigenvalue would tell that too, but
    # `eigvalsh` is slower, and waits for a GPU. The last jitter makes any matrix diagonally dominant.
    may_stop = wide.is_cpu and not is_observed((wide,)) and not torch_internals.transform_active()
    jitter = largest * _JITTERS[0]
    for share in *_JITTERS[1:], 2 * cov.shape[-1]:
        factor, info = torch.linalg.cholesky_ex(wide + jitter * eye)
        if may_stop and not info.any():
            break
        jitter = jitter.where(info[:, None, None] == 0, largest * share)
    else:
        factor = torch.linalg.cholesky_ex(wide + jitter * eye).L
    factor = factor.where(has_factor, 0).where(is_finite, math.nan)
    return factor.to(cov.dtype).to(cov.device, non_blocking=not cov.is_cpu)


def _cholesky_by_columns(cov: Tensor) -> Tensor:
    """`_cholesky` in elementwise ops and in the dtype of `cov`, for runtimes that have no linear algebra."""
    size, limits = cov.shape[-1], torch.finfo(cov.dtype)
    eye = torch.eye(size, dtype=cov.dtype, device=cov.device)
    variances = (cov * eye).sum(2, keepdim=True).clamp(min=0)
    # A jitter of about the rounding error makes a singular matrix definite, and so the steps stable.
    jitter = variances * (2 * size**0.5 * limits.eps)
    cov, variances = cov + jitter * eye, variances + jitter
    floors = jitter + limits.tiny

    columns = []
    for done in range(size):
        # `cov` and `variances` are those of the remaining outputs, given the first `done`.
        sds = variances.maximum(floors[:, done:]).sqrt()
        # A correlation cannot pass ±1. The limit keeps a matrix that is not quite definite from blowing up.
        column = (cov[:, :, :1] / sds[:, :1]).clamp(-sds, sds)
        columns.append(F.pad(column, (0, 0, done, 0)))
        below = column[:, 1:]
        cov = cov[:, 1:, 1:] - below * below.mT
        variances = variances[:, 1:] - below.square()
    return torch.cat(columns, 2)


# So that an exported program can return them.
for _kind in Independent, Certain, Blocks, Factors:
    torch_internals.register_container(_kind, f"uqkernels.{_kind.__name__}")

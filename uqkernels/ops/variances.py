"""The variance of a parameter, stored whole or as an outer product."""

from dataclasses import dataclass

import torch
from torch import Tensor

from uqkernels._core.precision import has_float64


@dataclass(frozen=True, eq=False)
class RankOne:
    """Sᵢⱼ = rowsᵢ·columnsⱼ, where j runs over every dimension but the first."""

    rows: Tensor
    columns: Tensor
    shape: torch.Size

    @classmethod
    def fit(cls, var: Tensor) -> "RankOne":
        """The outer product with the row sums and the column sums of `var`."""
        matrix = var.flatten(1)
        rows, columns = matrix.sum(1, dtype=torch.float64 if has_float64(var.device) else None), matrix.sum(0)
        shares = rows / rows.sum().clamp_min(torch.finfo(rows.dtype).tiny)
        return cls(shares.to(var.dtype), columns, var.shape)

    def to(self, device: torch.device, dtype: torch.dtype) -> "RankOne":
        return RankOne(self.rows.to(device, dtype), self.columns.to(device, dtype), self.shape)


Variance = Tensor | RankOne


def expanded(var: Variance) -> Tensor:
    return var if isinstance(var, Tensor) else torch.outer(var.rows, var.columns).view(var.shape)


def as_matrix(var: Variance, *, transposed: bool = False) -> Variance:
    """`var` with every dimension but the first merged."""
    if isinstance(var, Tensor):
        return var.flatten(1).T if transposed else var.flatten(1)
    rows, columns = (var.columns, var.rows) if transposed else (var.rows, var.columns)
    return RankOne(rows, columns, torch.Size((len(rows), len(columns))))


def rows_of(var: Variance, index: Tensor) -> Tensor:
    """The rows of a matrix of variances that `index` names."""
    return var[index] if isinstance(var, Tensor) else var.rows[index].unsqueeze(-1) * var.columns


def as_tensors(var: Variance | None) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
    """A matrix of variances as an op takes it: either whole, or as its rows and its columns."""
    return (None, var.rows, var.columns) if isinstance(var, RankOne) else (var, None, None)


def from_tensors(whole: Tensor | None, rows: Tensor | None, columns: Tensor | None) -> Variance:
    """The inverse of `as_tensors`."""
    if rows is None or columns is None:
        assert whole is not None
        return whole
    return RankOne(rows, columns, torch.Size((rows.shape[0], columns.shape[0])))

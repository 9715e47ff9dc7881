"""The covariance within each decision, such as a token's logits, in as little memory as its structure allows.

Each kind holds tables with a row per decision. None drops a correlation, however large the output is.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from uqkernels._core import torch_internals
from uqkernels._core.memory import parts
from uqkernels._core.sizes import surely
from uqkernels.backends.reference.softmax.factors import cholesky, deviation, without_masked

# Tables with a row per decision, and the function from some of their rows to those rows' noise.
Sampler = tuple[tuple[Tensor, ...], Callable[..., Tensor]]


@dataclass(frozen=True, eq=False)
class Covariance(ABC):
    """Of Gaussian noise on the C outputs of each of R decisions. `table` is linear in the covariance."""

    table: Tensor

    @abstractmethod
    def variances(self) -> Tensor:
        """[R, C]."""

    @abstractmethod
    def whole(self) -> Tensor:
        """[R, C, C]."""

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
        return replace(self, table=without_masked(self.table, is_live))

    def times(self, factor: Tensor | float) -> "Covariance":
        """`factor` is a number, or one for each row."""
        if isinstance(factor, Tensor) and factor.dim():
            factor = factor.view(-1, *[1] * (self.table.dim() - 1))
        return replace(self, table=self.table * factor)


class Independent(Covariance):
    """Variances, [R, C]."""

    def variances(self) -> Tensor:
        return self.table

    def whole(self) -> Tensor:
        return self.table.diag_embed()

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
        if surely(cov.shape[1] == size):
            return cls(cov)
        tiles = cov.unflatten(2, (-1, size)).unflatten(1, (-1, size))
        return cls(tiles.diagonal(dim1=1, dim2=3).movedim(-1, 1).flatten(0, 1))

    def variances(self) -> Tensor:
        # Gram matrices and tied weights bring terms of both signs, which can round to below zero.
        return self.table.diagonal(dim1=1, dim2=2).clamp_min(0)

    def root(self) -> Tensor:
        return cholesky(self.table)

    def whole(self) -> Tensor:
        return self.table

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

    def whole(self) -> Tensor:
        return (self.loadings * self.table[:, None]) @ self.loadings.T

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
        for part in parts(rows.shape[0], self.loadings.numel(), rows.device):
            root = self.loadings[chosen[part]] * self.table[rows[part], None].sqrt()
            blocks.append(root @ root.mT)
        return Blocks(torch.cat(blocks))


# So that an exported program can return them.
for _kind in Independent, Certain, Blocks, Factors:
    torch_internals.register_container(_kind, f"uqkernels.{_kind.__name__}")

"""Counts by column, which show whether a sum of outer products could give back its rows."""

import torch
from torch import Tensor

# A sum over at most this many examples can be taken apart.
RARE = 3


class ColumnCounts:
    """For each column of some inputs, in how many rows it is not zero, and in how many it is at its least."""

    def __init__(self, rows: Tensor) -> None:
        self.rows = len(rows)
        self.nonzero = rows.count_nonzero(0).cpu()
        # Standardizing moves the zeros of a sparse column, but they remain its least value.
        least = rows.amin(0)
        self.least = least.cpu()
        self.at_least = (rows == least).sum(0).cpu()

    def merge(self, other: "ColumnCounts") -> None:
        least = torch.minimum(self.least, other.least)
        self.at_least = self.at_least * (self.least == least) + other.at_least * (other.least == least)
        self.least = least
        self.rows += other.rows
        self.nonzero = self.nonzero + other.nonzero

    def rare(self) -> Tensor:
        """Marks the columns that stand out in so few rows that a sum over them gives those rows."""
        counts = self._standing_out()
        return (counts > 0) & (counts <= RARE) | (self.rows <= RARE)

    def are_sparse(self) -> bool:
        """Whether Σ w xxᵀ has as many numbers as the rows do, so that it can determine them."""
        counts = self._standing_out()
        return bool(counts.sum() <= counts.count_nonzero() ** 2)

    def expose_examples(self, is_diagonal: bool) -> bool:
        return bool(self.rare().any()) or (not is_diagonal and self.are_sparse())

    def _standing_out(self) -> Tensor:
        return torch.minimum(self.nonzero, self.rows - self.at_least)


def is_among(x: Tensor, features: Tensor) -> bool:
    """Whether a head's features, [B, 1, D], hold these inputs as they are, as in a wide and deep model."""
    if x.layout != torch.strided or x.dim() != 2 or features.shape[:2] != (len(x), 1):
        return False
    features, x = features[:, 0], x.to(features)
    # The column with the largest values shows the few offsets that are worth comparing.
    column = int(x.abs().sum(0).argmax())
    offsets = (features == x[:, column, None]).all(0).nonzero()[:, 0] - column
    return any(features[:, n : n + x.shape[1]].equal(x) for n in offsets.tolist())

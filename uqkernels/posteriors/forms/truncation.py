"""A last layer's posterior with the curvature of its leading features, and one variance for all the others.

With the coordinates z of the features φ along m leading directions, the covariance of the outputs is

    Σᵢⱼ zᵢzⱼ Σ[i, j] + (‖φ‖² − ‖z‖²) v·I

where each Σ[i, j] is a block of classes × classes. That is one product of the m(m + 1)/2 pairs zᵢzⱼ with a
table, where the whole posterior takes (classes × features)² multiplications.
"""

from typing import NamedTuple

import torch
from torch import Tensor

# v is at least this share of the prior's variance, which is that of a direction that no example has reached.
_LEAST_SHARE = 0.7


class Truncation(NamedTuple):
    """For an odd number m of directions. Pair (i, k) is direction i with the k-th after it, in a circle.

    Attributes:
        root, span: the covariance's root along the directions, [C·m, C·m], and those directions, [D, m].
        precision: 1/v.
        circle: the directions as rows, [m + m // 2, D]. The first are repeated at the end.
        table: [pairs, C·C], what each pair adds to ‖φ‖² v·I.
        outside: v·I, [C·C].
    """

    root: Tensor
    span: Tensor
    precision: float
    circle: Tensor
    table: Tensor
    outside: Tensor

    def covariances(self, features: Tensor) -> Tensor:
        """[R, C·C], from features [R, D]."""
        # With the rows last, the products of pairs run along contiguous memory.
        z, width = self.circle @ features.T, self.span.shape[1]
        pairs = z.unfold(0, width // 2 + 1, 1).mT * z[:width, None]
        isotropic = features.square().sum(1, keepdim=True) * self.outside
        return torch.addmm(isotropic, pairs.flatten(0, 1).T, self.table)


class LeadingFeatures:
    """A head's curvature H, with the eigenvectors of the sum of its classes' blocks, largest first."""

    def __init__(self, curvature: Tensor, shape: tuple[int, int]) -> None:
        self._curvature = curvature.view(*shape, *shape)
        values, vectors = torch.linalg.eigh(self._curvature.diagonal(dim1=0, dim2=2).sum(-1))
        self._values, self._directions = values.clamp_min(0).flip(0), vectors.T.flip(0)

    def truncation(self, width: int, precision: float, like: Tensor) -> Truncation:
        """Under this prior precision, with the dtype and the device of `like`."""
        classes, directions = len(self._curvature), self._directions[:width]
        inside = directions @ (self._curvature @ directions.T).flatten(2)
        eye = torch.eye(classes * width, dtype=inside.dtype, device=inside.device)
        lower = torch.linalg.cholesky(inside.flatten(0, 1) + precision * eye)
        root = torch.linalg.solve_triangular(lower.T, eye, upper=True)

        # The mean variance along the other directions, weighted by how much the data vary along them.
        others = self._values[width:] / (classes - 1)
        share = ((others * precision / (others + precision)).sum() / others.sum()).nan_to_num(1)
        var = max(float(share), _LEAST_SHARE) / precision

        blocks = (root @ root.T - var * eye).view(classes, width, classes, width).permute(1, 3, 0, 2)
        circle = torch.arange(width + width // 2, device=eye.device) % width
        table = blocks[circle[:width, None], circle.unfold(0, width // 2 + 1, 1)]
        # A pair of two directions stands for both of its orders.
        table[:, 1:] = table[:, 1:] + table[:, 1:].mT

        def stored(x: Tensor) -> Tensor:
            return x.to(like.dtype).to(like.device).contiguous()

        return Truncation(
            stored(root),
            stored(directions.T),
            1 / var,
            stored(directions[circle]),
            stored(table.reshape(-1, classes**2)),
            stored(var * eye[:classes, :classes].flatten()),
        )

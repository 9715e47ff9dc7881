"""A covariance in data space: that of a Gaussian process on the neural tangent kernel GGᵀ."""

import functools
from dataclasses import dataclass

import torch
from torch import Tensor

from uqkernels._core.trees import find
from uqkernels.forms.base import Form
from uqkernels.jacobians import terms
from uqkernels.jacobians.jacobian import Jacobian
from uqkernels.jacobians.terms import Tiles
from uqkernels.ops.noise import normals


@dataclass(frozen=True, eq=False)
class Kernel(Form):
    """The covariance is (I − Gᵀ(LLᵀ)⁻¹G)/λ, where LLᵀ = GGᵀ + τ. That difference needs float64."""

    name = "kernel"
    terms: dict[str, list]
    lower: Tensor
    precision: float
    ridge: float

    @functools.cached_property
    def _tiles(self) -> Tiles:
        return terms.tiled({name: [terms.Terms(*x) for x in each] for name, each in self.terms.items()})

    def draw(self, seed: int, first: int, count: int) -> Tensor:
        """Sample-then-optimize, solved in data space."""
        dtype = next((x.dtype for x in find(Tensor, self.terms) if x.is_floating_point()), torch.float32)
        prior = normals(self.lower.new_empty(self.subspace.size, dtype=dtype), seed, 0, first, count)
        missed = terms.push(self._tiles, len(self.lower), self.subspace, prior)
        missed.add_(normals(self.lower[0], seed, 1, first, count), alpha=self.ridge**0.5)
        weights = torch.linalg.solve_triangular(self.lower.T, self._whitened(missed.T), upper=True)
        return terms.pull(self._tiles, self.subspace, -weights.T, prior).div_(self.precision**0.5)

    def covariance(self, jacobian: Jacobian, cotangents: Tensor) -> Tensor:
        count = len(cotangents)
        size = cotangents.shape[:2].numel()
        queries, _ = terms.joined([(terms.rows_of(jacobian, cotangents), size)], self.lower.device)
        step, results = max(terms.TILE // count, 1) * count, []
        for first in range(0, size, step):
            width, tiles = min(step, size - first), terms.tiled(terms.window(queries, first, first + step))
            prior = terms.gram(tiles, width, self.subspace, self.lower.device, tiles)
            prior = prior.view(-1, count, width // count, count).diagonal(dim1=0, dim2=2).permute(2, 0, 1)
            cross = terms.add_products(
                self.lower.new_zeros(len(self.lower), width), self._tiles, tiles, self.subspace
            )
            explained = self._whitened(cross).T.unflatten(0, (-1, count))
            results.append(prior - explained @ explained.mT)
        return torch.cat(results) / self.precision

    def _whitened(self, columns: Tensor) -> Tensor:
        return torch.linalg.solve_triangular(self.lower, columns, upper=False)

"""A covariance in data space: that of a Gaussian process on the neural tangent kernel GGᵀ."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from uqkernels._core.locks import cached_property
from uqkernels._core.precision import float64_device
from uqkernels._core.trees import find
from uqkernels.forms.base import Form
from uqkernels.jacobians import terms
from uqkernels.jacobians.hosted import beside_float64
from uqkernels.jacobians.jacobian import Jacobian
from uqkernels.jacobians.terms import Tiles
from uqkernels.ops.noise import normals


@dataclass(frozen=True, eq=False)
class Kernel(Form):
    """The covariance is (I − Gᵀ(LLᵀ)⁻¹G)/λ, where LLᵀ = GGᵀ + τ. That difference needs float64."""

    name, holds_examples = "kernel", True
    terms: dict[str, list]
    lower: Tensor
    precision: float
    ridge: float

    @cached_property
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
        results = []
        for prior, cross in self._kernels(jacobian, cotangents):
            explained = self._whitened(cross).T.unflatten(0, (-1, len(cotangents)))
            results.append(prior - explained @ explained.mT)
        return _beside(torch.cat(results) / self.precision, cotangents)

    def covariances(self, jacobian: Jacobian, cotangents: Tensor, priors: Sequence[float]) -> Tensor:
        (values, basis), noise, results = self._eigen, self.ridge / self.precision, []
        for prior, cross in self._kernels(jacobian, cotangents):
            explained = (cross.T @ basis).unflatten(0, (-1, len(cotangents)))
            results.append(
                torch.stack([(prior - explained / (values + x * noise) @ explained.mT) / x for x in priors])
            )
        return _beside(torch.cat(results, 1), cotangents)

    def beside(self, parameters: Mapping[str, Tensor]) -> Form:
        device = float64_device(next(iter(parameters.values())).device)
        return self if self.lower.device == device else self.mapped(lambda x: x.to(device))

    def with_prior(self, precision: float) -> Form:
        ridge, kernel = self.ridge * precision / self.precision, self.lower @ self.lower.T
        kernel.diagonal().add_(ridge - self.ridge)
        return replace(self, lower=torch.linalg.cholesky(kernel), precision=precision, ridge=ridge)

    @cached_property
    def _eigen(self) -> tuple[Tensor, Tensor]:
        values, basis = torch.linalg.eigh(self.lower @ self.lower.T)
        return (values - self.ridge).clamp_min(0), basis

    def _kernels(self, jacobian: Jacobian, cotangents: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """For some examples at a time, the products of their rows with each other, and with those of G."""
        jacobian, cotangents, count = (
            beside_float64(jacobian),
            cotangents.to(self.lower.device),
            len(cotangents),
        )
        size = cotangents.shape[:2].numel()
        queries, _ = terms.joined([(terms.rows_of(jacobian, cotangents), size)], self.lower.device)
        step = max(terms.TILE // count, 1) * count
        for first in range(0, size, step):
            width, tiles = min(step, size - first), terms.tiled(terms.window(queries, first, first + step))
            prior = terms.gram(tiles, width, self.subspace, self.lower.device, tiles)
            prior = prior.view(-1, count, width // count, count).diagonal(dim1=0, dim2=2).permute(2, 0, 1)
            cross = terms.add_products(
                self.lower.new_zeros(len(self.lower), width), self._tiles, tiles, self.subspace
            )
            yield prior, cross

    def _whitened(self, columns: Tensor) -> Tensor:
        return torch.linalg.solve_triangular(self.lower, columns, upper=False)


def _beside(x: Tensor, like: Tensor) -> Tensor:
    return x if x.device == like.device else x.to(like.dtype).to(like.device)

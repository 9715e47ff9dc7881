"""A covariance in data space: that of a Gaussian process on the neural tangent kernel GGᵀ."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from uqkernels._core.locks import cached_property
from uqkernels._core.precision import float64_device
from uqkernels._core.torch_internals import is_fake
from uqkernels._core.trees import find
from uqkernels.engines.jacobians import terms
from uqkernels.engines.jacobians.hosted import with_float64
from uqkernels.engines.jacobians.jacobian import Jacobian
from uqkernels.engines.jacobians.terms import Tiles
from uqkernels.ops.noise import normals
from uqkernels.posteriors.forms.base import Form
from uqkernels.prediction.covariances import Blocks


@dataclass(frozen=True, eq=False)
class Kernel(Form):
    """The covariance is (I − Gᵀ(LLᵀ)⁻¹G)/λ, where LLᵀ = GGᵀ + τ. That difference needs float64.

    Attributes:
        terms: G, as `engines/jacobians/terms.py` keeps it.
        lower, precision, ridge: L, λ and τ.
    """

    name = "kernel"
    holds_examples = True
    terms: dict[str, list]
    lower: Tensor
    precision: float
    ridge: float

    @cached_property
    def _tiles(self) -> Tiles:
        rows = {name: [terms.Terms(*x) for x in each] for name, each in self.terms.items()}
        return terms.tiled(rows, len(self.lower))

    def draw(self, seed: int, first: int, count: int) -> Tensor:
        """Sample-then-optimize, solved in data space."""
        dtype = next((x.dtype for x in find(Tensor, self.terms) if x.is_floating_point()), torch.float32)
        prior = normals(self.lower.new_empty(self.subspace.size, dtype=dtype), seed, 0, first, count)
        residuals = terms.push(self._tiles, len(self.lower), self.subspace, prior)
        residuals.add_(normals(self.lower[0], seed, 1, first, count), alpha=self.ridge**0.5)
        weights = torch.linalg.solve_triangular(self.lower.T, self._whitened(residuals.T), upper=True)
        return terms.pull(self._tiles, self.subspace, -weights.T, prior).div_(self.precision**0.5)

    def times(self, vectors: Tensor) -> Tensor:
        given = vectors.to(self.lower.device, copy=True)
        pushed = terms.push(self._tiles, len(self.lower), self.subspace, given)
        weights = torch.cholesky_solve(pushed.T, self.lower)
        return terms.pull(self._tiles, self.subspace, -weights.T, given).div_(self.precision).to(vectors)

    def covariance(self, jacobian: Jacobian, cotangents: Tensor) -> Tensor:
        results = []
        for prior, cross in self._kernels(jacobian, cotangents):
            explained = self._whitened(cross).T.unflatten(0, (-1, len(cotangents)))
            results.append(prior - explained @ explained.mT)
        return _on_device_of(torch.cat(results) / self.precision, cotangents)

    def covariances(self, jacobian: Jacobian, cotangents: Tensor, priors: Sequence[float]) -> Tensor:
        values, basis = self._eigen
        noise = self.ridge / self.precision
        results = []
        for prior, cross in self._kernels(jacobian, cotangents):
            explained = (cross.T @ basis).unflatten(0, (-1, len(cotangents)))
            results.append(
                torch.stack([(prior - explained / (values + x * noise) @ explained.mT) / x for x in priors])
            )
        return _on_device_of(torch.cat(results, 1), cotangents)

    def to(self, parameters: Mapping[str, Tensor]) -> Form:
        device = float64_device(next(iter(parameters.values())).device)
        return self if self.lower.device == device else self.mapped(lambda x: x.to(device))

    def with_prior(self, precision: float) -> Form:
        ridge = self.ridge * precision / self.precision
        kernel = self.lower @ self.lower.T
        kernel.diagonal().add_(ridge - self.ridge)
        return replace(self, lower=torch.linalg.cholesky(kernel), precision=precision, ridge=ridge)

    @cached_property
    def _eigen(self) -> tuple[Tensor, Tensor]:
        values, basis = torch.linalg.eigh(self.lower @ self.lower.T)
        return (values - self.ridge).clamp_min(0), basis

    def _kernels(self, jacobian: Jacobian, cotangents: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """For some examples at a time: the prior's covariance times λ, [B, K, K], and GJᵀ, [rows, B·K]."""
        device, subspace = self.lower.device, self.subspace
        count, examples = cotangents.shape[:2]
        size = count * examples
        rows = terms.rows_of(with_float64(jacobian), cotangents.to(device))

        def cross(tiles: Tiles, width: int) -> Tensor:
            return terms.add_products(
                self.lower.new_zeros(len(self.lower), width), self._tiles, tiles, subspace
            )

        if is_fake(cotangents):
            # A graph cannot cut its batch into windows.
            prior = self.lower.new_zeros(examples, count, count)
            for each in rows.values():
                prior += terms.within_examples(each, examples, count)
            yield prior, cross(terms.tiled(rows, size), size)
            return
        queries, _ = terms.joined([(rows, size)], device)
        step = max(terms.TILE // count, 1) * count
        for first in range(0, size, step):
            width = min(step, size - first)
            tiles = terms.tiled(terms.window(queries, first, first + step))
            gram = terms.gram(tiles, width, subspace, device, tiles)
            yield Blocks.within(gram[None], count).table, cross(tiles, width)

    def _whitened(self, columns: Tensor) -> Tensor:
        return torch.linalg.solve_triangular(self.lower, columns, upper=False)


def _on_device_of(x: Tensor, like: Tensor) -> Tensor:
    return x if x.device == like.device else x.to(like.dtype).to(like.device)

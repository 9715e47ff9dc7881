"""A covariance that is known through draws alone."""

from dataclasses import dataclass

from torch import Tensor

from uqkernels.engines.jacobians.jacobian import Jacobian
from uqkernels.ops.noise import normals
from uqkernels.posteriors.forms.base import Form


@dataclass(frozen=True, eq=False)
class Drawn(Form):
    """S draws, [S, P], which are the same for every seed."""

    name = "draws"
    has_covariance = False
    draws: Tensor

    def draw(self, seed: int, first: int, count: int) -> Tensor:
        if first + count > len(self.draws):
            raise ValueError(f"num_samples is too large: the posterior stores {len(self.draws)} draws")
        return self.draws[first : first + count]

    def times(self, vectors: Tensor) -> Tensor:
        return (vectors.to(self.draws) @ self.draws.T @ self.draws / len(self.draws)).to(vectors)

    def covariance(self, jacobian: Jacobian, cotangents: Tensor) -> Tensor:
        raise TypeError("draws give a covariance only as tangents")

    def unlimited(self) -> Form:
        """A form with this covariance that can make any number of draws, from any seed."""
        return _Combinations(self.subspace, self.draws)


class _Combinations(Drawn):
    """Each of its draws is a Gaussian combination of the stored ones."""

    def draw(self, seed: int, first: int, count: int) -> Tensor:
        return normals(self.draws[:, 0], seed, 0, first, count) @ self.draws / len(self.draws) ** 0.5

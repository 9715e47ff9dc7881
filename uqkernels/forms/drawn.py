"""A covariance that is known through draws alone."""

from dataclasses import dataclass

from torch import Tensor

from uqkernels.forms.base import Form
from uqkernels.ops.noise import normals


@dataclass(frozen=True, eq=False)
class Drawn(Form):
    """S draws, [S, P]. New ones come from the Gaussian that has their covariance."""

    name = "draws"
    draws: Tensor

    def draw(self, seed: int, first: int, count: int) -> Tensor:
        return normals(self.draws[:, 0], seed, 0, first, count) @ self.draws / len(self.draws) ** 0.5

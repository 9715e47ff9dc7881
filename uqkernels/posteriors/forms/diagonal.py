"""Independent noise on each element of some parameters, and of a call's inputs."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from uqkernels._core.precision import variance_dtype
from uqkernels.engines.adjoint.covariance import summed_covariance
from uqkernels.engines.jacobians.jacobian import Jacobian
from uqkernels.engines.jacobians.subspace import Subspace
from uqkernels.ops.noise import gaussian_noise
from uqkernels.ops.variances import RankOne, Variance, expanded
from uqkernels.posteriors.forms.base import Block, Form


@dataclass(frozen=True, eq=False)
class Diagonal(Form):
    name = "diagonal"
    variances: dict[str, Variance]

    @classmethod
    def of(cls, variances: dict[str, Variance]) -> "Diagonal":
        return cls(Subspace({name: tuple(var.shape) for name, var in variances.items()}), variances)

    def draw(self, seed: int, first: int, count: int) -> Tensor:
        draws = []
        for stream, var in enumerate(self.variances.values()):
            draws.append(gaussian_noise(expanded(var), seed, stream, first, count).reshape(count, -1))
        return torch.cat(draws, 1)

    def covariance(self, jacobian: Jacobian, cotangents: Tensor) -> Tensor:
        variances: dict[Any, Variance] = {key: x.var for key, x in jacobian.inputs.items()} | self.variances
        return summed_covariance(jacobian, cotangents, variances)

    def independent(self) -> Mapping[str, Variance]:
        return self.variances

    def independent_blocks(self) -> Mapping[str, Block]:
        return {name: Block(var) for name, var in self.variances.items()}

    def tensors(self) -> list[Tensor]:
        each = ([x.rows, x.columns] if isinstance(x, RankOne) else [x] for x in self.variances.values())
        return [x for some in each for x in some]

    def mapped(self, func: Callable[[Tensor], Tensor]) -> "Diagonal":
        def one(x: Variance) -> Variance:
            return RankOne(func(x.rows), func(x.columns), x.shape) if isinstance(x, RankOne) else func(x)

        return Diagonal(self.subspace, {name: one(x) for name, x in self.variances.items()})

    def to(self, parameters: Mapping[str, Tensor]) -> "Diagonal":
        moved = {name: self.variances[name].to(x.device, variance_dtype(x)) for name, x in parameters.items()}
        return Diagonal(self.subspace, moved)

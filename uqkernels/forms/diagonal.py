"""Independent noise on each element of some parameters, and of a call's inputs."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from uqkernels._core.precision import variance_dtype
from uqkernels.covariances import Covariance, Independent
from uqkernels.engines.adjoint.covariance import summed_covariance
from uqkernels.engines.tangents.dual import SAMPLES_PER_PASS, LazyDual
from uqkernels.forms.base import Form
from uqkernels.forms.signs import Block
from uqkernels.jacobians.jacobian import Jacobian
from uqkernels.jacobians.subspace import Subspace
from uqkernels.ops.noise import gaussian_noise
from uqkernels.ops.variances import RankOne, Variance, expanded
from uqkernels.structure.paths import LastProduct
from uqkernels.tracing.call import Call


@dataclass(frozen=True, eq=False)
class Diagonal(Form):
    """No draw is made before its layer runs, and none is kept."""

    name, draws_per_pass = "diagonal", SAMPLES_PER_PASS
    variances: dict[str, Variance]

    @classmethod
    def of(cls, variances: dict[str, Variance]) -> "Diagonal":
        return cls(Subspace({name: tuple(var.shape) for name, var in variances.items()}), variances)

    def draw(self, seed: int, first: int, count: int) -> Tensor:
        draws = (
            gaussian_noise(expanded(x), seed, n, first, count) for n, x in enumerate(self.variances.values())
        )
        return torch.cat([x.reshape(count, -1) for x in draws], 1)

    def perturbations(self, call: Call, seed: int, first: int, count: int) -> dict[str, LazyDual]:
        return {
            name: LazyDual.gaussian(x, self.variances[name], seed, call.streams[id(x)], first, count)
            for name, x in call.parameters.items()
        }

    def covariance(self, jacobian: Jacobian, cotangents: Tensor) -> Tensor:
        variances: dict[Any, Variance] = {key: x.var for key, x in jacobian.inputs.items()} | self.variances
        return summed_covariance(jacobian, cotangents, variances)

    def of_product(self, product: LastProduct) -> list[Covariance]:
        tables = []
        for name, features in product.features.items():
            var = self.variances[name]
            if isinstance(var, RankOne):
                tables.append(torch.outer(features.to(var.rows).square() @ var.columns, var.rows))
            else:
                tables.append(features.to(var).square() @ var.reshape(len(var), -1).T)
        return [Independent(sum(tables[1:], tables[0]))] if tables else []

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

    def beside(self, parameters: Mapping[str, Tensor]) -> "Diagonal":
        moved = {name: self.variances[name].to(x.device, variance_dtype(x)) for name, x in parameters.items()}
        return Diagonal(self.subspace, moved)

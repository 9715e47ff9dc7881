"""What an estimator may ask of a posterior."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from uqkernels._core.precision import has_float64
from uqkernels._core.trees import find, replace
from uqkernels.engines.jacobians.jacobian import Head, Jacobian
from uqkernels.engines.jacobians.subspace import Subspace
from uqkernels.ops.matmul import matmul
from uqkernels.ops.variances import RankOne, Variance, expanded
from uqkernels.prediction.covariances import Covariance, Factors, Independent


class Block(NamedTuple):
    """A parameter that is U·Z·Vᵀ, for independent Z with the variances `var`. A basis of None is I."""

    var: Variance
    left: Tensor | None = None
    right: Tensor | None = None

    def from_bases(self, z: Tensor) -> Tensor:
        """UZVᵀ."""
        x = z if self.right is None else z @ self.right.T
        return x if self.left is None else (x.mT @ self.left.T).mT

    def of_product(self, features: Tensor) -> Covariance:
        """The covariance of the parameter's product with each row of `features`."""
        var = self.var
        if isinstance(var, RankOne):
            return Independent(torch.outer(features.to(var.rows).square() @ var.columns, var.rows))
        table = in_basis(features.to(var), self.right).square() @ var.reshape(len(var), -1).T
        return Independent(table) if self.left is None else Factors(table, self.left)


class ClosedForm(ABC):
    """The covariance of a head's outputs, from its features. Each step is differentiable in those."""

    def __init__(self, form: Any, head: Head) -> None:
        self.form = form
        self.head = head

    @abstractmethod
    def among(self, chosen: Tensor) -> Tensor:
        """[B, K, K], of the outputs at the `chosen` positions, [B, K]."""

    def joint(self) -> Tensor:
        """`among` all outputs."""
        examples, rows = self.head.features.shape[:2]
        positions = torch.arange(rows * self.head.shape[0], device=self.head.features.device)
        return self.among(positions.expand(examples, -1))

    @abstractmethod
    def variances(self) -> Tensor:
        """Those of all outputs, for a head with one row per example."""

    @abstractmethod
    def by_prior(self, rows: Tensor, chosen: Tensor, priors: Sequence[float]) -> list[Covariance]:
        """`among` for some `rows` of such a head, under each of several prior precisions."""

    def factors(self) -> Covariance | None:
        """The covariance of each example's outputs, if it has a smaller form than a whole matrix."""
        return None


@dataclass(frozen=True, eq=False)
class Form(ABC):
    """A Gaussian with mean zero over a subspace. Its other fields are what a file holds.

    A new form needs `draw` and `covariance`. The other methods are shortcuts, or have defaults that serve.

    Attributes:
        has_covariance: False for a form that has only draws.
        closed_form_type: what gives its covariance through a head without backward passes, if anything.
        holds_examples: whether training examples can be read from its fields.
    """

    name: ClassVar[str]
    has_covariance: ClassVar[bool] = True
    closed_form_type: ClassVar[type[ClosedForm] | None] = None
    holds_examples: ClassVar[bool] = False
    subspace: Subspace

    @abstractmethod
    def draw(self, seed: int, first: int, count: int) -> Tensor:
        """[count, P]. A seed and a draw's number fix that draw."""

    @abstractmethod
    def covariance(self, jacobian: Jacobian, cotangents: Tensor) -> Tensor:
        """[B, K, K]: the covariance of the products of each example's output with K cotangents."""

    def times(self, vectors: Tensor) -> Tensor:
        """The covariance times each vector, [S, P]. This default serves independent blocks."""
        blocks = self.independent_blocks()
        if blocks is None:
            raise TypeError(f"a {self.name} form cannot multiply vectors by its covariance")
        out = torch.empty_like(vectors)
        given, results = self.subspace.split(vectors), self.subspace.split(out)
        for name, block in blocks.items():
            var = expanded(block.var).reshape(given[name].shape[1:])
            results[name].copy_(block.from_bases(rotated(given[name].to(var), block.left, block.right) * var))
        return out

    def closed_form(self, jacobian: Jacobian) -> ClosedForm | None:
        if self.closed_form_type is None or not isinstance(jacobian, Head):
            return None
        return self.closed_form_type(self, jacobian)

    @property
    def has_approximation(self) -> bool:
        """Whether `approximation` is another form, under this prior or under one that `with_prior` takes."""
        return False

    def approximation(self) -> "Form":
        """A cheaper form that its fit has found to predict nearly the same, or else this one."""
        return self

    def with_prior(self, precision: float) -> "Form | None":
        """The posterior of the same curvature under another prior, if the form knows its curvature."""
        return None

    def covariances(self, jacobian: Jacobian, cotangents: Tensor, priors: Sequence[float]) -> Tensor | None:
        """`covariance` under each of several prior precisions, if that costs little more than under one."""
        return None

    def independent(self) -> Mapping[str, Variance] | None:
        """The variance of each parameter by name, if all elements are independent."""
        return None

    def independent_blocks(self) -> Mapping[str, Block] | None:
        """Each parameter by name, if the parameters are independent of one another."""
        return None

    def unseen_inputs(self, precision: float) -> int:
        """The most input directions of one layer, or rows of one table, that have the prior's variance."""
        most = 0
        for block in (self.independent_blocks() or {}).values():
            if isinstance(block.var, Tensor) and block.var.dim() == 2:
                is_unseen = block.var * precision > 1 - 1e-5
                most = max(most, int(is_unseen.all(0).sum()), int(is_unseen.all(1).sum()))
        return most

    def state(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in fields(self)[1:]}

    def tensors(self) -> list[Tensor]:
        return find(Tensor, self.state())

    def mapped(self, func: Callable[[Tensor], Tensor]) -> "Form":
        """A copy with `func` applied to each of its `tensors`."""
        return type(self)(self.subspace, **replace(Tensor, func, self.state()))

    def to(self, parameters: Mapping[str, Tensor]) -> "Form":
        """This form on the device of its parameters."""
        device = next(iter(parameters.values())).device
        if self.tensors()[0].device == device:
            return self

        def moved(x: Tensor) -> Tensor:
            if x.is_floating_point() and not has_float64(device):
                x = x.float()
            return x.to(device)

        return self.mapped(moved)

    def __getstate__(self) -> dict[str, Any]:
        """A copy leaves out what a form has cached."""
        return {"subspace": self.subspace, **self.state()}


def in_basis(rows: Tensor, basis: Tensor | None) -> Tensor:
    return rows if basis is None else matmul(rows, basis)


def rotated(x: Tensor, left: Tensor | None, right: Tensor | None) -> Tensor:
    """UᵀXV."""
    return in_basis(in_basis(x, right).mT, left).mT


def under_prior(var: Tensor, precision: Any, other: float) -> Tensor:
    """1/(h + other), from the variances 1/(h + precision) along the curvature's eigenvectors."""
    return var / ((1 - precision * var).clamp_min(0) + other * var)

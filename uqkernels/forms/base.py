"""What an estimator may ask of a posterior."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any, ClassVar

from torch import Tensor

from uqkernels._core.locks import cached_property
from uqkernels._core.precision import has_float64, without_autocast
from uqkernels._core.trees import find, replace
from uqkernels.covariances import Covariance
from uqkernels.engines.tangents.dual import SAMPLES_PER_PASS, LazyDual
from uqkernels.forms.signs import Block, Signs
from uqkernels.jacobians.jacobian import Head, Jacobian
from uqkernels.jacobians.subspace import Subspace
from uqkernels.ops.variances import Variance
from uqkernels.structure.paths import LastProduct
from uqkernels.tracing.call import Call

# Draws are made about this many elements at a time, and so many are kept for the next call.
_DRAWN = 1 << 26


@dataclass(frozen=True, eq=False)
class Form(ABC):
    """A Gaussian with mean zero over a subspace. Its other fields are what a file holds.

    A new form needs `draw` and `covariance`. The other methods are shortcuts, or have defaults that serve.

    Attributes:
        has_closed_form: whether it has `of_head`, `head_variances` and `by_prior`, in differentiable steps.
        holds_examples: whether training examples can be read from its fields.
    """

    name: ClassVar[str]
    has_covariance: ClassVar[bool] = True
    has_closed_form: ClassVar[bool] = False
    holds_examples: ClassVar[bool] = False
    subspace: Subspace

    @abstractmethod
    def draw(self, seed: int, first: int, count: int) -> Tensor:
        """[count, P]. A seed and a draw's number fix that draw."""

    @abstractmethod
    def covariance(self, jacobian: Jacobian, cotangents: Tensor) -> Tensor:
        """[B, K, K]: that of each example's products of its output with K cotangents."""

    def with_prior(self, precision: float) -> "Form | None":
        """The posterior of the same curvature under another prior, if the form knows its curvature."""
        return None

    def covariances(self, jacobian: Jacobian, cotangents: Tensor, priors: Sequence[float]) -> Tensor | None:
        """`covariance` under each of several prior precisions, if that costs little more than under one."""
        return None

    def of_head(self, head: Head, chosen: Tensor) -> Tensor:
        """[B, K, K]: the covariance of a head's outputs at the `chosen` positions, [B, K]."""
        raise NotImplementedError

    def head_variances(self, head: Head) -> Tensor:
        """Those of all its outputs."""
        raise NotImplementedError

    def by_prior(self, head: Head, chosen: Tensor, priors: Sequence[float]) -> list[Covariance]:
        """`of_head` under each of several prior precisions, for a head with one row per example."""
        raise NotImplementedError

    def factors(self, head: Head) -> Covariance | None:
        """The covariance of all outputs of such a head, if it has a smaller form than whole blocks."""
        return None

    def of_product(self, product: LastProduct) -> list[Covariance]:
        """The terms that a last layer's own weight and bias add, if the other parameters are independent."""
        return []

    def independent(self) -> Mapping[str, Variance] | None:
        """The variance of each parameter by name, if all elements are independent."""
        return None

    def unseen_inputs(self, precision: float) -> int:
        """The most input directions of one layer, or rows of one table, that have the prior's variance."""
        most = 0
        for block in (self.independent_blocks() or {}).values():
            if isinstance(block.var, Tensor) and block.var.dim() == 2:
                is_unseen = block.var * precision > 1 - 1e-5
                most = max(most, int(is_unseen.all(0).sum()), int(is_unseen.all(1).sum()))
        return most

    def unlimited(self) -> "Form":
        """A form with this covariance that can make any number of draws, from any seed."""
        return self

    def independent_blocks(self) -> Mapping[str, Block] | None:
        """Each parameter by name, if they are independent of one another, and each is in some bases."""
        return None

    @cached_property
    def signs(self) -> Signs | None:
        """Cheaper perturbations with this covariance, if it has large weights in independent blocks."""
        blocks = None if self.subspace.is_head else self.independent_blocks()
        signs = Signs(blocks or {}, self.subspace.shapes)
        return signs if signs.names else None

    @property
    def draws_per_pass(self) -> int:
        return max(min(_DRAWN // self.subspace.size, SAMPLES_PER_PASS), 1)

    def perturbations(self, call: Call, seed: int, first: int, count: int) -> dict[str, LazyDual]:
        """Each of the call's uncertain parameters by name, with those draws as its tangents."""
        if seed not in self._kept_draws:
            self._kept_draws.clear()
        kept = self._kept_draws.setdefault(seed, {})
        if (draws := kept.get((first, count))) is None:
            with without_autocast(self.tensors()[0].device):
                draws = self.draw(seed, first, count).to(next(iter(call.parameters.values())).device)
            if (sum(map(len, list(kept.values()))) + count) * self.subspace.size <= _DRAWN:
                kept[first, count] = draws
        by_name = self.subspace.by_parameter(draws)
        return {name: LazyDual.of(x, by_name[name]) for name, x in call.parameters.items()}

    def state(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in fields(self)[1:]}

    def tensors(self) -> list[Tensor]:
        return find(Tensor, self.state())

    def mapped(self, func: Callable[[Tensor], Tensor]) -> "Form":
        return type(self)(self.subspace, **replace(Tensor, func, self.state()))

    def beside(self, parameters: Mapping[str, Tensor]) -> "Form":
        """This form on the device of its parameters."""
        device = next(iter(parameters.values())).device
        if self.tensors()[0].device == device:
            return self
        return self.mapped(
            lambda x: (x.float() if x.is_floating_point() and not has_float64(device) else x).to(device)
        )

    @cached_property
    def _kept_draws(self) -> dict[int, dict[tuple[int, int], Tensor]]:
        return {}

    def __getstate__(self) -> dict[str, Any]:
        return {"subspace": self.subspace, **self.state()}


def under_prior(var: Tensor, precision: Any, other: float) -> Tensor:
    """1/(h + other), from the variances 1/(h + precision) along the curvature's eigenvectors."""
    return var / ((1 - precision * var).clamp_min(0) + other * var)

"""A posterior whose parameters have different priors.

In units of its prior's standard deviation, every weight has the prior N(0, 1). A fit works in those units, so
its solver and its form know of one prior precision only.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from uqkernels._core.locks import cached_property
from uqkernels.engines.jacobians.jacobian import Jacobian
from uqkernels.engines.jacobians.subspace import Subspace
from uqkernels.ops.variances import expanded
from uqkernels.posteriors.forms.base import Block, ClosedForm, Form
from uqkernels.posteriors.forms.diagonal import Diagonal
from uqkernels.posteriors.forms.drawn import Drawn


@dataclass(frozen=True, eq=False)
class Rescaled(Form):
    """The Gaussian `inner`, with each parameter times its entry in `scales`.

    Its `precision` is a factor on the prior precisions of all parameters.
    """

    name = "rescaled"
    inner: Form
    scales: Mapping[str, float]

    @property
    def precision(self) -> float | None:
        return getattr(self.inner, "precision", None)

    @property
    def closed_form_type(self) -> type[ClosedForm] | None:  # type: ignore[override]
        return self.inner.closed_form_type

    @property
    def holds_examples(self) -> bool:  # type: ignore[override]
        return self.inner.holds_examples

    def draw(self, seed: int, first: int, count: int) -> Tensor:
        return _scaled(self.inner.draw(seed, first, count), self.subspace, self.scales)

    def times(self, vectors: Tensor) -> Tensor:
        products = self.inner.times(_scaled(vectors, self.subspace, self.scales))
        return _scaled(products, self.subspace, self.scales)

    def covariance(self, jacobian: Jacobian, cotangents: Tensor) -> Tensor:
        return self.inner.covariance(jacobian.scaled(self.scales), cotangents)

    def covariances(self, jacobian: Jacobian, cotangents: Tensor, priors: Sequence[float]) -> Tensor | None:
        return self.inner.covariances(jacobian.scaled(self.scales), cotangents, priors)

    def closed_form(self, jacobian: Jacobian) -> ClosedForm | None:
        return self.inner.closed_form(jacobian.scaled(self.scales)) if self.subspace.is_head else None

    @property
    def has_approximation(self) -> bool:
        return self.inner.has_approximation

    def approximation(self) -> Form:
        inner = self.inner.approximation()
        return self if inner is self.inner else replace(self, inner=inner)

    def with_prior(self, precision: float) -> Form | None:
        inner = self.inner.with_prior(precision)
        return inner and replace(self, inner=inner)

    def independent_blocks(self) -> Mapping[str, Block] | None:
        return self._blocks

    def tensors(self) -> list[Tensor]:
        return self.inner.tensors()

    def mapped(self, func: Callable[[Tensor], Tensor]) -> Form:
        return replace(self, inner=self.inner.mapped(func))

    def to(self, parameters: Mapping[str, Tensor]) -> Form:
        inner = self.inner.to(parameters)
        return self if inner is self.inner else replace(self, inner=inner)

    @cached_property
    def _blocks(self) -> Mapping[str, Block] | None:
        blocks = self.inner.independent_blocks()
        # A head's weight and bias share a block, which then has no single scale.
        if blocks is None or (self.subspace.is_head and len(set(self.scales.values())) > 1):
            return None
        return {name: x._replace(var=expanded(x.var) * self.scales[name] ** 2) for name, x in blocks.items()}


def rescaled(form: Form, scales: Mapping[str, float] | None) -> Form:
    """`form`, with each parameter times its scale. Variances and draws take the scales into themselves."""
    if not scales:
        return form
    if isinstance(form, Diagonal):
        return Diagonal.of({name: expanded(x) * scales[name] ** 2 for name, x in form.variances.items()})
    if isinstance(form, Drawn):
        return Drawn(form.subspace, _scaled(form.draws, form.subspace, scales))
    return Rescaled(form.subspace, form, dict(scales))


def in_prior_units(form: Form, scales: Mapping[str, float] | None) -> Any:
    """The inverse of `rescaled`."""
    if isinstance(form, Rescaled):
        return form.inner
    return rescaled(form, scales and {name: 1 / x for name, x in scales.items()})


def _scaled(vectors: Tensor, subspace: Subspace, scales: Mapping[str, float]) -> Tensor:
    vectors = vectors.clone()
    for name, x in subspace.by_parameter(vectors).items():
        x.mul_(scales[name])
    return vectors

"""Values whose variance need not pass through memory, between layers that run in one product.

Such a layer gives a `Factored`. An activation or a norm of that gives a `Waiting`, which runs once its
reader is known. To any other rule, both are a `Gaussian` like every other.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from uqkernels._core.locks import cached_property
from uqkernels._core.precision import variance_dtype
from uqkernels.engines.moments.gaussian import Gaussian
from uqkernels.engines.moments.lineage import Lineage, fresh
from uqkernels.ops.fused import Outputs
from uqkernels.ops.pooled import Outer, pooled_sums
from uqkernels.tracing.traced import Deferred, Traced


class Factored(Gaussian):
    """Its variance is an outer product, and is formed only if a rule reads `var`."""

    def __init__(self, mean: Tensor, outer: Outer, lineage: Lineage | None = None) -> None:
        self.mean, self.outer = mean, outer
        self.lineage = fresh(mean) if lineage is None else lineage

    @cached_property
    def var(self) -> Tensor:  # type: ignore[override]
        return self.outer.formed()

    def can_take(self, other: Gaussian) -> bool:
        """Whether `outer` has room for that value's variance, as a term of a sum."""
        x, y = ((z.shape, variance_dtype(z)) for z in (self.mean, other.mean))
        return self.outer.var is None and x == y


class Waiting(Gaussian):
    """The result of `step`, a pooled op that takes the `shares` of the layer that reads it, or None."""

    def __init__(self, input: Factored, step: Callable[[Tensor | None], Outputs]) -> None:
        self._like, self._step, self.lineage = input.mean, step, input.lineage

    @property
    def like(self) -> Tensor:
        return self._like

    @cached_property
    def mean(self) -> Tensor:  # type: ignore[override]
        return self._run(None)[0]

    @cached_property
    def var(self) -> Tensor:  # type: ignore[override]
        """An activation that gave its sums to a layer runs again for a second reader."""
        return self._run(None)[1]

    def pooled(self, shares: Tensor) -> Tensor:
        return pooled_sums(self.mean, self.var, shares) if "mean" in vars(self) else self._run(shares)[2]

    def _run(self, shares: Tensor | None) -> Outputs:
        mean, var, _ = outputs = self._step(shares)
        vars(self).setdefault("mean", mean)
        if var.shape[-1]:
            self.var = var
        return outputs


def waiting(input: Factored, step: Callable[..., Outputs], *options: Any) -> Deferred:
    """`step` of the input, as the trace holds it. A linear layer takes its `form`, and others compute it."""
    mean, outer = input.mean, input.outer
    value = Waiting(input, lambda shares: step(mean, outer, shares, *options))
    return Deferred(mean, lambda x: Traced(x.owner, value), (input,), {}, value)

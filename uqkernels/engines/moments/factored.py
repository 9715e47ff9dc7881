"""Values whose variance need not pass through memory, between layers that run in one product.

Such a layer gives a `Factored`. An activation or a norm of a `Factored` gives a `Waiting`, which is computed
only when the next step reads it. Every other rule sees both as an ordinary `Gaussian`.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from uqkernels._core.locks import cached_property
from uqkernels._core.precision import variance_dtype
from uqkernels._core.sizes import same_shape
from uqkernels.engines.moments.gaussian import Gaussian
from uqkernels.engines.moments.lineage import Lineage, fresh
from uqkernels.ops.fused import Outputs
from uqkernels.ops.moments.pooled import OuterVariance, pooled_sums
from uqkernels.tracing.traced import Deferred, Traced


class Factored(Gaussian):
    """Its variance is an outer product, and is formed only if a rule reads `var`."""

    def __init__(self, mean: Tensor, outer: OuterVariance, lineage: Lineage | None = None) -> None:
        self.mean = mean
        self.outer = outer
        self.lineage = fresh(mean) if lineage is None else lineage

    @cached_property
    def var(self) -> Tensor:  # type: ignore[override]
        return self.outer.formed()

    def can_take(self, other: Gaussian) -> bool:
        """Whether the variance of `other` can be added to `outer`, which has room for one such term."""
        is_alike = variance_dtype(self.mean) == variance_dtype(other.mean)
        return self.outer.var is None and is_alike and same_shape(self.mean.shape, other.mean.shape)


class Waiting(Gaussian):
    """The result of `step`, a pooled op that takes the `shares` of the layer that reads it, or None."""

    def __init__(self, input: Factored, step: Callable[[Tensor | None], Outputs]) -> None:
        self._like = input.mean
        self._step = step
        self.lineage = input.lineage

    @property
    def like(self) -> Tensor:
        return self._like

    @cached_property
    def mean(self) -> Tensor:  # type: ignore[override]
        return self._run(None)[0]

    @cached_property
    def var(self) -> Tensor:  # type: ignore[override]
        """An activation that gave only sums to a layer has kept no variance, and runs again here."""
        return self._run(None)[1]

    def pooled(self, shares: Tensor) -> Tensor:
        """The sums that a layer with these `shares` needs."""
        has_run = "mean" in vars(self)
        return pooled_sums(self.mean, self.var, shares) if has_run else self._run(shares)[2]

    def _run(self, shares: Tensor | None) -> Outputs:
        mean, var, _ = outputs = self._step(shares)
        vars(self).setdefault("mean", mean)
        if var.shape[-1]:
            self.var = var
        return outputs


def waiting(input: Factored, step: Callable[..., Outputs], *options: Any) -> Deferred:
    """Puts off `step` of the input. A linear layer reads the result's `form`, and any other use runs it."""
    mean, outer = input.mean, input.outer
    value = Waiting(input, lambda shares: step(mean, outer, shares, *options))
    return Deferred(mean, lambda x: Traced(x.owner, value), (input,), {}, value)

"""The value that the moments engine carries."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from uqkernels._core.precision import variance_dtype
from uqkernels._core.sizes import same_shape
from uqkernels.engines.moments.lineage import Lineage, fresh
from uqkernels.tracing.trace import Value


class Gaussian(Value):
    """A mean, and a variance of the same shape that is never narrower than float32."""

    _squared_mean: Tensor | None = None

    def __init__(self, mean: Tensor, var: Tensor, lineage: Lineage | None = None) -> None:
        self.mean = mean
        var = var.to(mean.device, variance_dtype(mean))
        self.var = var if same_shape(var.shape, mean.shape) else var.expand_as(mean)
        self.lineage = fresh(mean) if lineage is None else lineage

    @property
    def like(self) -> Tensor:
        """A tensor of its shape, which is known even before its mean is."""
        return self.mean

    def with_mean(self, mean: Tensor) -> "Gaussian":
        """This value with its mean in another dtype or on another device."""
        return Gaussian(mean, self.var, self.lineage)

    def squared_mean(self) -> Tensor:
        """μ², computed once for all the layers that read this value."""
        if self._squared_mean is None:
            self._squared_mean = self.mean.to(self.var.dtype).square()
        return self._squared_mean


# What a rule gets where its torch function takes a tensor: a bare tensor is certain.
Operand = Gaussian | Tensor

# The rules that `register_rule` has added. They come before the built-in ones.
REGISTERED: dict[Callable, Callable] = {}


def var_of(x: Any) -> Tensor | None:
    return x.var if isinstance(x, Gaussian) else None


def lineage_of(x: Any) -> Lineage:
    return x.lineage if isinstance(x, Gaussian) else ()


def squared_mean_of(x: Any) -> Any:
    if isinstance(x, Gaussian):
        return x.squared_mean()
    if not isinstance(x, Tensor):
        return x * x
    return (x.to(variance_dtype(x)) if x.is_floating_point() else x.float()).square()

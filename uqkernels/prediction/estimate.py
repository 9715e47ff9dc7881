"""The distribution of a model's output, as an estimator gives it."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from uqkernels._core.no_gradient import refusing_gradient
from uqkernels._core.precision import widened
from uqkernels.prediction.covariances import Blocks, Covariance, Independent

# An example's covariance grows as the square of its outputs, so beyond this number it is not formed.
MAX_JOINT_OUTPUTS = 128


class Estimate(NamedTuple):
    """Fields of a `Prediction`, which describes them. Here the classes are in the last dimension."""

    mean: Tensor
    var: Tensor
    cov: Tensor | None = None
    indices: Tensor | None = None
    samples: Tensor | None = None
    factors: Any = None
    distance: Tensor | None = None

    def tensors(self) -> list[Tensor]:
        """The fields that are tensors, and the table of the `factors`."""
        return [x for x in (*self, getattr(self.factors, "table", None)) if isinstance(x, Tensor)]

    def within_rows(self) -> Covariance:
        """The covariance along the last dimension, or among its `indices`. The `factors` are not read."""
        var = self.var if self.indices is None else self.var.gather(-1, self.indices)
        size = var.shape[-1] if var.dim() > 1 else 1
        return Independent(var.reshape(-1, size)) if self.cov is None else Blocks.within(self.cov, size)

    def scaled(self, scale: Tensor | float) -> "Estimate":
        """With its variance times `scale`. For a mean [R, C], that may be [R, 1], with one for each row."""
        if not isinstance(scale, Tensor) and scale == 1:
            return self
        if self.samples is None:
            return self._times(scale)
        samples = deviations(widened(self.samples), self.mean).mul(scale**0.5).add_(self.mean)
        return self._times(scale)._replace(samples=samples)

    def tempered(self, temperature: Tensor | float | None) -> "Estimate":
        """The estimate of the output divided by `temperature`, which may be [R, 1] too."""
        if temperature is None or (not isinstance(temperature, Tensor) and temperature == 1):
            return self

        def divided(x: Tensor) -> Tensor:
            if not isinstance(temperature, Tensor):
                return widened(x) / temperature
            # A logit of −inf would make the temperature's gradient NaN.
            return (widened(x).where(x.isfinite(), 0) / temperature).where(x.isfinite(), x)

        samples = None if self.samples is None else divided(self.samples)
        return self._times(temperature**-2)._replace(mean=divided(self.mean), samples=samples)

    def with_classes_at(self, dim: int | None, source: int = -1) -> "Estimate":
        """With dimension `source` moved to `dim`. The `factors` keep a row for each decision."""
        mean, var, cov, indices, samples, factors, distance = self
        if dim is None or dim % mean.dim() == source % mean.dim():
            return self
        dim, source = dim % mean.dim(), source % mean.dim()
        if cov is not None:
            shape = (mean if indices is None else indices).shape[1:]
            places = torch.arange(cov.shape[1], device=cov.device).view(shape)
            order = places.movedim(source - 1, dim - 1).flatten()
            cov = cov[:, order][:, :, order]
        indices = None if indices is None else indices.movedim(source, dim)
        samples = None if samples is None else samples.movedim(source + 1, dim + 1)
        distance = None if distance is None else distance.movedim(source, dim)
        mean, var = mean.movedim(source, dim), var.movedim(source, dim)
        return Estimate(mean, var, cov, indices, samples, factors, distance)

    def refusing_gradients(self, inputs: list[Tensor], method: str) -> "Estimate":
        """Linked to the `inputs`, so that a backward pass raises and does not take this for a constant."""
        message = (
            f'this prediction by method="{method}" has no gradient in its input. "adjoint", "margin" and '
            '"moments" have one. To treat it as a constant, detach the input.'
        )
        return Estimate._make(
            refusing_gradient(x, inputs, message) if isinstance(x, Tensor) and x.is_floating_point() else x
            for x in self
        )

    def _times(self, factor: Tensor | float) -> "Estimate":
        factors = self.factors.times(factor) if isinstance(self.factors, Covariance) else self.factors
        if isinstance(factors, Independent):  # These are the variances, which may be too large to hold twice.
            var = factors.table.to(self.var).reshape(self.var.shape)
        else:
            var = self.var * factor
        cov = None if self.cov is None else Blocks(self.cov).times(factor).table
        return self._replace(var=var, cov=cov, factors=factors)


def examples_and_outputs(output: Tensor) -> tuple[int, int]:
    """The size of the first dimension, and of all the others together."""
    return output.shape[0] if output.dim() else 1, math.prod(output.shape[1:])


def deviations(samples: Tensor, mean: Tensor) -> Tensor:
    """`samples - mean`, and zero for a logit that is masked with −inf in both."""
    return (samples - mean).masked_fill_(samples == mean, 0)

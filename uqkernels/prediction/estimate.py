"""The distribution of a model's output, as an estimator gives it."""

import math
from typing import NamedTuple

from torch import Tensor

from uqkernels._core.precision import widened

# A covariance grows as the square of the outputs per example, so beyond this number it is not formed.
MAX_JOINT_OUTPUTS = 128


class Estimate(NamedTuple):
    """Fields of a `Prediction`, which describes them."""

    mean: Tensor
    var: Tensor
    cov: Tensor | None = None
    indices: Tensor | None = None
    samples: Tensor | None = None

    def adjusted(self, scale: Tensor | float = 1.0, temperature: Tensor | float = 1.0) -> "Estimate":
        """With the variance times `scale`, and then the whole output divided by `temperature`."""
        mean, var, cov, indices, samples = self
        if isinstance(scale, Tensor) or scale != 1:
            var, cov = var * scale, None if cov is None else cov * scale
            if samples is not None:
                samples = mean + deviations(widened(samples), mean) * scale**0.5
        if isinstance(temperature, Tensor) or temperature != 1:
            # A logit of −inf would make the temperature's gradient NaN, and half precision would round it.
            is_finite = mean.isfinite()
            mean = (widened(mean).where(is_finite, 0) / temperature).to(mean.dtype).where(is_finite, mean)
        return Estimate(mean, var, cov, indices, samples)


def examples_and_outputs(output: Tensor) -> tuple[int, int]:
    """The size of the first dimension, and of all the others together."""
    return math.prod(output.shape[:1]), math.prod(output.shape[1:])


def deviations(samples: Tensor, mean: Tensor) -> Tensor:
    """`samples - mean`, and zero for a logit that is masked with −inf in both."""
    return (samples - mean).masked_fill_(samples == mean, 0)

"""The variance and the covariance of an output, accumulated without keeping its samples."""

import math
from collections.abc import Iterable

import torch
from torch import Tensor

from uqkernels._core.precision import variance_dtype, without_autocast
from uqkernels.prediction.estimate import MAX_JOINT_OUTPUTS, Estimate, deviations, examples_and_outputs


class SecondMoments:
    """Sums of squares and of products of deviations from the mean."""

    def __init__(self, like: Tensor) -> None:
        self._shape = examples, outputs = examples_and_outputs(like)
        self._squares = like.new_zeros(like.shape, dtype=variance_dtype(like))
        is_small = outputs <= MAX_JOINT_OUTPUTS
        self._products = self._squares.new_zeros(examples, outputs, outputs) if is_small else None

    def add(self, deviations: Tensor) -> None:
        """`deviations` is [S, *shape]."""
        deviations = deviations.to(self._squares.dtype)
        with without_autocast(deviations.device):
            self._squares += deviations.square().sum(0)
            if self._products is not None:
                rows = deviations.reshape(len(deviations), *self._shape).transpose(0, 1)
                self._products += torch.bmm(rows.mT, rows)

    def estimate(self, mean: Tensor, divisor: int) -> Estimate:
        cov = None if self._products is None else self._products / divisor
        return Estimate(mean, self._squares / divisor, cov)


def sample_moments(outputs: Iterable[Tensor], keep_samples: bool) -> Estimate:
    """The mean and the unbiased covariance of two or more outputs."""
    samples = []
    for n, y in enumerate(outputs):
        if keep_samples:
            samples.append(y)
        if n == 0:
            mean, spread = y.to(variance_dtype(y), copy=True), SecondMoments(y)
            continue
        # Welford's update, in which nothing large cancels.
        deviation = deviations(y, mean)
        mean.add_(deviation, alpha=1 / (n + 1))
        spread.add(deviation.unsqueeze(0) * math.sqrt(n / (n + 1)))
    return spread.estimate(mean.to(y.dtype), n)._replace(samples=torch.stack(samples) if samples else None)

"""The moments of an output from its draws, with as much of the draws as a likelihood needs."""

import math
from collections.abc import Callable, Iterable

import torch
from torch import Tensor

from uqkernels._core.memory import require
from uqkernels._core.precision import widened, without_autocast
from uqkernels._core.sizes import surely
from uqkernels.estimators.base import Request, Sink
from uqkernels.prediction.covariances import Blocks, Independent
from uqkernels.prediction.estimate import Estimate, deviations, examples_and_outputs

# The most elements of draws that a prediction holds. Beyond that, a softmax gets only their summary.
_MOST_HELD = 1 << 26
# From this many classes on, the tangents have the lower limit: their summary costs no second pass.
_VOCABULARY, _MOST_HELD_OF_VOCABULARY = 4096, 1 << 22
# Up to this many classes, a covariance for each decision is no larger than its draws.
_LARGEST_BLOCK = 32


def gaussian_moments(pieces: Iterable[tuple[Tensor, Tensor]], count: int, request: Request) -> Estimate:
    """From the known mean, with some of the `count` Gaussian deviations from it at a time."""
    first = 0
    for mean, piece in pieces:
        if first == 0:
            sums, sink, samples = _collectors(mean, count, request)
        sums.add(piece)
        if sink:
            sink.add(piece)
        if samples is not None:
            samples[first : first + len(piece)].copy_(piece).add_(mean)
        first += len(piece)
        del piece  # Frees it before the next one is made.
    estimate = sums.estimate(mean, count)._replace(samples=samples)
    if samples is not None and _decision_size(mean, request) == 1:
        # With `factors`, the statistics use the exact Gaussian and not the few draws.
        return estimate._replace(factors=Independent(estimate.var.reshape(-1, 1)))
    return estimate._replace(factors=sink) if sink else estimate


def sample_moments(
    outputs: Callable[[], Iterable[Tensor]], count: int, request: Request, *, correction: int = 1
) -> Estimate:
    """The mean and the covariance of `count` outputs. `outputs` gives the same ones at each call.

    As in `torch.var`, a `correction` of 1 is unbiased for draws, and 0 gives the outputs' own mixture.
    """
    for n, y in enumerate(outputs()):
        if n == 0:
            first, mean = y, widened(y).clone()
            sums = _SecondMoments(y, request.is_joint(y))
            sink = _sink(y, count, request, _MOST_HELD)
            samples = _empty_samples(y, count) if request.applied and not sink else None
        else:
            # Welford's update, in which nothing large cancels.
            deviation = deviations(y, mean)
            mean.add_(deviation, alpha=1 / (n + 1))
            sums.add(deviation.mul_(math.sqrt(n / (n + 1))).unsqueeze(0))
        if samples is not None:
            samples[n] = y
        elif sink and not sink.needs_mean:
            sink.add(deviations(widened(y), first)[None])
    if sink and sink.needs_mean:  # The mean is only known now, so the model runs again.
        sink = _sink(mean, count, request, _MOST_HELD)
        assert sink is not None
        for y in outputs():
            sink.add(deviations(widened(y), mean)[None])
    return sums.estimate(mean.to(y.dtype), count - correction)._replace(samples=samples, factors=sink)


def _collectors(
    mean: Tensor, count: int, request: Request
) -> tuple["_SecondMoments", Sink | None, Tensor | None]:
    """What takes the Gaussian deviations: their moments, and if needed a summary or the draws themselves."""
    likelihood, size, is_joint = request.applied, _decision_size(mean, request), request.is_joint(mean)
    # This choice must not depend on the length of a sequence, or padding would change the result.
    has_covariance = size <= _LARGEST_BLOCK or (is_joint and mean.dim() == 2)
    if likelihood and has_covariance and size > 1 and not is_joint:
        sums = _SecondMoments(mean, False, likelihood.decisions)
    else:
        sums = _SecondMoments(mean, is_joint)

    most = _MOST_HELD if size < _VOCABULARY else min(_MOST_HELD, _MOST_HELD_OF_VOCABULARY)
    sink = None if has_covariance else _sink(mean, count, request, most)
    are_draws_needed = not has_covariance and not sink
    are_draws_offered = likelihood is not None and not is_joint and not surely(count * mean.numel() > most)
    return sums, sink, _empty_samples(mean, count) if are_draws_needed or are_draws_offered else None


def _decision_size(mean: Tensor, request: Request) -> int:
    """The number of outputs that make one decision."""
    likelihood = request.applied
    return 1 if likelihood is None or mean.dim() < 2 else likelihood.decisions(mean).shape[-1]


def _sink(mean: Tensor, count: int, request: Request, most: int) -> Sink | None:
    is_needed = request.applied is not None and surely(count * mean.numel() > most)
    return request.sink(mean) if request.sink and is_needed else None


def _empty_samples(mean: Tensor, count: int) -> Tensor:
    require(count * mean.numel() * 4, mean.device, f"{count} draws of an output {list(mean.shape)}")
    return widened(mean).new_empty(count, *mean.shape)


class _SecondMoments:
    """Sums of squared deviations, and of their products within each example or each decision.

    Args:
        is_joint: take the products within each example.
        decisions: `Likelihood.decisions`, to take them within each decision.
    """

    def __init__(
        self, like: Tensor, is_joint: bool, decisions: Callable[[Tensor], Tensor] | None = None
    ) -> None:
        self._squares = torch.zeros_like(widened(like))
        self._decisions = decisions
        self._products = None
        rows, size = decisions(like).flatten(0, -2).shape if decisions else examples_and_outputs(like)
        if is_joint or decisions:
            require(like.numel() * size * 8, like.device, f"the covariances of an output {list(like.shape)}")
            self._products = self._squares.new_zeros(rows, size, size)

    def add(self, deviations: Tensor) -> None:
        """`deviations` is [S, *shape]."""
        deviations = deviations.to(self._squares.dtype)
        with without_autocast(deviations.device):
            if len(deviations) == 1:
                self._squares.addcmul_(deviations[0], deviations[0])
            else:
                self._squares += deviations.square().sum(0)
            if self._products is not None:
                rows = self._decisions(deviations) if self._decisions else deviations
                rows = rows.reshape(len(deviations), *self._products.shape[:2]).transpose(0, 1)
                self._products.baddbmm_(rows.mT, rows)

    def estimate(self, mean: Tensor, divisor: int) -> Estimate:
        var = self._squares.div_(divisor)
        if self._products is None:
            return Estimate(mean, var)
        cov = self._products.div_(divisor)
        return Estimate(mean, var, factors=Blocks(cov)) if self._decisions else Estimate(mean, var, cov)

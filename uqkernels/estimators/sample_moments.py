"""The moments of an output from its draws, with as much of the draws as a likelihood needs."""

import math
from collections.abc import Callable, Iterable

import torch
from torch import Tensor

from uqkernels._core.memory import require
from uqkernels._core.precision import widened, without_autocast
from uqkernels._core.sizes import surely
from uqkernels.covariances import Blocks, Independent
from uqkernels.estimators.base import Request, Sink
from uqkernels.prediction.estimate import MAX_JOINT_OUTPUTS, Estimate, deviations, examples_and_outputs

# So many elements of draws are kept for the asking, and of the tangents of a vocabulary so many.
_KEPT, _VOCABULARY, _KEPT_OF_WORDS = 1 << 26, 4096, 1 << 22
# Up to this many classes, a block for each decision is no larger than its draws.
_LARGEST_BLOCK = 32


def gaussian_moments(pieces: Iterable[tuple[Tensor, Tensor]], count: int, request: Request) -> Estimate:
    """From the known mean, with some of the `count` Gaussian deviations from it at a time."""
    first = 0
    for mean, piece in pieces:
        if first == 0:
            likelihood = request.applied
            size = 1 if likelihood is None or mean.dim() < 2 else likelihood.decisions(mean[:0]).shape[-1]
            is_joint = surely(examples_and_outputs(mean)[1] <= MAX_JOINT_OUTPUTS)
            # The choice must not depend on the length of a sequence, or padding would change the result.
            is_gaussian = size <= _LARGEST_BLOCK or (is_joint and mean.dim() == 2)
            sums = _Sums(
                mean,
                likelihood.decisions if likelihood and is_gaussian and size > 1 and not is_joint else None,
            )
            most = _KEPT if size < _VOCABULARY else min(_KEPT, _KEPT_OF_WORDS)
            sink = None if is_gaussian else _sink(mean, count, request, most)
            is_wanted = likelihood is not None and not is_joint and not surely(count * mean.numel() > most)
            samples = _room(mean, count) if is_wanted or not (is_gaussian or sink) else None
        sums.add(piece)
        if sink:
            sink.add(piece)
        if samples is not None:
            samples[first : first + len(piece)].copy_(piece).add_(mean)
        first += len(piece)
        del piece  # Or it would stand beside the next one.
    estimate = sums.estimate(mean, count)._replace(samples=samples)
    if size == 1 and samples is not None:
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
            mean, sums, first, sink = widened(y).clone(), _Sums(y, None), y, _sink(y, count, request, _KEPT)
            samples = _room(y, count) if request.applied and not sink else None
        else:
            # Welford's update, in which nothing large cancels.
            deviation = deviations(y, mean)
            mean.add_(deviation, alpha=1 / (n + 1))
            sums.add(deviation.mul_(math.sqrt(n / (n + 1))).unsqueeze(0))
        if samples is not None:
            samples[n] = y
        elif sink and not sink.needs_mean:
            sink.add(deviations(widened(y), first)[None])
    if sink and sink.needs_mean and (sink := _sink(mean, count, request, _KEPT)):
        for y in outputs():
            sink.add(deviations(widened(y), mean)[None])
    return sums.estimate(mean.to(y.dtype), count - correction)._replace(samples=samples, factors=sink)


def _sink(mean: Tensor, count: int, request: Request, most: int) -> Sink | None:
    is_needed = request.applied is not None and surely(count * mean.numel() > most)
    return request.sink(mean) if request.sink and is_needed else None


def _room(mean: Tensor, count: int) -> Tensor:
    require(count * mean.numel() * 4, mean.device, f"{count} draws of an output {list(mean.shape)}")
    return widened(mean).new_empty(count, *mean.shape)


class _Sums:
    """Squares of deviations, and their products within each small example, or within each of `decisions`."""

    def __init__(self, like: Tensor, decisions: Callable[[Tensor], Tensor] | None) -> None:
        self._squares, self._decisions = torch.zeros_like(widened(like)), decisions
        self._shape = examples_and_outputs(like)
        if decisions:
            self._shape = (like.numel() // (size := decisions(like).shape[-1]), size)
        self._products = None
        size = self._shape[1]
        if surely(size <= MAX_JOINT_OUTPUTS):
            require(like.numel() * size * 8, like.device, f"the covariances of an output {list(like.shape)}")
            self._products = self._squares.new_zeros(*self._shape, size)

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
                rows = rows.reshape(len(deviations), *self._shape).transpose(0, 1)
                self._products.baddbmm_(rows.mT, rows)

    def estimate(self, mean: Tensor, divisor: int) -> Estimate:
        var, cov = (
            self._squares.div_(divisor),
            None if self._products is None else self._products.div_(divisor),
        )
        return (
            Estimate(mean, var, factors=Blocks(cov))
            if cov is not None and self._decisions
            else Estimate(mean, var, cov)
        )

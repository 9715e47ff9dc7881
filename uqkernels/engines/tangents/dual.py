"""The values that the tangents engine carries."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from uqkernels._core.sizes import same_shape
from uqkernels._core.torch_internals import concrete
from uqkernels.ops.noise import gaussian_noise, noise_of_rows
from uqkernels.ops.variances import Variance, expanded, rows_of
from uqkernels.tracing.trace import Value

# Each pass carries this many samples. It also repeats the ordinary pass, which then adds 3% to its products.
SAMPLES_PER_PASS = 16
# Weight perturbations are drawn this many elements at a time, or one sample at a time if that is more.
_PIECE = 1 << 22
# Chosen rows are drawn in plain PyTorch, at about this many times the fused kernel's work per element.
_ROW_COST = 64


class Dual(Value):
    """A tensor and its S tangents, [S, *shape].

    A linear layer may leave its bias tangent, [S, D], pending. An activation then adds it in its own kernel,
    which saves a pass over the tangents.
    """

    def __init__(self, mean: Tensor, tangent: Tensor, pending: Tensor | None = None) -> None:
        """With `pending`, nothing else may hold `tangent`: it will be written to."""
        self.mean = mean
        self.count = len(tangent)
        tangent = tangent.to(mean.device, mean.dtype)
        self._tangent = tangent if same_shape(tangent.shape[1:], mean.shape) else broadcast(tangent, mean)
        self._pending = None if pending is None else pending.to(mean.dtype)

    @property
    def tangent(self) -> Tensor:
        if self._pending is not None:
            pending = aligned(self._pending, self.mean)
            # A graph may hold the tangents without it, if an activation has read them.
            self._tangent = (
                self._tangent + pending if torch.is_grad_enabled() else self._tangent.add_(pending)
            )
            self._pending = None
        return self._tangent

    def parts(self) -> tuple[Tensor, Tensor | None]:
        """The tangents without the pending bias tangent, and that bias tangent."""
        return self._tangent, self._pending

    def detached(self) -> "Dual":
        """The same value and tangents, through which no gradient passes."""
        return Dual(self.mean.detach(), self.tangent.detach())

    def samples(self, first: int, count: int) -> "Dual":
        return Dual(self.mean, self.tangent[first : first + count])

    def pieces(self) -> Iterator[tuple[slice, Tensor]]:
        """The tangents, some samples at a time."""
        yield slice(None), self.tangent

    def rows(self, index: Tensor) -> Tensor:
        """The tangents of `mean[index]`, for a matrix."""
        out = self.mean.new_empty(self.count, *index.shape, self.mean.shape[1])
        for samples, table in self.pieces():
            out[samples] = table[:, index]
        return out


class LazyDual(Dual):
    """A value whose tangents are drawn again at each use, the same each time, and never kept."""

    def __init__(
        self,
        mean: Tensor,
        count: int,
        draw: Callable[[int, int], Tensor],
        draw_rows: Callable[[Tensor], Tensor] | None = None,
    ) -> None:
        """`draw(first, count)` gives those tangents, and `draw_rows(rows)` all of a matrix's `rows`."""
        self.mean = mean
        self.count = count
        self.draw = draw
        self._draw_rows = draw_rows

    @classmethod
    def of(cls, mean: Tensor, tangent: Tensor) -> "LazyDual":
        return cls(mean, len(tangent), lambda first, count: tangent[first : first + count].contiguous())

    @classmethod
    def gaussian(
        cls, mean: Tensor, var: Variance, seed: int, stream: int, offset: int, total: int
    ) -> "LazyDual":
        """Its tangents are `total` Gaussian draws of one stream, starting at the draw numbered `offset`."""
        return cls(
            mean,
            total,
            lambda first, count: gaussian_noise(expanded(var), seed, stream, offset + first, count),
            lambda rows: noise_of_rows(rows_of(var, rows), rows, seed, stream, offset, total),
        )

    @property
    def tangent(self) -> Tensor:
        return self.draw(0, self.count).to(self.mean.dtype)

    def parts(self) -> tuple[Tensor, Tensor | None]:
        return self.tangent, None

    def samples(self, first: int, count: int) -> Dual:
        return LazyDual(self.mean, count, lambda start, some: self.draw(first + start, some))

    def pieces(self) -> Iterator[tuple[slice, Tensor]]:
        step = max(_PIECE // max(concrete(self.mean.numel()), 1), 1)
        for first in range(0, self.count, step):
            count = min(step, self.count - first)
            yield slice(first, first + count), self.draw(first, count).to(self.mean.dtype)

    def rows(self, index: Tensor) -> Tensor:
        # Both routes give the same draws, so a graph keeps the one that suits its example.
        if self._draw_rows is None or concrete(index.numel()) * _ROW_COST > len(self.mean):
            return super().rows(index)
        rows = self._draw_rows(index.flatten()).to(self.mean.dtype)
        return rows.view(self.count, *index.shape, self.mean.shape[1])


def tangent_of(x: Any) -> Tensor | None:
    return x.tangent if isinstance(x, Dual) else None


def tangent_or_zeros(x: Dual | Tensor, count: int) -> Tensor:
    return x.tangent if isinstance(x, Dual) else x.new_zeros(()).expand(count, *x.shape)


def count_of(*operands: Any) -> int:
    return next(x.count for x in operands if isinstance(x, Dual))


def aligned(tangent: Tensor, like: Tensor) -> Tensor:
    """`tangent` with dimensions of size one after its first, so that it broadcasts with `like`."""
    missing = like.dim() + 1 - tangent.dim()
    return tangent[(slice(None), *[None] * missing)] if missing else tangent


def broadcast(tangent: Tensor, like: Tensor) -> Tensor:
    return aligned(tangent, like).expand(len(tangent), *like.shape)

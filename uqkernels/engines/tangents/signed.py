"""A weight whose tangents are sign noise. Products read the signs, and any other use forms the draws."""

from collections.abc import Callable

from torch import Tensor

from uqkernels._core.precision import without_autocast
from uqkernels.engines.tangents.dual import Dual, LazyDual
from uqkernels.ops.tangents.signs import SignNoise


class Signed(LazyDual):
    def __init__(self, mean: Tensor, count: int, noise: Callable[[], SignNoise]) -> None:
        """`noise` gives the same draws at each call, for the weight as a matrix, [out, all the rest]."""

        def draw(first: int, some: int) -> Tensor:
            with without_autocast(mean.device):
                return noise().samples(first, some).whole().view(some, *mean.shape)

        def draw_rows(index: Tensor) -> Tensor:
            with without_autocast(mean.device):
                return noise().rows(index)

        super().__init__(mean, count, draw, draw_rows)
        self.noise = noise

    def samples(self, first: int, count: int) -> Dual:
        return Signed(self.mean, count, lambda: self.noise().samples(first, count))

    def transposed(self, mean: Tensor) -> "Signed":
        return Signed(mean, self.count, lambda: self.noise().transpose())

    def rows(self, index: Tensor) -> Tensor:
        assert self._draw_rows
        rows = self._draw_rows(index.flatten().long().remainder(len(self.mean)))
        return rows.to(self.mean.dtype).view(self.count, *index.shape, self.mean.shape[1])

"""Perturbations with a form's second moments, in which no large weight is drawn."""

from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor

from uqkernels._core.precision import without_autocast
from uqkernels.engines.tangents.dual import SAMPLES_PER_PASS, LazyDual
from uqkernels.engines.tangents.signed import Signed
from uqkernels.ops.signs import FixedSigns, Flipped, LowRank, SignNoise
from uqkernels.ops.variances import RankOne, Variance
from uqkernels.tracing.call import Call

# A weight of up to this many elements is drawn as fast as signs would be applied. So many signs are kept.
_LARGEST_DRAWN, _KEPT = 1 << 16, 1 << 26


class Block(NamedTuple):
    """A parameter that is U·Z·Vᵀ, for independent Z with these variances. None is I."""

    var: Variance
    left: Tensor | None = None
    right: Tensor | None = None

    def gaussian(self, mean: Tensor, seed: int, stream: int, first: int, count: int) -> LazyDual:
        z = LazyDual.gaussian(mean, self.var, seed, stream, first, count)
        if self.left is None and self.right is None and self.var.shape == mean.shape:
            return z

        def draw(start: int, some: int) -> Tensor:
            with without_autocast(mean.device):
                x = z.draw(start, some) if self.left is None else self.left @ z.draw(start, some)
                return (x if self.right is None else x @ self.right.T).view(some, *mean.shape)

        return LazyDual(mean, count, draw)


class Signs:
    """Sign noise for the blocks that gain from it, which `names` lists, and Gaussian draws for the others."""

    draws_per_pass = SAMPLES_PER_PASS

    def __init__(self, blocks: Mapping[str, Block], shapes: Mapping[str, tuple[int, ...]]) -> None:
        # A convolution uses its weight at every pixel, so drawing it costs little, and only a low rank pays.
        self._blocks, self.names = (
            blocks,
            {
                name
                for name, x in blocks.items()
                if x.var.shape.numel() > _LARGEST_DRAWN
                and (len(shapes[name]) == 2 or isinstance(x.var, RankOne))
            },
        )
        self._fixed: dict[str, FixedSigns] = {}
        self._kept: dict[tuple, SignNoise] = {}
        self._size = 0

    def perturbations(self, call: Call, seed: int, first: int, count: int) -> dict[str, LazyDual]:
        """As a form's."""
        found: dict[str, LazyDual] = {}
        for name, x in call.parameters.items():
            key = seed, call.streams[id(x)], first, count
            if name in self.names:
                found[name] = Signed(x, count, partial(self._noise, name, *key))
            else:
                found[name] = self._blocks[name].gaussian(x, *key)
        return found

    def _noise(self, *key: Any) -> SignNoise:
        if (found := self._kept.get(key)) is None:
            found = self._drawn(*key)
            if (size := self._size + found.left.numel() + found.right.numel()) <= _KEPT:
                self._kept[key], self._size = found, size
        return found

    def _drawn(self, name: str, seed: int, stream: int, first: int, count: int) -> SignNoise:
        var, *bases = self._blocks[name]
        if isinstance(var, RankOne):
            return LowRank.drawn(var, seed, stream, first, count)
        fixed = self._fixed.setdefault(name, FixedSigns(var, stream))
        return Flipped.drawn(fixed, tuple(bases), seed, stream, first, count)

"""The draws of uncertain logits, over which the statistics of their probabilities are averages.

All rows share one set of standard normal draws, so a row's result does not depend on the other rows. The
draws are the innermost dimension in memory, because a loop over a few classes would not vectorize.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.quasirandom import SobolEngine

from uqkernels._core.precision import widened, without_autocast
from uqkernels._core.torch_internals import transform_active
from uqkernels.backends.interface.softmax import FEW_CLASSES, GaussianLogits
from uqkernels.backends.reference.softmax.draws import NODES, ClassDraws, gaussian_draws, two_classes
from uqkernels.ops.fused import is_observed
from uqkernels.prediction.covariances import Certain, Covariance, Independent
from uqkernels.prediction.pieces import in_pieces

_MOST_DRAWS, _FEWEST_DRAWS = 512, 64
# Up to so many classes, all draws cost so little that every row takes them.
_CHEAP_CLASSES = 4
# Draws of up to this many dimensions come from a Sobol sequence.
_MOST_SOBOL = 128


class DrawSource(NamedTuple):
    """`draw` makes the draws of any rows of the `tables`. They take `width` elements for each row."""

    draw: Callable[..., ClassDraws]
    width: int
    tables: tuple[Tensor, ...]

    def statistic(self, name: str, *extras: Tensor) -> Tensor:
        """A method of `ClassDraws` for every row, with the draws of a few rows at a time."""
        count = len(self.tables)

        def work(*piece: Tensor) -> Tensor:
            return getattr(self.draw(*piece[:count]), name)(*piece[count:])

        return in_pieces(work, self.width, *self.tables, *extras)


def from_samples(samples: Tensor, shape: Sequence[int]) -> DrawSource:
    """S draws of logits of the shape [rows, C]. A single logit is that of the second of two classes."""
    logits = widened(samples).reshape(samples.shape[0], *shape).transpose(0, 1)

    def draw(logits: Tensor) -> ClassDraws:
        if logits.shape[-1] == 1:
            return ClassDraws(two_classes(logits))
        has_few_classes = logits.shape[2] < logits.shape[1]
        return ClassDraws(logits.mT.log_softmax(1).mT if has_few_classes else logits.log_softmax(-1))

    return DrawSource(draw, math.prod(logits.shape[1:]), (logits,))


def from_gaussian(mean: Tensor, covariance: Covariance, indices: Tensor | None, seed: int) -> DrawSource:
    """Logits [rows, C]. `indices` [rows, K] names those that `covariance` is of. With None, it is of all."""
    classes = mean.shape[1]
    if isinstance(covariance, Certain):
        return from_samples(mean[None], mean.shape)
    if indices is None and classes <= FEW_CLASSES:
        normals = few_class_normals(mean, seed)

        def draw_few(mean: Tensor, cov: Tensor) -> ClassDraws:
            return gaussian_draws(GaussianLogits(mean, cov, *normals, 1.0))

        width = 2 * NODES if classes <= 2 else _MOST_DRAWS * classes
        return DrawSource(draw_few, width, (mean, few_class_table(covariance, mean)))

    count = draw_count(classes)
    with without_autocast(mean.device):
        is_live = (mean if indices is None else mean.gather(1, indices)) != -math.inf
        tables, noise_of = covariance.sampler(lambda size: normals_like(mean, count, size, seed), is_live)

    def draw(mean: Tensor, places: Tensor, *tables: Tensor) -> ClassDraws:
        with without_autocast(mean.device):
            noise = noise_of(*(x.to(mean.dtype) for x in tables))
        if indices is not None:
            zeros = noise.new_zeros(mean.shape[0], classes, count)
            noise = zeros.scatter(1, places[..., None].expand_as(noise), noise)
        return ClassDraws((mean[..., None] + noise).log_softmax(1).mT)

    # Without indices, the mean only fills their place among the tables.
    return DrawSource(draw, count * classes, (mean, mean if indices is None else indices, *tables))


def draw_count(classes: int) -> int:
    """For a Gaussian over so many logits: a power of two that makes about 2¹⁸ elements, within limits."""
    return min(max(2**18 >> (classes - 1).bit_length(), _FEWEST_DRAWS), _MOST_DRAWS)


def few_class_table(covariance: Covariance, like: Tensor) -> Tensor:
    """The covariance as `GaussianLogits` holds it."""
    table = covariance.table if isinstance(covariance, Independent) else covariance.whole()
    return table.to(like)


def few_class_normals(mean: Tensor, seed: int) -> tuple[Tensor | None, Tensor | None]:
    """The `normals` and `few_normals` of `GaussianLogits`. They may be cached, so do not write to them."""
    classes = mean.shape[1]
    if classes <= 2:
        return None, None
    is_recorded = is_observed((mean,)) or transform_active()
    make = _few_class_normals if is_recorded else _cached_few_class_normals
    return make(classes, seed, mean.device, mean.dtype)


def _few_class_normals(
    classes: int, seed: int, device: torch.device, dtype: torch.dtype
) -> tuple[Tensor, Tensor | None]:
    normals = standard_normals(_MOST_DRAWS, classes, seed).to(device, dtype)
    if classes <= _CHEAP_CLASSES:
        return normals, None
    # These are the fewest draws whose sample correlations can be made zero.
    count = _FEWEST_DRAWS if 4 * classes <= _FEWEST_DRAWS else 2 * _FEWEST_DRAWS
    return normals, standard_normals(count, classes, seed).to(device, dtype)


@functools.lru_cache(maxsize=8)
def _cached_few_class_normals(*key: Any) -> tuple[Tensor, Tensor | None]:
    with torch.inference_mode(False):
        return _few_class_normals(*key)


def normals_like(like: Tensor, count: int, size: int, seed: int) -> Tensor:
    """`standard_normals` with the dtype and device of `like`. They may be cached, so do not write to them."""
    if is_observed((like,)):
        return standard_normals(count, size, seed).to(like)
    return _placed_normals(count, size, seed, like.device, like.dtype).T


@functools.lru_cache(maxsize=4)
def _placed_normals(count: int, size: int, seed: int, device: torch.device, dtype: torch.dtype) -> Tensor:
    with torch.inference_mode(False):
        return _normals(count, size, seed % 2**63).to(device, dtype)


def standard_normals(count: int, size: int, seed: int) -> Tensor:
    """[size, count] in antithetic pairs, so that odd moments vanish, and with exact second moments."""
    return torch.ops.uqkernels.normals(count, size, seed % 2**63)


@functools.lru_cache(maxsize=4)
def _normals(count: int, size: int, seed: int) -> Tensor:
    with torch.device("cpu"):
        if size <= _MOST_SOBOL:
            uniform = SobolEngine(size, scramble=True, seed=seed).draw(count // 2, dtype=torch.float64)
            half = torch.special.ndtri(uniform.clamp(1e-9, 1 - 1e-9))
        else:
            half = torch.randn(count // 2, size, generator=torch.Generator().manual_seed(seed))
        if 2 * size <= len(half):  # With enough draws, their sample correlations can be made zero.
            left, _, right = torch.linalg.svd(half.double(), full_matrices=False)
            half = left @ right
        half = (half * half.square().mean(0).rsqrt()).float()
        return torch.cat([half, -half])


# The draws are an op, so that compilation and export do not trace into the cache with fake tensors.
torch.library.define("uqkernels::normals", "(int count, int size, int seed) -> Tensor")
torch.library.impl(
    "uqkernels::normals",
    "default",
    lambda *key: _normals(*key).T.clone(memory_format=torch.contiguous_format),
)
torch.library.register_fake(
    "uqkernels::normals", lambda count, size, _: torch.empty(size, count, dtype=torch.float32, device="cpu")
)

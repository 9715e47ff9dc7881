"""Expectations over uncertain class probabilities, from draws of the logits or by quadrature.

All rows share one set of standard normal draws, so a row's result does not depend on the other rows. The
draws are the innermost dimension in memory, because a loop over a few classes would not vectorize.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.quasirandom import SobolEngine

from uqkernels._core.precision import widened, without_autocast
from uqkernels.ops.fused import is_observed
from uqkernels.prediction.covariances import Blocks, Certain, Covariance, Independent, deviation
from uqkernels.prediction.pieces import in_pieces

# The quadrature's nodes, how many standard deviations they span, and the logit within which they are densest.
_NODES, _REACH, _KNEE = 64, 8.0, 4.0
_MOST_DRAWS, _FEWEST_DRAWS = 512, 64
# Draws of up to this many dimensions come from a Sobol sequence.
_MOST_SOBOL = 128
# Stands for a log-probability of −inf, whose product with a probability of zero would be NaN.
_LOG_ZERO = -1e4


class ClassDraws:
    """Log-probabilities [rows, S, C] with log-weights [rows or 1, S, 1]. Each statistic is one per row."""

    def __init__(self, log_probs: Tensor, log_weights: Tensor | None = None) -> None:
        """Without `log_weights`, all draws weigh the same."""
        if log_weights is None:
            count = log_probs.shape[1]
            log_weights = log_probs.new_full((1, count, 1), -math.log(count))
        self._log_probs, self._log_weights = log_probs, log_weights
        # Several statistics start from these, so each is computed once.
        self._probs: Tensor | None = None
        self._log_mean: Tensor | None = None

    def probs(self) -> Tensor:
        return self._mean_probs().clone()

    def max_prob(self) -> Tensor:
        return self._mean_probs().amax(-1)

    def decision(self) -> Tensor:
        return self._mean_probs().argmax(-1)

    def entropy(self) -> Tensor:
        return _entropy(self._log_mean_probs())[:, 0]

    def expected_entropy(self) -> Tensor:
        return self._average(_entropy(self._log_probs))

    def mutual_information(self) -> Tensor:
        """The mean KL from the mean, as terms of one sign. A difference of entropies would cancel."""
        gap = self._log_ratios()
        ratio = gap.exp()
        terms = self._log_mean_probs().exp() * (ratio * gap - _expm1(gap, ratio))
        return self._average(terms.sum(-1)).clamp(min=0)

    def probs_var(self) -> Tensor:
        gap = self._log_ratios()
        change = self._log_mean_probs().exp() * _expm1(gap, gap.exp())
        return (change.square() * self._log_weights.exp()).sum(1)

    def log_likelihood(self, labels: Tensor, shares: Tensor) -> Tensor:
        """The sum over [rows, J] labels of each one's share times the log of its expected probability."""
        chosen = self._log_probs.gather(2, labels[:, None].expand(-1, self._log_probs.shape[1], -1))
        chosen = chosen.where(shares[:, None] > 0, 0)
        return (shares * (chosen + self._log_weights).logsumexp(1)).sum(1)

    def scores(self, labels: Tensor, shares: Tensor) -> Tensor:
        """[rows, 3]: `max_prob`, `decision` and `log_likelihood`."""
        top, place = self._mean_probs().max(-1)
        return torch.stack([top, place.to(top.dtype), self.log_likelihood(labels, shares)], 1)

    def _average(self, values: Tensor) -> Tensor:
        """Over the draws, of [rows, S]."""
        return (values * self._log_weights[..., 0].exp()).sum(1)

    def _mean_probs(self) -> Tensor:
        if self._probs is None:
            total = (self._log_probs + self._log_weights).exp().sum(1)
            self._probs = total / total.sum(-1, keepdim=True)
        return self._probs

    def _log_mean_probs(self) -> Tensor:
        """[rows, 1, C]."""
        if self._log_mean is None:
            weighted = self._log_probs.clamp(min=_LOG_ZERO) + self._log_weights
            self._log_mean = weighted.logsumexp(1, keepdim=True).log_softmax(-1)
        return self._log_mean

    def _log_ratios(self) -> Tensor:
        """The log of each draw's probabilities over their mean. It is exactly zero if all draws agree."""
        log_probs = self._log_probs.clamp(min=_LOG_ZERO)
        differs = log_probs.amax(1, keepdim=True) != log_probs.amin(1, keepdim=True)
        return (log_probs - self._log_mean_probs()) * differs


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
            return ClassDraws(_two_classes(logits))
        has_few_classes = logits.shape[2] < logits.shape[1]
        return ClassDraws(logits.mT.log_softmax(1).mT if has_few_classes else logits.log_softmax(-1))

    return DrawSource(draw, math.prod(logits.shape[1:]), (logits,))


def from_margin(mean: Tensor, var: Tensor) -> DrawSource:
    """Two classes, with a Gaussian logit [rows] for the second. This is quadrature, and needs no seed."""

    def draw(mean: Tensor, var: Tensor) -> ClassDraws:
        sd = deviation(var.where(mean.isfinite(), 0))
        nodes, log_weights = _quadrature(mean.detach(), sd.detach())
        return ClassDraws(_two_classes(mean + sd * nodes), log_weights)

    return DrawSource(draw, 2 * _NODES, (mean[:, None, None], var[:, None, None]))


def from_gaussian(mean: Tensor, covariance: Covariance, indices: Tensor | None, seed: int) -> DrawSource:
    """Logits [rows, C]. `indices` [rows, K] names those that `covariance` is of. With None, it is of all."""
    classes = mean.shape[1]
    if isinstance(covariance, Certain):
        return from_samples(mean[None], mean.shape)
    if classes == 2 and indices is None and isinstance(covariance, (Blocks, Independent)):
        table = covariance.where(mean != -math.inf).table.to(mean.dtype)
        if isinstance(covariance, Independent):
            var = table.sum(1)
        else:
            var = (table[:, 0, 0] + table[:, 1, 1] - 2 * table[:, 0, 1]).clamp(min=0)
        return from_margin(mean[:, 1] - mean[:, 0], var)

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


def _entropy(log_probs: Tensor) -> Tensor:
    return -(log_probs.exp() * log_probs.clamp(min=_LOG_ZERO)).sum(-1)


def _expm1(x: Tensor, exp: Tensor) -> Tensor:
    """eˣ − 1, given eˣ. Inductor and ONNX turn torch's `expm1` into that subtraction, which cancels."""
    return (x / 2).tanh() * (exp + 1)


def _two_classes(logit: Tensor) -> Tensor:
    """The log-probabilities [rows, S, 2], from the second class's logit [rows, S, 1]."""
    # ONNX has `logsigmoid` only as the log of a sigmoid, which is −inf from a logit of −18.
    return -F.softplus(torch.cat([logit.mT, -logit.mT], 1), threshold=40).mT


def _quadrature(mean: Tensor, sd: Tensor) -> tuple[Tensor, Tensor]:
    """Standard nodes and log-weights for functions of mean + sd·z that bend only near zero.

    The trapezoid rule in asinh(x / knee) resolves both the Gaussian and the bend at any sd. Gauss-Hermite
    steps over the bend once the sd passes about 3. Below an sd of 1, the nodes for 1 serve.
    """
    sd = sd.clamp(min=1)
    mean = mean.clamp(-2 * _REACH * sd, 2 * _REACH * sd)
    low, high = (((mean + side * _REACH * sd) / _KNEE).asinh() for side in (-1, 1))
    t = torch.lerp(low, high, torch.linspace(0, 1, _NODES, dtype=mean.dtype, device=mean.device)[:, None])
    nodes = (_KNEE * t.sinh() - mean) / sd
    return nodes, (t.cosh().log() - nodes.square() / 2).log_softmax(1)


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

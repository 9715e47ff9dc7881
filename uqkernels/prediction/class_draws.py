"""Expectations over uncertain class probabilities.

A source of draws turns some rows into log-probabilities [rows, S, C] and log-weights [rows, S, 1]. All rows
share one set of standard draws, so that a row's result does not depend on the others. The draws
are innermost in memory, as loops over a few classes would not vectorize.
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
from uqkernels.covariances import Blocks, Certain, Covariance, Independent, deviation
from uqkernels.ops.fused import is_observed
from uqkernels.prediction.pieces import in_pieces

_NODES, _REACH, _KNEE = 64, 8.0, 4.0
_MOST_DRAWS, _FEWEST_DRAWS, _MOST_SOBOL = 512, 64, 128

Draws = tuple[Tensor, Tensor]


class Source(NamedTuple):
    """`draw(*tables)` gives the draws, which have `width` elements for each row."""

    draw: Callable[..., Draws]
    width: int
    tables: tuple[Tensor, ...]

    def each(self, statistic: Callable[..., Tensor], *extras: Tensor) -> Tensor:
        """`statistic(log_probs, log_weights, *extras)` for every row."""
        count = len(self.tables)

        def work(*piece: Tensor) -> Tensor:
            return statistic(*self.draw(*piece[:count]), *piece[count:])

        return in_pieces(work, self.width, *self.tables, *extras)


def from_samples(samples: Tensor, shape: Sequence[int]) -> Source:
    """S draws of logits of the shape [rows, C]. A single logit is that of the second of two classes."""
    logits = widened(samples).reshape(len(samples), *shape).transpose(0, 1)

    def draw(logits: Tensor) -> Draws:
        if logits.shape[-1] == 1:
            return _equal(_both(logits))
        are_few = logits.shape[2] < logits.shape[1]
        return _equal(logits.mT.log_softmax(1).mT if are_few else logits.log_softmax(-1))

    return Source(draw, math.prod(logits.shape[1:]), (logits,))


def from_margin(mean: Tensor, var: Tensor) -> Source:
    """Two classes, with a Gaussian logit [rows] for the second. This is quadrature, and needs no seed."""

    def draw(mean: Tensor, var: Tensor) -> Draws:
        sd = deviation(var.where(mean.isfinite(), 0))
        nodes, log_weights = _quadrature(mean.detach()[:, None, None], sd.detach()[:, None, None])
        return _both(mean[:, None, None] + sd[:, None, None] * nodes), log_weights

    return Source(draw, 2 * _NODES, (mean, var))


def from_gaussian(mean: Tensor, covariance: Covariance, indices: Tensor | None, seed: int) -> Source:
    """Logits [rows, C]. `indices` [rows, K] names those that `covariance` is of. With None, it is of all."""
    classes = mean.shape[1]
    if isinstance(covariance, Certain):
        return from_samples(mean[None], mean.shape)
    if classes == 2 and indices is None and isinstance(covariance, (Blocks, Independent)):
        x = covariance.where(mean != -math.inf).table.to(mean.dtype)
        var = (x[:, 0, 0] + x[:, 1, 1] - 2 * x[:, 0, 1]).clamp(min=0) if x.dim() == 3 else x.sum(1)
        return from_margin(mean[:, 1] - mean[:, 0], var)
    count = draw_count(classes)

    def normals(size: int) -> Tensor:
        if is_observed((mean,)):
            return standard_normals(count, size, seed).to(mean)
        return shared_normals(count, size, seed, mean.device, mean.dtype).T

    with without_autocast(mean.device):
        is_live = (mean if indices is None else mean.gather(1, indices)) != -math.inf
        tables, sampled = covariance.sampler(normals, is_live)

    def draw(mean: Tensor, places: Tensor, *tables: Tensor) -> Draws:
        with without_autocast(mean.device):
            noise = sampled(*(x.to(mean.dtype) for x in tables))
        if indices is not None:
            noise = noise.new_zeros(len(mean), classes, count).scatter(
                1, places[..., None].expand_as(noise), noise
            )
        return _equal((mean[..., None] + noise).log_softmax(1).mT)

    return Source(draw, count * classes, (mean, mean if indices is None else indices, *tables))


def draw_count(classes: int) -> int:
    """For a Gaussian over so many logits."""
    return min(max(2**18 >> (classes - 1).bit_length(), _FEWEST_DRAWS), _MOST_DRAWS)


@functools.lru_cache(maxsize=4)
def shared_normals(count: int, size: int, seed: int, device: torch.device, dtype: torch.dtype) -> Tensor:
    """`standard_normals` transposed, outside any graph. They are kept, so nothing may write to them."""
    with torch.inference_mode(False):
        return _normals(count, size, seed % 2**63).to(device, dtype)


def standard_normals(count: int, size: int, seed: int) -> Tensor:
    """[size, count] in antithetic pairs, so that odd moments vanish, and with exact second moments."""
    return torch.ops.uqkernels.normals(count, size, seed % 2**63)


def probs(log_probs: Tensor, log_weights: Tensor) -> Tensor:
    total = (log_probs + log_weights).exp().sum(1)
    return total / total.sum(-1, keepdim=True)


def max_prob(log_probs: Tensor, log_weights: Tensor) -> Tensor:
    return probs(log_probs, log_weights).amax(-1)


def entropy(log_probs: Tensor, log_weights: Tensor) -> Tensor:
    return _entropy(_log_mean(log_probs, log_weights))[:, 0]


def expected_entropy(log_probs: Tensor, log_weights: Tensor) -> Tensor:
    return (_entropy(log_probs) * log_weights[..., 0].exp()).sum(1)


def mutual_information(log_probs: Tensor, log_weights: Tensor) -> Tensor:
    """The mean KL from the mean, as terms of one sign. A difference of entropies would cancel."""
    mean, gap = _gaps(log_probs, log_weights)
    terms = mean * (gap.exp() * gap - gap.expm1())
    return (terms.sum(-1) * log_weights[..., 0].exp()).sum(1).clamp(min=0)


def probs_var(log_probs: Tensor, log_weights: Tensor) -> Tensor:
    mean, gap = _gaps(log_probs, log_weights)
    return ((mean * gap.expm1()).square() * log_weights.exp()).sum(1)


def log_likelihood(log_probs: Tensor, log_weights: Tensor, labels: Tensor, shares: Tensor) -> Tensor:
    """The sum over [rows, J] labels of each one's share times the log of its expected probability."""
    chosen = log_probs.gather(2, labels[:, None].expand(-1, log_probs.shape[1], -1))
    return (shares * (chosen.where(shares[:, None] > 0, 0) + log_weights).logsumexp(1)).sum(1)


def likeliest(log_probs: Tensor, log_weights: Tensor, labels: Tensor, shares: Tensor) -> Tensor:
    """[rows, 3] from one set of draws: the largest probability, its class, and `log_likelihood`."""
    top, place = probs(log_probs, log_weights).max(-1)
    return torch.stack([top, place.to(top.dtype), log_likelihood(log_probs, log_weights, labels, shares)], 1)


def _log_mean(log_probs: Tensor, log_weights: Tensor) -> Tensor:
    return (log_probs + log_weights).logsumexp(1, keepdim=True).log_softmax(-1)


def _gaps(log_probs: Tensor, log_weights: Tensor) -> tuple[Tensor, Tensor]:
    """The mean probabilities, and the log of each draw's ratio to them: exactly zero if all draws agree."""
    log_probs = _finite(log_probs)
    log_mean = _log_mean(log_probs, log_weights)
    differs = log_probs.amax(1, keepdim=True) != log_probs.amin(1, keepdim=True)
    return log_mean.exp(), (log_probs - log_mean) * differs


def _entropy(log_probs: Tensor) -> Tensor:
    return -(log_probs.exp() * _finite(log_probs)).sum(-1)


def _finite(log_probs: Tensor) -> Tensor:
    return log_probs.clamp(min=-1e4)


def _both(logit: Tensor) -> Tensor:
    return F.logsigmoid(torch.cat([-logit.mT, logit.mT], 1)).mT


def _equal(log_probs: Tensor) -> Draws:
    count = log_probs.shape[1]
    return log_probs, log_probs.new_full((1, count, 1), -math.log(count))


def _quadrature(mean: Tensor, sd: Tensor) -> Draws:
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
        if 2 * size <= len(half):
            left, _, right = torch.linalg.svd(half.double(), full_matrices=False)
            half = left @ right
        half = (half * half.square().mean(0).rsqrt()).float()
        return torch.cat([half, -half])


# As an op, the draws are opaque to export and compilation, whose fake tensors must not reach the cache.
torch.library.define("uqkernels::normals", "(int count, int size, int seed) -> Tensor")
torch.library.impl(
    "uqkernels::normals",
    "default",
    lambda *key: _normals(*key).T.clone(memory_format=torch.contiguous_format),
)
torch.library.register_fake(
    "uqkernels::normals", lambda count, size, _: torch.empty(size, count, dtype=torch.float32, device="cpu")
)

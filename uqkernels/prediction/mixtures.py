"""The distribution of a real target, as a mixture of Gaussians for each decision."""

import math
from collections.abc import Callable
from statistics import NormalDist
from typing import NamedTuple

import torch
from torch import Tensor

from uqkernels.covariances import deviation
from uqkernels.likelihoods import normal_log_prob
from uqkernels.prediction.pieces import in_pieces

_NODES, _REACH = 65, 8.0


class Mixture(NamedTuple):
    """`parts(*tables)` gives means and variances [rows, S]. The log-weights are [S]."""

    parts: Callable[..., tuple[Tensor, Tensor]]
    log_weights: Tensor
    tables: tuple[Tensor, ...]

    def log_prob(self, targets: Tensor) -> Tensor:
        def work(targets: Tensor, *piece: Tensor) -> Tensor:
            return (normal_log_prob(targets[:, None], *self.parts(*piece)) + self.log_weights).logsumexp(1)

        return in_pieces(work, len(self.log_weights), targets, *self.tables)

    def quantile(self, share: float, side: int) -> Tensor:
        """The point with this share of the mass beyond it: above for side 1, below for side −1."""

        def work(*piece: Tensor) -> Tensor:
            mean, var = self.parts(*piece)
            mean, sd = side * mean, deviation(var)
            of_parts = mean - NormalDist().inv_cdf(share) * sd
            low, high = of_parts.amin(1, keepdim=True), of_parts.amax(1, keepdim=True)
            # The mixture's quantile lies between those of its parts, which may be many octaves apart.
            for _ in range(64 if mean.shape[1] > 1 else 0):
                middle = (low + high) / 2
                beyond = (torch.special.ndtr((mean - middle) / sd) * self.log_weights.exp()).sum(1, True)
                low, high = middle.where(beyond > share, low), high.where(beyond > share, middle)
            return side * high[:, 0]

        return in_pieces(work, len(self.log_weights), *self.tables)


def equal_parts(mean: Tensor, var: Tensor) -> Mixture:
    """Both are [S, ...]."""
    tables = tuple(x[..., None].flatten(1).T for x in (mean, var))
    return Mixture(lambda *piece: piece, mean.new_full((len(mean),), -math.log(len(mean))), tables)


def uncertain_noise(mean: Tensor, var: Tensor, log_var: Tensor, log_var_var: Tensor, cov: Tensor) -> Mixture:
    """A jointly Gaussian mean and log-variance. Given the latter, the target is Gaussian."""
    nodes = torch.linspace(-_REACH, _REACH, _NODES, dtype=mean.dtype, device=mean.device)

    def parts(mean: Tensor, var: Tensor, log_var: Tensor, sd: Tensor, cov: Tensor) -> tuple[Tensor, Tensor]:
        slope = cov / sd.where(sd != 0, 1)
        # The limit keeps the outermost nodes, which weigh nothing, from making the gradient NaN.
        noise = (log_var + sd * nodes).clamp(-40, 80).exp()
        return mean + slope * nodes, (var - slope.square()).clamp(min=0) + noise

    tables = tuple(x.reshape(-1, 1) for x in (mean, var, log_var, deviation(log_var_var), cov))
    return Mixture(parts, (-nodes.square() / 2).log_softmax(0), tables)

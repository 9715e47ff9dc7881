"""The distribution of a real target, as a mixture of Gaussians for each decision."""

import math
from collections.abc import Callable
from statistics import NormalDist
from typing import NamedTuple

import torch
from torch import Tensor

from uqkernels._core.graphs import specialized
from uqkernels._core.torch_internals import constant_when_compiled
from uqkernels.backends.reference.softmax.factors import deviation
from uqkernels.prediction.likelihoods import normal_log_prob
from uqkernels.prediction.pieces import in_pieces

# The quadrature over an uncertain log-variance: its nodes, and how many standard deviations they span.
_NODES, _REACH = 65, 8.0
# More than a float has digits, because the quantiles of the parts may differ by orders of magnitude.
_BISECTIONS = 64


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
        standard = _normal_quantile(specialized(share))

        def work(*piece: Tensor) -> Tensor:
            mean, var = self.parts(*piece)
            mean, sd = side * mean, deviation(var)
            # The mixture's quantile lies between those of its parts, and bisection finds it.
            of_parts = mean - standard * sd
            low, high = of_parts.amin(1, keepdim=True), of_parts.amax(1, keepdim=True)
            if mean.shape[1] == 1:
                return side * high[:, 0]
            weights = self.log_weights.exp()
            for _ in range(_BISECTIONS):
                middle = (low + high) / 2
                is_too_low = (torch.special.ndtr((mean - middle) / sd) * weights).sum(1, True) > share
                low, high = middle.where(is_too_low, low), high.where(is_too_low, middle)
            return side * high[:, 0]

        return in_pieces(work, len(self.log_weights), *self.tables)


@constant_when_compiled
def _normal_quantile(share: float) -> float:
    return NormalDist().inv_cdf(share)


def equal_parts(mean: Tensor, var: Tensor) -> Mixture:
    """A mixture of S equally likely Gaussians. `mean` and `var` are [S, ...]."""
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

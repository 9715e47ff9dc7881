"""The statistics of uncertain class probabilities, from draws of the logits or by quadrature."""

import math

import torch
from torch import Tensor
from torch.nn import functional as F

from uqkernels._core.graphs import is_in_graph
from uqkernels._core.memory import parts
from uqkernels._core.precision import without_autocast
from uqkernels.backends.interface.softmax import GaussianLogits
from uqkernels.backends.reference.softmax import MASKED
from uqkernels.backends.reference.softmax.factors import cholesky, deviation, without_masked

# The methods of `ClassDraws` that `softmax_statistics` stacks into each of its results.
BY_CLASS, BY_ROW = ("probs", "probs_var"), ("entropy", "expected_entropy", "mutual_information")
# The quadrature's nodes, how many standard deviations they span, and the logit within which they are densest.
NODES, REACH, KNEE = 64, 8.0, 4.0
# A row takes the few draws if no logit, less the mean of all under their softmax, has a larger variance.
NARROW_VARIANCE = 0.25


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
            weighted = self._log_probs.clamp(min=MASKED) + self._log_weights
            self._log_mean = weighted.logsumexp(1, keepdim=True).log_softmax(-1)
        return self._log_mean

    def _log_ratios(self) -> Tensor:
        """The log of each draw's probabilities over their mean. It is exactly zero if all draws agree."""
        log_probs = self._log_probs.clamp(min=MASKED)
        differs = log_probs.amax(1, keepdim=True) != log_probs.amin(1, keepdim=True)
        return (log_probs - self._log_mean_probs()) * differs


def softmax_statistics(a: GaussianLogits) -> tuple[Tensor, Tensor]:
    if is_in_graph(a.mean):
        return _statistics(a)
    width = 2 * NODES if a.normals is None else a.normals.numel()
    pieces = [
        _statistics(a._replace(mean=a.mean[part], cov=a.cov[part]))
        for part in parts(max(len(a.mean), 1), 8 * width, a.mean.device)
    ]
    by_class, by_row = (torch.cat(x, 1) for x in zip(*pieces, strict=True))
    return by_class, by_row


def gaussian_draws(a: GaussianLogits) -> ClassDraws:
    """Nodes of a quadrature for two classes, and otherwise the draws that each row's noise calls for."""
    if a.normals is None:
        return _nodes(a)
    is_live = a.mean != -math.inf
    cov = without_masked(a.cov, is_live)
    mean, root = a.mean, cholesky(cov) if cov.dim() == 3 else deviation(cov).diag_embed()
    if a.temperature != 1:
        mean, root = mean / a.temperature, root / a.temperature
    with without_autocast(mean.device):
        noise = root @ a.normals
        if a.few_normals is not None:
            centred = root.detach() - mean.detach().softmax(1)[:, None] @ root.detach()
            spread = centred.square().sum(2).where(is_live, 0).amax(1)
            # Repeating the few draws changes no average.
            repeated = (root @ a.few_normals).repeat(1, 1, a.normals.shape[1] // a.few_normals.shape[1])
            noise = repeated.where(spread[:, None, None] <= NARROW_VARIANCE, noise)
    return ClassDraws((mean[..., None] + noise).log_softmax(1).mT)


def _statistics(a: GaussianLogits) -> tuple[Tensor, Tensor]:
    draws = gaussian_draws(a)
    by_class, by_row = (torch.stack([getattr(draws, name)() for name in x]) for x in (BY_CLASS, BY_ROW))
    return by_class, by_row


def _nodes(a: GaussianLogits) -> ClassDraws:
    if a.mean.shape[1] == 1:
        mean, var = a.mean[:, 0], a.cov[:, 0]
    elif a.cov.dim() == 2:
        mean, var = a.mean[:, 1] - a.mean[:, 0], a.cov.sum(1)
    else:
        mean = a.mean[:, 1] - a.mean[:, 0]
        var = (a.cov[:, 0, 0] + a.cov[:, 1, 1] - 2 * a.cov[:, 0, 1]).clamp(min=0)
    mean, sd = (x.reshape(-1, 1, 1) / a.temperature for x in (mean, deviation(var.where(mean.isfinite(), 0))))
    nodes, log_weights = _quadrature(mean.detach(), sd.detach())
    return ClassDraws(two_classes(mean + sd * nodes), log_weights)


def _entropy(log_probs: Tensor) -> Tensor:
    return -(log_probs.exp() * log_probs.clamp(min=MASKED)).sum(-1)


def _expm1(x: Tensor, exp: Tensor) -> Tensor:
    """eˣ − 1, given eˣ. Inductor and ONNX turn torch's `expm1` into that subtraction, which cancels."""
    return (x / 2).tanh() * (exp + 1)


def two_classes(logit: Tensor) -> Tensor:
    """The log-probabilities [rows, S, 2], from the second class's logit [rows, S, 1]."""
    # ONNX has `logsigmoid` only as the log of a sigmoid, which is −inf from a logit of −18.
    return -F.softplus(torch.cat([logit.mT, -logit.mT], 1), threshold=40).mT


def _quadrature(mean: Tensor, sd: Tensor) -> tuple[Tensor, Tensor]:
    """Standard nodes and log-weights for functions of mean + sd·z that bend only near zero.

    The trapezoid rule in asinh(x / knee) resolves both the Gaussian and the bend at any sd. Gauss-Hermite
    steps over the bend once the sd passes about 3. Below an sd of 1, the nodes for 1 serve.
    """
    sd = sd.clamp(min=1)
    mean = mean.clamp(-2 * REACH * sd, 2 * REACH * sd)
    low, high = (((mean + side * REACH * sd) / KNEE).asinh() for side in (-1, 1))
    t = torch.lerp(low, high, torch.linspace(0, 1, NODES, dtype=mean.dtype, device=mean.device)[:, None])
    nodes = (KNEE * t.sinh() - mean) / sd
    return nodes, (t.cosh().log() - nodes.square() / 2).log_softmax(1)

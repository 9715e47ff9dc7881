"""A softmax's statistics from one sweep over its draws, which are never held together."""

import functools

import torch
from torch import Tensor

from uqkernels._core.graphs import is_in_graph
from uqkernels._core.precision import widened, without_autocast
from uqkernels.backends.buffers import transposed
from uqkernels.backends.reference.softmax import MASKED
from uqkernels.backends.reference.softmax.draws import BY_CLASS, BY_ROW
from uqkernels.backends.reference.softmax.factors import deviation
from uqkernels.ops.softmax import softmax_statistics, softmax_sums
from uqkernels.prediction import class_draws
from uqkernels.prediction.covariances import Covariance, Independent
from uqkernels.prediction.estimate import deviations

# Elements in one piece of the rows, and of their draws where those must be formed.
_PIECE = 1 << 20
_VOCABULARY, _DRAWS_IN_GRAPH = 4096, 8


class GaussianSummary:
    """Every statistic of Gaussian logits [R, C] with a few classes, from one kernel."""

    def __init__(self, mean: Tensor, covariance: Covariance, seed: int, temperature: float) -> None:
        mean = widened(mean)
        cov, normals = (
            class_draws.few_class_table(covariance, mean),
            class_draws.few_class_normals(mean, seed),
        )
        self._by_class, self._by_row = softmax_statistics(mean, cov, *normals, float(temperature))

    def statistic(self, name: str) -> Tensor:
        """One of those of `ClassDraws`, for each row. The caller may write to it."""
        if name in BY_ROW:
            return self._by_row[BY_ROW.index(name)].clone()
        if name == "max_prob":
            return self._by_class[0].amax(1)
        return self._by_class[BY_CLASS.index(name)].clone()


class SoftmaxSummary:
    """Sums over the draws softmax((mean + √scale · deviation) / temperature). They are the size of two draws.

    Each draw p is compared with q, the softmax of the mean, because a difference of entropies would cancel.

    Attributes:
        count: the number of draws.
    """

    def __init__(
        self, mean: Tensor, scale: float = 1.0, temperature: float = 1.0, has_probs_var: bool = True
    ) -> None:
        self.count = 0
        self.needs_mean = scale != 1
        self._mean = mean.flatten(0, -2)
        self._temperature = temperature
        self._factor = scale**0.5 / temperature
        # The sums of p, of (p − q)², and for each row those of KL(p ‖ q) and of the entropy of p.
        self._sums = torch.zeros_like(widened(self._mean))
        self._squares = torch.zeros_like(self._sums) if has_probs_var else None
        self._totals = self._sums.new_zeros(self._mean.shape[0], 2)
        self._last_log_q: tuple[slice, Tensor] | None = None

    @classmethod
    def of_samples(cls, samples: Tensor, temperature: float) -> "SoftmaxSummary":
        """From [S, R, C]. Each class is measured from its largest draw, which is finite if any is."""
        largest = widened(samples.amax(0))
        summary = cls(largest, temperature=temperature)
        summary.count = len(samples)
        for rows in summary._pieces(len(samples)):
            summary._add(rows, deviations(widened(samples[:, rows]), largest[rows]))
        return summary

    @classmethod
    def of_gaussian(
        cls, mean: Tensor, covariance: Covariance, seed: int, temperature: float
    ) -> "SoftmaxSummary":
        """From [R, C], with the draws that `class_draws.from_gaussian` makes."""
        summary = cls(mean, temperature=temperature)
        classes, like = mean.shape[1], summary._sums
        count = summary.count = class_draws.draw_count(classes)

        def normals(size: int, some: slice = slice(None)) -> Tensor:
            return class_draws.normals_like(like, count, size, seed)[:, some]

        if isinstance(covariance, Independent):
            shared = normals(classes).T.contiguous()[:, None]
            for rows in summary._pieces(1):
                summary._add(rows, shared, deviation(covariance.table[rows]))
            return summary
        # A graph cannot take a few rows at a time, so over a vocabulary it takes a few draws at a time.
        step = _DRAWS_IN_GRAPH if is_in_graph(mean) and classes > _VOCABULARY else count
        with without_autocast(mean.device):
            for first in range(0, count, step):
                some_normals = functools.partial(normals, some=slice(first, first + step))
                tables, noise_of = covariance.sampler(some_normals, mean != -torch.inf)
                for rows in summary._pieces(step):
                    noise = noise_of(*(x[rows].to(like.dtype) for x in tables))
                    summary._add(rows, transposed(noise).transpose(0, 1))
        return summary

    def add(self, deviations: Tensor) -> None:
        """Takes some more draws, [S, ..., C]."""
        self.count += len(deviations)
        for rows in self._pieces(1):
            self._add(rows, deviations.flatten(1, -2)[:, rows])

    def statistic(self, name: str) -> Tensor:
        """One of those of `ClassDraws`, for each row."""
        if name == "probs":
            return self._sums / self.count
        if name == "max_prob":
            return self._sums.amax(1) / self.count
        if name == "expected_entropy":
            return self._totals[:, 1] / self.count
        out = torch.empty_like(self._sums if name == "probs_var" else self._totals[:, 0])
        for rows in self._pieces(8):
            probs = self._sums[rows] / self.count
            if name == "entropy":
                out[rows] = -torch.linalg.vecdot(probs, probs.log().clamp_min_(MASKED))
            elif name == "probs_var":
                assert self._squares is not None
                out[rows] = self._squares[rows] / self.count - (probs - self._log_q(rows).exp()).square()
            else:  # The mutual information is the mean of KL(p ‖ q), less that KL of the mean p.
                of_mean = _divergence_terms(probs, self._log_q(rows)).sum(1)
                out[rows] = self._totals[rows, 0] / self.count - of_mean
        return out.clamp_min_(0)

    def _add(self, rows: slice, draws: Tensor, sd: Tensor | None = None) -> None:
        probs, squares, totals = softmax_sums(self._log_q(rows), draws, sd, scale=self._factor)
        self._sums[rows].add_(probs)
        self._totals[rows].add_(totals)
        if self._squares is not None:
            self._squares[rows].add_(squares)

    def _pieces(self, copies: int) -> list[slice]:
        """Runs of rows, for work that holds so many `copies` of each."""
        if is_in_graph(self._mean):
            return [slice(None)]
        elements = _PIECE if self._mean.is_cpu else 32 * _PIECE  # A GPU needs far more work in each launch.
        step = max(elements // (copies * self._mean.shape[1]), 2)
        count = len(self._mean)
        return [slice(first, min(first + step, count)) for first in range(0, count, step)]

    def _log_q(self, rows: slice) -> Tensor:
        """The log-softmax of the mean. The last result is kept, as most calls ask twice for the same rows."""
        last = self._last_log_q
        if last is not None and last[0] == rows:
            return last[1]
        # Over a vocabulary, `log_softmax` would lose one more digit of the sum.
        logits = widened(self._mean[rows]) / self._temperature
        logits -= logits.amax(1, True)
        logits -= logits.exp().sum(1, True).log_()
        self._last_log_q = rows, logits.clamp_min_(MASKED)
        return logits


def _divergence_terms(p: Tensor, log_q: Tensor) -> Tensor:
    """p·log(p/q) − (p − q), which sum to KL(p ‖ q). Each is of second order in p − q, so none cancels."""
    q = log_q.exp()
    gap = p.log().clamp_min_(MASKED) - log_q
    # This is p − q, with all its digits where the two are close.
    change = (gap / 2).tanh() * (p + q)
    return p * gap - change

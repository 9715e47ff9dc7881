"""A softmax's statistics from one sweep over its draws, which are never held together."""

from collections.abc import Callable

import torch
from torch import Tensor

from uqkernels._core.graphs import is_in_graph
from uqkernels._core.precision import widened, without_autocast
from uqkernels.backends.reference.softmax import MASKED
from uqkernels.covariances import Covariance, Independent, deviation
from uqkernels.engines.adjoint.transposing import transposed
from uqkernels.ops.softmax import softmax_sums
from uqkernels.prediction import class_draws
from uqkernels.prediction.estimate import deviations

# Elements in one piece of the rows, and of their draws where those must be formed.
_PIECE = 1 << 20


class SoftmaxSummary:
    """Sums over the draws (mean + √scale · deviation) / temperature, which take the room of two of them.

    Each draw p is compared with q, the softmax of the mean, as a difference of entropies would cancel.

    Attributes:
        count: the number of draws.
    """

    def __init__(
        self, mean: Tensor, scale: float = 1.0, temperature: float = 1.0, has_probs_var: bool = True
    ) -> None:
        self._mean, self._sd, self._temperature = mean.flatten(0, -2), scale**0.5, temperature
        self._sums = torch.zeros_like(widened(self._mean))
        self._squares = torch.zeros_like(self._sums) if has_probs_var else None
        self._totals = self._sums.new_zeros(self._mean.shape[0], 2)
        self.count, self.needs_mean = 0, scale != 1

    @classmethod
    def of_samples(cls, samples: Tensor, temperature: float) -> "SoftmaxSummary":
        """From [S, R, C]. Each class is measured from its largest draw, which is finite if any is."""
        self = cls(top := widened(samples.amax(0)), temperature=temperature)
        self._add(
            len(samples), len(samples), lambda rows: (deviations(widened(samples[:, rows]), top[rows]), None)
        )
        return self

    @classmethod
    def of_gaussian(
        cls, mean: Tensor, covariance: Covariance, seed: int, temperature: float
    ) -> "SoftmaxSummary":
        """From [R, C], with the draws that `class_draws.from_gaussian` makes."""
        self, count = cls(mean, temperature=temperature), class_draws.draw_count(mean.shape[1])
        like = self._sums

        def normals(size: int) -> Tensor:
            return class_draws.normals_like(like, count, size, seed)

        if isinstance(covariance, Independent):
            shared = normals(mean.shape[1]).T.contiguous()[:, None]
            self._add(count, 1, lambda rows: (shared, deviation(covariance.table[rows])))
            return self
        with without_autocast(mean.device):
            tables, sampled = covariance.sampler(normals, mean != -torch.inf)

            def draws(rows: slice) -> tuple[Tensor, None]:
                noise = sampled(*(x[rows].to(like.dtype) for x in tables))
                return transposed(noise).transpose(0, 1), None

            self._add(count, count, draws)
        return self

    def add(self, deviations: Tensor) -> None:
        self._add(len(deviations), 1, lambda rows: (deviations.flatten(1, -2)[:, rows], None))

    def statistic(self, name: str) -> Tensor:
        """One of those in `class_draws`, for each row."""
        if name in ("probs", "max_prob"):
            return (self._sums if name == "probs" else self._sums.amax(1)) / self.count
        if name == "expected_entropy":
            return self._totals[:, 1] / self.count
        out = torch.empty_like(self._sums if name == "probs_var" else self._totals[:, 0])
        for rows in self._pieces(8):
            probs = self._sums[rows] / self.count
            if name == "entropy":
                out[rows] = -torch.linalg.vecdot(probs, probs.log().clamp_min_(MASKED))
                continue
            log_q = self._log_q(rows)
            if name == "probs_var":
                assert self._squares is not None
                out[rows] = self._squares[rows] / self.count - (probs - log_q.exp()).square()
            else:
                shift = _divergence_terms(probs, log_q)
                out[rows] = self._totals[rows, 0] / self.count - shift.sum(1)
        return out.clamp_min_(0)

    def _add(self, count: int, formed: int, noise: Callable[[slice], tuple[Tensor, Tensor | None]]) -> None:
        """`noise` gives some rows' draws, and any sd on them. It has `formed` so many for each element."""
        self.count += count
        for rows in self._pieces(formed):
            probs, squares, totals = softmax_sums(
                self._log_q(rows), *noise(rows), scale=self._sd / self._temperature
            )
            self._sums[rows] += probs
            self._totals[rows] += totals
            if self._squares is not None:
                self._squares[rows] += squares

    def _pieces(self, cost: int) -> list[slice]:
        if is_in_graph(self._mean):
            return [slice(None)]
        # A GPU needs far more work in each launch.
        step = max((_PIECE if self._mean.is_cpu else 32 * _PIECE) // (cost * self._mean.shape[1]), 2)
        return [slice(first, first + step) for first in range(0, len(self._mean), step)]

    def _log_q(self, rows: slice) -> Tensor:
        logits = widened(self._mean[rows]) / self._temperature
        # Over a vocabulary, `log_softmax` loses a digit more of the sum.
        return logits.sub_(logits.amax(1, True)).sub_(logits.exp().sum(1, True).log_()).clamp_min_(MASKED)


def _divergence_terms(p: Tensor, log_q: Tensor) -> Tensor:
    """p·log(p/q) − (p − q), which sum to KL(p ‖ q). Each is of second order in p − q, so none cancels."""
    q = log_q.exp()
    gap = p.log().clamp_min_(MASKED) - log_q
    # This is p − q, with all its digits where the two are close.
    change = (gap / 2).tanh() * (p + q)
    return p * gap - change

"""A softmax's statistics, taken one draw at a time where the draws would be too many to keep."""

from collections.abc import Iterator

import torch
from torch import Tensor

from uqkernels._core.precision import widened

# Elements in one piece of a draw, which then stays in cache.
_PIECE = 1 << 17
# The least log-probability: of a draw, so that it is finite, and of q, so that p/q is.
_MASKED, _RAREST = -1e4, -60.0


class SoftmaxSummary:
    """Sums over the draws (mean + √scale · deviation) / temperature, which take the room of two of them.

    Each draw p is compared with q, the softmax of the mean, as a difference of entropies would cancel.
    """

    def __init__(
        self, mean: Tensor, scale: float = 1.0, temperature: float = 1.0, has_probs_var: bool = True
    ) -> None:
        self._mean, self._sd, self._temperature = mean.flatten(0, -2), scale**0.5, temperature
        self._sums = torch.zeros_like(widened(self._mean))
        self._squares = torch.zeros_like(self._sums if has_probs_var else self._sums[:0])
        self._entropy, self._divergence = self._sums.new_zeros(2, len(self._mean))
        self._count, self.needs_mean = 0, scale != 1

    def add(self, deviations: Tensor) -> None:
        self._count += len(deviations)
        for rows, logits, log_q, q in self._pieces():
            for x in deviations.flatten(1, -2)[:, rows]:
                log_p = torch.add(logits, x, alpha=self._sd / self._temperature).log_softmax(1)
                p = log_p.exp()
                self._sums[rows] += p
                self._entropy[rows] -= torch.linalg.vecdot(p, log_p)
                divergence, change = _compared(p, log_p, q, log_q)
                self._divergence[rows] += divergence
                if len(self._squares):
                    self._squares[rows].addcmul_(change, change)

    def statistic(self, name: str) -> Tensor:
        """One of those in `class_draws`, for each row."""
        if name in ("probs", "max_prob"):
            return (self._sums if name == "probs" else self._sums.amax(1)) / self._count
        if name == "expected_entropy":
            return self._entropy / self._count
        out = torch.empty_like(self._sums if name == "probs_var" else self._entropy)
        for rows, _, log_q, q in self._pieces():
            probs = self._sums[rows] / self._count
            if name == "probs_var":
                out[rows] = self._squares[rows] / self._count - (probs - q).square()
            elif name == "mutual_information":
                shift = _compared(probs, probs.log().clamp_min_(_MASKED), q, log_q)[0]
                out[rows] = self._divergence[rows] / self._count - shift
            else:
                out[rows] = torch.special.entr(probs).sum(1)
        return out.clamp_min_(0)

    def _pieces(self) -> Iterator[tuple[slice, Tensor, Tensor, Tensor]]:
        """Some rows, with their finite logits, log q and q."""
        step = max(_PIECE // self._mean.shape[1], 1)
        for rows in (slice(first, first + step) for first in range(0, len(self._mean), step)):
            logits = (widened(self._mean[rows]) / self._temperature).log_softmax(1).clamp_min_(_MASKED)
            log_q = logits.clamp_min(_RAREST)
            yield rows, logits, log_q, log_q.exp()


def _compared(p: Tensor, log_p: Tensor, q: Tensor, log_q: Tensor) -> tuple[Tensor, Tensor]:
    """Σ p·log(p/q) − (p − q) for each row, and p − q. It overwrites `log_p`.

    Each term is of second order in log(p/q), so it does not matter that rounding keeps a sum from being one.
    """
    gap = log_p.sub_(log_q)
    change = gap.expm1().mul_(q)
    return gap.mul_(p).sub_(change).sum(1), change

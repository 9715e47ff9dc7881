"""A softmax's statistics, taken one draw at a time where the draws would be too many to keep."""

from collections.abc import Iterator

import torch
from torch import Tensor

from uqkernels._core.precision import widened

# Elements in one piece of a draw, which then stays in cache.
_PIECE = 1 << 17


class SoftmaxSummary:
    """Sums over the draws (mean + √scale · deviation) / temperature, which take the room of two of them.

    Each draw p is compared with q, the softmax of the mean, as a difference of entropies would cancel.
    """

    def __init__(self, mean: Tensor, scale: float = 1.0, temperature: float = 1.0) -> None:
        self._mean, self._sd, self._temperature = mean.flatten(0, -2), scale**0.5, temperature
        self._sums, self._squares = (torch.zeros_like(widened(self._mean)) for _ in range(2))
        self._entropy, self._divergence = self._sums.new_zeros(2, len(self._mean))
        self._count, self.needs_mean = 0, scale != 1

    def add(self, deviations: Tensor) -> None:
        self._count += len(deviations)
        for rows, log_q in self._pieces():
            q = log_q.exp()
            for x in deviations.flatten(1, -2)[:, rows]:
                log_p = torch.add(log_q, x, alpha=self._sd / self._temperature).log_softmax(1)
                p = log_p.exp()
                self._sums[rows] += p
                self._entropy[rows] -= torch.linalg.vecdot(p, log_p)
                self._divergence[rows] += torch.linalg.vecdot(p, log_p.sub_(log_q))
                self._squares[rows].addcmul_(p.sub_(q), p)

    def statistic(self, name: str) -> Tensor:
        """One of those in `class_draws`, for each row."""
        results = []
        for rows, log_q in self._pieces():
            probs = self._sums[rows] / self._count
            if name == "probs_var":
                result = (self._squares[rows] / self._count - (probs - log_q.exp()).square()).clamp_min(0)
            elif name == "mutual_information":
                shift = (torch.xlogy(probs, probs) - probs * log_q).sum(1)
                result = (self._divergence[rows] / self._count - shift).clamp_min(0)
            elif name == "entropy":
                result = torch.special.entr(probs).sum(1)
            else:
                expected_entropy = self._entropy[rows] / self._count
                result = {"probs": probs, "max_prob": probs.amax(1), "expected_entropy": expected_entropy}[
                    name
                ]
            results.append(result)
        return torch.cat(results)

    def _pieces(self) -> Iterator[tuple[slice, Tensor]]:
        step = max(_PIECE // self._mean.shape[1], 1)
        for rows in (slice(first, first + step) for first in range(0, len(self._mean), step)):
            yield rows, (widened(self._mean[rows]) / self._temperature).log_softmax(1).clamp_min_(-1e4)

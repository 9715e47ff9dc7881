"""The softmax of Gaussian logits."""

from typing import NamedTuple, Protocol

from torch import Tensor


class SoftmaxSums(NamedTuple):
    log_q: Tensor  # [rows, classes]
    draws: Tensor  # [S, rows or 1, classes]. Kernels get it with dense rows.
    sd: Tensor | None
    scale: float


class SoftmaxKernels(Protocol):
    def softmax_sums(self, a: SoftmaxSums, probs: Tensor, squares: Tensor, totals: Tensor) -> None: ...

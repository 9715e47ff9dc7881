"""Calls the kernels of csrc/cpu/softmax."""

import torch
from torch import Tensor

from uqkernels.backends.cpu import native
from uqkernels.backends.interface.softmax import SoftmaxSums

__all__ = ["softmax_sums"]


def softmax_sums(a: SoftmaxSums, probs: Tensor, squares: Tensor, totals: Tensor) -> None:
    draws = (
        *native.arrays(a.log_q, a.draws, a.sd),
        a.scale,
        *a.draws.stride()[:2],
        len(a.draws),
        *a.log_q.shape,
    )
    native.kernels.softmax_sums(draws, native.struct(probs, squares, totals), torch.get_num_threads())

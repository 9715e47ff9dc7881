"""Sums over the draws of a softmax, one draw at a time."""

import torch
from torch import Tensor

from uqkernels.backends.interface.softmax import SoftmaxSums
from uqkernels.backends.reference.softmax import MASKED


def softmax_sums(a: SoftmaxSums) -> tuple[Tensor, Tensor, Tensor]:
    q, is_masked, normalizer = a.log_q.exp(), a.log_q <= MASKED, a.log_q.logsumexp(1, True)
    probs, squares, totals = torch.zeros_like(q), torch.zeros_like(q), q.new_zeros(len(q), 2)
    for draw in a.draws:
        d = (
            (draw * a.scale if a.sd is None else draw * a.sd * a.scale)
            .clamp_min(-1e30)
            .masked_fill(is_masked, 0)
        )
        gap = d - ((a.log_q + d).logsumexp(1, True) - normalizer)
        log_p = (a.log_q + gap).clamp_max(0)
        terms, change = divergence_terms(p := log_p.exp(), q, gap)
        probs, squares = probs + p, squares + change.square()
        totals = totals + torch.stack([terms.sum(1), -(p * log_p).sum(1)], 1)
    return probs, squares, totals


def divergence_terms(p: Tensor, q: Tensor, gap: Tensor) -> tuple[Tensor, Tensor]:
    """p·gap − (p − q), and p − q, for gap = log(p/q).

    Each term is of second order in the gap, so it does not matter that rounding keeps a sum from being one.
    """
    change = torch.where(gap < 1, q * gap.clamp_max(1).expm1(), p - q)
    return p * gap - change, change

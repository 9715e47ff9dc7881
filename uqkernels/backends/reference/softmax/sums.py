"""Sums over the draws of a softmax, a few draws at a time."""

import torch
from torch import Tensor

from uqkernels._core.torch_internals import concrete
from uqkernels.backends.interface.softmax import SoftmaxSums
from uqkernels.backends.reference.softmax import MASKED

# Elements of the draws in one step. The step's temporaries then stay in cache.
_AT_ONCE = 1 << 16


def softmax_sums(a: SoftmaxSums) -> tuple[Tensor, Tensor, Tensor]:
    q, is_masked, normalizer = a.log_q.exp(), a.log_q <= MASKED, a.log_q.logsumexp(1, True)
    probs, squares, totals = torch.zeros_like(q), torch.zeros_like(q), q.new_zeros(len(q), 2)
    for draws in a.draws.split(max(_AT_ONCE // max(concrete(q.numel()), 1), 1)):
        scaled = draws * a.scale if a.sd is None else draws * a.sd * a.scale
        d = scaled.clamp_min(-1e30).masked_fill(is_masked, 0)
        gap = d - ((a.log_q + d).logsumexp(2, True) - normalizer)
        log_p = (a.log_q + gap).clamp_max(0)
        terms, change = divergence_terms(p := log_p.exp(), q, gap)
        probs, squares = probs + p.sum(0), squares + change.square().sum(0)
        totals = totals + torch.stack([terms.sum((0, 2)), -(p * log_p).sum((0, 2))], 1)
    return probs, squares, totals


def divergence_terms(p: Tensor, q: Tensor, gap: Tensor) -> tuple[Tensor, Tensor]:
    """p·gap − (p − q), and p − q, for gap = log(p/q).

    Each term is of second order in the gap, so it does not matter that rounding keeps a sum from being one.
    """
    change = torch.where(gap < 1, q * gap.clamp_max(1).expm1(), p - q)
    return p * gap - change, change

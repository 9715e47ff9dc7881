"""The covariance under a variance of rank one, S = abᵀ: Σₜₛ (gₖₜᵀ diag(a) gₗₛ)(xₜᵀ diag(b) xₛ), with no G.

Ghost clipping is the case S = 1.
"""

import torch
from torch import Tensor

from uqkernels.engines.adjoint.gradients import Outer
from uqkernels.ops.adjoint import weighted_gram
from uqkernels.ops.fused import is_observed
from uqkernels.ops.variances import RankOne

# The kernels' tiles reach about this far over a Gram matrix's diagonal.
_OVERHANG = 16
# The share of a variance that may be lost to floating point.
_LARGEST_ERROR = 1e-3


class InputGrams:
    """x·diag(b)·xᵀ for one layer after another.

    On a CPU, projections of one input, such as queries and keys, share it if their b are proportional.
    That is so where each variance is constant along its rows, and not for fitted ones.
    """

    def __init__(self) -> None:
        self._last: tuple[Tensor, Tensor | None, Tensor, Tensor] | None = None

    def __call__(self, x: Tensor, spans: Tensor | None, weights: Tensor) -> Tensor:
        if self._last is not None and x.is_cpu:
            last_x, last_spans, last_weights, gram = self._last
            # `last_x` is alive and is never written to, so the same place means the same values.
            if _place(x) == _place(last_x) and weights.dtype == last_weights.dtype:
                ratio, slack = weights.max() / last_weights.max(), 4 * torch.finfo(weights.dtype).eps
                covers = last_spans is None or (spans is not None and torch.equal(spans, last_spans))
                if covers and torch.allclose(weights, ratio * last_weights, rtol=slack, atol=0):
                    return ratio * gram
        gram = weighted_gram(x, weights, spans).to(weights)
        self._last = x, spans, weights, gram
        return gram


def multiplications(count: int, tokens: int, outputs: int, width: int) -> float:
    """Those of `by_grams` for one example."""
    half = tokens * min(tokens, (tokens + _OVERHANG) / 2)
    return half * width + outputs * (half if count == 1 else count * tokens * (tokens + count))


def by_grams(outer: Outer, var: RankOne, grams: InputGrams) -> Tensor | None:
    """[B, K, K], or None if the terms cancel too far. It loses twice the digits that forming G does."""
    gram = grams(outer.inputs, outer.spans, var.columns)
    if len(outer.grads) == 1:
        of_grads = weighted_gram(outer.grads[0], var.rows, outer.spans)
        cov, squares = (of_grads * gram).sum((1, 2)).view(-1, 1, 1), of_grads.diagonal(dim1=1, dim2=2)[None]
    else:
        # Mixing each output's tokens by the inputs' matrix takes K products, and pairs of outputs K²/2.
        grads = outer.grads.to(var.rows)
        mixed = (gram @ grads).mul_(var.rows)
        cov = mixed.flatten(2).transpose(0, 1) @ grads.flatten(2).permute(1, 2, 0)
        cov = (cov + cov.mT) / 2
        squares = torch.linalg.vector_norm(grads, dim=3).square() * var.rows.max()  # An upper bound.
    # A GPU's host would have to wait for the answer.
    if not cov.is_cpu or is_observed((cov,)):
        return cov
    error = torch.finfo(cov.dtype).eps * (squares * gram.diagonal(dim1=1, dim2=2)).sum(2)
    variances = cov.diagonal(dim1=1, dim2=2).T
    return None if (error > _LARGEST_ERROR * variances).any() else cov


def _place(x: Tensor) -> tuple:
    return x.data_ptr(), x.shape, x.stride(), x.dtype, x.device

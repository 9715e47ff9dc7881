"""The sums from which all statistics of an uncertain softmax follow. No draw of it is stored."""

from torch import Tensor

from uqkernels.backends.buffers import dense
from uqkernels.backends.interface import Backend
from uqkernels.backends.interface.softmax import SoftmaxSums
from uqkernels.backends.reference import softmax as reference
from uqkernels.ops.fused import Outputs, fused_op


def softmax_sums(log_q: Tensor, draws: Tensor, sd: Tensor | None = None, scale: float = 1.0) -> Outputs:
    """Over the S draws p = softmax(log q + scale·sd·draws), the sums of p, (p − q)² and two totals.

    Args:
        log_q: [R, C], in float32 or wider, and no lower than `MASKED`.
        draws: [S, R, C], or [S, 1, C] if all rows share them. There is at least one.
        sd: [R, C], or None for 1.

    Returns:
        [R, C], [R, C], and [R, 2] with KL(p ‖ q) and the entropy of p.
    """
    sd = None if sd is None else sd.to(log_q).expand_as(log_q)
    return _OP(log_q, draws.to(log_q).expand(-1, *log_q.shape), sd, float(scale))


def _forward(backend: Backend, a: SoftmaxSums) -> Outputs:
    probs, squares = a.log_q.new_empty(a.log_q.shape), a.log_q.new_empty(a.log_q.shape)
    totals = a.log_q.new_empty(a.log_q.shape[0], 2)
    draws = a.draws if a.draws.stride(2) == 1 and not a.draws.is_neg() else dense(a.draws)
    sd = None if a.sd is None else dense(a.sd)
    backend.softmax_sums(SoftmaxSums(dense(a.log_q), draws, sd, a.scale), probs, squares, totals)
    return probs, squares, totals


_OP = fused_op("softmax_sums", "softmax", SoftmaxSums, 3, reference.softmax_sums, _forward)

"""The statistics of an uncertain softmax, and the steps of "margin". No draw of a softmax is stored."""

from collections.abc import Sequence

from torch import Tensor

from uqkernels._core.precision import HALF_DTYPES
from uqkernels._core.sizes import surely
from uqkernels.backends.buffers import all_dense, dense
from uqkernels.backends.interface import Backend
from uqkernels.backends.interface.softmax import (
    GaussianLogits,
    MarginCovariance,
    MarginDirections,
    SoftmaxSums,
)
from uqkernels.backends.reference.softmax import directions, sums, template
from uqkernels.backends.reference.softmax import draws as reference_draws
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
    return _SUMS(log_q, draws.to(log_q).expand(-1, *log_q.shape), sd, float(scale))


def softmax_statistics(
    mean: Tensor, cov: Tensor, normals: Tensor | None, few_normals: Tensor | None, temperature: float
) -> Outputs:
    """Of softmax(x / temperature) for Gaussian logits x. The arguments are those of `GaussianLogits`.

    All have one dtype, float32 or wider, and there are at most `FEW_CLASSES`.

    Returns:
        [2, R, C] with the mean and the variance of the probabilities, and [3, R] with the entropy of that
        mean, the expected entropy and the mutual information.
    """
    return _STATISTICS(mean, cov, normals, few_normals, temperature)


def margin_directions(
    logits: Tensor, slopes: Tensor | None, weight: Tensor, draws: Tensor | None, ranked: int, passes: int
) -> Tensor:
    """[passes, R, C]: the cotangents of the first directions, for `FEW_CLASSES` and `FEW_DIRECTIONS`."""
    return _DIRECTIONS(logits, slopes, _readable(weight, logits), draws, ranked, passes)[0]


def margin_covariance(
    logits: Tensor,
    slopes: Tensor | None,
    weight: Tensor,
    draws: Tensor | None,
    table: Tensor,
    head: Tensor | None,
    ranked: int,
    lines: Sequence[float],
) -> Outputs:
    """The variances and the covariance of the logits, from the `table` along `margin_directions`."""
    if head is not None and not surely(head.shape[0] == logits.shape[0]):
        head = head.expand(logits.shape[0], *head.shape[1:])
    numbers = *lines, *[None] * (4 - len(lines))
    return _COVARIANCE(
        logits, slopes, _readable(weight, logits), draws, table.to(logits), head, ranked, *numbers
    )


def _readable(weight: Tensor, logits: Tensor) -> Tensor:
    """The kernels read a half weight as it is."""
    is_readable = weight.device == logits.device and weight.dtype in (logits.dtype, *HALF_DTYPES)
    return weight if is_readable else weight.to(logits)


def _sums(backend: Backend, a: SoftmaxSums) -> Outputs:
    probs, squares = a.log_q.new_empty(a.log_q.shape), a.log_q.new_empty(a.log_q.shape)
    totals = a.log_q.new_empty(a.log_q.shape[0], 2)
    draws = a.draws if a.draws.stride(2) == 1 and not a.draws.is_neg() else dense(a.draws)
    sd = None if a.sd is None else dense(a.sd)
    backend.softmax_sums(SoftmaxSums(dense(a.log_q), draws, sd, a.scale), probs, squares, totals)
    return probs, squares, totals


def _statistics(backend: Backend, a: GaussianLogits) -> Outputs:
    rows, classes = a.mean.shape
    if a.cov.shape != (rows, classes, classes)[: max(a.cov.dim(), 2)]:
        raise ValueError(f"logits {list(a.mean.shape)} do not fit their covariance {list(a.cov.shape)}")
    by_class, by_row = a.mean.new_empty(2, rows, max(classes, 2)), a.mean.new_empty(3, rows)
    kernel = backend.sigmoid_statistics if a.normals is None else backend.softmax_statistics
    kernel(all_dense(a), by_class, by_row)
    return by_class, by_row


def _directions(backend: Backend, a: MarginDirections) -> Outputs:
    cotangents = a.logits.new_empty(a.passes, *a.logits.shape)
    backend.margin_directions(all_dense(a), cotangents)
    return (cotangents,)


def _covariance(backend: Backend, a: MarginCovariance) -> Outputs:
    rows, classes = a.logits.shape
    var, cov = a.logits.new_empty(rows, classes), a.logits.new_empty(rows, classes, classes)
    backend.margin_covariance(all_dense(a), var, cov)
    return var, cov


_SUMS = fused_op("softmax_sums", "softmax", SoftmaxSums, 3, sums.softmax_sums, _sums)
_STATISTICS = fused_op(
    "softmax_statistics", "softmax", GaussianLogits, 2, reference_draws.softmax_statistics, _statistics
)
_DIRECTIONS = fused_op(
    "margin_directions", "margin", MarginDirections, 1, directions.margin_directions, _directions
)
_COVARIANCE = fused_op(
    "margin_covariance", "margin", MarginCovariance, 2, template.margin_covariance, _covariance
)

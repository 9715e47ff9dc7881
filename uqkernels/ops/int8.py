"""Products in 8 bits, where an estimator allows them and they are faster. Each gives None where it is not."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from uqkernels._core import torch_internals
from uqkernels.backends.selection import active_backend, kernels
from uqkernels.ops.fused import needs_grad

# Below these, rounding the operands costs more than it saves: the rows, the multiplications for each element
# that a row reads or writes, and all multiplications.
_FEWEST_ROWS, _LEAST_REUSE, _LEAST_WORK = 256, 56, 1 << 23
_FEWEST_TOKENS = 16  # Or pixels, in one example.


class _Permission(threading.local):
    is_given = False


_permission = _Permission()


@contextmanager
def allowed(is_given: bool) -> Iterator[None]:
    """In this thread."""
    previous, _permission.is_given = _permission.is_given, is_given
    try:
        yield
    finally:
        _permission.is_given = previous


def times(
    x: Tensor, matrix: Tensor, *, is_variance: bool = False, out: Tensor | None = None
) -> Tensor | None:
    """x·matrix, from [..., K] and [K, N], added to a dense `out`. A variance's operands have no signs."""
    if not (int8 := _backend(x, matrix)):
        return None
    rows, (depth, width) = x.shape[:-1].numel(), matrix.shape
    result = x.new_empty(*x.shape[:-1], width) if out is None else out
    operands = x.reshape(1, rows, depth).mT, matrix, result.view(1, rows, width)
    int8.product(*operands, adds=out is not None, is_variance=is_variance)
    return result


def mixed_channels(images: Tensor, matrix: Tensor) -> Tensor | None:
    """[B, N, ...], from [B, K, ...] and [K, N]: a convolution whose window is one pixel."""
    if not (int8 := _backend(images.movedim(1, -1), matrix)) or images.shape[2:].numel() < _FEWEST_TOKENS:
        return None
    if images.stride(1) == 1:
        return None if (out := times(images.movedim(1, -1), matrix)) is None else out.movedim(-1, 1)
    out = images.new_empty(len(images), matrix.shape[1], *images.shape[2:])
    int8.product(images.flatten(2), matrix, out.flatten(2), is_weight_left=True)
    return out


def covariance(grads: Tensor, inputs: Tensor, weight_var: Tensor, spans: Tensor | None) -> Tensor | None:
    """As `gradient_covariance`."""
    int8 = _backend(grads, weight_var, inputs)
    if not int8 or grads.shape[2] < _FEWEST_TOKENS or len(grads) > int8.MOST_OUTPUTS:
        return None
    return int8.covariance(grads, inputs, weight_var, spans)


def _backend(left: Tensor, matrix: Tensor, *others: Tensor) -> Any:
    """For as much work as left·matrix."""
    # A recording would miss the kernel, and reading a size would fix it.
    if not _permission.is_given or torch_internals.dispatch_mode_active() or torch.jit.is_tracing():
        return None
    rows, tensors = left.shape[:-1].numel(), (left, matrix, *others)
    if rows < _FEWEST_ROWS or rows * matrix.numel() < _LEAST_WORK:
        return None
    if (
        matrix.numel() < _LEAST_REUSE * sum(matrix.shape)
        or needs_grad(tensors)
        or torch_internals.transform_active()
    ):
        return None
    if any(type(x) not in (Tensor, torch.nn.Parameter) or active_backend(x) != "cpu" for x in tensors):
        return None
    int8: Any = kernels("int8")
    return int8 if int8.kernels() else None

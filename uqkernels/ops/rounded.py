"""Products of rounded operands: bytes on a CPU, and bfloat16 on a GPU's tensor cores.

Each gives None unless an estimator has allowed it, and it is faster than torch's own product. Each keeps
the error that docs/precision.md states, whatever its operands are.
"""

import math
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch.nn.functional as F
from torch import Tensor

from uqkernels._core import torch_internals
from uqkernels.backends import bfloat16
from uqkernels.backends.interface import Covariance, Epilogue
from uqkernels.backends.selection import active_backend, kernels
from uqkernels.ops.fused import is_observed, is_trusted, needs_grad
from uqkernels.ops.kept import Kept

# Below these, rounding the operands costs more than it saves: the rows, with a weight that is packed anew or
# kept; the multiplications for each element that a row reads or writes; and all multiplications.
_FEWEST_ROWS, _FEWEST_ROWS_IF_KEPT, _LEAST_REUSE, _LEAST_WORK = 256, 16, 56, 1 << 23
_FEWEST_TOKENS = 16  # Or pixels, in one example.
_FEWEST_CHANNELS = 256  # The outputs of a convolution whose windows must be copied out.
# Torch reorders a convolution's operands too, so rounding pays sooner there: the rows, and the reuse.
_FEWEST_PIXELS, _LEAST_REUSE_OF_PIXELS = 128, 48


class Derived(NamedTuple):
    """A matrix that `make` forms from a weight and from a `source` that never changes, such as W² + S."""

    name: str
    source: Any
    make: Callable[[], Tensor]


class _Permission(threading.local):
    kept: Kept | None = None
    of_weights = True
    products = 0


_permission = _Permission()


@contextmanager
def allowed(kept: Kept | None, of_weights: bool = True) -> Iterator[None]:
    """In this thread, with a place for the packed weights. None forbids them.

    Without `of_weights`, `times` declines, and only noise is rounded.
    """
    previous = _permission.kept, _permission.of_weights, _permission.products
    _permission.kept, _permission.of_weights, _permission.products = kept, of_weights, 0
    try:
        yield
    finally:
        _permission.kept, _permission.of_weights, _permission.products = previous


def times(
    x: Tensor,
    matrix: Tensor,
    *,
    derived: Derived | None = None,
    is_variance: bool = False,
    addend: Tensor | None = None,
    low_rank: tuple[Tensor, Tensor] | None = None,
) -> Tensor | None:
    """x·matrix, from [..., K] and [K, N], plus the `addend`.

    Args:
        derived: stands in for `matrix`, whose shape it has.
        is_variance: whether the operands have no signs.
        low_rank: [S, rows, 8] and [S, 8, N], whose product is added too. Then x is [S, rows, K].
    """
    backend = _permission.of_weights and backend_for(x, matrix)
    if not backend or not _is_large(x, matrix, _FEWEST_ROWS_IF_KEPT):
        return None
    name, source, make = derived or Derived("weight", None, lambda: matrix)

    def pack() -> Any:
        return backend.packed(make(), is_variance)

    assert _permission.kept
    weight = _permission.kept.get(matrix, (name, backend.format_name()), source, pack)
    if weight is None and not _is_large(x, matrix, _FEWEST_ROWS):
        return None
    _permission.products += backend is not bfloat16
    epilogue = Epilogue(addend, None, *(low_rank or (None, None)))
    return backend.product(x, pack() if weight is None else weight, make, epilogue, compares_rows=True)


def convolution(
    images: Tensor,
    weight: Tensor,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
    *,
    is_mirrored: bool = False,
) -> Tensor | None:
    """A convolution with no bias, whose window may be mirrored. Only a CPU has it."""
    dims, backend = weight.dim() - 2, backend_for(images, weight)
    if (
        not backend
        or backend is bfloat16
        or groups != 1
        or isinstance(padding, str)
        or images.dim() != dims + 2
    ):
        return None
    strides, pads, steps = (
        [x] * dims if isinstance(x, int) else list(x) * (dims // len(x)) for x in (stride, padding, dilation)
    )
    window = weight.shape[2:]
    spans = [step * (size - 1) + 1 for step, size in zip(steps, window, strict=True)]
    pixels = [
        (n + 2 * pad - span) // jump + 1
        for n, pad, span, jump in zip(images.shape[2:], pads, spans, strides, strict=True)
    ]
    is_pointwise = {*window, *strides} == {1} and not any(pads)
    if math.prod(pixels) < _FEWEST_TOKENS or (not is_pointwise and len(weight) < _FEWEST_CHANNELS):
        return None
    least = (_FEWEST_PIXELS, _LEAST_REUSE_OF_PIXELS) if is_pointwise else (_FEWEST_ROWS, _LEAST_REUSE)
    if not _is_worth(len(images) * math.prod(pixels), (weight[0].numel(), len(weight)), *least):
        return None
    matrix = (
        (weight.flip(list(range(-dims, 0))) if is_mirrored and window.numel() > 1 else weight).flatten(1).T
    )
    if is_pointwise and images.stride(1) == 1:
        rows = times(images.movedim(1, -1), matrix)
        return None if rows is None else rows.movedim(-1, 1)
    out = images.new_empty(len(images), len(weight), *pixels)
    patches = images if is_pointwise else _patches(images, spans, strides, pads, steps)
    _permission.products += 1
    backend.mix_channels(patches, matrix, out.flatten(2))
    return out


def covariance(grads: Tensor, inputs: Tensor, weight_var: Tensor, spans: Tensor | None) -> Tensor | None:
    """As `gradient_covariance`. Only a CPU has it: a GPU's own kernel runs on the tensor cores."""
    backend = backend_for(grads, weight_var, inputs)
    if not backend or backend is bfloat16:
        return None
    if not _is_large(grads, weight_var, _FEWEST_ROWS_IF_KEPT) or grads.shape[2] < _FEWEST_TOKENS:
        return None
    return backend.covariance(Covariance(grads, inputs, weight_var, spans))


def is_allowed() -> bool:
    return _permission.kept is not None


def products_in_bytes() -> int:
    """How many products and convolutions have been taken in 8 bits since `restart_count`."""
    return _permission.products


def restart_count() -> None:
    _permission.products = 0


def compares_rows() -> bool:
    """Whether a row's rounding may depend on its neighbours. In `generate` a cache changes those."""
    return _permission.of_weights


def backend_for(*tensors: Tensor) -> Any:
    """The module that would round these operands, or None if they may not be rounded."""
    # A recording would miss the kernel.
    if (
        _permission.kept is None
        or is_observed(tensors)
        or needs_grad(tensors)
        or torch_internals.transform_active()
    ):
        return None
    if all(map(bfloat16.serves, tensors)):
        return bfloat16 if is_trusted("rounded", tensors[0]) else None
    if any(active_backend(x) != "cpu" for x in tensors):
        return None
    int8: Any = kernels("int8")
    return int8 if int8.kernels() and is_trusted("rounded", tensors[0]) else None


def _is_large(left: Tensor, matrix: Tensor, fewest_rows: int) -> bool:
    return _is_worth(left.shape[:-1].numel(), matrix.shape, fewest_rows, _LEAST_REUSE)


def _is_worth(rows: int, shape: Sequence[int], fewest_rows: int, reuse: int) -> bool:
    size = math.prod(shape)
    return rows >= fewest_rows and rows * size >= _LEAST_WORK and size >= reuse * sum(shape)


def _patches(
    images: Tensor, spans: Sequence[int], strides: Sequence[int], pads: Sequence[int], steps: Sequence[int]
) -> Tensor:
    """A view, [B, C, *window, *pixels]."""
    x, dims = F.pad(images, [pad for pad in reversed(pads) for _ in range(2)]), len(spans)
    for dim in range(dims):
        x = x.unfold(2 + dim, spans[dim], strides[dim])[..., :: steps[dim]]
    return x.movedim(list(range(2, 2 + dims)), list(range(-dims, 0)))

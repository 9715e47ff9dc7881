"""The products that take gradients back through a linear layer or a convolution.

Each also says whether it ran in 8 bits, as the sweep must then check that the errors are not amplified. That
answer is a bool, or in a graph a boolean tensor.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from uqkernels._core.graphs import is_in_graph
from uqkernels._core.sizes import numel, surely
from uqkernels.backends.interface.adjoint import BackwardConvolution, BackwardProduct
from uqkernels.ops import rounded
from uqkernels.ops.adaptive import AdaptiveOp
from uqkernels.ops.cache import weight_cache
from uqkernels.ops.fused import Outputs
from uqkernels.ops.matmul import matmul
from uqkernels.ops.rounded import DerivedMatrix, Rounding

Flag = bool | Tensor

# With fewer rows, a product is bound by the weight's bytes. A packed weight's checksum reads those too,
# and so does redoing a heavy token. So a CPU reads only them, and rounds nothing.
_FEWEST_ROUNDED_ROWS = 32
# Torch reorders a convolution's operands too, so a pointwise one pays with fewer rows and less reuse.
_FEWEST_PIXELS, _LEAST_REUSE_OF_PIXELS = 128, 48
# With a window, the patches must be copied out, which only so many output channels repay.
_FEWEST_CHANNELS = 256


def backward_product(
    grads: Tensor,
    matrix: Tensor,
    is_live: Tensor | None,
    owners: tuple[int, int],
    rounding: Rounding | None,
) -> tuple[Tensor, Flag]:
    """grads·matrix, from [K, rows, out] and [out, in]. Rows that are not live are zero, and cost nothing.

    Args:
        owners: the number of examples, and how many rows in a run belong to one.
    """
    matrix = rounded.as_operand(matrix, grads)
    if rounding is not None and _may_take_kernels(grads, matrix):
        out, flag = _PRODUCT(
            BackwardProduct(grads, matrix, is_live, *owners, True, rounding.is_parameter(matrix))
        )
        return out, False if surely(numel(grads.shape[:2]) < _FEWEST_ROUNDED_ROWS) else _read(flag)
    matrix = matrix.to(grads.dtype)
    if is_live is None:
        return matmul(grads, matrix), False
    return _PRODUCT(BackwardProduct(grads, matrix, is_live, *owners, False, False))[0], False


def _may_take_kernels(grads: Tensor, matrix: Tensor) -> bool:
    return rounded.may_round(grads, matrix) or (
        grads.is_cpu and _is_worth_streaming(matrix) and rounded.has_kernels(grads, matrix)
    )


def _is_worth_streaming(matrix: Tensor) -> bool:
    return rounded.may_pay(_FEWEST_ROUNDED_ROWS, matrix.shape, 0)


def backward_convolution(
    grads: Tensor, weight: Tensor, padding: Sequence[int], dilation: Sequence[int], rounding: Rounding
) -> tuple[Tensor, Flag] | None:
    """The gradients of the images of a convolution without strides or groups. None if it is never rounded."""
    a = BackwardConvolution(grads, weight, list(padding), list(dilation), rounding.is_parameter(weight))
    if not grads.is_cpu or not _may_pay(a) or not rounded.has_kernels(grads, weight):
        return None
    out, flag = _CONVOLUTION(a)
    return out, _read(flag)


def _read(flag: Tensor) -> Flag:
    if not flag.is_cpu:
        return False
    return flag if is_in_graph(flag) else bool(flag)


def _flag(like: Tensor, value: bool) -> Tensor:
    return like.new_full((), value, dtype=torch.bool)


def _product(a: BackwardProduct) -> Outputs:
    int8 = rounded.int8_for(a.grads, a.matrix) if a.may_round else None
    if int8 is None:
        return _of_live_rows(a, a.may_round), _flag(a.grads, False)
    count, tokens, _ = a.grads.shape
    rows = count * (tokens if a.is_live is None else int(a.is_live.count_nonzero()))
    if rows >= _FEWEST_ROUNDED_ROWS:
        matrix = DerivedMatrix("weight", [a.matrix], lambda: a.matrix)
        if weight := matrix.packed_for(int8, rows, a.matrix.shape, a.is_parameter):
            return int8.backward_product(a, weight), _flag(a.grads, True)
    elif _is_worth_streaming(a.matrix):
        return int8.streamed_product(a.grads, a.matrix, a.is_live), _flag(a.grads, False)
    return _of_live_rows(a, may_round=False), _flag(a.grads, False)


def _of_live_rows(a: BackwardProduct, may_round: bool) -> Tensor:
    """At full precision, or by a GPU's rounded one. That keeps 16 bits, and so needs no check."""
    live = None if a.is_live is None or a.is_live.all() else a.is_live.nonzero()[:, 0]
    grads = a.grads if live is None else a.grads.index_select(1, live)
    out = rounded.try_product(grads, a.matrix, a.is_parameter) if may_round else None
    if out is None:
        out = matmul(grads, a.matrix.to(grads.dtype))
    return out if live is None else out.new_zeros(*a.grads.shape[:2], out.shape[2]).index_copy_(1, live, out)


def _blank_product(a: BackwardProduct) -> Outputs:
    return a.grads.new_empty(*a.grads.shape[:2], a.matrix.shape[1]), a.grads.new_empty((), dtype=torch.bool)


def _margins(a: BackwardConvolution) -> list[int]:
    """The transpose is the convolution with the mirrored kernel, and with this padding."""
    window = a.weight.shape[2:]
    return [step * (size - 1) - pad for step, size, pad in zip(a.dilation, window, a.padding, strict=True)]


def _pixels(a: BackwardConvolution) -> list[int]:
    """Those of the result."""
    return [
        n + margin - pad for n, margin, pad in zip(a.grads.shape[2:], _margins(a), a.padding, strict=True)
    ]


def _may_pay(a: BackwardConvolution) -> bool:
    outputs, inputs, *window = a.weight.shape
    pixels = numel(_pixels(a))
    if min(_margins(a)) < 0 or surely(pixels < rounded.FEWEST_TOKENS):
        return False
    rows, shape = a.grads.shape[0] * pixels, (outputs * numel(window), inputs)
    has_window = numel(window) > 1
    if has_window and inputs < _FEWEST_CHANNELS:
        return False
    fewest_rows = rounded.FEWEST_ROWS if has_window else _FEWEST_PIXELS
    if a.is_parameter:  # It stays packed.
        fewest_rows = _FEWEST_ROUNDED_ROWS
    return rounded.may_pay(rows, shape, fewest_rows, None if has_window else _LEAST_REUSE_OF_PIXELS)


def _convolution(a: BackwardConvolution) -> Outputs:
    out = _in_bytes(a) if _may_pay(a) else None
    if out is not None:
        return out, _flag(out, True)
    ones, zeros = [1] * len(a.padding), [0] * len(a.padding)
    out = torch.convolution(a.grads, a.weight, None, ones, a.padding, a.dilation, True, zeros, 1)
    return out, _flag(out, False)


def _in_bytes(a: BackwardConvolution) -> Tensor | None:
    int8 = rounded.int8_for(a.grads, a.weight)
    if int8 is None:
        return None
    has_window = numel(a.weight.shape[2:]) > 1

    def matrix() -> Tensor:
        kernel = a.weight.transpose(0, 1)
        return (kernel.flip(list(range(2, kernel.dim()))) if has_window else kernel).flatten(1).T

    def pack() -> object:
        return int8.packed(matrix(), False, is_left=True)

    if not has_window and a.grads.stride(1) == 1:
        rows = rounded.try_product(a.grads.movedim(1, -1), matrix(), a.is_parameter)
        return None if rows is None else rows.movedim(-1, 1)
    name = "convolution", int8.format_name()
    weight = weight_cache.of_weights([a.weight], name, pack) if a.is_parameter else pack()
    out = a.grads.new_empty(len(a.grads), a.weight.shape[1], *_pixels(a))
    int8.mix_channels(_patches(a) if has_window else a.grads, weight, matrix, out.flatten(2))
    return out


def _patches(a: BackwardConvolution) -> Tensor:
    """A view of the padded gradients, [B, C, *window, *pixels]."""
    x = F.pad(a.grads, [margin for margin in reversed(_margins(a)) for _ in range(2)])
    dims = len(a.dilation)
    for dim, step in enumerate(a.dilation, 2):
        x = x.unfold(dim, step * (a.weight.shape[dim] - 1) + 1, 1)[..., ::step]
    return x.movedim(list(range(2, 2 + dims)), list(range(-dims, 0)))


def _blank_convolution(a: BackwardConvolution) -> Outputs:
    batch, channels, pixels = a.grads.shape[0], a.weight.shape[1], _pixels(a)
    if surely(a.grads.stride(1) == 1):
        out = a.grads.new_empty(batch, *pixels, channels).movedim(-1, 1)
    else:
        out = a.grads.new_empty(batch, channels, *pixels)
    return out, a.grads.new_empty((), dtype=torch.bool)


_PRODUCT = AdaptiveOp("backward_product", BackwardProduct, 2, _product, _blank_product)
_CONVOLUTION = AdaptiveOp("backward_convolution", BackwardConvolution, 2, _convolution, _blank_convolution)

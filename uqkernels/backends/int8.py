"""The CPU's products in 8 bits. Each estimates its own rounding noise, and redoes in floating point the rows
or the examples where that is too large. docs/precision.md states the errors.

A term aₖ·bₖ is the same with aₖ/c and c·bₖ, but its rounding is not: a factor that is small beside its
neighbours would be lost, however large its partner. So both products first choose such a c for each k.

A tuple among a kernel's arguments is a struct of csrc/cpu/int8/kernels.h.
"""

import importlib
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from uqkernels._core.precision import without_autocast
from uqkernels.backends import cpu
from uqkernels.backends.buffers import all_dense, arrays, ceil_div, dense
from uqkernels.backends.cpu import native
from uqkernels.backends.interface.adjoint import Epilogue, GradientCovariance

_C = importlib.import_module("uqkernels._C")

INSTRUCTION_SETS = _C.INT8
_TINY = 2.0**-100
# Images are packed about so many elements at a time.
_LARGEST_COPY = 1 << 22
# The shares of Σ S·G² that the rounding noise may have. The sum of the noise adds half its share to an sd.
# The noise in one element moves an sd by the root of its share, at worst, if that element is the whole sum.
_SHARE_OF_NOISE, _SHARE_OF_ONE_ELEMENT = 0.01, 0.0075**2


class Bytes(NamedTuple):
    """Matrices of the `shape` [batch, depth, width], packed for one side of a product."""

    data: Tensor
    is_left: bool
    shape: torch.Size

    def operand(self) -> tuple:
        """As `PackedMatrices`."""
        return self.data.data_ptr(), self.is_left, *self.shape


class Packed(NamedTuple):
    """A weight, [depth, width], and the `sizes` that its rows were divided by."""

    bytes: Bytes
    sizes: Tensor
    is_variance: bool


def kernels() -> Any:
    """The 8-bit kernels of the instruction set in use, or None if it has no fast sum of products of bytes."""
    return INSTRUCTION_SETS.get(native.instruction_set)


def format_name() -> str:
    return native.instruction_set


def packed(matrix: Tensor, is_variance: bool, is_left: bool = False) -> Packed:
    """Each row is divided by its size, and `product` multiplies the other operand by that size."""
    matrices = _lined_up(matrix[None])
    sizes = _sizes(matrices)
    return Packed(_to_bytes(is_left, matrices, sizes.clamp_min(_TINY).reciprocal_()), sizes, is_variance)


def product(
    x: Tensor, weight: Packed, unrounded: Callable[[], Tensor], epilogue: Epilogue, compares_rows: bool
) -> Tensor:
    """x·weight, through the `epilogue`.

    Args:
        unrounded: gives the matrix that was packed. It is called only if a row must be redone.
        compares_rows: whether the noise must also be small beside the differences of neighbouring rows.
    """
    rows = x.reshape(-1, x.shape[-1])
    like = x if epilogue.addend is None else epilogue.addend
    out = like.new_empty(len(rows), weight.bytes.shape[2])
    left = _to_bytes(True, _lined_up(rows.T[None]), weight.sizes)
    run = x.shape[-2] if x.dim() > 1 else 1
    coarse = _multiply(left, weight.bytes, out, epilogue, run, weight.is_variance, compares_rows)
    if coarse is not None:
        index = coarse.nonzero()[:, 0]
        with without_autocast(x.device):
            exact = rows[index] @ unrounded().to(x.dtype)
            out[index] = _finished(exact, index, run, epilogue).to(out.dtype)
    return out.view(*x.shape[:-1], -1)


def _finished(products: Tensor, index: Tensor, run: int, epilogue: Epilogue) -> Tensor:
    """The epilogue of the rows at `index`. Each `run` of rows belongs to one draw."""
    addend, flips, shares, loadings = epilogue
    draws = index // run
    if flips is not None:
        products = products * flips[draws]
    if shares is not None and loadings is not None:
        # Each row's shares stand under its own draw, with zeros under the others.
        placed = shares.new_zeros(len(index), *loadings.shape[:2])
        placed[torch.arange(len(index), device=index.device), draws] = shares[draws, index % run]
        products = products + placed.flatten(1) @ loadings.flatten(0, 1)
    return products if addend is None else products + addend.flatten(0, -2)[index]


def mix_channels(images: Tensor, matrix: Tensor, out: Tensor) -> None:
    """matrixᵀ·image for each of the `images`, seen as [B, depth, pixels], into the dense `out`."""
    weight = packed(matrix, False, is_left=True)
    count = max(_LARGEST_COPY // images[0].numel(), 1)
    for some, results in zip(images.split(count), out.split(count), strict=True):
        patches = _lined_up(some.reshape(len(some), len(matrix), -1))
        coarse = _multiply(weight.bytes, _to_bytes(False, patches, weight.sizes), results, Epilogue())
        if coarse is None:
            continue
        for image, channels in enumerate(coarse.view(len(some), -1)):
            with without_autocast(out.device):
                results[image, channels] = matrix.T[channels].to(out.dtype) @ patches[image]


def covariance(a: GradientCovariance) -> Tensor | None:
    """As `gradient_covariance`. Each token's gradient and input are brought to one size."""
    count, batch, tokens, rows = a.grads.shape
    columns = a.inputs.shape[2]
    if count > _C.INT8_OUTPUTS:
        return None
    grads, inputs, weight_var = _lined_up(a.grads.flatten(0, 1)), _lined_up(a.inputs), dense(a.weight_var)
    spans = None if a.spans is None else dense(a.spans)
    g = _sizes(grads).view(count, batch, tokens).amax(0).sqrt_()
    x = _sizes(inputs).sqrt_()
    left = _to_bytes(True, grads, x / g.clamp_min(_TINY**0.5), spans)
    right = _to_bytes(False, inputs, g / x.clamp_min(_TINY**0.5), spans)

    pieces = ceil_div(rows, _C.INT8_PIECE) * ceil_div(columns, _C.INT8_PIECE)
    sums, noise = g.new_empty((batch, pieces, count, count)), g.new_empty((batch, pieces, count, 2))
    operands = left.operand(), right.operand(), *arrays(weight_var), _address(spans)
    kernels().covariance(*operands, tuple(arrays(sums, noise)), torch.get_num_threads())

    # A piece that is all noise inflates the total, and can hide others until it is redone.
    while (coarse := _coarse_pieces(sums, noise)).any():
        for piece in coarse.any(0).nonzero()[:, 0].tolist():
            examples = coarse[:, piece].nonzero()[:, 0]
            sums[examples, piece] = _unrounded_piece(a, piece, examples)
        noise[coarse] = -torch.inf
    return sums.sum(1)


def _coarse_pieces(sums: Tensor, noise: Tensor) -> Tensor:
    """Whether each example's piece of the weight has too much noise, [B, pieces]."""
    variances = sums.diagonal(dim1=2, dim2=3)
    total = variances.sum(1, keepdim=True)
    in_all, in_one_element = noise.unbind(3)
    is_coarse = in_all > _SHARE_OF_NOISE / 2 * (variances + total / sums.shape[1])
    return (is_coarse | (in_one_element > _SHARE_OF_ONE_ELEMENT * total)).any(2)


def _unrounded_piece(a: GradientCovariance, piece: int, examples: Tensor) -> Tensor:
    side = _C.INT8_PIECE
    down, across = divmod(piece, ceil_div(a.inputs.shape[2], side))
    rows, columns = slice(down * side, (down + 1) * side), slice(across * side, (across + 1) * side)
    grads, inputs = a.grads[..., rows][:, examples], a.inputs[..., columns][examples]
    spans = None if a.spans is None else a.spans[examples]
    cov = grads.new_empty((len(examples), len(grads), len(grads)), dtype=torch.float32)
    cpu.covariance_forward(
        all_dense(GradientCovariance(grads, inputs, a.weight_var[rows, columns], spans)), cov
    )
    return cov


def square_sums(x: Tensor, weights: Tensor) -> Tensor:
    """Σ weights·x² along the last dimension of [batch, rows, width]. The batch cycles through `weights`."""
    x, weights = _lined_up(x), dense(weights.float())
    sums = weights.new_empty(x.shape[:2])
    kernels().square_sums(
        _matrices(x), *arrays(weights), len(weights), *arrays(sums), torch.get_num_threads()
    )
    return sums


def _multiply(
    left: Bytes,
    right: Bytes,
    out: Tensor,
    epilogue: Epilogue,
    run: int = 1,
    is_variance: bool = False,
    compares_rows: bool = True,
) -> Tensor | None:
    """Fills `out`. Returns a boolean for each of its rows that says whether it is too coarse, if any is."""
    rows = out.shape[:-1].numel()
    votes = out.new_empty((ceil_div(out.shape[-1], _C.INT8_STRIP), rows, 2), dtype=torch.int32)
    is_coarse = out.new_empty(rows, dtype=torch.bool)
    check = is_variance, compares_rows, votes.data_ptr(), is_coarse.data_ptr()
    addend = None if epilogue.addend is None else dense(epilogue.addend)
    noise = [None if x is None else dense(x.float()) for x in epilogue[1:]]
    operands = left.operand(), right.operand(), (*arrays(addend, *noise), run), check
    coarse_rows = kernels().multiply(*operands, *arrays(out), torch.get_num_threads())
    return is_coarse if coarse_rows else None


def _address(x: Tensor | None) -> int:
    return 0 if x is None else x.data_ptr()


def _lined_up(x: Tensor) -> Tensor:
    """x, with a stride of 1 along its depth or its width."""
    if 1 not in x.stride()[1:]:
        x = x.clone(memory_format=torch.contiguous_format)
    return x.resolve_neg()


def _matrices(x: Tensor) -> tuple:
    return *arrays(x), *x.shape, *x.stride()


def _sizes(x: Tensor) -> Tensor:
    """Each row's absolute sum. With its maximum, one outlier would shrink the rest of the row to zeros."""
    sizes = x.new_empty(x.shape[:2], dtype=torch.float32)
    kernels().absolute_sums(_matrices(x), *arrays(sizes), torch.get_num_threads())
    return sizes


def _to_bytes(is_left: bool, x: Tensor, factors: Tensor, spans: Tensor | None = None) -> Bytes:
    data = x.new_empty(len(x) * kernels().packed_bytes(is_left, *x.shape[1:]), dtype=torch.uint8)
    result = Bytes(data, is_left, x.shape)
    balance = *arrays(factors), len(factors), _address(spans)
    kernels().pack(_matrices(x), balance, result.operand(), torch.get_num_threads())
    return result

"""The CPU's products in 8 bits. Each estimates its own rounding noise, and redoes in floating point the rows
or the examples where that is too large. docs/reference/precision.md states the errors.

Operands are read, and results written, in their own dtypes. A tuple among a kernel's arguments is a struct of
csrc/cpu/int8/kernels.h.

The operands are balanced much as in SmoothQuant (Xiao et al., 2023), rotated, and rounded in blocks. These
are the limits on the noise's standard deviation:

- A row of gradients or tangents: about 4% of a typical element, after the row's mean is taken out.
- Two neighbouring rows: about 10% of their typical difference, which is what a norm over tokens leaves.
- A row of variances: 4% of each element.
- An example's variance from one weight: 1% of it, with no one element moving its sd by more than 0.75%.
- An example's variance from all weights: the terms may cancel over the tokens to a sixteenth, and 16 channels
  or more must share the variance. Otherwise the whole backward pass is redone.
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
from uqkernels.backends.cpu.native import address
from uqkernels.backends.interface.adjoint import BackwardProduct, Epilogue, GradientCovariance

_C = importlib.import_module("uqkernels._C")

INSTRUCTION_SETS = _C.INT8
# Images are packed about so many elements at a time.
_LARGEST_COPY = 1 << 22
# Up to so many rows, an exact product is bound by reading the matrix, which ours does faster than torch's.
MOST_STREAMED_ROWS = 32

_NO_TOKENS = 0, 0, 0, 0
_NO_EPILOGUE = *arrays(None, None, None, None), 1


class Packed(NamedTuple):
    """A weight in bytes, and the `sizes` that its rows were divided by. `operand` is its `PackedWeight`."""

    bytes: Tensor
    sizes: Tensor
    operand: tuple
    width: int
    is_variance: bool


def kernels() -> Any:
    """The 8-bit kernels of the instruction set in use, or None if it has no fast sum of products of bytes."""
    return INSTRUCTION_SETS.get(native.instruction_set)


def format_name() -> str:
    return native.instruction_set


def packed(matrix: Tensor, is_variance: bool, is_left: bool = False) -> Packed:
    """Each row is divided by its size, and `product` multiplies the other operand by that size."""
    matrix, (depth, width) = _lined_up(matrix), matrix.shape
    data = matrix.new_empty(kernels().packed_bytes(is_left, depth, width), dtype=torch.uint8)
    sizes = matrix.new_empty(depth, dtype=torch.float32)
    operand = address(data), is_left, depth, width, *arrays(sizes)
    kernels().pack_weight(_matrices(matrix), operand, torch.get_num_threads())
    return Packed(data, sizes, operand, width, is_variance)


def packed_variances(var: Tensor) -> Tensor:
    """A matrix of variances in bfloat16, in the order in which `covariance` reads them."""
    var = _lined_up(var)
    padded = [ceil_div(size, _C.INT8_STRIP) * _C.INT8_STRIP for size in var.shape]
    tiles = var.new_empty(padded, dtype=torch.bfloat16)
    kernels().pack_variances(_matrices(var), address(tiles), torch.get_num_threads())
    return tiles


def product(
    x: Tensor, weight: Packed, unrounded: Callable[[], Tensor], epilogue: Epilogue, compares_rows: bool
) -> Tensor:
    """x·weight, through the `epilogue`.

    Args:
        unrounded: gives the matrix that was packed. It is called only if a row must be redone.
        compares_rows: whether the noise must also be small beside the differences of neighbouring rows.
    """
    rows = _lined_up(x.reshape(-1, x.shape[-1]))
    like = x if epilogue.addend is None else epilogue.addend
    out = like.new_empty(len(rows), weight.width)
    run = x.shape[-2] if x.dim() > 1 else 1
    addend = None if epilogue.addend is None else dense(epilogue.addend)
    noise = [None if x is None else dense(x.float()) for x in epilogue[1:]]
    steps = *arrays(addend, *noise), run
    coarse = _multiply(_columns(rows), weight, out, _NO_TOKENS, steps, compares_rows)
    if coarse is not None:
        index = coarse.nonzero()[:, 0]
        with without_autocast(x.device):
            exact = rows[index] @ unrounded().to(x.dtype)
            out[index] = _finished(exact, index, run, epilogue).to(out.dtype)
    return out.view(*x.shape[:-1], -1)


def backward_product(a: BackwardProduct, weight: Packed) -> Tensor:
    """Rows that are not live are skipped. A token that holds most of its example's gradient is redone."""
    grads, is_live = dense(a.grads), None if a.is_live is None else dense(a.is_live)
    count, rows, _ = grads.shape
    out = grads.new_empty((count, rows, weight.width))
    tokens = address(is_live), rows, a.examples, a.block
    coarse = _multiply(_columns(grads), weight, out, tokens)
    if coarse is None:
        return out
    if int(coarse.count_nonzero()) <= MOST_STREAMED_ROWS:
        _multiply_exactly(grads, a.matrix, coarse, out)
    else:
        index = coarse.nonzero()[:, 0]
        with without_autocast(out.device):
            out.flatten(0, 1)[index] = grads.flatten(0, 1)[index] @ a.matrix.to(grads.dtype)
    return out


def streamed_product(grads: Tensor, matrix: Tensor, is_live: Tensor | None) -> Tensor:
    """`backward_product` of a few rows, with nothing rounded. It reads the matrix itself, and only once."""
    allocate = grads.new_empty if is_live is None else grads.new_zeros
    out = allocate((*grads.shape[:2], matrix.shape[1]))
    _multiply_exactly(dense(grads), matrix, None if is_live is None else dense(is_live), out)
    return out


def _multiply_exactly(rows: Tensor, matrix: Tensor, is_chosen: Tensor | None, out: Tensor) -> None:
    matrix, period = _lined_up(matrix), 1 if is_chosen is None else is_chosen.numel()
    operands = _columns(rows), _matrices(matrix), address(is_chosen), period
    kernels().multiply_exactly(*operands, *arrays(out), torch.get_num_threads())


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


def mix_channels(images: Tensor, weight: Packed, unrounded: Callable[[], Tensor], out: Tensor) -> None:
    """weightᵀ·image for each of the `images`, seen as [B, depth, pixels], into the dense `out`.

    The weight was packed for the left side.
    """
    count = max(_LARGEST_COPY * len(images) // images.numel(), 1)
    runs = (
        [(images, out)] if count >= len(images) else zip(images.split(count), out.split(count), strict=True)
    )
    for some, results in runs:
        patches = _lined_up(some.reshape(len(some), len(weight.sizes), -1))
        coarse = _multiply(_matrices(patches), weight, results)
        if coarse is None:
            continue
        matrix = unrounded()
        for image, channels in enumerate(coarse.view(len(some), -1)):
            with without_autocast(out.device):
                results[image, channels] = matrix.T[channels].to(out.dtype) @ patches[image]


def covariance(
    a: GradientCovariance, tiles: Tensor | None = None, gross: tuple[Tensor, Tensor, Tensor] | None = None
) -> Tensor | None:
    """As `gradient_covariance`, with the variances rounded to bfloat16.

    Args:
        tiles: `packed_variances`. Without them, each example rounds the variances as it reads them.
        gross: the dense, float32 tensors of `GrossSums`, the last of which is filled.
    """
    count, batch, _, rows = a.grads.shape
    if count > _C.INT8_OUTPUTS:
        return None
    grads, inputs = _lined_up(a.grads if count == 1 else a.grads.flatten(0, 1)), _lined_up(a.inputs)
    var, spans = _lined_up(a.weight_var), None if a.spans is None else dense(a.spans)
    pieces = ceil_div(rows, _C.INT8_PIECE) * ceil_div(inputs.shape[2], _C.INT8_PIECE)
    values = grads.new_empty((batch, pieces, count, count + _C.INT8_PIECE_CHECKS), dtype=torch.float32)
    cov = values.new_empty((batch, count, count))
    operands = _matrices(grads), _matrices(inputs), (_matrices(var), address(tiles)), address(spans)
    results = (*arrays(values), batch, pieces, count), *arrays(cov)
    gross_sums = tuple(arrays(*gross or (None, None, None)))
    marked = kernels().covariance(*operands, gross_sums, *results, torch.get_num_threads())
    # A piece that is all noise inflates the total, and can hide others until it is redone.
    while marked and _redo_pieces(a, values):
        marked = kernels().sum_pieces(*results)
    return cov


def _redo_pieces(a: GradientCovariance, values: Tensor) -> bool:
    """Replaces those among the `values` of `Pieces` that are marked. Returns whether there were any."""
    count, is_coarse = len(a.grads), values[..., -1].any(2)
    pieces = is_coarse.any(0).nonzero()[:, 0].tolist()
    for piece in pieces:
        examples = is_coarse[:, piece].nonzero()[:, 0]
        values[examples, piece, :, :count] = _unrounded_piece(a, piece, examples)
    values[..., count:][is_coarse] = -torch.inf
    return bool(pieces)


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
    source: tuple,
    weight: Packed,
    out: Tensor,
    tokens: tuple = _NO_TOKENS,
    epilogue: tuple = _NO_EPILOGUE,
    compares_rows: bool = True,
) -> Tensor | None:
    """Fills `out`. Returns a boolean for each of its rows that says whether it is too coarse, if any is."""
    is_coarse = out.new_empty(out.shape[:-1].numel(), dtype=torch.bool)
    check = weight.is_variance, compares_rows, address(is_coarse)
    operands = source, weight.operand, tokens, epilogue, check
    return is_coarse if kernels().multiply(*operands, *arrays(out), torch.get_num_threads()) else None


def _lined_up(x: Tensor) -> Tensor:
    """x, with a stride of 1 along one of its last two dimensions. A single row gets one along its length."""
    above, beside = x.stride()[-2:]
    if beside != 1 and (above != 1 or x.shape[-2] == 1):
        return x.clone(memory_format=torch.contiguous_format)
    return x.resolve_neg() if x.is_neg() else x


def _matrices(x: Tensor) -> tuple:
    """A matrix, or a batch of them. Any dimension before the batch has the size 1."""
    if x.dim() == 2:
        return *arrays(x), 1, *x.shape, 0, *x.stride()
    return *arrays(x), *x.shape[-3:], *x.stride()[-3:]


def _columns(x: Tensor) -> tuple:
    """One matrix, whose columns are the rows of x. That is a matrix too, or else dense."""
    if x.dim() == 2:
        return *arrays(x), 1, x.shape[1], x.shape[0], 0, x.stride(1), x.stride(0)
    return *arrays(x), 1, x.shape[-1], x.shape[:-1].numel(), 0, 1, x.shape[-1]

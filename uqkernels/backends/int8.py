"""The CPU's products in 8 bits.

A term aₖ·bₖ is the same with aₖ/c and c·bₖ, but its rounding is not: a factor that is small beside its
neighbours would be lost, however large its partner. So both products first choose such a c for each k.
"""

import importlib
from typing import Any, NamedTuple

import torch
from torch import Tensor

from uqkernels.backends import cpu
from uqkernels.backends.buffers import arrays, ceil_div, dense

_C = importlib.import_module("uqkernels._C")

INSTRUCTION_SETS = _C.INT8
_TINY = 2.0**-100
# Images are packed about so many elements at a time.
_LARGEST_COPY = 1 << 22


class Packed(NamedTuple):
    """A weight, [depth, width], in a byte for each element, and the `sizes` that its rows were divided by."""

    data: Tensor
    sizes: Tensor
    is_variance: bool


def kernels() -> Any:
    """Those for the instruction set in use, or None where it has no fast sum of products of bytes."""
    return INSTRUCTION_SETS.get(cpu.instruction_set)


def format_name() -> str:
    return cpu.instruction_set


def packed(matrix: Tensor, is_variance: bool, is_left: bool = False) -> Packed:
    """Its rows are brought to one size, so that the other operand's show what each adds to the result."""
    sizes = _sizes(matrix := _lined_up(matrix[None]))
    data = _packed(is_left, matrix, sizes.clamp_min(_TINY).reciprocal_(), dithers=is_variance)
    return Packed(data, sizes, is_variance)


def product(
    x: Tensor,
    weight: Packed,
    out: Tensor,
    *,
    adds: bool = False,
    flips: Tensor | None = None,
    low_rank: tuple[Tensor, Tensor] | None = None,
) -> None:
    """x·weight, into the dense `out`.

    For x of [S, rows, depth], the result may be multiplied by `flips`, [S, width], and gain the product of
    `low_rank`, [S, rows, 8] and [S, 8, width].
    """
    run, x = x.shape[-2:-1].numel(), _lined_up(x.reshape(1, -1, x.shape[-1]).mT)
    left = _packed(True, x, weight.sizes, dithers=weight.is_variance)
    noise = tuple(t if t is None else dense(t.float()) for t in (flips, *(low_rank or (None, None))))
    _multiply(left, weight.data, out.view(1, x.shape[2], -1), 1, 1, x.shape[1], adds, noise, run)


def mix_channels(images: Tensor, matrix: Tensor, out: Tensor) -> None:
    """matrixᵀ·image for each of the `images`, seen as [B, depth, pixels], into the dense `out`."""
    weight, first = packed(matrix, False, is_left=True), 0
    for some in images.split(max(_LARGEST_COPY // images[0].numel(), 1)):
        right = _packed(False, _lined_up(some.reshape(len(some), len(matrix), -1)), weight.sizes)
        _multiply(weight.data, right, out[first : first + len(some)], 1, len(some), len(matrix))
        first += len(some)


def covariance(grads: Tensor, inputs: Tensor, weight_var: Tensor, spans: Tensor | None) -> Tensor | None:
    """As `gradient_covariance`. Each token's gradient and input are brought to one size."""
    (count, batch, tokens, rows), columns = grads.shape, inputs.shape[2]
    if count > _C.INT8_OUTPUTS:
        return None
    grads, inputs, weight_var = _lined_up(grads.flatten(0, 1)), _lined_up(inputs), dense(weight_var)
    spans = None if spans is None else dense(spans)
    g, x = _sizes(grads).view(count, batch, tokens).amax(0).sqrt_(), _sizes(inputs).sqrt_()
    left = _packed(True, grads, x / g.clamp_min(_TINY**0.5), spans)
    right = _packed(False, inputs, g / x.clamp_min(_TINY**0.5), spans)
    pieces = ceil_div(rows, _C.INT8_PIECE) * ceil_div(columns, _C.INT8_PIECE)
    sums = g.new_empty((batch, pieces, count, count))
    shape = count, batch, tokens, rows, columns, torch.get_num_threads()
    kernels().covariance(_address(left), _address(right), *arrays(weight_var, sums), _address(spans), *shape)
    return sums.sum(1)


def gram(x: Tensor, scales: Tensor) -> Tensor:
    """That of x·diag(scales), for x of [batch, tokens, width]."""
    x, out = _lined_up(x.mT), x.new_empty((*x.shape[:2], x.shape[1]), dtype=torch.float32)
    left, right = (_packed(is_left, x, dense(scales.float())[None]) for is_left in (True, False))
    _multiply(left, right, out, len(x), len(x), x.shape[1])
    return out


def _multiply(
    left: Tensor,
    right: Tensor,
    out: Tensor,
    lefts: int,
    rights: int,
    depth: int,
    adds: bool = False,
    noise: tuple[Tensor | None, ...] = (None, None, None),
    run: int = 1,
) -> None:
    sizes = run, lefts, rights, depth, *out.shape[1:], torch.get_num_threads()
    kernels().multiply(_address(left), _address(right), *arrays(out), adds, *arrays(*noise), *sizes)


def _address(x: Tensor | None) -> int:
    return 0 if x is None else x.data_ptr()


def _lined_up(x: Tensor) -> Tensor:
    """With a stride of 1 along its depth or its width."""
    return (
        x.resolve_neg()
        if 1 in x.stride()[1:]
        else x.clone(memory_format=torch.contiguous_format).resolve_neg()
    )


def _sizes(x: Tensor) -> Tensor:
    """Sums and not maxima, or one outlying weight would shrink the rest of its row to zeros."""
    sizes = x.new_empty(x.shape[:2], dtype=torch.float32)
    kernels().absolute_sums(*arrays(x, sizes), *x.shape, *x.stride(), torch.get_num_threads())
    return sizes


def _packed(
    is_left: bool, x: Tensor, factors: Tensor, spans: Tensor | None = None, dithers: bool = False
) -> Tensor:
    packed = x.new_empty(len(x) * kernels().packed_bytes(is_left, *x.shape[1:]), dtype=torch.uint8)
    addresses = *arrays(x, factors), _address(spans), _address(packed)
    kernels().pack(is_left, dithers, *addresses, *x.shape, *x.stride(), len(factors), torch.get_num_threads())
    return packed

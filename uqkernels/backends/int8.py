"""The CPU's products in 8 bits. Operands are rounded anew for each product, so no copy of one can go stale.

A term aₖ·bₖ is the same with aₖ/c and c·bₖ, but its rounding is not: a factor that is small beside its
neighbours would be lost, however large its partner. So both products first choose such a c for each k.
"""

import importlib
from typing import Any

import torch
from torch import Tensor

from uqkernels.backends import cpu
from uqkernels.backends.buffers import arrays, ceil_div, dense

_C = importlib.import_module("uqkernels._C")

INSTRUCTION_SETS, MOST_OUTPUTS = _C.INT8, _C.INT8_OUTPUTS
_TINY = 2.0**-100


def kernels() -> Any:
    """Those for the instruction set in use, or None where it has no fast sum of products of bytes."""
    return INSTRUCTION_SETS.get(cpu.instruction_set)


def product(
    x: Tensor,
    weight: Tensor,
    out: Tensor,
    *,
    adds: bool = False,
    is_variance: bool = False,
    is_weight_left: bool = False,
) -> None:
    """xᵀ·weight, or weightᵀ·x, into the dense `out`. x is [batch, depth, its width], and weight one matrix.

    The weight's rows are brought to one size, so that x's show what each adds to the result.
    """
    x, weight = _lined_up(x), _lined_up(weight[None])
    sizes = _sizes(weight)
    sides = [
        (_packed(not is_weight_left, x, sizes, dithers=is_variance), len(x)),
        (_packed(is_weight_left, weight, sizes.clamp_min(_TINY).reciprocal_(), dithers=is_variance), 1),
    ]
    (left, lefts), (right, rights) = sides[::-1] if is_weight_left else sides
    shape = x.shape[1], *out.shape[1:], torch.get_num_threads()
    kernels().multiply(_address(left), _address(right), *arrays(out), adds, lefts, rights, *shape)


def covariance(grads: Tensor, inputs: Tensor, weight_var: Tensor, spans: Tensor | None) -> Tensor:
    """As `gradient_covariance`. Each token's gradient and input are brought to one size."""
    (count, batch, tokens, rows), columns = grads.shape, inputs.shape[2]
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

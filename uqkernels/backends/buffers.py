"""Memory as the compiled kernels need it."""

import math
from typing import TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor

from uqkernels._core.torch_internals import is_fake
from uqkernels.backends.interface.moments import Diagnosed

A = TypeVar("A", bound=tuple)

_DTYPES = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2}


def arrays(*tensors: Tensor | None) -> list[tuple[int, int]]:
    """Each tensor as the Array of csrc/array.h."""
    return [(0, 0) if t is None else (t.data_ptr(), _DTYPES[t.dtype]) for t in tensors]


def dense(x: Tensor) -> Tensor:
    """x in row-major order, copied only if it is not."""
    return x.contiguous().resolve_neg()


def all_dense(a: A) -> A:
    """An op's operands, with every tensor `dense`."""
    for x in a:
        if isinstance(x, Tensor) and (not x.is_contiguous() or x.is_neg()):
            return type(a)(*[dense(x) if isinstance(x, Tensor) else x for x in a])
    return a


def strided_rows(x: Tensor) -> Tensor:
    """x as a matrix whose rows are dense, with any stride between them."""
    x = x if x.dim() == 2 else x.reshape(math.prod(x.shape[:-1]), x.shape[-1])
    return x if x.stride(1) == 1 and not x.is_neg() else dense(x)


def laid_out(x: Tensor, like: Tensor) -> Tensor:
    """x with its elements in the same order in memory as the dense tensor `like`."""
    if ((x.is_contiguous() and like.is_contiguous()) or x.stride() == like.stride()) and not x.is_neg():
        return x
    return torch.empty_like(like, dtype=x.dtype).copy_(x)


def rows_and_width(x: Tensor) -> tuple[int, int]:
    """An empty tensor has no rows, of width 1."""
    width = max(x.shape[-1], 1) if x.dim() else 1
    return x.numel() // width, width


def partial_sums(total: Tensor | None, parts: int) -> Tensor | None:
    """Float32 zeros for `parts` workers to sum into, without atomics and so in a fixed order."""
    return None if total is None else total.new_zeros((parts, *total.shape), dtype=torch.float32)


def add_up(sums: Tensor | None, total: Tensor | None) -> None:
    if sums is None or total is None:
        return
    if total.dtype == sums.dtype:
        torch.sum(sums, 0, out=total)
    else:
        total.copy_(sums.sum(0))


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


class ReparamSums:
    """Where `reparam_kl`'s kernels sum: along each of a row's `spans`, and down `groups` of rows."""

    def __init__(self, kl: Tensor, diagnostics: Diagnosed, spans: int, groups: int) -> None:
        self._kl, self._diagnostics = kl, diagnostics
        direct = spans == 1 and diagnostics is None
        self.along = kl if direct else kl.new_empty((*kl.shape, spans, 4 if diagnostics else 1))
        self.down = partial_sums(diagnostics[1], groups) if diagnostics else None

    def add_up(self) -> None:
        if self._diagnostics:
            by_example, by_unit = self._diagnostics
            self._kl.copy_(by_example.copy_(self.along.sum(-2).movedim(-1, 0))[0])
            add_up(self.down, by_unit)
        elif self.along is not self._kl:
            torch.sum(self.along, (-2, -1), out=self._kl)


def transposed(x: Tensor) -> Tensor:
    """`x.mT`, with dense rows.

    On a CPU, torch copies a transposed view one element at a time. But shuffling the channels of a
    channels-last pixel is the same permutation, and that it does in vector registers, 2 to 4 times as fast.
    """
    rows, columns = x.shape[-2:]
    if not x.is_cpu or is_fake(x) or x.stride(-2) == 1 or min(rows, columns) == 1 or not x.numel():
        return x.mT.contiguous()
    pixels = x.contiguous().view(-1, 1, 1, rows * columns).permute(0, 3, 1, 2)
    return F.channel_shuffle(pixels, rows).view(*x.shape[:-2], columns, rows)

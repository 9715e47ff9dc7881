"""The extension, and how tensors are handed to it. A tuple among a kernel's arguments is a C++ struct."""

import importlib
import os

from torch import Tensor

from uqkernels.backends import buffers
from uqkernels.backends.buffers import dense

EXTENSION = importlib.import_module("uqkernels._C")

INSTRUCTION_SETS = EXTENSION.INSTRUCTION_SETS  # those that this CPU has, fastest first
instruction_set = os.environ.get("UQKERNELS_CPU_ISA") or next(iter(INSTRUCTION_SETS))
if instruction_set not in INSTRUCTION_SETS:
    raise ValueError(
        f"UQKERNELS_CPU_ISA must be one of {list(INSTRUCTION_SETS)} on this CPU, not {instruction_set!r}"
    )
kernels = INSTRUCTION_SETS[instruction_set]

ACTIVATIONS = {name: row for row, name in enumerate(EXTENSION.ACTIVATIONS)}

arrays = buffers.arrays


def struct(*tensors: Tensor | None) -> tuple:
    return tuple(arrays(*tensors))


def address(x: Tensor | None) -> int:
    return 0 if x is None else x.data_ptr()


def with_dense_rows(*tensors: Tensor | None) -> list[Tensor | None]:
    """The caller must hold these for as long as the kernel runs, as some may be copies."""
    return [x if x is None or (x.stride(-1) == 1 and not x.is_neg()) else dense(x) for x in tensors]


def heads(x: Tensor | None, query_heads: int) -> tuple:
    """[samples, examples, heads, rows, columns], or the same without samples."""
    if x is None:
        return *arrays(x), 0, 0, 0, 0, 1
    sample_stride = x.stride(0) if x.dim() == 5 else 0
    return *arrays(x), sample_stride, *x.stride()[-4:-1], query_heads // x.shape[-3]

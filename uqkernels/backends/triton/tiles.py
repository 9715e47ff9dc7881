"""What the kernels share: tiles of ROWS x BLOCK over a [rows, WIDTH] matrix, and loads as float32.

The width is a compile-time constant, since a model has few. The number of rows is not, so a new batch size
compiles nothing. Offsets are int64. A kernel takes its op's operands as one named tuple, `a`, unless they
hold a string or a dtype, which Triton cannot pass.
"""

import functools
from typing import Any, TypeAlias

import torch
import triton
import triton.language as tl

from uqkernels.backends.triton.launch import INTERPRETED

Values: TypeAlias = tl.tuple

# The least elements in a tile. The interpreter pays for each program, not for each element.
TILE = 8192 if INTERPRETED else 1024
# Three TensorFloat-32 products are as exact as one in float32, and run on the tensor cores.
PRECISION = "ieee" if torch.version.hip else "tf32x3"
# The interpreter cannot multiply bfloat16.
WIDEN_PRODUCTS = tl.constexpr(INTERPRETED)


def precision() -> str:
    """How to multiply float32 tiles: in TensorFloat-32 only where the user lets torch's products do so."""
    allowed = torch.backends.cuda.matmul.fp32_precision == "tf32"
    return "tf32" if allowed and PRECISION == "tf32x3" else PRECISION


def strided(x: torch.Tensor) -> tuple[Any, ...]:
    """A kernel's argument for a tensor that it reads where it lies: the pointer, then the strides."""
    x = x.resolve_neg()
    return x, *x.stride()


@functools.cache
def tiling(width: int, widest: int, per_warp: int, most_warps: int = 16) -> dict[str, int]:
    block = min(triton.next_power_of_2(width), widest)
    rows = max(TILE // block, 1)
    warps = min(rows * block // per_warp, most_warps)
    return {"WIDTH": width, "ROWS": rows, "BLOCK": block, "num_warps": warps}


@triton.jit
def tile_rows(tile: tl.tensor, ROWS: tl.constexpr) -> tl.tensor:
    return tl.cast(tile, tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]


@triton.jit
def locate(
    row: tl.tensor, rows: tl.tensor, begin: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr
) -> Values:
    """A block's columns, the mask of those, its offsets, and the mask of those."""
    column = begin + tl.arange(0, BLOCK)[None, :]
    return column, column < WIDTH, row * WIDTH + column, (row < rows) & (column < WIDTH)


@triton.jit
def row_mean(x: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    return tl.sum(x, 1, keep_dims=True) * (1.0 / WIDTH)


@triton.jit
def load(pointers: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """As float32, with zeros outside the mask."""
    return tl.load(pointers, mask=mask, other=0.0).to(tl.float32)


@triton.jit
def strided_tile(
    matrix: Values, row: tl.tensor, rows: tl.tensor, column: tl.tensor, columns: tl.tensor
) -> tl.tensor:
    """In the matrix's own dtype, with zeros beyond its rows and columns."""
    at = row.to(tl.int64)[:, None] * matrix[1] + column.to(tl.int64)[None, :] * matrix[2]
    return tl.load(matrix[0] + at, mask=(row < rows)[:, None] & (column < columns)[None, :], other=0)


@triton.jit
def load_scale(pointer: tl.tensor) -> tl.tensor:
    if pointer is None:  # noqa: SIM108 (a conditional expression would compile both sides)
        scale = 1.0
    else:
        scale = tl.load(pointer)
    return scale


@triton.jit
def nan_unless(valid: tl.tensor, x: tl.tensor) -> tl.tensor:
    return tl.where(valid, x, float("nan"))


@triton.jit
def as_variance(x: tl.tensor) -> tl.tensor:
    """As float32, and NaN if negative: a sum would hide a negative term behind positive ones."""
    x = x.to(tl.float32)
    return nan_unless(x >= 0.0, x)


@triton.jit
def product(a: tl.tensor, b: tl.tensor, total: tl.tensor, PRECISION: tl.constexpr) -> tl.tensor:
    """total + ab in float32. Factors of one half type are multiplied as they are, which is exact."""
    if WIDEN_PRODUCTS or a.dtype != b.dtype:
        a, b = a.to(tl.float32), b.to(tl.float32)
    return tl.dot(a, b, total, input_precision=PRECISION)


@triton.jit
def flush(
    sums: tl.tensor, slot: tl.tensor, x: tl.tensor, begin: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    """Add a tile's column sums to row `slot` of `sums`, which this program alone writes."""
    if sums is not None:
        column = begin + tl.arange(0, BLOCK)
        pointers = sums + slot.to(tl.int64) * WIDTH + column
        tl.store(pointers, load(pointers, column < WIDTH) + tl.sum(x, 0), mask=column < WIDTH)

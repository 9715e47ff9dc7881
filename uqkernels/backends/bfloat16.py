"""A GPU's rounded products: bfloat16 operands on the tensor cores, with sums in float32.

A check would make the host wait for the GPU, so the errors are small by construction. A sum of variances
cannot cancel, and is as exact as its terms. A signed operand is split in two bfloat16 parts, which together
keep 16 bits. The functions are those of `int8.py`.
"""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from uqkernels.backends.interface.adjoint import Epilogue
from uqkernels.backends.selection import active_backend


def serves(x: Tensor) -> bool:
    return (
        x.is_cuda
        and x.dtype == torch.float32
        and _has_tensor_cores(x.device)
        and active_backend(x) != "reference"
    )


def format_name() -> str:
    return "bfloat16"


def packed(matrix: Tensor, is_variance: bool) -> list[Tensor]:
    return [matrix.bfloat16()] if is_variance else _split(matrix)


def product(
    x: Tensor, weight: list[Tensor], unrounded: Callable[[], Tensor], epilogue: Epilogue, compares_rows: bool
) -> Tensor:
    rows = x.reshape(-1, x.shape[-1])
    if len(weight) == 1:
        result = _multiply(rows.bfloat16(), weight[0])
    else:
        high, low = _split(rows)
        # The product of the two low parts is below what the split has dropped.
        result = _multiply(high, weight[0])
        result += _multiply(low, weight[0])
        result += _multiply(high, weight[1])
    result = result.view(*x.shape[:-1], -1)
    if epilogue.flips is not None:
        result *= epilogue.flips[:, None]
    if epilogue.shares is not None and epilogue.loadings is not None:
        result.baddbmm_(epilogue.shares, epilogue.loadings)
    return result if epilogue.addend is None else result.add_(epilogue.addend).to(epilogue.addend.dtype)


def _split(x: Tensor) -> list[Tensor]:
    high = x.bfloat16()
    return [high, (x - high).bfloat16()]


def _multiply(a: Tensor, b: Tensor) -> Tensor:
    return torch.mm(a, b, out_dtype=torch.float32)


@functools.cache
def _has_tensor_cores(device: torch.device) -> bool:
    """For bfloat16, on NVIDIA's cards from Ampere on."""
    return not torch.version.hip and torch.cuda.get_device_capability(device)[0] >= 8

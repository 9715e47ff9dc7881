"""Torch's private calls of oneDNN, for weights that are laid out once as its kernels read them.

They are the calls that Inductor makes when it freezes a model. A packed weight has no strides and no storage,
so it can be neither saved nor an input of a graph.
"""

import functools
import platform
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor

_OPS = torch.ops.mkldnn
_NO_ACTIVATION: tuple[str, list, str] = "none", [], ""

# A convolution's stride, padding, dilation and groups.
Geometry = tuple[Sequence[int], Sequence[int], Sequence[int], int]


@functools.cache
def has_kernels(dtype: torch.dtype) -> bool:
    """Whether oneDNN has vector code for this dtype. Only x86 is known to take these calls."""
    is_x86 = torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
    if not is_x86 or not torch.backends.mkldnn.is_available():
        return False
    if dtype == torch.bfloat16:
        return _OPS._is_mkldnn_bf16_supported()
    if dtype == torch.float16:
        return _OPS._is_mkldnn_fp16_supported()
    return dtype == torch.float32


@functools.cache
def has_faster_product(dtype: torch.dtype) -> bool:
    """Than torch's own.

    In a half type that is oneDNN's too, but it packs the weight in every call. In float32 it is MKL's, which
    takes its best kernels only on Intel's CPUs.
    """
    is_best_already = dtype == torch.float32 and torch.backends.mkl.is_available() and _is_intel()
    return has_kernels(dtype) and not is_best_already


def _is_intel() -> bool:
    try:
        with Path("/proc/cpuinfo").open() as lines:
            vendor = next((line for line in lines if line.startswith("vendor_id")), "")
    except OSError:
        vendor = platform.processor()  # On Windows it ends with the vendor.
    return "GenuineIntel" in vendor


def packed_linear_weight(weight: Tensor) -> Tensor:
    return _OPS._reorder_linear_weight.default(weight, None)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """The weight is packed, or else dense in either order. The bias is contiguous."""
    return _OPS._linear_pointwise.default(x, weight, bias, *_NO_ACTIVATION)


def packed_convolution_weight(weight: Tensor, geometry: Geometry, images: torch.Size) -> Tensor:
    """It suits images of this shape best, and serves any other."""
    stride, padding, dilation, groups = geometry
    return _OPS._reorder_convolution_weight.default(weight, padding, stride, dilation, groups, images)


def convolution(images: Tensor, packed: Tensor, bias: Tensor | None, geometry: Geometry) -> Tensor:
    stride, padding, dilation, groups = geometry
    return _OPS._convolution_pointwise.default(
        images, packed, bias, padding, stride, dilation, groups, *_NO_ACTIVATION
    )

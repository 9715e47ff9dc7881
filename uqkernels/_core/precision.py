"""The dtypes in which means, variances and products are computed."""

import functools
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

from uqkernels._core.locks import ForkSafeLock


def widened(x: Tensor) -> Tensor:
    """`x` in the dtype of the arithmetic, which for half types is float32."""
    return x if x.dtype == torch.float64 else x.float()


@functools.cache
def has_float64(device: torch.device) -> bool:
    """Whether the device computes in float64, which Apple's GPUs do not."""
    try:
        torch.empty(1, dtype=torch.float64, device=device)
    except TypeError:
        return False
    return True


def float64_device(device: torch.device) -> torch.device:
    return device if has_float64(device) else torch.device("cpu")


def in_float64(x: Tensor) -> Tensor:
    """`x` in float64: on its own device if that has float64, and otherwise on the host."""
    return x.double() if x.is_cpu else x.to(float64_device(x.device)).double()


HALF_DTYPES = (torch.float16, torch.bfloat16)


def variance_dtype(mean: Tensor) -> torch.dtype:
    """The dtype of a variance that the caller did not give."""
    return torch.float32 if mean.dtype in HALF_DTYPES else mean.dtype


def under_autocast(device: torch.device) -> bool:
    return device.type != "meta" and torch.is_autocast_enabled(device.type)


def product_dtype(x: Tensor) -> torch.dtype:
    """The dtype in which `x` enters a matrix product."""
    is_cast = under_autocast(x.device) and x.dtype != torch.float64
    return torch.get_autocast_dtype(x.device.type) if is_cast else x.dtype


def without_autocast(device: torch.device) -> AbstractContextManager:
    """A context in which products keep the dtype of their operands."""
    return torch.autocast(device.type, enabled=False) if under_autocast(device) else nullcontext()


def result_var_dtype(mean: Tensor, *variances: Tensor | None) -> torch.dtype:
    """The widest dtype of the given variances. Under autocast, or if none is given, at least float32."""
    dtypes = [var.dtype for var in variances if var is not None]
    if not dtypes:
        return torch.promote_types(mean.dtype, torch.float32)
    if under_autocast(mean.device):
        dtypes.append(torch.float32)
    return functools.reduce(torch.promote_types, dtypes)


class _ExactConvolutions:
    """Keeps cuDNN from TensorFloat-32, its default, which gives a variance an error of 2e-4.

    The setting is the whole process's, so the first thread to enter changes it and the last one restores it.
    """

    def __init__(self) -> None:
        self._lock = ForkSafeLock()
        self._users = 0
        self._before = ""

    def __enter__(self) -> None:
        conv: Any = torch.backends.cudnn.conv  # type: ignore[attr-defined]
        with self._lock:
            if not self._users:
                self._before, conv.fp32_precision = conv.fp32_precision, "ieee"
            self._users += 1

    def __exit__(self, *exception: object) -> None:
        conv: Any = torch.backends.cudnn.conv  # type: ignore[attr-defined]
        with self._lock:
            self._users -= 1
            if not self._users:
                conv.fp32_precision = self._before


_EXACT_CONVOLUTIONS = _ExactConvolutions()


def exact_convolutions(device: torch.device) -> AbstractContextManager:
    """A context in which float32 convolutions keep all their digits. A compiled program follows torch."""
    return (
        _EXACT_CONVOLUTIONS if device.type == "cuda" and not torch.compiler.is_compiling() else nullcontext()
    )

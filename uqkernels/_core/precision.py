"""The dtypes in which means, variances and products are computed."""

import functools
from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor

from uqkernels._core.cudnn_internals import ExactConvolutions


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


def exact_convolutions(device: torch.device) -> AbstractContextManager:
    """A context in which float32 convolutions keep all their digits. A compiled program follows torch."""
    return (
        ExactConvolutions() if device.type == "cuda" and not torch.compiler.is_compiling() else nullcontext()
    )

"""Launching a kernel."""

import functools
from collections.abc import Hashable
from typing import Any, NamedTuple

import numpy as np
import torch
import triton

from uqkernels.backends import trust

INTERPRETED = triton.knobs.runtime.interpret
DEVICE_TYPES = ("cpu", "cuda") if INTERPRETED else ("cuda",)
WARPS_PER_MULTIPROCESSOR = 16
# Before 3.9, Hopper's `wgmma` can be miscompiled if an operand is in registers, and on Blackwell two products
# into one accumulator (triton-lang/triton 11781 and 10821). Both give wrong numbers and no error.
HAS_SOUND_ASYNC_PRODUCTS = tuple(map(int, triton.__version__.split(".")[:2])) >= (3, 9)


def launch(kernel: Any, programs: int, device: torch.device, *arguments: Any, **options: Any) -> None:
    """Run on the tensors' device, which need not be the current one, and on its current stream."""
    try:
        if INTERPRETED:
            with np.errstate(all="ignore"):
                kernel[(programs,)](*map(_without_bools, arguments), **options)
        else:
            with torch.cuda.device(device.index):
                kernel[(programs,)](*arguments, enable_fp_fusion=True, **options)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # Triton's compiler and driver raise many kinds.
        raise trust.LaunchError(f"{kernel.__name__}: {type(error).__name__}: {error}") from error
    trust.note_launch((device, configuration(kernel, arguments, options)))


def configuration(kernel: Any, arguments: tuple, options: dict[str, Any]) -> Hashable:
    """What Triton compiles a kernel for: its constants, whose names are in capitals, and its dtypes."""
    named = zip(kernel.arg_names, arguments, strict=False)
    return kernel.__name__, *[x if name.isupper() else _kind(x) for name, x in named], *options.items()


def _kind(x: Any) -> Hashable:
    return tuple(map(_kind, x)) if isinstance(x, tuple) else getattr(x, "dtype", x is None)


def _without_bools(x: Any) -> Any:
    """The interpreter fails on a bool that is not a compile-time constant."""
    return x._make(int(y) if isinstance(y, bool) else y for y in x) if hasattr(x, "_make") else x


@functools.cache
def resident_programs(device: torch.device, warps: int) -> int:
    """Enough programs to fill the device, for kernels whose programs each keep sums of their own."""
    count = 1 if device.type == "cpu" else torch.cuda.get_device_properties(device).multi_processor_count
    return count * max(WARPS_PER_MULTIPROCESSOR // warps, 1)


class Card(NamedTuple):
    """What decides the tiles of a product.

    Attributes:
        family: "ampere" for NVIDIA's synchronous tensor cores, "hopper", "blackwell", "amd", or "short":
            tiles of fewer than 64 rows, for which Triton takes no asynchronous product.
        shared: the bytes of shared memory that a block may have.
    """

    family: str
    shared: int


@functools.cache
def card(device: torch.device) -> Card:
    if INTERPRETED:
        return Card("hopper", 227 << 10)
    driver = triton.runtime.driver.active
    with torch.cuda.device(device.index if device.type == "cuda" else -1):
        target, index = driver.get_current_target(), driver.get_current_device()
    shared = driver.utils.get_device_properties(index)["max_shared_mem"]
    if target.backend == "hip":
        return Card("amd", shared)
    # The consumer cards, sm_89 and sm_120 among them, multiply as sm_80 does.
    family = {9: "hopper", 10: "blackwell", 11: "blackwell"}.get(target.arch // 10, "ampere")
    return Card(family if family == "ampere" or HAS_SOUND_ASYNC_PRODUCTS else "short", shared)

"""Launching a kernel."""

import functools
from typing import Any

import numpy as np
import torch
import triton

INTERPRETED = triton.knobs.runtime.interpret
DEVICE_TYPES = ("cpu", "cuda") if INTERPRETED else ("cuda",)
WARPS_PER_MULTIPROCESSOR = 16


def launch(kernel: Any, programs: int, device: torch.device, *arguments: Any, **options: Any) -> None:
    """Run on the tensors' device, which need not be the current one, and on its current stream."""
    if INTERPRETED:
        with np.errstate(all="ignore"):
            kernel[(programs,)](*map(_without_bools, arguments), **options)
    else:
        with torch.cuda.device(device.index):
            kernel[(programs,)](*arguments, enable_fp_fusion=True, **options)


def _without_bools(x: Any) -> Any:
    """The interpreter fails on a bool that is not a compile-time constant."""
    return x._make(int(y) if isinstance(y, bool) else y for y in x) if hasattr(x, "_make") else x


@functools.cache
def resident_programs(device: torch.device, warps: int) -> int:
    """Enough programs to fill the device, for kernels whose programs each keep sums of their own."""
    count = 1 if device.type == "cpu" else torch.cuda.get_device_properties(device).multi_processor_count
    return count * max(WARPS_PER_MULTIPROCESSOR // warps, 1)


def generation(device: torch.device) -> str:
    """Which tiles suit the device's products: those of "sm_80", "sm_90", "sm_100" or "gfx942"."""
    if INTERPRETED:
        return "sm_90"
    with torch.cuda.device(device.index if device.type == "cuda" else -1):
        target = triton.runtime.driver.active.get_current_target()
    if target.backend == "hip":
        return "gfx942"
    # The consumer cards, sm_89 and sm_120 among them, multiply as sm_80 does.
    return {9: "sm_90", 10: "sm_100", 11: "sm_100"}.get(target.arch // 10, "sm_80")

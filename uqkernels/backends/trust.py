"""A family of kernels is tested against the reference on first use, unless its hardware has passed."""

import warnings
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import torch

from uqkernels.backends import selection

# The hardware on which the whole test suite has passed, by backend. For a CPU it is the instruction set.
_PASSED = {"cpu": {"baseline", "avx2", "avx512"}, "int8": {"avx2", "avx512", "avx512 with 32-bit sums"}}

# ops/selftest/ fills this, by family. A test takes a backend and a device, and raises if they fail.
SELF_TESTS: dict[str, Callable[[str, torch.device], None]] = {}
_verdicts: dict[tuple[str, str, torch.device], bool] = {}


def holds(family: str, backend: str, device: torch.device) -> bool:
    """Whether the automatic choice may take these kernels."""
    key = family, backend, device
    if key in _verdicts:
        return _verdicts[key]
    kernels = "int8" if family == "rounded" and backend == "cpu" else backend
    if hardware(*key) in _PASSED.get(kernels, ()):
        return _verdicts.setdefault(key, True)
    if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
        return False  # A check would wait for the device.
    try:
        self_test(*key)
    except torch.OutOfMemoryError:
        return False
    except Exception as error:
        distrust(*key, error)
    return _verdicts.setdefault(key, True)


def self_test(family: str, backend: str, device: torch.device) -> None:
    """Runs in a new thread, which has none of the caller's modes, autocast or hooks on saved tensors."""
    with ThreadPoolExecutor(1) as thread:
        thread.submit(SELF_TESTS[family], backend, device).result()


def distrust(family: str, backend: str, device: torch.device, error: Exception) -> None:
    """Makes the reference run in place of these kernels, and warns once."""
    key = family, backend, device
    if _verdicts.get(key) is not False:
        _verdicts[key] = False
        warnings.warn(
            f"uqkernels runs its {family} kernels as slower, plain PyTorch, because on "
            f"{hardware(*key)} the {backend!r} backend failed with {type(error).__name__}: {error}\n"
            "Please report this, with the output of `python -m uqkernels`.",
            stacklevel=2,
        )


def hardware(family: str, backend: str, device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    if backend != "cpu":
        return device.type
    name = vars(selection.kernels("cpu.native"))["instruction_set"]
    int8 = vars(selection.kernels("int8"))["kernels"]() if family == "rounded" else None
    return f"{name} with 32-bit sums" if int8 and int8.sum_bits == 32 else name

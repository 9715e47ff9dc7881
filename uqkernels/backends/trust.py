"""A family of kernels proves itself against the reference, on hardware where it has no recorded pass."""

import warnings
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import torch

from uqkernels.backends import selection

# The hardware on which the whole test suite has passed, by backend. For a CPU it is the instruction set.
_PASSED = {"cpu": {"baseline", "avx2", "avx512"}, "int8": {"avx2", "avx512", "avx512 with 32-bit sums"}}

# Each family's check, which `proofs.py` enters. It takes a backend and a device, and raises if they fail.
PROOFS: dict[str, Callable[[str, torch.device], None]] = {}
_verdicts: dict[tuple[str, str, torch.device], bool] = {}


def holds(family: str, backend: str, device: torch.device) -> bool:
    """Whether the automatic choice may take these kernels."""
    if (verdict := _verdicts.get(key := (family, backend, device))) is not None:
        return verdict
    if hardware(family, backend, device) in _PASSED.get(
        "int8" if family == "rounded" and backend == "cpu" else backend, ()
    ):
        return _verdicts.setdefault(key, True)
    if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
        return False  # A check would wait for the device.
    try:
        prove(*key)
    except torch.OutOfMemoryError:
        return False
    except Exception as error:
        distrust(*key, error)
    return _verdicts.setdefault(key, True)


def prove(family: str, backend: str, device: torch.device) -> None:
    """In a thread of its own, which has none of the caller's modes, autocast or hooks on saved tensors."""
    with ThreadPoolExecutor(1) as thread:
        thread.submit(PROOFS[family], backend, device).result()


def distrust(family: str, backend: str, device: torch.device, error: Exception) -> None:
    """From now on the reference runs in their place."""
    if _verdicts.get(key := (family, backend, device)) is not False:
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
    name = vars(selection.kernels("cpu"))["instruction_set"]
    int8 = vars(selection.kernels("int8"))["kernels"]() if family == "rounded" else None
    return f"{name} with 32-bit sums" if int8 and int8.sum_bits == 32 else name

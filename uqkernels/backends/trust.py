"""Kernels are tested against the reference on first use, unless their hardware has passed.

A family of kernels is tested as a whole before its first call. Triton also compiles a kernel anew for each
configuration of constants and dtypes, so each of those is tested when it is first launched.
"""

import contextlib
import threading
import warnings
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import torch
from torch import Tensor

from uqkernels.backends import selection

T = TypeVar("T")

# The hardware on which the whole test suite has passed, by backend. For a CPU it is the instruction set.
_PASSED = {"cpu": {"baseline", "avx2", "avx512"}, "int8": {"avx2", "avx512", "avx512 with 32-bit sums"}}

# ops/selftest/ fills this, by family. A test takes a backend and a device, and raises if they fail.
SELF_TESTS: dict[str, Callable[[str, torch.device], None]] = {}
_verdicts: dict[tuple[str, str, torch.device], bool] = {}
_tested_configurations: set[Hashable] = set()


class LaunchError(RuntimeError):
    """A kernel did not compile, or did not start."""


class _Launches(threading.local):
    untested: set[Hashable] | None = None


_launches = _Launches()


def holds(family: str, backend: str, device: torch.device) -> bool:
    """Whether the automatic choice may take these kernels."""
    key = family, backend, device
    if key in _verdicts:
        return _verdicts[key]
    kernels = "int8" if family == "rounded" and backend == "cpu" else backend
    if hardware(*key) in _PASSED.get(kernels, ()):
        return _verdicts.setdefault(key, True)
    if _is_capturing(device):
        return False
    try:
        self_test(*key)
    except torch.OutOfMemoryError:
        return False
    except Exception as error:
        distrust(*key, error)
    return _verdicts.setdefault(key, True)


def self_test(family: str, backend: str, device: torch.device) -> None:
    _in_new_thread(lambda: SELF_TESTS[family](backend, device))


def note_launch(configuration: Hashable) -> None:
    if _launches.untested is not None and configuration not in _tested_configurations:
        _launches.untested.add(configuration)


def with_tested_launches(call: Callable[[], T], test: Callable[[], None], device: torch.device) -> T:
    """The result of `call`. If that launches a new configuration, `test` runs too, and may raise."""
    outer, _launches.untested = _launches.untested, set()
    try:
        result = call()
    finally:
        untested, _launches.untested = _launches.untested, outer
    if untested and not _is_capturing(device):
        _tested_configurations.update(untested)
        if device.type == "cuda":  # The test's thread has another stream.
            torch.cuda.synchronize(device)
        # With no room for the reference, the family's own test has to do.
        with contextlib.suppress(torch.OutOfMemoryError):
            _in_new_thread(test)
    return result


def check_agreement(
    results: Sequence[Tensor], references: Sequence[Tensor], tolerance: float, least_scale: float = 0.0
) -> None:
    """Raises if an error is above `tolerance` times the result's largest element, or `least_scale`."""
    for got, expected in zip(results, references, strict=True):
        if not expected.numel():
            continue
        # The reference multiplies in TensorFloat-32 if the user lets torch do so.
        is_coarse = got.is_cuda and torch.backends.cuda.matmul.fp32_precision == "tf32"
        got, expected = got.detach().float(), expected.detach().float()
        error = float((got - expected).abs().max() / expected.abs().max().clamp_min(least_scale))
        if not error <= (max(tolerance, 1e-2) if is_coarse else tolerance):
            raise ArithmeticError(f"a result is off by {error:.1e} of its largest element")


def _in_new_thread(test: Callable[[], None]) -> None:
    """A new thread has none of the caller's modes, autocast or hooks on saved tensors."""
    with ThreadPoolExecutor(1) as thread:
        thread.submit(test).result()


def _is_capturing(device: torch.device) -> bool:
    """Then nothing can be tested, as a test waits for the device."""
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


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

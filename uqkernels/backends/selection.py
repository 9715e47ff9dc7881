"""Which backend runs a call."""

import functools
import importlib
import os
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import torch

from uqkernels._core.torch_internals import constant_when_compiled, from_caller, handed_to_autograd
from uqkernels.backends.interface import Backend

NAMES = ("cpu", "triton", "cuda", "reference")
# By device type. The CUDA kernels have yet to pass on a GPU and beat Triton there, so they must be forced.
_AUTOMATIC = {"cpu": "cpu", "cuda": "triton"}
_REMEDIES = {
    "cpu": "Install a C++17 compiler (GCC or Clang), then reinstall uqkernels.",
    "triton": 'Run: pip install "triton>=3.6"',
    "cuda": "Install the CUDA toolkit, with nvcc on PATH, then reinstall uqkernels.",
}


class _Request(threading.local):
    def __init__(self) -> None:
        self.name = os.environ.get("UQKERNELS_BACKEND") or "auto"


_request = _Request()
_KEY = "uqkernels.backend"


def requested() -> str:
    """The forced backend, or "auto"."""
    if torch.compiler.is_compiling():
        return _request.name
    # Activation checkpointing replays a pass in autograd's thread, which must follow the caller's choice.
    return from_caller(_KEY) or _request.name


@functools.cache
def kernels(name: str) -> Backend:
    """A compiled backend's module, imported on first use."""
    return importlib.import_module(f"uqkernels.backends.{name}")


def obstacle(name: str, device_type: str) -> str | None:
    """Why this backend cannot run on this type of device, or None if it can."""
    if name == "reference":
        return None
    try:
        device_types = kernels(name).DEVICE_TYPES
    except ImportError as error:
        return f"it did not load ({error}). {_REMEDIES[name]}"
    if device_type not in device_types:
        return f"it runs on {' and '.join(device_types)} tensors, not {device_type} tensors."
    return None


@functools.cache
def _choose(name: str, device_type: str, dtype: torch.dtype) -> str:
    if name not in (*NAMES, "auto"):
        raise ValueError(f"UQKERNELS_BACKEND must be one of {NAMES}, not {name!r}")
    if name == "reference" or device_type == "meta":
        return "reference"
    if name == "auto":
        return "reference" if dtype == torch.float64 else _automatic(device_type)
    reason = "it has no float64 kernels." if dtype == torch.float64 else obstacle(name, device_type)
    if reason:
        raise RuntimeError(f"The {name!r} backend was forced, but {reason}")
    return name


@functools.cache
def _automatic(device_type: str) -> str:
    name = _AUTOMATIC.get(device_type)
    reason = obstacle(name, device_type) if name else "there are no kernels for that device."
    if name and not reason:
        return name
    cause = f"the {name!r} backend is missing: {reason}" if name else reason
    warnings.warn(f"uqkernels runs {device_type} tensors on slower, plain PyTorch, as {cause}", stacklevel=2)
    return "reference"


@constant_when_compiled
def choose(name: str, device_type: str, dtype: torch.dtype) -> str:
    return _choose(name, device_type, dtype)


def active_backend(tensor: torch.Tensor) -> str:
    """The name of the backend that a call on this tensor would use."""
    return choose(requested(), "cpu" if tensor.is_cpu else tensor.device.type, tensor.dtype)


@contextmanager
def use_backend(name: str) -> Iterator[None]:
    """Force "cpu", "triton", "cuda" or "reference" in this thread. An op that it cannot run then raises."""
    if name not in NAMES:
        raise ValueError(f"name must be one of {NAMES}, not {name!r}")
    previous = _request.name
    _request.name = name
    try:
        with nullcontext() if torch.compiler.is_compiling() else handed_to_autograd(_KEY, name):
            yield
    finally:
        _request.name = previous

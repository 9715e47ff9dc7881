"""The CUDA kernels, as a `Backend`. Triton runs the ops that they do not cover."""

import importlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from uqkernels.backends import selection
from uqkernels.backends.buffers import ReparamSums, add_up, arrays, ceil_div, partial_sums, rows_and_width
from uqkernels.backends.interface.moments import (
    Activation,
    Diagnosed,
    Grads,
    Norm,
    Pair,
    Reparam,
    ReparamGrads,
)
from uqkernels.backends.interface.types import Wanted

_native = importlib.import_module("uqkernels._CUDA")

DEVICE_TYPES = ("cuda",)

_ACTIVATIONS = {name: row for row, name in enumerate(_native.ACTIVATIONS)}


def __getattr__(name: str) -> Any:
    if name.startswith("_"):
        raise AttributeError(name)
    if reason := selection.obstacle("triton", "cuda"):
        raise RuntimeError(f"The 'cuda' backend leaves {name} to Triton, but {reason}")
    return getattr(selection.kernels("triton"), name)


def _launch(kernel: Callable[..., None], device: torch.device, *arguments: Any) -> None:
    """Run on the tensors' device, which need not be the current one, and on its current stream."""
    with torch.cuda.device(device.index):
        kernel(device.index, torch.cuda.current_stream(device.index).cuda_stream, *arguments)


def _multiprocessors(device: torch.device) -> int:
    return torch.cuda.get_device_properties(device).multi_processor_count


def _parts(rows: int, width: int, device: torch.device) -> int:
    """How many teams of threads it takes to fill the device. Each team keeps its own column sums."""
    padded = 1 << (width - 1).bit_length()
    return min(ceil_div(rows, 8), _multiprocessors(device) * ceil_div(_native.RESIDENT, padded))


def activation_forward(a: Activation, out_mean: Tensor, out_var: Tensor) -> None:
    arguments = *arrays(a.mean, a.var, out_mean, out_var, a.var_scale), a.mean.numel()
    _launch(_native.activation_forward, a.mean.device, _ACTIVATIONS[a.activation], a.parameter, *arguments)


def _with_gradients(a: Activation | Norm, grads: Grads) -> tuple[Tensor, ...]:
    """In the order in which every backward kernel takes them."""
    return grads.out_mean, grads.out_var, a.mean, a.var, grads.mean, grads.var


def activation_backward(a: Activation, grads: Grads, grad_scale: Tensor | None) -> None:
    sums = partial_sums(grad_scale, ceil_div(a.mean.numel(), _native.THREADS))
    arguments = *arrays(*_with_gradients(a, grads), sums, a.var_scale), a.mean.numel()
    _launch(_native.activation_backward, a.mean.device, _ACTIVATIONS[a.activation], a.parameter, *arguments)
    add_up(sums, grad_scale)


def norm_forward(a: Norm, out_mean: Tensor, out_var: Tensor) -> None:
    parameters = a.weight, a.bias, a.weight_var, a.bias_var, a.var_scale
    pointers = arrays(a.mean, a.var, out_mean, out_var, *parameters)
    _launch(_native.norm_forward, a.mean.device, *pointers, a.eps, a.centered, *rows_and_width(a.mean))


def norm_backward(a: Norm, grads: Grads, others: Wanted) -> None:
    device = a.mean.device
    rows, width = rows_and_width(a.mean)
    parts = _parts(rows, width, device) if any(grad is not None for grad in others[:4]) else rows
    sums = [partial_sums(grad, parts) for grad in others]
    pointers = arrays(*_with_gradients(a, grads), a.weight, a.weight_var, *sums, a.var_scale)
    _launch(_native.norm_backward, device, *pointers, a.eps, a.centered, rows, width, parts)
    for partial, grad in zip(sums, others, strict=True):
        add_up(partial, grad)


def _reparam_arguments(a: Reparam) -> tuple[float, ...]:
    seed = 0 if a.seed is None else a.seed.data_ptr()
    return a.mean.stride(0), a.log_var.stride(0), seed, a.samples, *a.prior(), a.low, a.high


def reparam_forward(a: Reparam, learned: Pair, z: Tensor, kl: Tensor, sums: Diagnosed) -> None:
    if learned[0] is not None:
        return __getattr__("reparam_forward")(a, learned, z, kl, sums)
    rows, width = rows_and_width(a.mean)
    parts = _parts(rows, width, z.device) if sums else rows
    partial = ReparamSums(kl, sums, ceil_div(a.mean.shape[1], _native.SPAN), parts)
    arguments = *arrays(a.mean, a.log_var, z, partial.along, partial.down), *_reparam_arguments(a)
    _launch(_native.reparam_forward, z.device, *arguments, a.band_low, a.band_high, rows, width, parts)
    partial.add_up()


def reparam_backward(a: Reparam, learned: Pair, grads: ReparamGrads) -> None:
    if learned[0] is not None:
        return __getattr__("reparam_backward")(a, learned, grads)
    arguments = *arrays(a.mean, a.log_var, *grads[:4]), *_reparam_arguments(a), *rows_and_width(a.mean)
    _launch(_native.reparam_backward, a.mean.device, *arguments)

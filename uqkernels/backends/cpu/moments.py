"""Calls the kernels of csrc/cpu/moments."""

import torch
from torch import Tensor

from uqkernels.backends.buffers import (
    ReparamSums,
    add_up,
    ceil_div,
    partial_sums,
    rows_and_width,
)
from uqkernels.backends.cpu import native
from uqkernels.backends.cpu.attention import attention_backward, attention_forward
from uqkernels.backends.cpu.linear import factors_backward, factors_forward, linear_backward, linear_forward
from uqkernels.backends.interface.moments import (
    Activation,
    Diagnosed,
    Grads,
    Noise,
    Norm,
    Pair,
    PooledActivation,
    PooledNorm,
    PooledSums,
    Reparam,
    ReparamGrads,
    SquareSums,
)
from uqkernels.backends.interface.types import Wanted

__all__ = [
    "activation_backward",
    "activation_forward",
    "attention_backward",
    "attention_forward",
    "factors_backward",
    "factors_forward",
    "linear_backward",
    "linear_forward",
    "noise_forward",
    "norm_backward",
    "norm_forward",
    "pooled_activation",
    "pooled_norm",
    "pooled_sums",
    "reparam_backward",
    "reparam_forward",
    "square_sums",
]


def _scale(var_scale: Tensor | None) -> float:
    return 1.0 if var_scale is None else var_scale.item()


def _column_sum_groups(rows: int, width: int, threads: int) -> int:
    """Enough groups of rows to balance the threads and keep float32 sums short, but far fewer than rows."""
    return max(1, min(max(2 * threads, rows // 256), rows // 16, rows * width // native.EXTENSION.TASK_SIZE))


def activation_forward(a: Activation, out_mean: Tensor, out_var: Tensor) -> None:
    moments = native.struct(a.mean, a.var), native.struct(out_mean, out_var)
    sizes = a.mean.numel(), torch.get_num_threads()
    native.kernels.activation_forward(
        native.ACTIVATIONS[a.activation], a.parameter, *moments, _scale(a.var_scale), *sizes
    )


def _with_gradients(a: Activation | Norm, grads: Grads) -> tuple[tuple, ...]:
    """The input's moments, the gradients of the output's, and those of the input's."""
    return (
        native.struct(a.mean, a.var),
        native.struct(grads.out_mean, grads.out_var),
        native.struct(grads.mean, grads.var),
    )


def activation_backward(a: Activation, grads: Grads, grad_scale: Tensor | None) -> None:
    size = a.mean.numel()
    sums = partial_sums(grad_scale, ceil_div(size, native.EXTENSION.TASK_SIZE))
    arguments = (
        *_with_gradients(a, grads),
        *native.arrays(sums),
        _scale(a.var_scale),
        size,
        torch.get_num_threads(),
    )
    native.kernels.activation_backward(native.ACTIVATIONS[a.activation], a.parameter, *arguments)
    add_up(sums, grad_scale)


def _norm_parameters(a: Norm | PooledNorm) -> tuple:
    return *native.arrays(a.weight, a.bias, a.weight_var, a.bias_var), _scale(a.var_scale), a.eps, a.centered


def norm_forward(a: Norm, out_mean: Tensor, out_var: Tensor) -> None:
    sizes = *rows_and_width(a.mean), torch.get_num_threads()
    native.kernels.norm_forward(
        native.struct(a.mean, a.var), native.struct(out_mean, out_var), _norm_parameters(a), *sizes
    )


def norm_backward(a: Norm, grads: Grads, others: Wanted) -> None:
    rows, width = rows_and_width(a.mean)
    threads = torch.get_num_threads()
    tasks = _column_sum_groups(rows, width, threads)
    sums = [partial_sums(grad, tasks) for grad in others]
    operands = *_with_gradients(a, grads), _norm_parameters(a), native.struct(*sums)
    native.kernels.norm_backward(*operands, rows, width, tasks, threads)
    for partial, grad in zip(sums, others, strict=True):
        add_up(partial, grad)


def square_sums(a: SquareSums, by_row: Tensor, by_column: Tensor) -> None:
    rows, width = a.weight.shape
    threads = torch.get_num_threads()
    tasks = _column_sum_groups(rows, width, threads)
    sums = partial_sums(by_column, tasks)
    native.kernels.square_sums(*native.arrays(a.weight, by_row, sums), rows, width, tasks, threads)
    add_up(sums, by_column)


def pooled_sums(a: PooledSums, out_sums: Tensor) -> None:
    native.kernels.pooled_sums(*native.arrays(*a, out_sums), *rows_and_width(a.mean), torch.get_num_threads())


def pooled_activation(a: PooledActivation, out_mean: Tensor, out_var: Tensor, out_sums: Tensor) -> None:
    operands = (
        native.struct(a.mean, a.var, a.sums, a.gains),
        native.struct(out_mean, out_var, out_sums, a.shares),
    )
    sizes = *rows_and_width(a.mean), torch.get_num_threads()
    native.kernels.pooled_activation(
        native.ACTIVATIONS[a.activation], a.parameter, *operands, _scale(a.var_scale), *sizes
    )


def pooled_norm(a: PooledNorm, out_mean: Tensor, out_var: Tensor, out_sums: Tensor) -> None:
    operands = (
        native.struct(a.mean, a.var, a.sums, a.gains),
        native.struct(out_mean, out_var, out_sums, a.shares),
    )
    native.kernels.pooled_norm(
        *operands, _norm_parameters(a), *rows_and_width(a.mean), torch.get_num_threads()
    )


def _latents_and_settings(a: Reparam, learned: Pair) -> tuple[tuple, tuple]:
    matrices = zip(native.arrays(a.mean, a.log_var, *learned), a.strides(learned), strict=True)
    latents = *matrices, *rows_and_width(a.mean)
    seed = 0 if a.seed is None else a.seed.item()
    return latents, (seed, a.samples, *a.prior(), a.low, a.high)


def reparam_forward(a: Reparam, learned: Pair, z: Tensor, kl: Tensor, sums: Diagnosed) -> None:
    rows, width = rows_and_width(a.mean)
    threads = torch.get_num_threads()
    groups = (
        _column_sum_groups(rows, width, threads)
        if sums
        else ceil_div(rows * width, native.EXTENSION.TASK_SIZE)
    )
    partial = ReparamSums(kl, sums, ceil_div(a.mean.shape[1], native.EXTENSION.SPAN), groups)
    rows_per_group = ceil_div(rows, groups) if rows else 1
    kl_sums = *native.arrays(partial.along, partial.down), rows_per_group, a.band_low, a.band_high
    native.kernels.reparam_forward(*_latents_and_settings(a, learned), *native.arrays(z), kl_sums, threads)
    partial.add_up()


def reparam_backward(a: Reparam, learned: Pair, grads: ReparamGrads) -> None:
    native.kernels.reparam_backward(
        *_latents_and_settings(a, learned), native.struct(*grads), torch.get_num_threads()
    )


def noise_forward(a: Noise, out: Tensor) -> None:
    sizes = a.samples, a.var.numel(), torch.get_num_threads()
    native.kernels.noise_forward(*native.arrays(a.var, out), a.seed, a.stream, a.first_sample, *sizes)

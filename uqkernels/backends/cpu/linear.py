"""Calls the kernels of csrc/cpu/moments/linear.cpp."""

import torch
from torch import Tensor

from uqkernels.backends.buffers import dense
from uqkernels.backends.cpu import native
from uqkernels.backends.interface.moments import Linear, Pair
from uqkernels.backends.interface.types import Wanted


def linear_forward(a: Linear, mean: Tensor, var: Tensor) -> None:
    operands = [_dense_float32(x) for x in a[:6]]
    x, x_var, weight, bias, weight_var, bias_var = native.arrays(*operands)
    sums = [y if y.dtype == torch.float32 else torch.empty_like(y, dtype=torch.float32) for y in (mean, var)]
    activation = -1 if a.activation is None else native.ACTIVATIONS[a.activation]
    threads = torch.get_num_threads()
    scratch = sums[0].new_empty((threads, native.EXTENSION.LINEAR_ROOM))
    layer = (x, x_var), (weight, weight_var), (bias, bias_var), native.struct(*sums)
    sizes = a.mean.shape[0], *a.weight.shape
    native.kernels.linear_forward(activation, *layer, sizes, _room(scratch), threads)
    for out, total in zip((mean, var), sums, strict=True):
        if out is not total:
            out.copy_(total)


def linear_backward(a: Linear, grad_mean: Tensor, grad_var: Tensor, grads: Wanted) -> None:
    operands = [_dense_float32(x) for x in (grad_mean, grad_var, a.mean, a.var, a.weight, a.weight_var)]
    g, h, x, x_var, weight, weight_var = native.arrays(*operands)
    rows, (outputs, inputs), threads = a.mean.shape[0], a.weight.shape, torch.get_num_threads()
    scratch = a.mean.new_empty((threads, native.EXTENSION.LINEAR_ROOM), dtype=torch.float32)
    room, kernel = _room(scratch), native.kernels.linear_backward
    if grads[0] is not None or grads[1] is not None:
        wanted = native.struct(*grads[:2])
        kernel((g, h), False, x, (weight, weight_var), wanted, (rows, inputs, outputs), room, threads)
    if grads[2] is not None or grads[3] is not None:
        wanted = native.struct(*grads[2:])
        kernel((g, h), True, weight, (x, x_var), wanted, (outputs, inputs, rows), room, threads)


def factors_forward(mean: Tensor, var: Tensor | None, adds_var: bool, out: Pair) -> None:
    sizes = mean.numel(), torch.get_num_threads()
    native.kernels.factors_forward(native.struct(mean, var), adds_var, native.struct(*out), *sizes)


def factors_backward(mean: Tensor, adds_var: bool, given: Pair, grads: Pair) -> None:
    arguments = adds_var, native.struct(*given), native.struct(*grads), mean.numel(), torch.get_num_threads()
    native.kernels.factors_backward(*native.arrays(mean), *arguments)


def _dense_float32(x: Tensor | None) -> Tensor | None:
    if x is None or (x.dtype == torch.float32 and x.is_contiguous() and not x.is_neg()):
        return x
    return dense(x.float())


def _room(scratch: Tensor) -> tuple:
    return *native.arrays(scratch), scratch.shape[1]

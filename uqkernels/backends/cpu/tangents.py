"""Calls the kernels of csrc/cpu/tangents."""

import torch
from torch import Tensor

from uqkernels.backends.buffers import (
    ceil_div,
    rows_and_width,
)
from uqkernels.backends.cpu import native
from uqkernels.backends.interface.tangents import ActivationJvp, AttentionJvp, NormJvp, SoftmaxJvp
from uqkernels.backends.reference.moments.attention import score_scale

__all__ = ["activation_jvp", "attention_jvp", "norm_jvp", "softmax_jvp"]


def _jvp_sizes(a: ActivationJvp | NormJvp | SoftmaxJvp) -> tuple[int, ...]:
    return a.x_dot.shape[0], *rows_and_width(a.x), torch.get_num_threads()


def activation_jvp(a: ActivationJvp, y: Tensor, y_dot: Tensor) -> None:
    samples, rows, width, threads = _jvp_sizes(a)
    if a.bias_dot is None and rows:
        rows, width = 1, rows * width
    operands = native.struct(a.x, a.x_dot), native.struct(y, y_dot), *native.arrays(a.bias_dot)
    native.kernels.activation_jvp(
        native.ACTIVATIONS[a.activation], a.parameter, *operands, samples, rows, width, threads
    )


def norm_jvp(a: NormJvp, y: Tensor, y_dot: Tensor) -> None:
    parameters = native.struct(a.weight, a.weight_dot), native.struct(a.bias, a.bias_dot), a.eps, a.centered
    native.kernels.norm_jvp(native.struct(a.x, a.x_dot), native.struct(y, y_dot), parameters, *_jvp_sizes(a))


def softmax_jvp(a: SoftmaxJvp, y: Tensor, y_dot: Tensor) -> None:
    native.kernels.softmax_jvp(native.struct(a.x, a.x_dot), native.struct(y, y_dot), *_jvp_sizes(a))


def attention_jvp(a: AttentionJvp, y: Tensor, y_dot: Tensor) -> None:
    samples, batch, heads, queries, width = y_dot.shape
    keys, features = a.k.shape[3:]
    tensors = native.with_dense_rows(a.q, a.k, a.v, a.q_dot, a.k_dot, a.v_dot, a.mask, y, y_dot)
    q, k, v, q_dot, k_dot, v_dot, *others = (native.heads(x, heads) for x in tensors)
    settings = batch, heads, queries, keys, features, width, score_scale(a.q, a.scale), a.is_causal
    threads = torch.get_num_threads()
    room = (
        2
        * native.EXTENSION.WIDEST_PANEL
        * (features + keys + keys * ceil_div(width, native.EXTENSION.WIDEST_PANEL))
    )
    scratch = y.new_empty(threads, room)
    operands = (q, k, v), (q_dot, k_dot, v_dot), *others
    native.kernels.attention_jvp(*operands, settings, samples, (*native.arrays(scratch), room), threads)

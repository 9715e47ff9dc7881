"""Calls the kernels of csrc/cpu/tangents."""

import torch
from torch import Tensor

from uqkernels.backends.buffers import add_up, ceil_div, partial_sums, rows_and_width
from uqkernels.backends.cpu import native
from uqkernels.backends.interface.tangents import ActivationJvp, AttentionJvp, JvpGrads, NormJvp, SoftmaxJvp
from uqkernels.backends.interface.types import Wanted
from uqkernels.backends.reference.moments.attention import score_scale

__all__ = [
    "activation_jvp",
    "activation_jvp_backward",
    "attention_jvp",
    "norm_jvp",
    "norm_jvp_backward",
    "softmax_jvp",
    "softmax_jvp_backward",
]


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
    native.kernels.norm_jvp(native.struct(a.x, a.x_dot), native.struct(y, y_dot), _norm(a), *_jvp_sizes(a))


def _norm(a: NormJvp) -> tuple:
    return native.struct(a.weight, a.weight_dot), native.struct(a.bias, a.bias_dot), a.eps, a.centered


def softmax_jvp(a: SoftmaxJvp, y: Tensor, y_dot: Tensor) -> None:
    native.kernels.softmax_jvp(native.struct(a.x, a.x_dot), native.struct(y, y_dot), *_jvp_sizes(a))


def activation_jvp_backward(a: ActivationJvp, grads: JvpGrads, others: Wanted) -> None:
    samples, rows, width, threads = _jvp_sizes(a)
    if a.bias_dot is None:
        rows, width = 1, rows * width
    groups = _groups(samples, rows, width, threads)
    sums = partial_sums(others[0], groups)
    operands = _gradients(a, grads), *native.arrays(a.bias_dot, sums), (samples, rows, width)
    native.kernels.activation_jvp_backward(
        native.ACTIVATIONS[a.activation], a.parameter, *operands, groups, threads
    )
    add_up(sums, others[0])


def norm_jvp_backward(a: NormJvp, grads: JvpGrads, others: Wanted) -> None:
    samples, rows, width, threads = _jvp_sizes(a)
    groups = _groups(samples, rows, width, threads)
    sums = [partial_sums(grad, groups) for grad in others]
    weight, bias, weight_dot, bias_dot = sums
    scratch = a.x.new_empty((groups, 2, width), dtype=torch.float32)
    operands = (
        _gradients(a, grads),
        _norm(a),
        native.struct(weight, weight_dot),
        native.struct(bias, bias_dot),
    )
    native.kernels.norm_jvp_backward(
        *operands, (samples, rows, width), groups, *native.arrays(scratch), threads
    )
    for partial, grad in zip(sums, others, strict=True):
        add_up(partial, grad)


def softmax_jvp_backward(a: SoftmaxJvp, grads: JvpGrads, others: Wanted) -> None:
    samples, rows, width, threads = _jvp_sizes(a)
    groups = _groups(samples, rows, width, threads)
    scratch = a.x.new_empty((groups, 2, width), dtype=torch.float32)
    sizes = samples, rows, width
    native.kernels.softmax_jvp_backward(_gradients(a, grads), sizes, groups, *native.arrays(scratch), threads)


def _gradients(a: ActivationJvp | NormJvp | SoftmaxJvp, grads: JvpGrads) -> tuple:
    return (
        native.struct(a.x, a.x_dot),
        native.struct(grads.y, grads.y_dot),
        native.struct(grads.x, grads.x_dot),
    )


def _groups(samples: int, rows: int, width: int, threads: int) -> int:
    """Enough groups of rows to balance the threads and keep float32 sums short, each worth a task."""
    worthwhile = (samples + 1) * rows * width // native.EXTENSION.TASK_SIZE
    return max(1, min(max(2 * threads, rows // 256), rows, worthwhile))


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

"""Calls the kernels of csrc/cpu/tangents."""

import math
from typing import Any

import torch
from torch import Tensor

from uqkernels.backends.buffers import add_up, ceil_div, dense, partial_sums, rows_and_width
from uqkernels.backends.cpu import native
from uqkernels.backends.cpu.attention import SplitSums
from uqkernels.backends.heads import by_head, operands_by_head
from uqkernels.backends.interface.tangents import (
    ActivationJvp,
    AttentionJvp,
    JvpGrads,
    NormJvp,
    SkinnyJvp,
    SoftmaxJvp,
)
from uqkernels.backends.interface.types import Wanted
from uqkernels.backends.reference.moments.attention import score_scale

__all__ = [
    "activation_jvp",
    "activation_jvp_backward",
    "attention_jvp",
    "attention_jvp_backward",
    "norm_jvp",
    "norm_jvp_backward",
    "skinny_jvp",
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
    wide = [x if x.dtype == torch.float32 else torch.empty_like(x, dtype=torch.float32) for x in (y, y_dot)]
    out, out_dot = by_head(wide[0], y), by_head(wide[1], y, is_tangent=True)
    a = _float32_by_head(a, y)
    (keys, features), width = a.k.shape[3:], y.shape[-1]
    threads, panel = torch.get_num_threads(), native.EXTENSION.WIDEST_PANEL
    scratch = out.new_empty(threads, 2 * panel * (features + keys + keys * ceil_div(width, panel)))
    heads = [native.heads(x, out.shape[2]) for x in (*a[:7], out, out_dot)]
    operands = tuple(heads[:3]), tuple(heads[3:6]), *heads[6:]
    native.kernels.attention_jvp(*operands, _settings(a, out), len(y_dot), _scratch(scratch), threads)
    if wide[0] is not y:
        y.copy_(wide[0])
        y_dot.copy_(wide[1])


def attention_jvp_backward(a: AttentionJvp, grad_y: Tensor, grad_y_dot: Tensor | None, grads: Wanted) -> None:
    a = _float32_by_head(a, grad_y)
    # Each strip of queries reads the keys by column, and rows that lie far apart would collide in the cache.
    a = a._replace(k=a.k.contiguous(), k_dot=None if a.k_dot is None else a.k_dot.contiguous())
    g, h = native.with_dense_rows(
        by_head(grad_y.float(), grad_y), by_head(_float32(grad_y_dot), grad_y, is_tangent=True)
    )
    assert g is not None
    _, examples, heads, queries, width = g.shape
    keys, features = a.k.shape[3:]
    threads, panel = torch.get_num_threads(), native.EXTENSION.WIDEST_PANEL
    scratch = g.new_empty(threads, panel * (4 * keys + 6 * features + 2 * width + 3 * panel))
    totals = [by_head(x, grad_y, is_tangent=n >= 3) for n, x in enumerate(grads)]
    sums = SplitSums(totals, examples * heads, queries)

    x = [native.heads(x, heads) for x in (*a[:7], g, h, *sums.partials)]
    operands = tuple(x[:3]), tuple(x[3:6]), *x[6:9], tuple(x[9:12]), tuple(x[12:])
    sizes = _settings(a, g), 0 if h is None else len(h), sums.splits
    native.kernels.attention_jvp_backward(operands, *sizes, _scratch(scratch), threads)
    sums.add_up()


def _float32(x: Tensor | None) -> Any:
    return None if x is None else x.float()


def _float32_by_head(a: AttentionJvp, y: Tensor) -> AttentionJvp:
    """With dense rows, and the mask as a bias."""
    bias = a.mask
    if bias is not None and bias.dtype == torch.bool:
        bias = torch.where(bias, 0.0, -math.inf)
    a = operands_by_head(AttentionJvp._make((*map(_float32, (*a[:6], bias)), *a[7:])), y)
    return AttentionJvp._make((*native.with_dense_rows(*a[:7]), *a[7:]))


def _settings(a: AttentionJvp, y: Tensor) -> tuple:
    return *y.shape[1:4], *a.k.shape[3:], y.shape[4], score_scale(a.q, a.scale), a.is_causal


def _scratch(floats: Tensor) -> tuple:
    return *native.arrays(floats), floats.shape[1]


def skinny_jvp(a: SkinnyJvp, y: Tensor, y_dot: Tensor) -> None:
    x, x_dot, left, right = (None if x is None else dense(x) for x in (a.x, a.x_dot, a.left, a.right))
    depth, width = a.matrix.shape
    samples, tokens = a.x_dot.shape[0], a.x.numel() // depth
    rank = 0 if left is None else left.shape[1]
    is_transposed = a.matrix.stride(1) != 1
    stride = a.matrix.stride(1 if is_transposed else 0)
    weight = *native.arrays(a.matrix, left, right), depth, width, stride, rank, is_transposed
    scratch = y.new_empty(tokens * ((samples + 1) * depth + samples * rank))
    operands = native.struct(x, x_dot), native.struct(y, y_dot), weight
    native.kernels.skinny_jvp(*operands, samples, tokens, *native.arrays(scratch), torch.get_num_threads())

"""The C++ kernels, as a `Backend`."""

import importlib
import math
import os
from collections.abc import Sequence

import torch
from torch import Tensor

from uqkernels.backends import blocked_attention
from uqkernels.backends.blocked_attention import attention_backward  # noqa: F401
from uqkernels.backends.buffers import (
    ReparamSums,
    add_up,
    arrays,
    ceil_div,
    dense,
    partial_sums,
    rows_and_width,
)
from uqkernels.backends.interface import (
    Activation,
    ActivationJvp,
    Attention,
    AttentionJvp,
    DenseLayer,
    Diagnosed,
    GradientCovariance,
    GradientSquares,
    Grads,
    Gram,
    Noise,
    Norm,
    NormJvp,
    PooledActivation,
    PooledNorm,
    PooledSums,
    Reparam,
    ReparamGrads,
    SoftmaxJvp,
    SoftmaxSums,
    SquareSums,
    Wanted,
)
from uqkernels.backends.reference.attention import score_scale

_C = importlib.import_module("uqkernels._C")

DEVICE_TYPES = ("cpu",)
INSTRUCTION_SETS = _C.INSTRUCTION_SETS  # those that this CPU has, fastest first
instruction_set = os.environ.get("UQKERNELS_CPU_ISA") or next(iter(INSTRUCTION_SETS))
if instruction_set not in INSTRUCTION_SETS:
    raise ValueError(
        f"UQKERNELS_CPU_ISA must be one of {list(INSTRUCTION_SETS)} on this CPU, not {instruction_set!r}"
    )
_native = INSTRUCTION_SETS[instruction_set]

_ACTIVATIONS = {name: row for row, name in enumerate(_C.ACTIVATIONS)}

# The attention kernel packs a head. It takes some queries to repay that, and the floats must stay in cache.
ATTENTION_QUERIES, ATTENTION_ROOM = 4, 3 * 2**16


def _scale(var_scale: Tensor | None) -> float:
    return 1.0 if var_scale is None else var_scale.item()


def _column_sum_groups(rows: int, width: int, threads: int) -> int:
    """Enough groups of rows to balance the threads and keep float32 sums short, and few beside the rows."""
    return max(1, min(max(2 * threads, rows // 256), rows // 16, rows * width // _C.TASK_SIZE))


def activation_forward(a: Activation, out_mean: Tensor, out_var: Tensor) -> None:
    size, threads = a.mean.numel(), torch.get_num_threads()
    arguments = *arrays(a.mean, a.var, out_mean, out_var), _scale(a.var_scale), size, threads
    _native.activation_forward(_ACTIVATIONS[a.activation], a.parameter, *arguments)


def activation_backward(a: Activation, grads: Grads, grad_scale: Tensor | None) -> None:
    size = a.mean.numel()
    sums = partial_sums(grad_scale, ceil_div(size, _C.TASK_SIZE))
    arguments = *arrays(*grads.around(a), sums), _scale(a.var_scale), size, torch.get_num_threads()
    _native.activation_backward(_ACTIVATIONS[a.activation], a.parameter, *arguments)
    add_up(sums, grad_scale)


def norm_forward(a: Norm, out_mean: Tensor, out_var: Tensor) -> None:
    pointers = arrays(a.mean, a.var, out_mean, out_var, a.weight, a.bias, a.weight_var, a.bias_var)
    sizes = *rows_and_width(a.mean), torch.get_num_threads()
    _native.norm_forward(*pointers, _scale(a.var_scale), a.eps, a.centered, *sizes)


def norm_backward(a: Norm, grads: Grads, others: Wanted) -> None:
    (rows, width), threads = rows_and_width(a.mean), torch.get_num_threads()
    tasks = _column_sum_groups(rows, width, threads)
    sums = [partial_sums(grad, tasks) for grad in others]
    pointers = arrays(*grads.around(a), a.weight, a.weight_var, *sums)
    _native.norm_backward(*pointers, _scale(a.var_scale), a.eps, a.centered, rows, width, tasks, threads)
    for partial, grad in zip(sums, others, strict=True):
        add_up(partial, grad)


def square_sums(a: SquareSums, by_row: Tensor, by_column: Tensor) -> None:
    (rows, width), threads = a.weight.shape, torch.get_num_threads()
    tasks = _column_sum_groups(rows, width, threads)
    sums = partial_sums(by_column, tasks)
    _native.square_sums(*arrays(a.weight, by_row, sums), rows, width, tasks, threads)
    add_up(sums, by_column)


def pooled_sums(a: PooledSums, out_sums: Tensor) -> None:
    _native.pooled_sums(*arrays(*a, out_sums), *rows_and_width(a.mean), torch.get_num_threads())


def pooled_activation(a: PooledActivation, out_mean: Tensor, out_var: Tensor, out_sums: Tensor) -> None:
    pointers = arrays(a.mean, a.var, a.sums, a.gains, a.shares, out_mean, out_var, out_sums)
    arguments = *pointers, _scale(a.var_scale), *rows_and_width(a.mean), torch.get_num_threads()
    _native.pooled_activation(_ACTIVATIONS[a.activation], a.parameter, *arguments)


def pooled_norm(a: PooledNorm, out_mean: Tensor, out_var: Tensor, out_sums: Tensor) -> None:
    parameters = a.weight, a.bias, a.weight_var, a.bias_var
    pointers = arrays(a.mean, a.var, a.sums, a.gains, a.shares, out_mean, out_var, out_sums, *parameters)
    sizes = *rows_and_width(a.mean), torch.get_num_threads()
    _native.pooled_norm(*pointers, _scale(a.var_scale), a.eps, a.centered, *sizes)


def attention_forward(a: Attention, mean: Tensor, var: Tensor) -> None:
    sizes, (tile, padding) = (a.k.shape[2], a.q.shape[3], a.v.shape[3]), _C.ATTENTION_TILE
    keys, features, width = (ceil_div(n, padding) * padding for n in sizes)
    room = keys * (3 * features + 2 * width + 1) + tile * (3 * features + 2 * keys)
    if (a.q_var is None and a.k_var is None) or a.q.shape[2] < ATTENTION_QUERIES or room > ATTENTION_ROOM:
        return blocked_attention.attention_forward(a, mean, var)
    if (bias := a.mask) is not None:
        bias = torch.where(bias, 0.0, -math.inf) if bias.dtype == torch.bool else bias
        bias = dense(bias.float().expand(-1, -1, -1, sizes[0])).expand(*a.q.shape[:3], -1)
    given = *a[:6], bias, mean, var
    tensors = [x if x is None or (x.stride(3) == 1 and not x.is_neg()) else dense(x) for x in given]
    table = [(0, 0, 0, 1) if x is None else (*x.stride()[:3], a.q.shape[1] // x.shape[1]) for x in tensors]
    strides, threads = torch.tensor(table, device="cpu"), torch.get_num_threads()
    scratch = mean.new_empty((threads, room), dtype=torch.float32)
    options = score_scale(a.q, a.scale), a.is_causal, *a.q.shape[:3], *sizes, room, threads
    _native.attention_forward(*arrays(*tensors, scratch), _address(strides), *options)


def _reparam_arguments(a: Reparam) -> tuple[float, ...]:
    return *a.strides(), 0 if a.seed is None else a.seed.item(), a.samples, *a.prior(), a.low, a.high


def reparam_forward(a: Reparam, z: Tensor, kl: Tensor, sums: Diagnosed) -> None:
    (rows, width), threads = rows_and_width(a.mean), torch.get_num_threads()
    groups = _column_sum_groups(rows, width, threads) if sums else ceil_div(rows * width, _C.TASK_SIZE)
    partial = ReparamSums(kl, sums, ceil_div(a.mean.shape[1], _C.SPAN), groups)
    pointers = arrays(a.mean, a.log_var, z, partial.along, partial.down)
    sizes = rows, width, ceil_div(rows, groups) if rows else 1, threads
    _native.reparam_forward(*pointers, *_reparam_arguments(a), a.band_low, a.band_high, *sizes)
    partial.add_up()


def reparam_backward(a: Reparam, grads: ReparamGrads) -> None:
    sizes = *rows_and_width(a.mean), torch.get_num_threads()
    _native.reparam_backward(*arrays(a.mean, a.log_var, *grads), *_reparam_arguments(a), *sizes)


def noise_forward(a: Noise, out: Tensor) -> None:
    sizes = a.samples, a.var.numel(), torch.get_num_threads()
    _native.noise_forward(*arrays(a.var, out), a.seed, a.stream, a.first_sample, *sizes)


def _jvp_sizes(a: ActivationJvp | NormJvp | SoftmaxJvp) -> tuple[int, ...]:
    return a.x_dot.shape[0], *rows_and_width(a.x), torch.get_num_threads()


def activation_jvp(a: ActivationJvp, y: Tensor, y_dot: Tensor) -> None:
    samples, rows, width, threads = _jvp_sizes(a)
    if a.bias_dot is None and rows:
        rows, width = 1, rows * width
    pointers = arrays(a.x, a.x_dot, y, y_dot, a.bias_dot)
    _native.activation_jvp(_ACTIVATIONS[a.activation], a.parameter, *pointers, samples, rows, width, threads)


def norm_jvp(a: NormJvp, y: Tensor, y_dot: Tensor) -> None:
    pointers = arrays(a.x, a.x_dot, y, y_dot, a.weight, a.bias, a.weight_dot, a.bias_dot)
    _native.norm_jvp(*pointers, a.eps, a.centered, *_jvp_sizes(a))


def softmax_jvp(a: SoftmaxJvp, y: Tensor, y_dot: Tensor) -> None:
    _native.softmax_jvp(*arrays(a.x, a.x_dot, y, y_dot), *_jvp_sizes(a))


def attention_jvp(a: AttentionJvp, y: Tensor, y_dot: Tensor) -> None:
    q, k, scale, is_causal = a.q, a.k, score_scale(a.q, a.scale), a.is_causal
    tensors = [*a[:7], y, y_dot]
    samples, batch, heads, queries, width = y_dot.shape
    keys, features, panel, threads = *k.shape[3:], _C.WIDEST_PANEL, torch.get_num_threads()
    tensors = [x if x is None or (x.stride(4) == 1 and not x.is_neg()) else dense(x) for x in tensors]
    table = [(0, 0, 0, 0, 1) if x is None else (*x.stride()[:4], heads // x.shape[2]) for x in tensors]
    room = 2 * panel * (features + keys + keys * ceil_div(width, panel))
    strides, scratch = torch.tensor(table, device="cpu"), q.new_empty(threads, room)
    sizes = samples, batch, heads, queries, keys, features, width, room, threads
    _native.attention_jvp(*arrays(*tensors, scratch), _address(strides), scale, is_causal, *sizes)


def dense_jvp(x_dot: Tensor | None, layers: Sequence[DenseLayer], y_dot: Tensor) -> None:
    """All float32. `y_dot` is [S, rows, outputs], and a first layer's input may have no tangents."""
    table, pieces, size = list[int](), [], 0
    for layer in layers:
        table += layer.weight.shape[::-1]
        for x in layer:
            table.append(-1 if x is None else size)
            if x is not None:
                pieces.append(x.detach().reshape(-1))
                size += x.numel()
    widest, threads = max(max(layer.weight.shape) for layer in layers), torch.get_num_threads()
    scratch = y_dot.new_empty(threads, 2 * _C.WIDEST_PANEL * widest * (len(layers) + 1))
    x_dot, data, places = (
        x_dot if x_dot is None else dense(x_dot),
        torch.cat(pieces).float(),
        torch.tensor(table, device="cpu"),
    )
    sizes = len(layers), *y_dot.shape[:2], widest, threads
    _native.dense_jvp(*arrays(x_dot, data, y_dot, scratch), _address(places), *sizes)


def softmax_sums(a: SoftmaxSums, probs: Tensor, squares: Tensor, totals: Tensor) -> None:
    sizes = *a.draws.stride()[:2], len(a.draws), *a.log_q.shape, torch.get_num_threads()
    _native.softmax_sums(*arrays(a.log_q, a.draws, a.sd, probs, squares, totals), a.scale, *sizes)


def checksum(x: Tensor) -> bytes:
    """Of its bits, in row-major order."""
    x = dense(x)
    sums = torch.empty(ceil_div(x.nbytes, _C.CHECKSUM_BYTES), dtype=torch.int64, device="cpu")
    _native.checksum(_address(x), _address(sums), x.nbytes, torch.get_num_threads())
    return sums.numpy().tobytes()


def covariance_forward(a: GradientCovariance, covariance: Tensor) -> None:
    outputs, batch = a.grads.shape[:2]
    pieces, threads = _pieces(a.weight_var), torch.get_num_threads()
    scratch = _tile_scratch(min(threads, batch * pieces), outputs)
    sums = covariance.new_zeros((batch, pieces, outputs, outputs))
    pointers = *arrays(a.grads, a.inputs, a.weight_var, sums, scratch), _address(a.spans)
    _native.gradient_covariance(*pointers, *a.grads.shape, a.inputs.shape[2], threads)
    torch.sum(sums, 1, out=covariance)


def squares_forward(a: GradientSquares, squares: Tensor) -> None:
    outputs, batch = a.grads.shape[:2]
    pieces, threads = _pieces(squares), torch.get_num_threads()
    # A weight with too few pieces to balance the threads is summed in several shares of the batch.
    shares = max(min(ceil_div(2 * threads - 1, max(pieces, 1)), batch), 1)
    scratch = _tile_scratch(min(threads, shares * pieces), outputs)
    sums = squares.zero_() if shares == 1 else partial_sums(squares, shares)
    pointers = *arrays(a.grads, a.inputs, sums, scratch), _address(a.spans)
    _native.gradient_squares(*pointers, *a.grads.shape, a.inputs.shape[2], shares, threads)
    if shares > 1:
        add_up(sums, squares)


def gram_forward(a: Gram, gram: Tensor) -> None:
    x, weights, threads = a.x.float(), a.weights.float(), torch.get_num_threads()
    scratch = gram.new_empty((threads, x.shape[2], _C.WIDEST_PANEL))
    _native.weighted_gram(*arrays(x, weights, gram, scratch), _address(a.spans), *x.shape, threads)


def _pieces(weight: Tensor) -> int:
    return math.prod(map(ceil_div, weight.shape, _C.TILE_PIECE))


def _tile_scratch(workers: int, outputs: int) -> Tensor:
    fixed, per_output = _C.TILE_SCRATCH
    return torch.empty((workers, fixed + outputs * per_output), dtype=torch.float32, device="cpu")


def _address(x: Tensor | None) -> int:
    return 0 if x is None else x.data_ptr()

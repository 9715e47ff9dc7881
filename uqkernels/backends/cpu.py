"""The C++ kernels, as a `Backend`. A tuple among their arguments is a struct of csrc/cpu/operands.h."""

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

# The attention kernel packs a whole head. That pays from so many queries on, and up to so many floats.
ATTENTION_QUERIES, ATTENTION_ROOM = 4, 3 * 2**16


def _scale(var_scale: Tensor | None) -> float:
    return 1.0 if var_scale is None else var_scale.item()


def _column_sum_groups(rows: int, width: int, threads: int) -> int:
    """Enough groups of rows to balance the threads and keep float32 sums short, but far fewer than rows."""
    return max(1, min(max(2 * threads, rows // 256), rows // 16, rows * width // _C.TASK_SIZE))


def _struct(*tensors: Tensor | None) -> tuple:
    return tuple(arrays(*tensors))


def activation_forward(a: Activation, out_mean: Tensor, out_var: Tensor) -> None:
    moments = _struct(a.mean, a.var), _struct(out_mean, out_var)
    sizes = a.mean.numel(), torch.get_num_threads()
    _native.activation_forward(_ACTIVATIONS[a.activation], a.parameter, *moments, _scale(a.var_scale), *sizes)


def _with_gradients(a: Activation | Norm, grads: Grads) -> tuple[tuple, ...]:
    """The input's moments, the gradients of the output's, and those of the input's."""
    return _struct(a.mean, a.var), _struct(grads.out_mean, grads.out_var), _struct(grads.mean, grads.var)


def activation_backward(a: Activation, grads: Grads, grad_scale: Tensor | None) -> None:
    size = a.mean.numel()
    sums = partial_sums(grad_scale, ceil_div(size, _C.TASK_SIZE))
    arguments = *_with_gradients(a, grads), *arrays(sums), _scale(a.var_scale), size, torch.get_num_threads()
    _native.activation_backward(_ACTIVATIONS[a.activation], a.parameter, *arguments)
    add_up(sums, grad_scale)


def _norm_parameters(a: Norm | PooledNorm) -> tuple:
    return *arrays(a.weight, a.bias, a.weight_var, a.bias_var), _scale(a.var_scale), a.eps, a.centered


def norm_forward(a: Norm, out_mean: Tensor, out_var: Tensor) -> None:
    sizes = *rows_and_width(a.mean), torch.get_num_threads()
    _native.norm_forward(_struct(a.mean, a.var), _struct(out_mean, out_var), _norm_parameters(a), *sizes)


def norm_backward(a: Norm, grads: Grads, others: Wanted) -> None:
    rows, width = rows_and_width(a.mean)
    threads = torch.get_num_threads()
    tasks = _column_sum_groups(rows, width, threads)
    sums = [partial_sums(grad, tasks) for grad in others]
    operands = *_with_gradients(a, grads), _norm_parameters(a), _struct(*sums)
    _native.norm_backward(*operands, rows, width, tasks, threads)
    for partial, grad in zip(sums, others, strict=True):
        add_up(partial, grad)


def square_sums(a: SquareSums, by_row: Tensor, by_column: Tensor) -> None:
    rows, width = a.weight.shape
    threads = torch.get_num_threads()
    tasks = _column_sum_groups(rows, width, threads)
    sums = partial_sums(by_column, tasks)
    _native.square_sums(*arrays(a.weight, by_row, sums), rows, width, tasks, threads)
    add_up(sums, by_column)


def pooled_sums(a: PooledSums, out_sums: Tensor) -> None:
    _native.pooled_sums(*arrays(*a, out_sums), *rows_and_width(a.mean), torch.get_num_threads())


def pooled_activation(a: PooledActivation, out_mean: Tensor, out_var: Tensor, out_sums: Tensor) -> None:
    operands = _struct(a.mean, a.var, a.sums, a.gains), _struct(out_mean, out_var, out_sums, a.shares)
    sizes = *rows_and_width(a.mean), torch.get_num_threads()
    _native.pooled_activation(_ACTIVATIONS[a.activation], a.parameter, *operands, _scale(a.var_scale), *sizes)


def pooled_norm(a: PooledNorm, out_mean: Tensor, out_var: Tensor, out_sums: Tensor) -> None:
    operands = _struct(a.mean, a.var, a.sums, a.gains), _struct(out_mean, out_var, out_sums, a.shares)
    _native.pooled_norm(*operands, _norm_parameters(a), *rows_and_width(a.mean), torch.get_num_threads())


def _with_dense_rows(*tensors: Tensor | None) -> list[Tensor | None]:
    """The caller must hold these for as long as the kernel runs, as some may be copies."""
    return [x if x is None or (x.stride(-1) == 1 and not x.is_neg()) else dense(x) for x in tensors]


def _heads(x: Tensor | None, query_heads: int) -> tuple:
    """[samples, examples, heads, rows, columns], or the same without samples."""
    if x is None:
        return *arrays(x), 0, 0, 0, 0, 1
    sample_stride = x.stride(0) if x.dim() == 5 else 0
    return *arrays(x), sample_stride, *x.stride()[-4:-1], query_heads // x.shape[-3]


def attention_forward(a: Attention, mean: Tensor, var: Tensor) -> None:
    batch, heads, queries, features = a.q.shape
    keys, width = a.v.shape[2:]
    tile, padding = _C.ATTENTION_TILE
    s, e, d = (ceil_div(n, padding) * padding for n in (keys, features, width))  # As in kernels.h.
    room = s * (3 * e + 2 * d + 1) + tile * (3 * e + 2 * s)
    if (a.q_var is None and a.k_var is None) or queries < ATTENTION_QUERIES or room > ATTENTION_ROOM:
        return blocked_attention.attention_forward(a, mean, var)
    bias = a.mask
    if bias is not None:
        bias = torch.where(bias, 0.0, -math.inf) if bias.dtype == torch.bool else bias
        bias = dense(bias.float().expand(-1, -1, -1, keys)).expand(batch, heads, queries, -1)
    tensors = _with_dense_rows(a.q, a.k, a.v, a.q_var, a.k_var, a.v_var, bias, mean, var)
    q, k, v, q_var, k_var, v_var, *others = (_heads(x, heads) for x in tensors)
    settings = batch, heads, queries, keys, features, width, score_scale(a.q, a.scale), a.is_causal
    threads = torch.get_num_threads()
    scratch = mean.new_empty((threads, room), dtype=torch.float32)
    operands = (q, k, v), (q_var, k_var, v_var), *others
    _native.attention_forward(*operands, settings, (*arrays(scratch), room), threads)


def _latents_and_settings(a: Reparam) -> tuple[tuple, tuple]:
    latents = *arrays(a.mean, a.log_var), *a.strides(), *rows_and_width(a.mean)
    seed = 0 if a.seed is None else a.seed.item()
    return latents, (seed, a.samples, *a.prior(), a.low, a.high)


def reparam_forward(a: Reparam, z: Tensor, kl: Tensor, sums: Diagnosed) -> None:
    rows, width = rows_and_width(a.mean)
    threads = torch.get_num_threads()
    groups = _column_sum_groups(rows, width, threads) if sums else ceil_div(rows * width, _C.TASK_SIZE)
    partial = ReparamSums(kl, sums, ceil_div(a.mean.shape[1], _C.SPAN), groups)
    rows_per_group = ceil_div(rows, groups) if rows else 1
    kl_sums = *arrays(partial.along, partial.down), rows_per_group, a.band_low, a.band_high
    _native.reparam_forward(*_latents_and_settings(a), *arrays(z), kl_sums, threads)
    partial.add_up()


def reparam_backward(a: Reparam, grads: ReparamGrads) -> None:
    _native.reparam_backward(*_latents_and_settings(a), _struct(*grads), torch.get_num_threads())


def noise_forward(a: Noise, out: Tensor) -> None:
    sizes = a.samples, a.var.numel(), torch.get_num_threads()
    _native.noise_forward(*arrays(a.var, out), a.seed, a.stream, a.first_sample, *sizes)


def _jvp_sizes(a: ActivationJvp | NormJvp | SoftmaxJvp) -> tuple[int, ...]:
    return a.x_dot.shape[0], *rows_and_width(a.x), torch.get_num_threads()


def activation_jvp(a: ActivationJvp, y: Tensor, y_dot: Tensor) -> None:
    samples, rows, width, threads = _jvp_sizes(a)
    if a.bias_dot is None and rows:
        rows, width = 1, rows * width
    operands = _struct(a.x, a.x_dot), _struct(y, y_dot), *arrays(a.bias_dot)
    _native.activation_jvp(_ACTIVATIONS[a.activation], a.parameter, *operands, samples, rows, width, threads)


def norm_jvp(a: NormJvp, y: Tensor, y_dot: Tensor) -> None:
    parameters = _struct(a.weight, a.weight_dot), _struct(a.bias, a.bias_dot), a.eps, a.centered
    _native.norm_jvp(_struct(a.x, a.x_dot), _struct(y, y_dot), parameters, *_jvp_sizes(a))


def softmax_jvp(a: SoftmaxJvp, y: Tensor, y_dot: Tensor) -> None:
    _native.softmax_jvp(_struct(a.x, a.x_dot), _struct(y, y_dot), *_jvp_sizes(a))


def attention_jvp(a: AttentionJvp, y: Tensor, y_dot: Tensor) -> None:
    samples, batch, heads, queries, width = y_dot.shape
    keys, features = a.k.shape[3:]
    tensors = _with_dense_rows(a.q, a.k, a.v, a.q_dot, a.k_dot, a.v_dot, a.mask, y, y_dot)
    q, k, v, q_dot, k_dot, v_dot, *others = (_heads(x, heads) for x in tensors)
    settings = batch, heads, queries, keys, features, width, score_scale(a.q, a.scale), a.is_causal
    threads = torch.get_num_threads()
    room = 2 * _C.WIDEST_PANEL * (features + keys + keys * ceil_div(width, _C.WIDEST_PANEL))
    scratch = y.new_empty(threads, room)
    operands = (q, k, v), (q_dot, k_dot, v_dot), *others
    _native.attention_jvp(*operands, settings, samples, (*arrays(scratch), room), threads)


def dense_jvp(x_dot: Tensor | None, layers: Sequence[DenseLayer], y_dot: Tensor) -> None:
    """All float32. `y_dot` is [S, rows, outputs], and the first layer's input may have no tangents."""
    # Each layer becomes a `DenseLayer` of dense_jvp.h: its sizes, and where its operands start in `data`.
    places: list[int] = []
    pieces, size = [], 0
    for layer in layers:
        places += layer.weight.shape[::-1]
        for x in layer:
            places.append(-1 if x is None else size)
            if x is not None:
                pieces.append(x.detach().reshape(-1))
                size += x.numel()
    data, table = torch.cat(pieces).float(), torch.tensor(places, device="cpu")
    widest = max(max(layer.weight.shape) for layer in layers)
    chain = *arrays(data), _address(table), len(layers), widest
    threads = torch.get_num_threads()
    scratch = y_dot.new_empty(threads, 2 * _C.WIDEST_PANEL * widest * (len(layers) + 1))
    x_dot = None if x_dot is None else dense(x_dot)
    _native.dense_jvp(chain, *arrays(x_dot, y_dot), *y_dot.shape[:2], *arrays(scratch), threads)


def softmax_sums(a: SoftmaxSums, probs: Tensor, squares: Tensor, totals: Tensor) -> None:
    draws = *arrays(a.log_q, a.draws, a.sd), a.scale, *a.draws.stride()[:2], len(a.draws), *a.log_q.shape
    _native.softmax_sums(draws, _struct(probs, squares, totals), torch.get_num_threads())


def checksum(x: Tensor) -> bytes:
    """A hash of the tensor's bits, in row-major order."""
    x = dense(x)
    sums = torch.empty(ceil_div(x.nbytes, _C.CHECKSUM_BYTES), dtype=torch.int64, device="cpu")
    _native.checksum(_address(x), _address(sums), x.nbytes, torch.get_num_threads())
    return sums.numpy().tobytes()


def _factors(a: GradientCovariance | GradientSquares) -> tuple:
    return *arrays(a.grads, a.inputs), _address(a.spans), *a.grads.shape, a.inputs.shape[2]


def covariance_forward(a: GradientCovariance, covariance: Tensor) -> None:
    outputs, batch = a.grads.shape[:2]
    pieces, threads = _pieces(a.weight_var), torch.get_num_threads()
    scratch = _tile_scratch(min(threads, batch * pieces), outputs)
    sums = covariance.new_zeros((batch, pieces, outputs, outputs))
    _native.gradient_covariance(_factors(a), *arrays(a.weight_var, sums, scratch), threads)
    torch.sum(sums, 1, out=covariance)


def squares_forward(a: GradientSquares, squares: Tensor) -> None:
    outputs, batch = a.grads.shape[:2]
    pieces, threads = _pieces(squares), torch.get_num_threads()
    # A weight with too few pieces to balance the threads is summed in several shares of the batch.
    shares = max(min(ceil_div(2 * threads - 1, max(pieces, 1)), batch), 1)
    scratch = _tile_scratch(min(threads, shares * pieces), outputs)
    sums = squares.zero_() if shares == 1 else partial_sums(squares, shares)
    _native.gradient_squares(_factors(a), *arrays(sums), shares, *arrays(scratch), threads)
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

"""Calls the kernels of csrc/cpu/chains."""

from array import array
from collections.abc import Sequence

import torch
from torch import Tensor

from uqkernels.backends.buffers import dense
from uqkernels.backends.cpu import native
from uqkernels.backends.cpu.chain_plans import plan_of
from uqkernels.backends.interface.chains import AttentionVjp, ChainStep, DenseLayer

__all__ = ["attention_vjp", "chain_covariance", "dense_jvp"]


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
    chain = *native.arrays(data), native.address(table), len(layers), widest
    threads = torch.get_num_threads()
    scratch = y_dot.new_empty(threads, 2 * native.EXTENSION.WIDEST_PANEL * widest * (len(layers) + 1))
    x_dot = None if x_dot is None else dense(x_dot)
    native.kernels.dense_jvp(
        chain, *native.arrays(x_dot, y_dot), *y_dot.shape[:2], *native.arrays(scratch), threads
    )


def chain_covariance(
    steps: Sequence[ChainStep], tensors: Sequence[Tensor], covariance: Tensor, stored: Sequence[Tensor]
) -> None:
    """Fills the float32 `covariance`, [B, K, K], and a dense tensor for each "store". No size is zero."""
    plan = plan_of(steps, tensors, covariance.shape)
    operands = [*tensors, *stored]
    for place in plan.copied:
        operands[place] = dense(operands[place].float())
    addresses = array("Q", map(Tensor.data_ptr, operands))
    chain = plan.table.buffer_info()[0], addresses.buffer_info()[0], *plan.counts
    threads = torch.get_num_threads()
    workers, room = min(threads, covariance.shape[0]), native.kernels.chain_scratch(chain)
    scratch = covariance.new_empty(workers * room)
    out, floats = native.arrays(covariance, scratch)
    native.kernels.chain_covariance(chain, out, (floats, room), workers, threads)


def attention_vjp(a: AttentionVjp, results: Sequence[Tensor]) -> None:
    """Fills the gradients of q, k and v, which have dense rows and the queries' heads. No size is zero."""
    count, examples, heads, queries, width = a.grads.shape
    keys, features = a.k.shape[2:]
    bias = None if a.bias is None else a.bias.float().expand(examples, heads, queries, keys)
    tensors = native.with_dense_rows(a.q, a.k, a.v, bias, a.grads)
    x = [native.heads(each, heads) for each in (*tensors, *results)]
    room = (2 * keys + features + width) * native.EXTENSION.ATTENTION_BLOCK
    room += (count + 1) * (queries + keys) * (features + width)
    threads = torch.get_num_threads()
    scratch = a.grads.new_empty(min(threads, examples * heads) * room, dtype=torch.float32)
    settings = examples, heads, queries, keys, features, width, a.scale, a.is_causal
    operands = tuple(x[:3]), x[3], x[4], tuple(x[5:])
    native.kernels.attention_vjp(*operands, settings, count, (*native.arrays(scratch), room), threads)

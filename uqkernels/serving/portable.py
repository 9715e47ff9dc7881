"""What a graph needs to run where uqkernels is not installed."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from uqkernels._core import torch_internals
from uqkernels._core.precision import widened
from uqkernels._core.sizes import numel
from uqkernels.backends.selection import use_backend
from uqkernels.tracing.errors import UnsupportedOpError

aten = torch.ops.aten


@contextmanager
def plain_ops() -> Iterator[dict[Any, Callable]]:
    """A context in which to trace. It gives the ops that ONNX lacks, each written in ops that it has."""
    with use_backend("reference"), sdpa_kernel(SDPBackend.MATH):
        yield torch_internals.backward_decompositions() | {
            aten.convolution_backward.default: _convolution_backward,
            aten.avg_pool2d_backward.default: _avg_pool2d_backward,
            aten._adaptive_avg_pool2d_backward.default: _adaptive_avg_pool2d_backward,
            aten.searchsorted.Tensor: _searchsorted,
            aten.index.Tensor: _with_long_indices(aten.index.Tensor),
            aten.index_put.default: _with_long_indices(aten.index_put.default),
            # ONNX has these, but names each result after its op, which would clash with our outputs' names.
            aten.mean.default: _mean,
            aten.mean.dim: _mean,
            aten.var.correction: _var,
        }


def check(module: torch.fx.GraphModule) -> None:
    """Raises if the graph holds an op that is not one of ATen's."""
    for node in module.graph.nodes:
        if getattr(node.target, "namespace", "aten") != "aten":
            raise UnsupportedOpError(f"{node.target} is no op of torch's own, so the graph is not portable")


def _mean(x: Tensor, dim: list[int] | None = None, keepdim: bool = False, *, dtype: Any = None) -> Tensor:
    total = widened(x).sum(dim, keepdim)
    return (total / _count(x, dim)).to(dtype or x.dtype)


def _var(x: Tensor, dim: list[int] | None = None, *, correction: Any = None, keepdim: bool = False) -> Tensor:
    total = (widened(x) - _mean(widened(x), dim, True)).square().sum(dim, keepdim)
    return (total / (_count(x, dim) - (1 if correction is None else correction))).to(x.dtype)


def _convolution_backward(
    grad: Tensor,
    input: Tensor,
    weight: Tensor,
    bias_sizes: Any,
    stride: list[int],
    padding: list[int],
    dilation: list[int],
    transposed: bool,
    output_padding: list[int],
    groups: int,
    wanted: list[bool],
) -> Any:
    """The input's gradient, by the transposed convolution."""
    if wanted[1] or wanted[2]:
        return NotImplemented
    dims = weight.dim() - 2
    stride, padding, dilation = (_each(x, dims) for x in (stride, padding, dilation))
    if transposed:
        return (
            aten.convolution(grad, weight, None, stride, padding, dilation, False, [0] * dims, groups),
            None,
            None,
        )
    whole = aten.convolution(grad, weight, None, stride, [0] * dims, dilation, True, [0] * dims, groups)
    return _without_padding(whole, padding, input), None, None


def _avg_pool2d_backward(
    grad: Tensor,
    input: Tensor,
    window: list[int],
    stride: list[int],
    padding: list[int],
    ceil_mode: bool,
    counts_padding: bool,
    divisor: int | None,
) -> Tensor:
    window, stride, padding = (_each(x, 2) for x in (window, stride or window, padding))

    def pool_rows(x: Tensor, dim: int) -> Tensor:
        geometry = (window[dim], 1), (stride[dim], 1), (padding[dim], 0)
        return F.avg_pool2d(x, *geometry, ceil_mode, counts_padding, 1 if divisor else None)

    return _separable_transpose(pool_rows, grad, input) / (divisor or 1)


def _adaptive_avg_pool2d_backward(grad: Tensor, input: Tensor) -> Tensor:
    return _separable_transpose(lambda x, dim: F.adaptive_avg_pool2d(x, (grad.shape[dim], None)), grad, input)


def _separable_transpose(pool_rows: Callable[[Tensor, int], Tensor], grad: Tensor, input: Tensor) -> Tensor:
    """Pooling is one matrix on each side of an image. Pooling the rows of an identity gives that matrix."""
    left, right = (
        pool_rows(torch.eye(input.shape[dim], dtype=grad.dtype, device=grad.device)[None], dim)[0]
        for dim in (-2, -1)
    )
    return left.T @ grad @ right


def _searchsorted(ordered: Tensor, values: Tensor, *, right: bool = False, **options: Any) -> Any:
    """The number of entries that lie before each value."""
    if any(options.values()) or ordered.dim() != values.dim():
        return NotImplemented
    entries, values = ordered[..., None, :], values[..., None]
    return (entries <= values if right else entries < values).sum(-1)


def _with_long_indices(op: Callable) -> Callable:
    def indexed(x: Tensor, indices: list[Any], *rest: Any) -> Any:
        are_short = [index is not None and index.dtype == torch.int32 for index in indices]
        if not any(are_short):
            return NotImplemented
        indices = [
            index.long() if is_short else index for index, is_short in zip(indices, are_short, strict=True)
        ]
        return op(x, indices, *rest)

    return indexed


def _count(x: Tensor, dims: list[int] | None) -> int:
    return numel([x.shape[dim] for dim in dims or range(x.dim())])


def _each(values: list[int], dims: int) -> list[int]:
    return list(values) * (dims // len(values))


def _without_padding(whole: Tensor, padding: list[int], input: Tensor) -> Tensor:
    """From the gradient of a padded input to that of `input`, whose last pixels may lie in no window."""
    changes = []
    for dim, before in enumerate(reversed(padding), 1):
        changes += [-before, input.shape[-dim] + before - whole.shape[-dim]]
    return F.pad(whole, changes)

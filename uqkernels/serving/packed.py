"""Products and convolutions with a frozen weight, which is packed for oneDNN at its first use.

The ops take the plain weight and find the packed one in the cache. So a graph holds only ordinary tensors,
and a saved program packs for the CPU that it runs on. Nothing is rounded, but sums take another order.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node
from torch.utils.weak import WeakIdKeyDictionary

from uqkernels._core.memory import available_bytes
from uqkernels._core.sizes import numel, same_shape, surely
from uqkernels.backends import onednn_internals as onednn
from uqkernels.backends.interface.adjoint import BackwardProduct
from uqkernels.backends.interface.packed import PackedConvolution, PackedProduct
from uqkernels.backends.selection import requested
from uqkernels.ops.adaptive import AdaptiveOp
from uqkernels.ops.cache import weight_cache
from uqkernels.ops.fused import Outputs

aten = torch.ops.aten

# Below any of these, finding the packed weight takes longer than it saves.
_SMALLEST_WEIGHT = 1 << 16
_FEWEST_ROWS = 4  # With fewer, either product only waits for the weight to be read.
_LEAST_WORK = 1 << 22  # Multiplications.
# A weight that is not packed is laid out anew in each call, which only so many rows repay.
_FEWEST_ROWS_IF_PLAIN = 128
# All packed weights together may take this share of the memory that is still free.
_SHARE_OF_MEMORY = 1 / 2

_held_bytes = WeakIdKeyDictionary()  # By packed weight.


def use_packed_weights(graph: Graph, fixed: Sequence[Tensor]) -> None:
    """Replaces the products and convolutions whose weight is a `fixed` first input, or a view of one."""
    constants = dict(zip(graph.find_nodes(op="placeholder"), fixed, strict=False))

    def example(node: Node) -> Tensor:
        return constants[node] if node in constants else node.meta["val"]

    def is_large_weight(node: Any, has_kernels: Callable[[torch.dtype], bool]) -> bool:
        base = node
        while getattr(base.target, "is_view", False):
            base = base.all_input_nodes[0]
        if base not in constants:
            return False
        weight = example(node)
        return weight.is_cpu and has_kernels(weight.dtype) and surely(numel(weight.shape) >= _SMALLEST_WEIGHT)

    def pays(x: Any, matrix: Any) -> bool:
        return is_large_weight(matrix, onednn.has_faster_product) and _may_pay(example(x), example(matrix))

    if requested() == "reference":
        return
    for node in graph.nodes:
        match node.target, node.args:
            case aten.mm.default, (x, matrix) if pays(x, matrix):
                node.target, node.args = product, (x, matrix, None)
            case aten.addmm.default, (bias, x, matrix) if not node.kwargs and pays(x, matrix):
                if same_shape(example(bias).shape, example(matrix).shape[1:]):
                    node.target, node.args = product, (x, matrix, bias)
            case torch.ops.uqkernels.backward_product.default, (_, *operands):
                a = BackwardProduct(*operands)
                if not a.may_round and pays(a.grads, a.matrix):
                    node.target, node.args = _exact_backward_product, (a.grads, a.matrix, a.is_live)
            case aten.convolution.default, (x, weight, bias, stride, padding, dilation, False, _, groups):
                # oneDNN takes a packed weight only for this layout, and the graph's views rely on theirs.
                if is_large_weight(weight, onednn.has_kernels) and _has_channels_last(example(node)):
                    pairs = (list(each) * (2 // len(each)) for each in (stride, padding, dilation))
                    node.target, node.args = convolution, (x, weight, bias, *pairs, groups)


def product(x: Tensor, matrix: Tensor, bias: Tensor | None) -> Tensor:
    """x·matrix + bias. A compiler that knows the rows to be few gets torch's own op."""
    if not _may_pay(x, matrix):
        return _plain_product(x, matrix, bias)
    return _PRODUCT(PackedProduct(x, matrix, bias, None))[0]


def _exact_backward_product(grads: Tensor, matrix: Tensor, is_live: Tensor | None) -> tuple[Tensor, None]:
    """Stands for a `backward_product` that may not round. No graph reads the flag of such a one."""
    return _PRODUCT(PackedProduct(grads, matrix, None, is_live))[0], None


def convolution(
    images: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    groups: int,
) -> Tensor:
    return _CONVOLUTION(PackedConvolution(images, weight, bias, stride, padding, dilation, groups))[0]


def _may_pay(x: Tensor, matrix: Tensor) -> bool:
    rows = numel(x.shape[:-1])
    return not surely(rows < _FEWEST_ROWS) and not surely(rows * numel(matrix.shape) < _LEAST_WORK)


def _has_channels_last(images: Tensor) -> bool:
    """An image of one pixel has both layouts, and does not count."""
    return images.dim() == 4 and surely(images.stride(1) == 1) and surely(images.stride(3) > 1)


def _plain_product(x: Tensor, matrix: Tensor, bias: Tensor | None) -> Tensor:
    return x @ matrix if bias is None else torch.addmm(bias, x, matrix)


def _may_use_onednn(x: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    """Its ops have no derivatives, do not follow autocast, and read a bias as if it were contiguous."""
    if bias is not None and (bias.dtype != x.dtype or not bias.is_contiguous() or bias.requires_grad):
        return False
    if not x.is_cpu or x.dtype != weight.dtype or x.requires_grad or x.is_neg():
        return False
    return bool(torch.backends.mkldnn.enabled) and weight_cache.may_hold([weight])


def _packed(weight: Tensor, name: Hashable, pack: Callable[[], Tensor]) -> Tensor | None:
    """None if there was no room for it when it was first asked for."""

    def pack_if_room() -> Tensor | None:
        if sum(_held_bytes.values()) + weight.nbytes > _SHARE_OF_MEMORY * available_bytes(weight.device):
            return None
        packed = pack()
        _held_bytes[packed] = weight.nbytes
        return packed

    return weight_cache.of_weights([weight], name, pack_if_room)


def _product(a: PackedProduct) -> Outputs:
    if a.is_live is None or a.is_live.all():
        return (_fastest_product(a.x, a.matrix, a.bias),)
    live = a.is_live.nonzero()[:, 0]
    out = _fastest_product(a.x.index_select(-2, live), a.matrix, a.bias)
    return (out.new_zeros(*a.x.shape[:-1], out.shape[-1]).index_copy_(-2, live, out),)


def _fastest_product(x: Tensor, matrix: Tensor, bias: Tensor | None) -> Tensor:
    if _may_use_onednn(x, matrix, bias) and onednn.has_faster_product(x.dtype) and _may_pay(x, matrix):
        packed = _packed(matrix, "packed product", lambda: onednn.packed_linear_weight(matrix.T))
        if packed is not None:
            return onednn.linear(x, packed, bias)
        is_dense = matrix.is_contiguous() or matrix.T.is_contiguous()
        if is_dense and numel(x.shape[:-1]) >= _FEWEST_ROWS_IF_PLAIN:
            return onednn.linear(x, matrix.T, bias)
    return _plain_product(x, matrix, bias)


def _convolution(a: PackedConvolution) -> Outputs:
    images, weight, bias = a[:3]
    geometry = tuple(a.stride), tuple(a.padding), tuple(a.dilation), a.groups
    if _may_use_onednn(images, weight, bias) and onednn.has_kernels(images.dtype) and len(images):
        name = "packed convolution", geometry
        packed = _packed(
            weight, name, lambda: onednn.packed_convolution_weight(weight, geometry, images.shape)
        )
        if packed is not None:
            return (onednn.convolution(images, packed, bias, geometry),)
    return (torch.conv2d(*a).contiguous(memory_format=torch.channels_last),)


def _blank_product(a: PackedProduct) -> Outputs:
    return (a.x.new_empty(*a.x.shape[:-1], a.matrix.shape[1]),)


def _blank_convolution(a: PackedConvolution) -> Outputs:
    sides = zip(a.images.shape[2:], a.weight.shape[2:], a.stride, a.padding, a.dilation, strict=True)
    pixels = [(n + 2 * pad - step * (window - 1) - 1) // stride + 1 for n, window, stride, pad, step in sides]
    return (a.images.new_empty(a.images.shape[0], *pixels, a.weight.shape[0]).movedim(-1, 1),)


_PRODUCT = AdaptiveOp("packed_product", PackedProduct, 1, _product, _blank_product)
_CONVOLUTION = AdaptiveOp("packed_convolution", PackedConvolution, 1, _convolution, _blank_convolution)

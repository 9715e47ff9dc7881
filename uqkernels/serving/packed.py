"""Products and convolutions with a frozen weight, which is packed for oneDNN at its first use.

The ops take the plain weight and find the packed one in the cache. So a graph holds only ordinary tensors,
and a saved program packs for the CPU that it runs on. Nothing is rounded, but sums take another order.
"""

from collections.abc import Callable, Hashable, Sequence

import torch
from torch import Tensor
from torch.fx import Graph, Node
from torch.utils.weak import WeakIdKeyDictionary

from uqkernels._core.memory import available_bytes
from uqkernels._core.sizes import numel, same_shape, surely
from uqkernels.backends import onednn_internals as onednn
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

    def large_weight(node: Node) -> Tensor | None:
        base = node
        while getattr(base.target, "is_view", False):
            base = base.all_input_nodes[0]
        if base not in constants:
            return None
        weight = constants.get(node, node.meta.get("val"))
        return weight if weight.is_cpu and surely(numel(weight.shape) >= _SMALLEST_WEIGHT) else None

    def is_vector(bias: Node | None, length: int) -> bool:
        return bias is None or same_shape(constants.get(bias, bias.meta.get("val")).shape, [length])

    if requested() == "reference":
        return
    for node in graph.nodes:
        match node.target, node.args:
            case (aten.mm.default, (x, matrix)) | (aten.addmm.default, (_, x, matrix)) if not node.kwargs:
                bias = node.args[0] if node.target is aten.addmm.default else None
                weight = large_weight(matrix)
                if weight is None or not onednn.has_faster_product(weight.dtype):
                    continue
                if is_vector(bias, weight.shape[1]) and _may_pay(node.meta["val"].shape[0], weight):
                    node.target, node.args = product, (x, matrix, bias)
            case aten.convolution.default, (x, kernel, bias, stride, padding, dilation, False, _, groups):
                weight = large_weight(kernel)
                if weight is None or weight.dim() != 4 or not onednn.has_kernels(weight.dtype):
                    continue
                # oneDNN takes a packed weight only for this layout, and the graph's views rely on theirs.
                if _has_channels_last(node.meta["val"]):
                    pairs = (list(each) * (2 // len(each)) for each in (stride, padding, dilation))
                    node.target, node.args = convolution, (x, kernel, bias, *pairs, groups)


def product(x: Tensor, matrix: Tensor, bias: Tensor | None) -> Tensor:
    """x·matrix + bias. A compiler that knows the rows to be few gets torch's own op."""
    if not _may_pay(x.shape[0], matrix):
        return _plain_product(x, matrix, bias)
    return _PRODUCT(PackedProduct(x, matrix, bias))[0]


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


def _may_pay(rows: int, matrix: Tensor) -> bool:
    return not surely(rows < _FEWEST_ROWS) and not surely(rows * numel(matrix.shape) < _LEAST_WORK)


def _has_channels_last(images: Tensor) -> bool:
    """An image of one pixel has both layouts, and does not count."""
    return surely(images.stride(1) == 1) and surely(images.stride(3) > 1)


def _plain_product(x: Tensor, matrix: Tensor, bias: Tensor | None) -> Tensor:
    return torch.mm(x, matrix) if bias is None else torch.addmm(bias, x, matrix)


def _may_use_onednn(x: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    """Its ops have no derivatives, do not follow autocast, and read a bias as if it were contiguous."""
    if bias is not None and (bias.dtype != x.dtype or not bias.is_contiguous() or bias.requires_grad):
        return False
    if not x.is_cpu or x.dtype != weight.dtype or x.requires_grad or x.is_neg():
        return False
    return torch.backends.mkldnn.enabled and weight_cache.may_hold([weight])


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
    x, matrix, bias = a
    if _may_use_onednn(*a) and onednn.has_faster_product(x.dtype) and _may_pay(len(x), matrix):
        packed = _packed(matrix, "packed product", lambda: onednn.packed_linear_weight(matrix.T))
        if packed is not None:
            return (onednn.linear(x, packed, bias),)
        if len(x) >= _FEWEST_ROWS_IF_PLAIN and (matrix.is_contiguous() or matrix.T.is_contiguous()):
            return (onednn.linear(x, matrix.T, bias),)
    return (_plain_product(*a),)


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
    return (a.x.new_empty(a.x.shape[0], a.matrix.shape[1]),)


def _blank_convolution(a: PackedConvolution) -> Outputs:
    sides = zip(a.images.shape[2:], a.weight.shape[2:], a.stride, a.padding, a.dilation, strict=True)
    pixels = [(n + 2 * pad - step * (window - 1) - 1) // stride + 1 for n, window, stride, pad, step in sides]
    return (a.images.new_empty(a.images.shape[0], *pixels, a.weight.shape[0]).movedim(-1, 1),)


_PRODUCT = AdaptiveOp("packed_product", PackedProduct, 1, _product, _blank_product)
_CONVOLUTION = AdaptiveOp("packed_convolution", PackedConvolution, 1, _convolution, _blank_convolution)

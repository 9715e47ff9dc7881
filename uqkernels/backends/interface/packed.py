"""The operands of the ops with a weight that never changes. Their kernels are oneDNN's, and no backend's."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor


class PackedProduct(NamedTuple):
    """x·matrix + bias, from [..., rows, K], [K, N] and [N]. With a bias, x is a matrix."""

    x: Tensor
    matrix: Tensor
    bias: Tensor | None
    is_live: Tensor | None  # For each row. The result's other rows are zero.


class PackedConvolution(NamedTuple):
    """As `torch.conv2d`. The result has its channels last."""

    images: Tensor
    weight: Tensor
    bias: Tensor | None
    stride: Sequence[int]
    padding: Sequence[int]
    dilation: Sequence[int]
    groups: int

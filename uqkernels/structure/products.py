"""The torch functions that make a layer, and one description of a call that multiplies by a weight."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from uqkernels._core.precision import widened
from uqkernels.tracing.rules.tables import spellings

CONVOLUTIONS = frozenset(spellings("conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d"))
PRODUCTS = CONVOLUTIONS | frozenset(
    spellings("linear bilinear matmul __matmul__ mm mv bmm addmm baddbmm einsum tensordot")
)
LAYERS = PRODUCTS | frozenset(spellings("lstm gru rnn_tanh rnn_relu"))
LAYERS |= {F.embedding, F.embedding_bag, F.multi_head_attention_forward}

_CONVOLUTION_OPTIONS = "stride", "padding", "dilation", "groups"
# The products that `Product` describes, with what each of their arguments is.
ARGUMENTS: dict[Callable, tuple[str, ...]] = {
    F.linear: ("input", "weight", "bias"),
    **dict.fromkeys(spellings("matmul __matmul__ mm"), ("input", "weight")),
    **dict.fromkeys(spellings("addmm"), ("bias", "input", "weight")),
    **dict.fromkeys(spellings("conv1d conv2d conv3d"), ("input", "weight", "bias", *_CONVOLUTION_OPTIONS)),
}


class Product(NamedTuple):
    """Rows of D features times a weight, plus a bias, give rows of C classes.

    The operands are tensors, or an engine's values. A convolution's rows are the patches of its input.

    Attributes:
        is_transposed: whether the weight is [D, C].
        class_dim: the result's, counted from the end.
        convolve: for a convolution, its function with its stride, padding and dilation.
    """

    input: Any
    weight: Any
    bias: Any = None
    is_transposed: bool = False
    class_dim: int = -1
    convolve: Callable | None = None

    @property
    def classes(self) -> int:
        return self.weight.shape[self.is_transposed]

    def rows(self) -> Tensor:
        """The features, [..., D], in float32 or wider."""
        input = widened(self.input)
        if self.convolve is None:
            return input
        # The same convolution with a unit vector for each kernel copies out the patches.
        channels, kernel = input.shape[1], self.weight.shape[2:]
        units = torch.eye(kernel.numel(), dtype=input.dtype, device=input.device).view(-1, 1, *kernel)
        return self.convolve(input, torch.cat([units] * channels), groups=channels).movedim(1, -1)


def product_of(func: Callable, args: tuple, kwargs: dict[str, Any]) -> Product | None:
    """None for a call that is no plain product, such as a scaled `addmm` or a convolution in groups."""
    if func not in ARGUMENTS:
        return None
    given = dict(zip(ARGUMENTS[func], args, strict=False)) | kwargs
    operands = given.pop("input", None), given.pop("weight", None), given.pop("bias", None)
    if func not in CONVOLUTIONS:
        return None if given else Product(*operands, is_transposed=func is not F.linear)
    if given.pop("groups", 1) != 1:
        return None
    return Product(*operands, class_dim=channel_dim(func), convolve=functools.partial(func, **given))


def channel_dim(convolution: Callable) -> int:
    """Counted from the end: -3 for `conv2d`."""
    return -1 - int(convolution.__name__[-2])

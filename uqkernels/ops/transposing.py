"""A fast transpose. Convolutions keep their pixels last, and the kernels want tokens first."""

import torch.nn.functional as F
from torch import Tensor

from uqkernels._core.torch_internals import is_fake


def transposed(x: Tensor) -> Tensor:
    """`x.mT`, with dense rows.

    On a CPU, torch copies a transposed view one element at a time. But shuffling the channels of a
    channels-last pixel is the same permutation, and that it does in vector registers, 2 to 4 times as fast.
    """
    rows, columns = x.shape[-2:]
    if not x.is_cpu or is_fake(x) or x.stride(-2) == 1 or min(rows, columns) == 1 or not x.numel():
        return x.mT.contiguous()
    pixels = x.contiguous().view(-1, 1, 1, rows * columns).permute(0, 3, 1, 2)
    return F.channel_shuffle(pixels, rows).view(*x.shape[:-2], columns, rows)

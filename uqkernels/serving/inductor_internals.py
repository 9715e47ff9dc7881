"""The private call by which a graph steers Inductor. Importing this file loads the compiler."""

from torch import Tensor
from torch._inductor.inductor_prims import force_stride_order
from torch._prims_common import make_contiguous_strides_for


def stored(x: Tensor) -> Tensor:
    """`x`, contiguous. Inductor computes it once, and not again in each loop that reads it."""
    return force_stride_order(x, make_contiguous_strides_for(x.shape))

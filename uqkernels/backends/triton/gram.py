"""x·diag(weights)·xᵀ. A program weights and multiplies one tile of the lower half, and stores it twice."""

import triton
import triton.language as tl
from torch import Tensor

from uqkernels.backends.buffers import ceil_div
from uqkernels.backends.interface import Gram
from uqkernels.backends.triton.adjoint import DEPTH, WARPS, tokens_of
from uqkernels.backends.triton.launch import launch
from uqkernels.backends.triton.tiles import PRECISION, load

SIDE = 32


def gram_forward(a: Gram, gram: Tensor) -> None:
    batch, tokens, width = a.x.shape
    arguments = a, gram, tokens, width, SIDE, DEPTH, PRECISION
    launch(gram_fwd_kernel, batch * ceil_div(tokens, SIDE) ** 2, gram.device, *arguments, num_warps=WARPS)


@triton.jit(do_not_specialize=["tokens"])
def gram_fwd_kernel(
    a: Gram,
    gram: tl.tensor,
    tokens: tl.tensor,
    width: tl.tensor,
    SIDE: tl.constexpr,
    DEPTH: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    across = tl.cdiv(tokens, SIDE)
    b, tile = (tl.program_id(0) // (across * across)).to(tl.int64), tl.program_id(0) % (across * across)
    start, stop = tokens_of(a.spans, b, tokens)
    top, first = start + tile // across * SIDE, start + tile % across * SIDE
    if (first <= top) & (top < stop):
        t, s = top + tl.arange(0, SIDE)[:, None], first + tl.arange(0, SIDE)[None, :]
        sums = tl.zeros((SIDE, SIDE), tl.float32)
        for begin in range(0, width, DEPTH):
            i = begin + tl.arange(0, DEPTH)
            left = load(a.x + (b * tokens + t) * width + i[None, :], (t < stop) & (i[None, :] < width))
            right = load(a.x + (b * tokens + s) * width + i[:, None], (s < stop) & (i[:, None] < width))
            sums = tl.dot(
                left * load(a.weights + i, i < width)[None, :], right, sums, input_precision=PRECISION
            )
        tl.store(gram + (b * tokens + t) * tokens + s, sums, mask=(s <= t) & (t < stop))
        tl.store(gram + (b * tokens + s) * tokens + t, sums, mask=(s < t) & (t < stop))

"""Standard normals from Philox4x32-10, as in csrc/cpu/philox.h."""

import triton
import triton.language as tl
from torch import Tensor

from uqkernels.backends.buffers import ceil_div
from uqkernels.backends.interface.moments import Noise
from uqkernels.backends.triton import fits
from uqkernels.backends.triton.launch import launch
from uqkernels.backends.triton.tiles import TILE, Values, load


def noise_forward(a: Noise, out: Tensor) -> None:
    arguments = a.var, out, a.var.numel(), a.seed, a.stream, a.first_sample, a.samples, TILE
    launch(noise_fwd_kernel, ceil_div(a.var.numel(), TILE), out.device, *arguments)


@triton.jit
def words(seed: tl.tensor, stream: tl.tensor, sample: tl.tensor, counter: tl.tensor) -> Values:
    low, high = counter.to(tl.uint32), (counter >> 32).to(tl.uint32)
    zero = tl.zeros(counter.shape, tl.uint32)
    return tl.philox(seed, low, high, zero + tl.cast(sample, tl.uint32), zero + tl.cast(stream, tl.uint32))


@triton.jit
def box_muller(radius: tl.tensor, angle: tl.tensor) -> Values:
    u = (radius >> 1).to(tl.float32) * 2.0**-31 + 2.0**-32
    x = angle.to(tl.int32, bitcast=True).to(tl.float32) * 2.0**-31
    r = tl.sqrt(-2.0 * tl.log(u))
    return tl.where((radius & 1) == 1, -r, r) * fits.quarter_cosine(x * x), r * x * fits.quarter_sine(x * x)


@triton.jit
def normals(
    seed: tl.tensor,
    stream: tl.tensor,
    sample: tl.tensor,
    start: tl.tensor,
    ALIGNED: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """The noise of BLOCK elements from each flat index in `start`, [ROWS, 1].

    If those are multiples of four, a counter serves four neighbours. If not, each element runs its own.
    """
    if ALIGNED:
        w0, w1, w2, w3 = words(seed, stream, sample, (start >> 2) + tl.arange(0, BLOCK // 4)[None, :])
        n0, n1 = box_muller(w0, w1)
        n2, n3 = box_muller(w2, w3)
        noise = tl.interleave(tl.interleave(n0, n2), tl.interleave(n1, n3))
    else:
        at = start + tl.arange(0, BLOCK)[None, :]
        w0, w1, w2, w3 = words(seed, stream, sample, at >> 2)
        n0, n1 = box_muller(tl.where((at & 2) == 0, w0, w2), tl.where((at & 2) == 0, w1, w3))
        noise = tl.where((at & 1) == 0, n0, n1)
    return noise


@triton.jit(do_not_specialize=["seed", "stream", "first_sample", "samples"])
def noise_fwd_kernel(
    var: tl.tensor,
    out: tl.tensor,
    size: tl.tensor,
    seed: tl.int64,
    stream: tl.tensor,
    first_sample: tl.tensor,
    samples: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    start = tl.program_id(0).to(tl.int64) * BLOCK + tl.zeros((1, 1), tl.int64)
    at = start + tl.arange(0, BLOCK)[None, :]
    sd = tl.sqrt(load(var + at, at < size))
    for sample in range(samples):
        noise = normals(seed, stream, first_sample + sample, start, True, BLOCK)
        tl.store(out + tl.cast(sample, tl.int64) * size + at, sd * noise, mask=at < size)

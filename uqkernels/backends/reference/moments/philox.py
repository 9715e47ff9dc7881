"""Standard normals from Philox4x32-10 (Salmon, Moraes, Dror and Shaw, 2011), as in csrc/cpu/philox.h."""

import math

import torch
from torch import Tensor

from uqkernels._core.precision import widened
from uqkernels.backends.interface.moments import Noise

Word = Tensor | int  # 32 bits, held in int64
_LOW = 0xFFFFFFFF


def _multiply(word: Word, factor: int) -> tuple[Word, Word]:
    """The high and low words of the product. With 2³² taken off the factor, it fits int64."""
    product = word * (factor - 2**32)
    return (product >> 32) + word, product & _LOW


def philox(seed: Word, c0: Word, c1: Word, c2: Word, c3: Word) -> tuple[Word, ...]:
    k0, k1 = seed & _LOW, (seed >> 32) & _LOW
    for _ in range(10):
        (high0, low0), (high1, low1) = _multiply(c0, 0xD2511F53), _multiply(c2, 0xCD9E8D57)
        c0, c1, c2, c3 = high1 ^ c1 ^ k0, low1, high0 ^ c3 ^ k1, low0
        k0, k1 = (k0 + 0x9E3779B9) & _LOW, (k1 + 0xBB67AE85) & _LOW
    return c0, c1, c2, c3


def normals(like: Tensor, seed: Word, stream: int, first_sample: int, samples: int) -> Tensor:
    """[samples, *like.shape], in the floating-point dtype of `like`."""
    counter = torch.arange((like.numel() + 3) // 4, device=like.device)
    drawn = _normals_at(counter, like.dtype, seed, stream, first_sample, samples)
    return drawn[:, : like.numel()].reshape(samples, *like.shape)


def normals_of_rows(like: Tensor, rows: Tensor, seed: int, stream: int, first: int, samples: int) -> Tensor:
    """[samples, N, D]: what `normals` gives these N `rows` of a matrix. `like` is [N, D]."""
    count, width = like.shape
    starts, columns = rows[:, None].long() * width, torch.arange(width, device=like.device)
    # A counter makes four normals, and a row may start among them.
    counters = starts // 4 + torch.arange((width + (6 if width % 4 else 0)) // 4, device=like.device)
    drawn = _normals_at(counters.flatten(), like.dtype, seed, stream, first, samples)
    drawn = drawn.view(samples, count, 4 * counters.shape[1])
    return drawn.gather(2, (starts % 4 + columns).expand(samples, -1, -1))


def _normals_at(
    counter: Tensor, dtype: torch.dtype, seed: Word, stream: int, first: int, samples: int
) -> Tensor:
    """[samples, 4 * len(counter)]"""
    sample = torch.arange(first, first + samples, device=counter.device)[:, None]
    words = philox(seed, counter & _LOW, counter >> 32, sample, stream)
    radius, angle = torch.stack(words[::2], -1), torch.stack(words[1::2], -1)  # type: ignore[arg-type]

    # Rounded in float32 whatever the dtype, so that float64 draws the same noise.
    u = ((radius >> 1).float() * 2.0**-31 + 2.0**-32).to(dtype)
    theta = (angle - (angle >> 31) * 2**32).to(dtype) * (2.0**-32 * math.pi)
    r = (-2 * u.log()).sqrt()
    pairs = torch.stack([(1 - 2 * (radius & 1)) * r * theta.cos(), r * theta.sin()], -1)
    return pairs.flatten(1)


def gaussian_noise(a: Noise) -> tuple[Tensor]:
    sd = widened(a.var).sqrt()
    return ((sd * normals(sd, a.seed, a.stream, a.first_sample, a.samples)).to(a.var.dtype),)

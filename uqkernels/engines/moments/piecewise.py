"""Exact moments of activations that are quadratic between two knots, and linear on either side of them."""

import itertools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from uqkernels.backends.reference.moments.common import cdf, pdf, reach


class Piece(NamedTuple):
    """a + bx + cx², from `start` to `stop`."""

    start: float
    stop: float
    a: float = 0
    b: float = 0
    c: float = 0

    def __call__(self, x: Tensor) -> Tensor:
        return self.a + x * (self.b + self.c * x)

    def slope(self, x: Any) -> Any:
        return self.b + 2 * self.c * x


def _clamp(min_val: float = -1, max_val: float = 1) -> list[Piece]:
    low, high = min_val, max_val
    pieces = [Piece(-math.inf, low, low), Piece(low, high, b=1), Piece(high, math.inf, high)]
    return [piece for piece in pieces if piece.start < piece.stop]


# By torch's name: the pieces, from the function's options.
PIECES: dict[str, Callable[..., list[Piece]]] = {
    "hardswish": lambda: [Piece(-math.inf, -3), Piece(-3, 3, b=1 / 2, c=1 / 6), Piece(3, math.inf, b=1)],
    "hardsigmoid": lambda: [Piece(-math.inf, -3), Piece(-3, 3, 1 / 2, 1 / 6), Piece(3, math.inf, 1)],
    "relu6": lambda: _clamp(0, 6),
    "hardtanh": _clamp,
}


def point(pieces: list[Piece], x: Tensor) -> tuple[Tensor, Tensor]:
    """The function and its slope."""
    y, slope = pieces[0](x), pieces[0].slope(x)
    for piece in pieces[1:]:
        is_past = x >= piece.start
        y, slope = torch.where(is_past, piece(x), y), torch.where(is_past, piece.slope(x), slope)
    return y, slope


def moments(pieces: list[Piece], mu: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    """On each piece, d = f(μ + σz) − f(μ) is quadratic in z, so E d and E d² take five moments of z there.

    As d is measured from f(μ), a small variance does not cancel against a large mean.
    """
    y, slope = point(pieces, mu)
    is_certain = v == 0
    sigma = torch.where(is_certain, 1.0, v).sqrt()
    first = second = torch.zeros_like(mu)
    # At μ, each piece differs from the one on its left by a gap. The function is continuous, so that gap is
    # a multiple of the distance from μ to their knot, and is computed as one.
    gaps = []
    for left, right in itertools.pairwise(pieces):
        past = -sigma * _standard(right.start, mu, sigma)
        gap = past * (right.slope(right.start) - left.slope(right.start) + (right.c - left.c) * past)
        gaps.append((gap, (mu >= right.start).to(mu.dtype)))
    for i, piece in enumerate(pieces):
        m0, m1, m2, m3, m4 = _partial_moments(*(_standard(x, mu, sigma) for x in piece[:2]))
        # On this piece, d = p + qz + rz².
        p = sum(gap * (int(n < i) - is_past) for n, (gap, is_past) in enumerate(gaps))
        q, r = piece.slope(mu) * sigma, piece.c * v
        first = first + p * m0 + q * m1 + r * m2
        # The moment comes first in each product, as it is zero wherever the square of q could overflow.
        second = second + (m0 * p + 2 * (m1 * q + m2 * r)) * p + (m2 * q + 2 * m3 * r) * q + m4 * r * r
    var = (second - first.square()).clamp_min(0)
    return torch.where(is_certain, y, y + first), torch.where(is_certain, v * slope.square(), var)


def _standard(knot: float, mu: Tensor, sigma: Tensor) -> Tensor:
    """(knot − μ)/σ, kept finite."""
    far = reach(mu) * sigma
    return (knot - mu).clamp(-far, far) / sigma


def _partial_moments(low: Tensor, high: Tensor) -> list[Tensor]:
    """Mₙ = ∫ zⁿφ(z) dz between the bounds, for n up to 4. By parts, Mₙ = (n − 1)Mₙ₋₂ − [zⁿ⁻¹φ(z)]."""
    left, right = pdf(low), pdf(high)
    # In the upper tail, both values of Φ would round to one.
    side = torch.where(low > 0, -1, 1)
    found = [side * (cdf(side * high) - cdf(side * low)), left - right]
    for n in range(2, 5):
        left, right = left * low, right * high
        found.append((n - 1) * found[n - 2] + left - right)
    return found

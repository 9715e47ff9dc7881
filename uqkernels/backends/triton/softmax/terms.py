"""The formulas that the softmax's kernels share, as in csrc/cpu/softmax/terms.h."""

import triton
import triton.language as tl

from uqkernels.backends.reference import softmax as reference
from uqkernels.backends.triton.tiles import Values

MASKED = tl.constexpr(reference.MASKED)
LEAST_PROB = tl.constexpr(1e-37)


def class_block(classes: int) -> int:
    """A tile's side. A product needs at least 16."""
    return max(triton.next_power_of_2(classes), 16)


@triton.jit
def at_least(x: tl.tensor, least: tl.tensor) -> tl.tensor:
    """Unlike `tl.maximum` on a GPU, it keeps a NaN in `x`."""
    return tl.where(x < least, least, x)


@triton.jit
def log_one_plus(x: tl.tensor) -> tl.tensor:
    rounded = 1.0 + x
    return tl.log(rounded) + (x - (rounded - 1.0)) / rounded


@triton.jit
def divergence(p: tl.tensor, q: tl.tensor, gap: tl.tensor) -> Values:
    """p·gap − (p − q), and p − q, for gap = log(p/q)."""
    h = 0.5 + gap * (1 / 6 + gap * (1 / 24 + gap * (1 / 120 + gap * (1 / 720))))
    is_near, first_order = tl.abs(gap) < 0.25, q * gap
    change = tl.where(is_near, first_order * (1.0 + gap * h), p - q)
    return tl.where(is_near, first_order * gap * (1.0 + (gap - 1.0) * h), p * gap - change), change

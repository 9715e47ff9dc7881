"""The operands of attention's JVP as its kernels take them: [S or 1, examples, heads, rows, columns]."""

import math
from typing import Any

import torch
from torch import Tensor

from uqkernels.backends.interface.tangents import AttentionJvp


def by_head(x: Any, y: Tensor, *, is_tangent: bool = False) -> Any:
    """x, or None, over all examples of the result y. It keeps its own heads, which may be shared."""
    if x is None:
        return None
    examples, x = y.shape[:-3], x if is_tangent else x[None]
    if len(examples) == 1 and x.dim() == 5 and x.shape[1] == examples[0]:
        return x
    x = x[(slice(None), *[None] * (len(examples) + 4 - x.dim()))]
    return x.expand(-1, *examples, -1, -1, -1).reshape(len(x), math.prod(examples), *x.shape[-3:])


def operands_by_head(a: AttentionJvp, y: Tensor) -> AttentionJvp:
    q, k, v = (by_head(x, y) for x in a[:3])
    q_dot, k_dot, v_dot = (by_head(x, y, is_tangent=True) for x in a[3:6])
    mask = a.mask
    if mask is not None:
        mask = by_head(torch.atleast_2d(mask), y).expand(-1, -1, -1, q.shape[3], k.shape[3])
    return AttentionJvp(q, k, v, q_dot, k_dot, v_dot, mask, *a[7:])

"""Operands that launch the same configuration of a kernel as a given call, for a test against the reference.

The call's own values will not do. They may be all zero, as in a warm-up, or so ill-conditioned that two
right answers differ.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

# By the names of the fields in backends/interface/. Any name with "var" in it is positive too.
_POSITIVE = {"shares", "sums", "gains", "weights", "sd", "slopes"}
_COVARIANCES = {"cov", "table", "head"}
_KEPT = {"normals", "few_normals"}
# The reference of attention holds all scores, so the sequences are cut to a few tiles.
_MOST_TOKENS = 256


def random_operands(op: str, names: Sequence[str], arguments: tuple[Any, ...]) -> tuple[Any, ...]:
    generator = torch.Generator(arguments[0].device).manual_seed(0)
    found = []
    for name, x in zip(names, arguments, strict=True):
        if isinstance(x, Tensor) and op.startswith("attention"):
            x = _shortened(name, x)
        if isinstance(x, Tensor) and x.is_floating_point() and name not in _KEPT:
            x = _random(name, x, generator)
        found.append(x)
    return tuple(found)


def _shortened(name: str, x: Tensor) -> Tensor:
    x = x[..., :_MOST_TOKENS] if name == "mask" and x.dim() else x
    return x[..., :_MOST_TOKENS, :] if x.dim() > 1 else x


def _random(name: str, like: Tensor, generator: torch.Generator) -> Tensor:
    shape = [
        min(size, 1) if not stride else size for size, stride in zip(like.shape, like.stride(), strict=True)
    ]
    x = torch.randn(shape, generator=generator, dtype=torch.float32, device=like.device)
    if name == "log_q":
        x = x.log_softmax(-1)
    elif name in _COVARIANCES and x.dim() == 3:
        x = x.expand(like.shape)
        x = x @ x.mT / x.shape[1] + torch.eye(x.shape[1], dtype=x.dtype, device=x.device) / 10
    elif "var" in name or name in _POSITIVE | _COVARIANCES:
        x = x.abs() + 0.1
    elif name == "weight" and x.dim() > 1:  # A product then keeps its input's size.
        x = x / max(x.shape[-1], 1) ** 0.5
    return x.to(like.dtype).expand(like.shape)

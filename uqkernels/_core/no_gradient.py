"""Results that are computed outside autograd, and say so when a backward pass reaches them."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor


def refusing_gradient(result: Tensor, sources: Iterable[Tensor], message: str) -> Tensor:
    """`result`, linked to the `sources` that it depends on.

    A backward pass through it raises a RuntimeError with `message`, where it would otherwise leave this
    term out. If no source requires a gradient, or gradients are off, the result is an ordinary constant.
    """
    return _Refuse.apply(result, message, *sources)


class _Refuse(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, result: Tensor, message: str, *sources: Tensor) -> Tensor:
        ctx.message = message
        return result.detach()

    @staticmethod
    def backward(ctx: Any, *_: Tensor) -> None:
        raise RuntimeError(ctx.message)

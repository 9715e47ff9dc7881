"""Hands the compiler small products as sums of elementwise products, which it fuses with their neighbours.

A library's product costs a call of several microseconds, and an op of ours a call through Python. The
compiler's own loop has neither cost, but is slower for each multiplication. So this is only for sizes that
the compiler knows to be small, and for a CPU.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from uqkernels._core import torch_internals
from uqkernels._core.precision import widened
from uqkernels._core.sizes import numel
from uqkernels.backends.interface.adjoint import OuterCovariance
from uqkernels.ops.variances import expanded, from_tensors
from uqkernels.serving.inductor_internals import stored

aten = torch.ops.aten

# In multiplications.
_LARGEST_PRODUCT, _LARGEST_COVARIANCE = 1 << 15, 1 << 17


class SmallProductsFused(TorchFunctionMode):
    """A context in which to run a graph for the compiler."""

    def __torch_function__(self, func: Callable, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result: Any = None
        if func in (aten.mm.default, aten.bmm.default):
            result = _product(*args)
        elif func is torch.ops.uqkernels.outer_covariance.default:
            result = _covariance(OuterCovariance(*args[1:]))
        return func(*args, **(kwargs or {})) if result is None else result


def _is_small(multiplications: int, most: int, *operands: Tensor) -> bool:
    """A symbolic size does not count as small, as the same code must serve its large values."""
    if not isinstance(multiplications, int) or not 0 < multiplications <= most:
        return False
    return all(
        torch_internals.is_fake(x) and x.is_cpu and x.is_floating_point() and not x.requires_grad
        for x in operands
    )


def _product(left: Tensor, right: Tensor) -> Tensor | None:
    if not _is_small(numel(left.shape) * right.shape[-1], _LARGEST_PRODUCT, left, right):
        return None
    terms = widened(stored(left)).unsqueeze(-1) * widened(right).unsqueeze(-3)
    return terms.sum(-2).to(left.dtype).contiguous()


def _covariance(a: OuterCovariance) -> list[Tensor] | None:
    """Σ S·Gₖ·Gₗ, from the gradients G in full."""
    count, examples, tokens, outputs = a.grads.shape
    work = count * examples * outputs * a.inputs.shape[2] * (tokens + count)
    if a.spans is not None or not _is_small(work, _LARGEST_COVARIANCE, a.grads, a.inputs):
        return None
    var = widened(expanded(from_tensors(a.var, a.rows, a.columns)))
    grads, inputs = stored(a.grads.to(var)), stored(a.inputs.to(var))
    whole = stored((grads.unsqueeze(-1) * inputs.unsqueeze(-2)).sum(2).transpose(0, 1))  # [B, K, O, I]
    return [(whole.unsqueeze(2) * whole.unsqueeze(1) * var).sum((3, 4)).contiguous()]

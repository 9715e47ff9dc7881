"""A linear layer in a training step, on oneDNN's products where those are faster than torch's own.

The products are most of a step through `batched_jvp`. On AMD's CPUs, oneDNN's take half the time of MKL's.
Nothing is rounded, but the sums take another order.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from uqkernels._core.precision import under_autocast
from uqkernels._core.torch_internals import any_batched, transform_active
from uqkernels.backends import onednn_internals as onednn
from uqkernels.backends.selection import active_backend
from uqkernels.ops.fused import is_observed, needs_grad
from uqkernels.ops.transposing import transposed

# With fewer multiply-adds, the calls cost more than oneDNN saves.
_LEAST_WORK = 1 << 22
# For a narrower weight, its gradient does not repay a transposed copy.
_LEAST_WIDTH = 128


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear`, with derivatives of any order."""
    if needs_grad((x, weight, bias)) and _suits_onednn(x, weight, bias):
        return _Linear.apply(x, weight, bias)
    return F.linear(x, weight, bias)


def _suits_onednn(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> bool:
    tensors = (x, weight) if bias is None else (x, weight, bias)
    if is_observed(tensors) or x.numel() * weight.shape[0] < _LEAST_WORK:
        return False
    if not all(t.is_cpu and t.dtype == torch.float32 and t.layout == torch.strided for t in tensors):
        return False
    if x.dim() < 2 or x.shape[-1] != weight.shape[1] or any(t.is_neg() for t in tensors):
        return False
    if transform_active() or any_batched(tensors) or under_autocast(x.device) or active_backend(x) != "cpu":
        return False
    return torch.backends.mkldnn.enabled and onednn.has_faster_product(torch.float32)


def _by_onednn(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    weight = weight if weight.T.is_contiguous() else weight.contiguous()
    return onednn.linear(x.contiguous(), weight, None if bias is None else bias.contiguous())


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        needs_x, needs_weight, _ = ctx.needs_input_grad
        ctx.save_for_backward(x if needs_weight else None, weight if needs_x else None)
        # A view could not be written to, as an in-place activation would.
        return _by_onednn(x, weight, bias).detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        rows = grad.reshape(-1, grad.shape[-1])
        grad_x = None if weight is None else _product(grad, weight)
        grad_weight = None if x is None else _sum_over_rows(rows, x.reshape(-1, x.shape[-1]))
        return grad_x, grad_weight, rows.sum(0) if ctx.needs_input_grad[2] else None


def _product(a: Tensor, b: Tensor) -> Tensor:
    return _by_onednn(a, b.T) if not torch.is_grad_enabled() and _suits_onednn(a, b.T) else a @ b


def _sum_over_rows(a: Tensor, b: Tensor) -> Tensor:
    """aᵀ·b. oneDNN needs the first factor's transpose as a copy, so the narrower one goes first."""
    is_wide = min(a.shape[1], b.shape[1]) >= _LEAST_WIDTH
    if not is_wide or torch.is_grad_enabled() or not _suits_onednn(a.T, b.T):
        return a.T @ b
    if a.shape[1] <= b.shape[1]:
        return _by_onednn(transposed(a), b.T)
    return _by_onednn(transposed(b), a.T).T

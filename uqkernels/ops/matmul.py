"""Float32 matrix products, on oneDNN where that is faster than torch's own.

On AMD's CPUs, oneDNN takes half the time of MKL. Nothing is rounded, but the sums take another order.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from uqkernels._core.graphs import is_in_graph
from uqkernels._core.precision import under_autocast
from uqkernels._core.torch_internals import any_batched, transform_active
from uqkernels.backends import onednn_internals as onednn
from uqkernels.backends.buffers import transposed
from uqkernels.backends.selection import active_backend
from uqkernels.ops.fused import needs_grad

# With fewer multiply-adds, the calls cost more than oneDNN saves.
_LEAST_WORK = 1 << 22
# With fewer rows, laying the other factor out does.
_FEWEST_ROWS = 64
# A narrower result does not repay a transposed copy of a factor.
_LEAST_WIDTH = 128


def matmul(a: Tensor, b: Tensor) -> Tensor:
    """`a @ b`, for a matrix `b`."""
    if not _suits_onednn(a, b.T):
        return a @ b
    return _Linear.apply(a, b.T, None) if needs_grad((a, b)) else _by_onednn(a, b.T)


def sum_of_outer_products(a: Tensor, b: Tensor) -> Tensor:
    """`a.T @ b`. oneDNN needs a transposed copy of its first factor, so the narrower one goes first."""
    if needs_grad((a, b)) or not _suits_onednn(a.T, b.T) or min(a.shape[1], b.shape[1]) < _LEAST_WIDTH:
        return a.T @ b
    if a.shape[1] <= b.shape[1]:
        return _by_onednn(transposed(a), b.T)
    return _by_onednn(transposed(b), a.T).T


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear`. Without gradients it is torch's own, so that a prediction has the model's very logits."""
    if needs_grad((x, weight, bias)) and _suits_onednn(x, weight, bias):
        return _Linear.apply(x, weight, bias)
    return F.linear(x, weight, bias)


def _suits_onednn(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> bool:
    tensors = (x, weight) if bias is None else (x, weight, bias)
    if is_in_graph(x) or not all(map(_is_plain_float32, tensors)):
        return False
    if x.dim() < 2 or x.shape[-1] != weight.shape[1] or x.numel() < _FEWEST_ROWS * weight.shape[1]:
        return False
    if x.numel() * weight.shape[0] < _LEAST_WORK:
        return False
    if transform_active() or any_batched(tensors) or under_autocast(x.device) or active_backend(x) != "cpu":
        return False
    return bool(torch.backends.mkldnn.enabled) and onednn.has_faster_product(torch.float32)


def _is_plain_float32(x: Tensor) -> bool:
    is_plain = type(x) in (Tensor, nn.Parameter) and x.layout == torch.strided and not x.is_neg()
    return is_plain and x.is_cpu and x.dtype == torch.float32


def _by_onednn(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    weight = weight if weight.T.is_contiguous() else weight.contiguous()
    return onednn.linear(x.contiguous(), weight, None if bias is None else bias.contiguous())


class _Linear(torch.autograd.Function):
    """Its backward pass is differentiable too."""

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
        grad_x = None if weight is None else matmul(grad, weight)
        grad_weight = None if x is None else sum_of_outer_products(rows, x.reshape(-1, x.shape[-1]))
        return grad_x, grad_weight, rows.sum(0) if ctx.needs_input_grad[2] else None

"""The adjoint engine's kernels. Gₖ = Σₜ gₖₜ·xₜᵀ is one example's gradient of a weight, and is never stored.

Each takes `spans`: None, or int64 [B, 2], where each example's tokens start and stop. The others count as
zero, and the kernels neither read nor multiply them.
"""

import torch
from torch import Tensor

from uqkernels._core import checks
from uqkernels.backends.buffers import all_dense
from uqkernels.backends.interface import Backend, GradientCovariance, GradientSquares, Gram
from uqkernels.backends.reference import adjoint as reference
from uqkernels.ops.fused import Outputs, fused_op


def gradient_covariance(
    grads: Tensor, inputs: Tensor, weight_var: Tensor, spans: Tensor | None = None
) -> Tensor:
    """Σ S·Gₖ·Gₗ over a weight's elements.

    Args:
        grads: [K, B, T, O], the gradients of K outputs at the layer's result.
        inputs: [B, T, I], the layer's input.
        weight_var: S, [O, I].

    Returns:
        [B, K, K], in float32 or wider.
    """
    tensors = _checked(spans, grads=(grads, "KBTO"), inputs=(inputs, "BTI"), weight_var=(weight_var, "OI"))
    return _COVARIANCE(*tensors, spans)[0]


def gradient_squares(grads: Tensor, inputs: Tensor, spans: Tensor | None = None) -> Tensor:
    """Σ Gₖ² over the examples and the outputs: [O, I], in float32 or wider."""
    return _SQUARES(*_checked(spans, grads=(grads, "KBTO"), inputs=(inputs, "BTI")), spans)[0]


def weighted_gram(x: Tensor, weights: Tensor, spans: Tensor | None = None) -> Tensor:
    """x·diag(weights)·xᵀ of [B, T, I] and [I], from its lower half: [B, T, T], in float32 or wider."""
    tensors = _checked(spans, x=(x, "BTI"), weights=(weights, "I"))
    return _GRAM(*tensors, spans)[0]


def _checked(spans: Tensor | None, **arguments: tuple[Tensor, str]) -> list[Tensor]:
    """The tensors, each given with a letter for each of its dimensions. If one is float64, all are."""
    tensors = [x for x, _ in arguments.values()]
    sizes: dict[str, int] = {}
    for name, (x, letters) in arguments.items():
        checks.floating(name, x)
        if x.dim() != len(letters) or x.device != tensors[0].device:
            raise ValueError(f"{name} must have {len(letters)} dimensions and be on {tensors[0].device}")
        if any(sizes.setdefault(letter, n) != n for letter, n in zip(letters, x.shape, strict=True)):
            raise ValueError(f"the shapes of {', '.join(arguments)} disagree: {[x.shape for x in tensors]}")
    wanted = torch.int64, (sizes["B"], 2), tensors[0].device
    if spans is not None and (spans.dtype, spans.shape, spans.device) != wanted:
        raise ValueError("spans must be {} of shape {} on {}".format(*wanted))
    return [x.double() for x in tensors] if any(x.dtype == torch.float64 for x in tensors) else tensors


def _covariance(backend: Backend, a: GradientCovariance) -> Outputs:
    outputs, batch = a.grads.shape[:2]
    covariance = a.grads.new_empty((batch, outputs, outputs), dtype=torch.float32)
    backend.covariance_forward(all_dense(a), covariance)
    return (covariance,)


def _squares(backend: Backend, a: GradientSquares) -> Outputs:
    squares = a.grads.new_empty((a.grads.shape[3], a.inputs.shape[2]), dtype=torch.float32)
    backend.squares_forward(all_dense(a), squares)
    return (squares,)


def _gram(backend: Backend, a: Gram) -> Outputs:
    allocate = a.x.new_empty if a.spans is None else a.x.new_zeros
    gram = allocate((*a.x.shape[:2], a.x.shape[1]), dtype=torch.float32)
    backend.gram_forward(all_dense(a), gram)
    return (gram,)


_COVARIANCE = fused_op(
    "gradient_covariance", "adjoint", GradientCovariance, 1, reference.gradient_covariance, _covariance
)
_SQUARES = fused_op("gradient_squares", "adjoint", GradientSquares, 1, reference.gradient_squares, _squares)
_GRAM = fused_op("weighted_gram", "adjoint", Gram, 1, reference.weighted_gram, _gram)

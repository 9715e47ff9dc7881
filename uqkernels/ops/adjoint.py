"""The adjoint engine's kernels. Gₖ = Σₜ gₖₜ·xₜᵀ is one example's gradient of a weight, and is never stored.

Each takes `spans`: None, or int64 [B, 2], where each example's tokens start and stop. The others count as
zero, and the kernels neither read nor multiply them.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from uqkernels.backends.buffers import all_dense
from uqkernels.backends.interface import Backend
from uqkernels.backends.interface.adjoint import GradientCovariance, GradientSquares, Gram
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
    _check_factors(grads, inputs, spans)
    _check_shape("weight_var", weight_var, (grads.shape[3], inputs.shape[2]), grads)
    return _COVARIANCE(*_promoted(grads, inputs, weight_var), spans)[0]


def gradient_squares(grads: Tensor, inputs: Tensor, spans: Tensor | None = None) -> Tensor:
    """Σ Gₖ² over the examples and the outputs: [O, I], in float32 or wider."""
    _check_factors(grads, inputs, spans)
    return _SQUARES(*_promoted(grads, inputs), spans)[0]


def weighted_gram(x: Tensor, weights: Tensor, spans: Tensor | None = None) -> Tensor:
    """x·diag(weights)·xᵀ of [B, T, I] and [I], from its lower half: [B, T, T], in float32 or wider."""
    _check_shape("weights", weights, x.shape[2:], x)
    _check_spans(spans, x)
    return _GRAM(*_promoted(x, weights), spans)[0]


def _check_factors(grads: Tensor, inputs: Tensor, spans: Tensor | None) -> None:
    _check_shape("inputs", inputs, (*grads.shape[1:-1], inputs.shape[-1]), grads)
    _check_spans(spans, inputs)


def _check_spans(spans: Tensor | None, inputs: Tensor) -> None:
    if spans is not None:
        _check_shape("spans", spans, (inputs.shape[0], 2), inputs)
        if spans.dtype != torch.int64:
            raise ValueError(f"spans must be int64, not {spans.dtype}")


def _check_shape(name: str, x: Tensor, shape: Sequence[int], like: Tensor) -> None:
    """A kernel would otherwise read past the end of a tensor."""
    if x.shape != shape or x.device != like.device:
        raise ValueError(f"the operands disagree: {name} must have shape {tuple(shape)} on {like.device}")


def _promoted(*tensors: Tensor) -> Sequence[Tensor]:
    """If one is float64, all are."""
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

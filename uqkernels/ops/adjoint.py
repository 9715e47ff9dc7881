"""The adjoint engine's kernels. Gₖ = Σₜ gₖₜ·xₜᵀ is one example's gradient of a weight, and is never stored.

Each takes `spans`: None, or int64 [B, 2], where each example's tokens start and stop. The others count as
zero, and the kernels neither read nor multiply them.
"""

from typing import Any

import torch
from torch import Tensor

from uqkernels._core import checks
from uqkernels.backends.buffers import dense, optional_dense
from uqkernels.backends.reference import adjoint as reference
from uqkernels.ops.fused import FusedOp, Outputs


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
    return _GRAM(*_checked(spans, x=(x, "BTI"), weights=(weights, "I")), spans)[0]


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


def _covariance(backend: Any, grads: Tensor, *others: Tensor | None) -> Outputs:
    outputs, batch = grads.shape[:2]
    covariance = grads.new_empty((batch, outputs, outputs), dtype=torch.float32)
    backend.covariance_forward(*optional_dense(grads, *others), covariance)
    return (covariance,)


def _squares(backend: Any, grads: Tensor, inputs: Tensor, spans: Tensor | None) -> Outputs:
    squares = grads.new_empty((grads.shape[3], inputs.shape[2]), dtype=torch.float32)
    backend.squares_forward(*optional_dense(grads, inputs, spans), squares)
    return (squares,)


def _gram(backend: Any, x: Tensor, weights: Tensor, spans: Tensor | None) -> Outputs:
    allocate = x.new_empty if spans is None else x.new_zeros
    gram = allocate((*x.shape[:2], x.shape[1]), dtype=torch.float32)
    backend.gram_forward(dense(x), *optional_dense(weights, spans), gram)
    return (gram,)


def _op(name: str, tensors: str, forward: Any) -> FusedOp:
    schema = [*(f"Tensor {x}" for x in tensors.split()), "Tensor? spans"]
    return FusedOp(name, schema, [], 1, getattr(reference, name), forward)


_COVARIANCE = _op("gradient_covariance", "grads inputs weight_var", _covariance)
_SQUARES = _op("gradient_squares", "grads inputs", _squares)
_GRAM = _op("weighted_gram", "x weights", _gram)

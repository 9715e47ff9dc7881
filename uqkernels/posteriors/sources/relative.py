"""Variances in proportion to the squares of the weights."""

import math

from torch import Tensor, nn

from uqkernels._core.precision import widened
from uqkernels.nn.weights import is_packed, product_weights, warn_of_certain
from uqkernels.tracing.call import check_model
from uqkernels.tracing.quantized import may_vary
from uqkernels.tracing.replica import refuse_offloaded


def relative_variances(model: nn.Module, scale: float) -> dict[str, Tensor]:
    check_model(model, None)
    refuse_offloaded(model)
    if not (math.isfinite(scale) and scale >= 0):
        raise ValueError(f"scale must be finite and not negative, got {scale}")
    weights = {id(x) for module in model.modules() for x in product_weights(module)}
    chosen = {name: x for name, x in model.named_parameters() if id(x) in weights and may_vary(x)}
    if not chosen:
        raise ValueError("model has no weight matrix or convolution among its floating-point parameters")
    skipped = weights - set(map(id, chosen.values()))
    certain = {
        path: module
        for path, module in model.named_modules()
        if is_packed(module) or not skipped.isdisjoint(map(id, product_weights(module)))
    }
    message = "these layers stay certain, as their weights are quantized, complex or no parameters: {}."
    warn_of_certain(certain, message, stacklevel=3)
    return {name: (scale * widened(x.detach())).square() for name, x in chosen.items()}

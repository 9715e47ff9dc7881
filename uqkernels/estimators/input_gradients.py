"""An estimate's gradient in the call's inputs, from a second, differentiable computation of it.

The kernels and shortcuts of a call keep no graph. So a call costs the same whether or not its input requires
gradients, and only a backward pass that reaches the estimate pays for them.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from uqkernels._core import torch_internals
from uqkernels._core.no_gradient import refusing_gradient
from uqkernels.prediction.estimate import Estimate
from uqkernels.tracing.call import Call


def with_input_gradients(estimate: Estimate, call: Call, again: Callable[[Call], Estimate]) -> Estimate:
    """`estimate`, linked to the call's inputs. `again` computes it with a graph, for a copy of the call."""
    leaves, layout = torch_internals.flatten(tuple(estimate), Tensor)
    places = [n for n, x in enumerate(leaves) if isinstance(x, Tensor) and x.is_floating_point()]
    inputs, device = call.differentiated(), estimate.mean.device.type
    autocast = torch.get_autocast_dtype(device), torch.is_autocast_enabled(device)

    def recompute() -> tuple[list[Tensor], list[Tensor]]:
        # With aliases, an input that depends on another is not counted twice.
        aliased = call.with_aliases()
        with torch.autocast(device, *autocast):
            found = torch_internals.leaves(tuple(again(aliased)), Tensor)
        return [found[n] for n in places], aliased.differentiated()

    results = [leaves[n] for n in places]
    linked = _Recomputed.apply(recompute, results, call.all_parameters, *inputs)
    for n, x in zip(places, linked, strict=True):
        leaves[n] = x
    return Estimate(*torch_internals.unflatten(leaves, layout))


class _Recomputed(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, recompute: Callable, results: list[Tensor], weights: list[Tensor], *inputs: Tensor
    ) -> tuple[Tensor, ...]:
        ctx.recompute = recompute
        # Autograd raises if one of them changes before the backward pass.
        ctx.save_for_backward(*inputs, *(x.detach() for x in weights if not x.is_inference()))
        ctx.set_materialize_grads(False)
        return tuple(x.detach() for x in results)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        sources = [*ctx.saved_tensors, *(x for x in grads if x is not None)]
        with torch.enable_grad():
            results, inputs = ctx.recompute()
            pairs = [(x, g) for x, g in zip(results, grads, strict=True) if g is not None and x.requires_grad]
            outputs, cotangents = [x for x, _ in pairs], [g for _, g in pairs]
            found = torch.autograd.grad(outputs, inputs, cotangents, materialize_grads=True)
        # That would be a third derivative of the model, and torch's of `layer_norm` is wrong.
        message = "a prediction of the adjoint has a gradient in its input, but no second derivative"
        return None, None, None, *(refusing_gradient(x, sources, message) for x in found)

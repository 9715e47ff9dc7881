"""Running a model on values and their tangents."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd import forward_ad

from uqkernels._core import torch_internals
from uqkernels._core.no_gradient import refusing_gradient
from uqkernels._core.trees import find
from uqkernels.engines.linearization import (
    IDENTITIES,
    Bound,
    LinearizedTrace,
    continuous_results,
    differentiating,
    with_values,
)
from uqkernels.engines.tangents import decoding, fused, lookups, products, reverse
from uqkernels.engines.tangents.deferred import deferring, product
from uqkernels.engines.tangents.dual import Dual, count_of, tangent_or_zeros
from uqkernels.engines.tangents.signed import Signed
from uqkernels.ops.fused import needs_grad
from uqkernels.ops.rounded import Rounding
from uqkernels.tracing.call import Call
from uqkernels.tracing.errors import Refusal
from uqkernels.tracing.functions import NO_DERIVATIVE, Apply, is_foreign
from uqkernels.tracing.quantized import dequantized
from uqkernels.tracing.rules.shapes import TRANSPOSES, Move
from uqkernels.tracing.rules.tables import CASTS, spellings
from uqkernels.tracing.trace import Traced, cast_rule, mean_of

RULES = fused.RULES | products.RULES | lookups.RULES
RULES |= {func: cast_rule(func, lambda x, mean: Dual(mean, x.tangent)) for func in CASTS}
RULES |= {func: deferring(RULES[func]) for func in (*CASTS, *spellings("add sub mul div tanh"))}

_CONCATENATIONS = frozenset(spellings("cat concat concatenate"))
_DETACHES = frozenset(spellings("detach"))
_GATHERS = frozenset(spellings("gather index_select"))
# Torch's gradient through the tangents of its norms is wrong: it takes their statistics for constants.
_RAW_NORMS = frozenset(
    {torch.group_norm, torch.instance_norm, torch.batch_norm}
    | set(spellings("native_layer_norm native_group_norm native_batch_norm"))
)


@deferring
def _moved(move: Move, operands: Sequence[Any]) -> Any:
    if move.func in _DETACHES and torch.is_grad_enabled():
        return operands[0].detached()
    mean = move(*map(mean_of, operands))
    if (gathered := lookups.moved(move, operands, mean)) is not None:
        return gathered
    if isinstance(operands[0], Signed) and operands[0].mean.dim() == 2 and move.func in TRANSPOSES:
        return operands[0].transposed(mean)
    if move.func in IDENTITIES:
        return Dual(mean, operands[0].tangent)
    count = count_of(*operands)
    tangent = _move_each(move, [tangent_or_zeros(x, count) for x in operands])
    return Dual(mean, tangent) if isinstance(mean, Tensor) else tuple(map(Dual, mean, tangent))


def _move_each(move: Move, tangents: list[Tensor]) -> Any:
    """`torch.vmap(move)`. Torch's own rules for a few moves would tie a graph to its example's sizes."""
    if torch_internals.is_fake(tangents[0]):
        if move.func in _CONCATENATIONS:
            args, kwargs = move.settings
            dim = next(iter([*args, *kwargs.values()]), 0)
            # `cat` skips an empty vector, whatever the shape of the other operands.
            most = max(x.dim() for x in tangents)
            return torch.cat([x for x in tangents if x.dim() == most], dim if dim < 0 else dim + 1)
        if move.func in _GATHERS:
            return torch.stack([move(x) for x in tangents[0]])
    return torch.vmap(move)(*tangents)


class TangentsTrace(LinearizedTrace):
    def move(self, move: Move, operands: Sequence[Any]) -> Any:
        return _moved(move, operands)

    def quantized_linear(self, mean: Tensor, input: Dual, weight: Tensor) -> Dual:
        def rule(x: Dual) -> Dual:
            return Dual(mean, F.linear(x.tangent, dequantized(weight).to(x.tangent)))

        return product(mean, input.mean.shape[-1], rule, input)

    def without_rule(self, func: Callable, args: tuple, kwargs: dict[str, Any]) -> Any:
        bound = Bound(_distances if func is torch.cdist else func, args, kwargs)
        result = bound(*bound.leaves())
        means = [x if bound.has_graph else x.detach() for x in continuous_results(result)]
        if not means:
            return result
        given = [bound.alias(x.tangent) for x in bound.operands]
        if isinstance(func, Apply) and func.has_jvp:
            tangents = reverse.by_own_jvp(bound, given)
        elif is_foreign(func):
            tangents = reverse.by_foreign_backward(bound, given)
        elif torch_internals.is_fake(means[0]):
            # Torch's forward mode would tie a graph to its example's sizes.
            tangents = reverse.by_double_backward(bound, given)
        else:
            tangents = _by_torch(bound, given)
        if bound.has_graph and (is_foreign(func) or func in _RAW_NORMS):
            name = getattr(func, "__name__", func)
            message = (
                f"the tangent of {name} has no gradient. Detach it, or write that step in other functions."
            )
            tangents = [refusing_gradient(x.detach(), [*means, *given], message) for x in tangents]
        return with_values(result, list(map(Dual, means, tangents)))


class _TraceWithGraph(TangentsTrace):
    """Its values and tangents have gradients, except those that the model computes under `no_grad`."""

    has_graph = True
    rewrites = dict(TangentsTrace.rewrites) | fused.NORMS

    def dispatch(self, func: Callable, args: tuple, kwargs: dict[str, Any]) -> Any:
        # The rule runs with a graph either way, as it may compute a value that an earlier call has deferred.
        result = super().dispatch(func, args, kwargs)
        if not torch.is_grad_enabled():
            operands = set(map(id, find(Traced, (args, kwargs))))
            with differentiating(True):
                for x in (x for x in find(Traced, [result]) if id(x) not in operands):
                    x.value = x.read().detached()
        return result

    def without_rule(self, func: Callable, args: tuple, kwargs: dict[str, Any]) -> Any:
        duals = find(Dual, (args, kwargs))
        tensors = *find(Tensor, (args, kwargs)), *(x.mean for x in duals), *(x.tangent for x in duals)
        with torch.set_grad_enabled(needs_grad(tensors)):
            return super().without_rule(func, args, kwargs)


def _by_torch(bound: Bound, tangents: Sequence[Tensor]) -> list[Tensor]:
    """The results' tangents by torch's forward mode, or where that is missing by its reverse mode."""

    def checked(*tensors: Tensor) -> list[Tensor]:
        outputs = continuous_results(bound(*tensors))
        # Where there is no derivative, jvp would answer with zeros.
        if any(forward_ad.unpack_dual(x).tangent is None for x in outputs):
            raise Refusal(NO_DERIVATIVE)
        return outputs

    # Forward mode cannot attach a tangent to an expanded tensor.
    primals = tuple(bound.alias(x.mean).contiguous() for x in bound.operands)
    push = torch.vmap(lambda *direction: torch.func.jvp(checked, primals, direction)[1])
    try:
        with torch_internals.forward_mode_turn():
            return push(*tangents)
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as error:
        try:
            return reverse.by_double_backward(bound, tangents)
        except RuntimeError:
            raise Refusal(f"torch cannot differentiate it in forward mode: {error}") from error


def _distances(x1: Tensor, x2: Tensor, p: float = 2, compute_mode: Any = None) -> Tensor:
    """`torch.cdist` has neither a forward mode nor a second derivative."""
    return torch.linalg.vector_norm(x1.unsqueeze(-2) - x2.unsqueeze(-3), p, dim=-1)


def push_forward(
    call: Call,
    parameters: Mapping[int, Dual],
    inputs: Mapping[int, Dual],
    count: int,
    *,
    repeats: bool,
    rounding: Rounding | None = None,
    has_graph: bool = False,
) -> Dual:
    """The call's output with its `count` tangents. `parameters` and `inputs` are by the tensors' ids.

    With `has_graph`, both are differentiable in all that they depend on.
    """
    with differentiating(has_graph):
        rules = RULES | products.matrix_rules(rounding)
        if call.caches.step:
            rules |= decoding.matrix_rules(rounding)
        trace = (_TraceWithGraph if has_graph else TangentsTrace)(call.model, parameters, rules)
        result = trace.run(call, inputs, repeats=repeats)
        return result if isinstance(result, Dual) else Dual(result, tangent_or_zeros(result, count))

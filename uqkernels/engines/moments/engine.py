"""Running a model on means and variances."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from uqkernels._core.precision import variance_dtype, without_autocast
from uqkernels.engines.moments import activations, arithmetic, attention, images, lineage, products, routers
from uqkernels.engines.moments.activations import Variant
from uqkernels.engines.moments.factored import Waiting
from uqkernels.engines.moments.gaussian import REGISTERED, Gaussian, lineage_of
from uqkernels.engines.moments.one_product import OneProduct, last_matrix
from uqkernels.engines.moments.scales import Fitted, Scales, Sites
from uqkernels.engines.moments.weights import Parameter
from uqkernels.moments import Moments
from uqkernels.ops.product import Weight
from uqkernels.ops.rounded import Rounding
from uqkernels.ops.variances import RankOne, Variance
from uqkernels.tracing.call import Call
from uqkernels.tracing.errors import Refusal
from uqkernels.tracing.quantized import dequantized, may_vary
from uqkernels.tracing.rules.shapes import Move
from uqkernels.tracing.trace import Trace, mean_of, piece
from uqkernels.tracing.traced import Traced

RULES = arithmetic.RULES | attention.RULES | images.RULES | products.RULES | routers.RULES
RULES |= activations.Rules(Variant(), lambda: None).table()


class MomentsTrace(Trace):
    def __init__(
        self,
        model: nn.Module,
        parameters: Mapping[int, Gaussian],
        rules: Mapping[Callable, Callable],
        frozen: Mapping[int, Tensor] | None = None,
    ) -> None:
        """`frozen` holds detached stand-ins for certain parameters, by the parameters' ids."""
        self._frozen = frozen or {}
        super().__init__(model, parameters, rules)

    def calibrate(self, variant: Variant, scales: Scales | None) -> None:
        """Makes the activations and norms of this pass follow `variant`, and scale their input variances."""
        next_scale = Sites(scales, self._models).next_scale if scales is not None else lambda: None
        self._rules = {**self._rules, **activations.Rules(variant, next_scale).table(), **REGISTERED}

    def moments(self, call: Call, shortcut: OneProduct | None = None) -> Moments:
        """Those of the call's output."""
        result = self.run(call, {key: Gaussian(x.mean, x.var) for key, x in call.inputs.items()})
        if isinstance(result, Tensor):
            return Moments(result, torch.zeros_like(result, dtype=variance_dtype(result)))
        result = shortcut.exact(result) if shortcut else result
        # Rules pass tensors on where they can, so these may be the caller's or the posterior's own.
        return Moments(result.mean.clone(), result.var.clone())

    def lift(self, tensor: Tensor) -> Tensor:
        lifted = super().lift(tensor)
        return self._frozen.get(id(lifted), lifted)

    def dispatch(self, func: Callable, args: tuple, kwargs: dict[str, Any]) -> Any:
        # Hand a waiting activation or norm to the linear layer as it is. The usual dispatch would run it
        # before the layer could say which sums it needs.
        if func is F.linear and args and type(args[0]) is Traced and isinstance(args[0].form, Waiting):
            args = args[0].form, *args[1:]
        return super().dispatch(func, args, kwargs)

    def move(self, move: Move, operands: Sequence[Any]) -> Any:
        if isinstance(operands[0], Parameter) and (transposed := operands[0].moved(move)) is not None:
            return transposed
        means = [mean_of(x) for x in operands]
        variances = [
            x.var if isinstance(x, Gaussian) else x.new_zeros((), dtype=torch.float32).expand_as(x)
            for x in operands
        ]
        mean, var = move(*means), move(*variances)
        lineages = [lineage_of(x) for x in operands]
        shapes = [x.shape for x in means]
        if isinstance(mean, Tensor):
            if mean is means[0] and isinstance(operands[0], attention.Softmax):
                return operands[0]
            return Gaussian(mean, var, lineage.moved(move, lineages, shapes))
        return tuple(
            Gaussian(mean[i], var[i], lineage.moved(functools.partial(piece, move, i), lineages, shapes))
            for i in range(len(mean))
        )

    def quantized_linear(self, mean: Tensor, input: Gaussian, weight: Tensor) -> Gaussian:
        matrix = dequantized(weight).to(input.var)
        with without_autocast(mean.device):
            if input.mean.requires_grad:
                # The layer's own op may have no backward. This adds zero, with the slope of the matrix.
                change = (input.mean - input.mean.detach()).to(matrix)
                mean = mean + F.linear(change, matrix).to(mean)
            return Gaussian(mean, F.linear(input.var, matrix.square()))

    def without_rule(self, func: Callable, args: tuple, kwargs: dict[str, Any]) -> Any:
        raise Refusal(
            "there is no moment rule for it. Register one with uqkernels.register_rule, "
            'or use method="adjoint".'
        )


def propagate(
    call: Call,
    variances: Mapping[int, Variance],
    variant: Variant,
    scales: Scales | None,
    is_fast: bool,
    rounding: Rounding | None,
) -> Moments:
    """The moments of the call's output. `variances` are by the parameters' ids.

    With `Fitted` scales, the result has gradients in those scales, and in no parameter.
    """
    is_fitting = isinstance(scales, Fitted)
    frozen = {id(x): x.detach() for x in call.all_parameters if is_fitting and may_vary(x)}
    weights = {
        id(x): Weight(frozen.get(id(x), x), variances.get(id(x)), rounding, caches_squares=True)
        for x in call.all_parameters
    }
    certain = {id(weight.mean): weight for weight in weights.values() if weight.var is None}
    uncertain = {key: Parameter(weight) for key, weight in weights.items() if weight.var is not None}
    has_shortcut = is_fast and any(isinstance(x, RankOne) for x in variances.values())
    shortcut = OneProduct(variances.get(id(call.tree.derived(last_matrix)))) if has_shortcut else None
    with torch.set_grad_enabled(is_fitting or call.wants_grad()):
        trace = MomentsTrace(
            call.model, uncertain, rules_for(products.LayerContext(certain, shortcut, rounding)), frozen
        )
        if scales is not None or variant != Variant():
            trace.calibrate(variant, scales)
        return trace.moments(call, shortcut)


def rules_for(context: products.LayerContext | None = None) -> dict[Callable, Callable]:
    return RULES | (products.rules(context) if context else {}) | REGISTERED

"""Recording a model's forward pass, and taking gradients back through it."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from uqkernels._core.precision import without_autocast
from uqkernels._core.sizes import numel
from uqkernels._core.trees import find
from uqkernels.engines.adjoint import attention, autograd, lstm, picks, products, views
from uqkernels.engines.adjoint.amplification import RoundedSweep
from uqkernels.engines.adjoint.chains.builder import ChainBuilder
from uqkernels.engines.adjoint.chains.sums import CovarianceSum
from uqkernels.engines.adjoint.gradients import Gradient, PerExampleGrad, total
from uqkernels.engines.adjoint.graph import Node, Recorded, record, sweep
from uqkernels.engines.adjoint.last_steps import last_steps, note, noting
from uqkernels.engines.linearization import LinearizedTrace, differentiating
from uqkernels.structure.paths import LastSteps
from uqkernels.tracing.call import Call
from uqkernels.tracing.quantized import dequantized
from uqkernels.tracing.rules.composites import norm_then_affine
from uqkernels.tracing.rules.shapes import Move
from uqkernels.tracing.rules.tables import CASTS
from uqkernels.tracing.trace import Traced, cast_rule, mean_of

RULES = products.RULES | attention.RULES | lstm.RULES | picks.RULES
# The sweep gives each gradient the dtype and device of its tensor.
RULES |= {func: cast_rule(func, lambda x, mean: record(mean, (x, lambda g: g))) for func in CASTS}
RULES = {func: noting(func, rule) for func, rule in RULES.items()}


class AdjointTrace(LinearizedTrace):
    def dispatch(self, func: Callable, args: tuple, kwargs: dict[str, Any]) -> Any:
        # A fused backward would sum the gradients of a norm's parameters over the batch.
        if func in (F.layer_norm, F.rms_norm, F.group_norm) and find(Traced, (args[1:], kwargs)):
            return norm_then_affine(func, *args, **kwargs)
        return super().dispatch(func, args, kwargs)

    def move(self, move: Move, operands: Sequence[Any]) -> Any:
        result = views.view(move, operands[0]) if len(operands) == 1 else NotImplemented
        if result is NotImplemented:
            result = autograd.differentiate(move, tuple(operands), {})
        return result if result is operands[0] else note(result, move)

    def without_rule(self, func: Callable, args: tuple, kwargs: dict[str, Any]) -> Any:
        return note(autograd.differentiate(func, args, kwargs), func)

    def quantized_linear(self, mean: Tensor, input: Recorded, weight: Tensor) -> Recorded:
        shape, leading = input.mean.shape, mean.dim() - 1

        def pull(g: PerExampleGrad) -> PerExampleGrad | None:
            if g.rows_per_block(leading) is None:
                return None
            # Dequantized here, so that the record holds no copy of the model's weights.
            return g.with_rows((g.grad @ dequantized(weight).to(g.grad)).view(-1, *shape), leading)

        return record(mean, (input, pull))


class Recording:
    """A forward pass, through which gradients can be taken back to the call's uncertain tensors.

    With `has_graph`, the output and those gradients are differentiable in the call's inputs.
    """

    def __init__(self, call: Call, *, repeats: bool = False, has_graph: bool = False) -> None:
        self._has_graph = has_graph
        with differentiating(has_graph):
            parameters = {id(x): Recorded(x) for x in call.parameters.values()}
            inputs = {key: Recorded(x.mean) for key, x in call.inputs.items()}
            trace = AdjointTrace(call.model, parameters, RULES)
            trace.has_graph = has_graph
            result = trace.run(call, inputs, repeats=repeats)
            self.mean: Tensor = mean_of(result).clone()
        self._names: dict[Node, Any] = {parameters[id(x)].node: name for name, x in call.parameters.items()}
        self._names |= {x.node: key for key, x in inputs.items()}
        self._root = result.node if isinstance(result, Recorded) and self.mean.numel() else None

    def last_steps(self) -> LastSteps:
        """Of an output with one row of classes per example. Ask before the last sweep frees the record."""
        with differentiating(self._has_graph), without_autocast(self.mean.device):
            return LastSteps() if self._root is None else last_steps(self._root, self._names)

    def widest(self) -> int:
        """The elements of the largest tensor that was recorded, apart from the leaves."""
        seen, waiting = set[Node](), [self._root] if self._root else []
        while waiting:
            if (node := waiting.pop()) not in seen and node.parents:
                seen.add(node)
                waiting += node.parents
        return max((numel(node.shape) for node in seen), default=0)

    def gradients(
        self,
        cotangents: Tensor,
        *,
        release: bool,
        apart: bool = True,
        rounded: RoundedSweep | None = None,
        sums: CovarianceSum | None = None,
    ) -> Iterator[tuple[str, list[Gradient], int, int]]:
        """Jᵀ times `cotangents`, [K, *mean.shape], kept `apart` by example or else as for a single one.

        Yields a parameter's name or an input's key, the gradients from each of its uses, and the first and
        the number of the examples that they cover. A tensor that the output does not depend on is left out.
        With `release` this is the last sweep, which frees the record as it goes. With `sums`, chains of small
        steps add their parameters' shares of the covariance there, and those parameters are left out too.
        """
        if self._root is None:
            return
        examples = numel(self.mean.shape[:1]) if apart else 1
        cotangents = cotangents.reshape(len(cotangents), *self.mean.shape)
        start = PerExampleGrad(cotangents, examples, self.mean.numel() // examples, is_sparse=True)
        chains = None
        if sums is not None and not self._has_graph and sums.may_chain():
            chains = ChainBuilder(sums, self._names, start.count, examples, rounded)
        pending: dict[Node, list[Gradient]] = {self._root: [start]}
        steps = sweep(pending, examples, start.count, release=release, rounded=rounded, chains=chains)
        while True:
            # Between steps the caller runs, in its own modes.
            with differentiating(self._has_graph), without_autocast(self.mean.device):
                if (done := next(steps, None)) is None:
                    return
            yield self._names[done.leaf], done.gradients, done.first, done.examples


def pull_back(
    call: Call, cotangents: Tensor, chunk_size: int, *, has_graph: bool = False
) -> tuple[Tensor, dict[str, Tensor]]:
    """The call's output, and Jᵀ times each of the `cotangents`, summed over the batch.

    With `has_graph`, both are differentiable in the parameters, the inputs and the cotangents.
    """
    recording = Recording(call, has_graph=has_graph)
    mean, count = recording.mean, len(cotangents)
    if cotangents.shape[1:] != mean.shape or cotangents.device != mean.device:
        raise ValueError(
            f"cotangents must have shape [S, *{tuple(mean.shape)}] on {mean.device}, "
            f"got {tuple(cotangents.shape)} on {cotangents.device}"
        )
    with differentiating(has_graph), without_autocast(mean.device):
        grads = {name: x.new_zeros(count, *x.shape) for name, x in call.parameters.items()}
        for first in range(0, count, chunk_size):
            part = slice(first, first + chunk_size)
            release = part.stop >= count
            for name, gradients, *_ in recording.gradients(cotangents[part], release=release, apart=False):
                grads[name][part] = total(gradients)[:, 0]
    return mean, grads

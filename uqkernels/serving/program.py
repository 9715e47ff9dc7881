"""A call as graphs of ops, one for each kind of arguments.

A graph is traced on tensors without values, so it cannot depend on those of one example. It holds no Python
of ours or of the model's. Running it under `torch.compile` or `torch.export` hands them its ops.
"""

import collections
import contextlib
import os
import traceback
from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from uqkernels._core import torch_internals
from uqkernels._core.data import arguments_of
from uqkernels._core.graphs import is_in_graph
from uqkernels._core.sizes import surely
from uqkernels.backends.selection import requested
from uqkernels.ops.adaptive import dense_copies
from uqkernels.ops.cache import weight_cache
from uqkernels.serving import folding, layouts, packed, portable
from uqkernels.serving.arguments import CallSignature, split
from uqkernels.tracing.errors import UnsupportedOpError

_TORCH = f"{Path(torch.__file__).parent}{os.sep}"
_UQKERNELS = f"{Path(__file__).parents[1]}{os.sep}"
# A model that ties each graph to one length, or takes a number, must not fill the memory with graphs.
_MOST_GRAPHS = 128

# From a model's tensors and a call's `args` and `kwargs` to any tree of tensors and constants.
# Last comes a list for the verdicts of the checks on rounding, or None if nothing may be rounded.
Function = Callable[[list[Tensor], tuple, dict[str, Any], list[Tensor] | None], Any]
# For each tensor among the arguments, the sizes that a graph is tied to, and None for those that may vary.
Sizes = list[list[int | None]]


class GraphKey(NamedTuple):
    """Calls that differ in any of these cannot share a graph.

    Attributes:
        autocast: each type of device on which it is on, with its dtype.
        requires_grad: for each of the graph's inputs. It is empty if the call needs no gradient.
    """

    signature: CallSignature
    autocast: tuple[tuple[str, torch.dtype], ...]
    backend: Hashable
    requires_grad: tuple[bool, ...]


@dataclass(eq=False)
class CallGraph:
    """The ops of one kind of call. Its `inputs` are the model's tensors and then the arguments'.

    Attributes:
        guards: whether what the trace assumed about the varying sizes holds for some inputs.
        rebuild: makes the call's result from the list of outputs.
    """

    key: GraphKey
    sizes: Sizes
    guards: Callable[[list[Tensor]], bool]
    constants: list[Tensor]
    forward: Callable[..., list[Tensor]]
    rebuild: Callable[[list[Tensor]], Any]

    def serves(self, key: GraphKey, inputs: list[Tensor]) -> bool:
        if key != self.key:
            return False
        for x, sizes in zip(reversed(inputs), reversed(self.sizes), strict=False):
            if not all(n is None or surely(size == n) for size, n in zip(x.shape, sizes, strict=True)):
                return False
        return self.guards(inputs)

    def run(self, constants: list[Tensor], inputs: list[Tensor]) -> list[Tensor]:
        # The graph has the casts of autocast in it, and has left them out where precision matters.
        with _without_autocast(self.key) as stack:
            if inputs and torch_internals.is_fake(inputs[-1]):
                stack.enter_context(torch_internals.python_min())
            return self.forward(*constants, *inputs)


class Program:
    """Traces `function`, a call of `model`, when a call fits none of its graphs.

    The first dimension of each argument may have any size, as may each dimension of ids and masks. So may any
    other, once it has had two sizes.

    Args:
        frozen_weights: the model's tensors, if they never change. Then calls have no gradient.
    """

    def __init__(
        self,
        function: Function,
        model: nn.Module,
        *,
        frozen_weights: list[Tensor] | None = None,
        is_portable: bool = False,
    ) -> None:
        self._function, self._model = function, model
        self._frozen_weights, self._is_portable = frozen_weights, is_portable
        self._graphs: list[CallGraph] = []  # The newest first. Threads read it, so it is only ever replaced.
        self._failures: collections.deque[tuple[Any, str]] = collections.deque(maxlen=_MOST_GRAPHS)

    def __call__(self, weights: list[Tensor], args: tuple, kwargs: dict[str, Any]) -> Any:
        key, inputs = self.inputs(weights, args, kwargs)
        graph = self.graph(key, inputs, len(weights))
        return graph.rebuild(graph.run(graph.constants, inputs))

    def inputs(
        self, weights: list[Tensor], args: tuple, kwargs: dict[str, Any]
    ) -> tuple[GraphKey, list[Tensor]]:
        """`weights` must keep their sizes, strides, dtypes and devices from call to call."""
        tensors, signature = split(*arguments_of(self._model, args, kwargs))
        inputs = [*weights, *tensors]
        devices = sorted({x.device.type for x in (*weights[:1], *tensors)})
        autocast = tuple((x, torch.get_autocast_dtype(x)) for x in devices if torch.is_autocast_enabled(x))
        if self._frozen_weights is None and torch.is_grad_enabled() and any(x.requires_grad for x in tensors):
            return GraphKey(signature, autocast, requested(), tuple(x.requires_grad for x in inputs)), inputs
        detached = [x.detach() if x.requires_grad else x for x in inputs]
        return GraphKey(signature, autocast, requested(), ()), detached

    def graph(self, key: GraphKey, inputs: list[Tensor], weight_count: int) -> CallGraph:
        """The one that serves a call. If there can be none, later calls of that shape raise at once."""
        graph = self._known_graph(key, inputs)
        if graph is not None:
            return graph
        with torch_internals.TRACING:
            # Another thread may have traced it while this one waited.
            return self._known_graph(key, inputs) or self._new_graph(key, inputs, weight_count)

    def _known_graph(self, key: GraphKey, inputs: list[Tensor]) -> CallGraph | None:
        return next((graph for graph in self._graphs if graph.serves(key, inputs)), None)

    def _new_graph(self, key: GraphKey, inputs: list[Tensor], weight_count: int) -> CallGraph:
        call = key, [list(map(torch_internals.concrete, x.shape)) for x in inputs[weight_count:]]
        for failed_call, message in self._failures:
            if failed_call == call:
                raise UnsupportedOpError(message)
        earlier = next((graph.sizes for graph in self._graphs if graph.key == key), None)
        try:
            with torch.inference_mode(False), torch_internals.without_modes(), torch_internals.python_min():
                graph = self._trace(key, inputs, _sizes(inputs[weight_count:], earlier))
        except UnsupportedOpError as error:
            self._failures.append((call, str(error)))
            raise
        self._graphs = [graph, *self._graphs][:_MOST_GRAPHS]
        return graph

    def _trace(self, key: GraphKey, inputs: list[Tensor], sizes: Sizes, may_round: bool = True) -> CallGraph:
        weight_count = len(inputs) - len(sizes)
        leaves: list[Any] = []  # Of the result, with the class `Tensor` in the place of each tensor.
        layout = None
        verdicts: list[Tensor] = []

        def flat(*inputs: Tensor) -> list[Tensor]:
            nonlocal leaves, layout
            args, kwargs = key.signature.arguments(inputs[weight_count:])
            result = self._function(
                list(inputs[:weight_count]), args, kwargs, verdicts if may_round else None
            )
            found, layout = torch_internals.flatten(result, Tensor)
            leaves = [Tensor if isinstance(x, Tensor) else x for x in found]
            outputs = [x for x in found if isinstance(x, Tensor)]
            return [*outputs, torch.stack(verdicts).any()] if verdicts else outputs

        def rebuild(outputs: list[Tensor]) -> Any:
            remaining = iter(outputs)
            return torch_internals.unflatten([next(remaining) if x is Tensor else x for x in leaves], layout)

        varying = [set[int]()] * weight_count + [{dim for dim, n in enumerate(x) if n is None} for x in sizes]
        # With these two, torch would choose a convolution's kernel by the batch, and so tie the graph to it.
        with (
            torch.backends.mkldnn.flags(False, deterministic=None, allow_tf32=None, fp32_precision=None),
            torch.backends.nnpack.flags(enabled=False),
            portable.plain_ops()
            if self._is_portable
            else contextlib.nullcontext(layouts.decompositions()) as decompositions,
        ):
            try:
                module, guards = torch_internals.trace_graph(flat, inputs, varying, decompositions)
            except UnsupportedOpError:
                raise
            except RuntimeError as error:
                raise _naming_the_line(error) from error
        if not key.requires_grad:
            folding.merge_repeats(module.graph)
        with _without_autocast(key):
            constants = folding.fold(module, self._frozen_weights)
        if self._frozen_weights is not None and self._graphs:
            constants = folding.shared_with(self._graphs[0].constants, constants)
        if self._is_portable:
            portable.check(module)
        elif self._frozen_weights is not None:
            packed.use_packed_weights(module.graph, [*constants, *self._frozen_weights])
        layouts.loosen_views(module)
        weight_cache.declare_constant(x for x in constants if x.is_cpu and self._frozen_weights is not None)
        graph = CallGraph(key, sizes, guards, constants, module.forward, rebuild)
        return _with_fallback(graph, self._trace(key, inputs, sizes, may_round=False)) if verdicts else graph


def _with_fallback(rounded: CallGraph, exact: CallGraph) -> CallGraph:
    """The last output of `rounded` says whether rounding could show in the others. Then `exact` runs too."""
    count = len(rounded.constants)
    constants = rounded.constants + folding.shared_with(rounded.constants, exact.constants)

    def forward(*tensors: Tensor) -> list[Tensor]:
        *outputs, is_too_coarse = rounded.forward(*tensors[:count], *tensors[len(constants) :])
        if not is_in_graph(is_too_coarse):
            return exact.forward(*tensors[count:]) if is_too_coarse else outputs

        # The two sides must give one layout, and no tensor may share its memory with another.
        return torch_internals.branch(
            is_too_coarse,
            lambda *operands: dense_copies(exact.forward(*operands[len(outputs) :])),
            lambda *operands: dense_copies(operands[: len(outputs)]),
            [*dense_copies(outputs), *tensors[count:]],
        )

    def guards(inputs: list[Tensor]) -> bool:
        return rounded.guards(inputs) and exact.guards(inputs)

    return replace(rounded, guards=guards, constants=constants, forward=forward)


def _sizes(tensors: list[Tensor], earlier: Sizes | None) -> Sizes:
    """Those to tie a new graph to, given those of the last graph for such arguments."""

    def size(place: int, dim: int) -> int | None:
        n = tensors[place].shape[dim]
        if dim == 0 or not isinstance(n, int) or not tensors[place].is_floating_point():
            return None
        return n if earlier is None or earlier[place][dim] == n else None

    return [[size(place, dim) for dim in range(x.dim())] for place, x in enumerate(tensors)]


def _without_autocast(key: GraphKey) -> contextlib.ExitStack:
    stack = contextlib.ExitStack()
    for device, _ in key.autocast:
        stack.enter_context(torch.autocast(device, enabled=False))
    return stack


def _naming_the_line(error: Exception) -> UnsupportedOpError:
    """Names the last line of the model's own code. For a model of torch's layers, it is the last of ours."""
    frames = traceback.extract_tb(error.__traceback__)
    elsewhere = _TORCH, _UQKERNELS, "<", contextlib.__file__
    of_model = [x for x in frames if not x.filename.startswith(elsewhere)]
    ours = [x for x in frames if x.filename.startswith(_UQKERNELS) and x.name != "__torch_function__"]
    frame = (of_model or ours)[-1]
    reason = str(error).partition("\n")[0].rstrip(".")
    if "DataDependent" in type(error).__name__ or "data-dependent" in reason:
        reason = "it depends on the values of a tensor"
    return UnsupportedOpError(
        f"this call cannot be one graph because of {frame.filename}, line {frame.lineno}: `{frame.line}`: "
        f"{reason}. If the model takes these arguments, the Predictor itself still runs it."
    )

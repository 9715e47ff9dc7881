"""A call as graphs of ops, one for each kind of arguments.

A graph is traced on tensors without values, so it cannot depend on those of one example. It holds no Python
of ours or of the model's. Running it under `torch.compile` or `torch.export` hands them its ops.
"""

import contextlib
import traceback
from collections.abc import Callable, Hashable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

import uqkernels
from uqkernels._core import torch_internals
from uqkernels._core.sizes import surely
from uqkernels.backends.selection import requested, use_backend
from uqkernels.moments import Moments
from uqkernels.serving import portable
from uqkernels.tracing.errors import UnsupportedOpError

_PLAIN = (type(None), bool, int, float, str, torch.dtype, torch.device)
_LIBRARIES = tuple(str(Path(x.__file__).parent) for x in (torch, uqkernels))

# From a model's tensors and a call's `args` and `kwargs` to any tree of tensors and constants.
Function = Callable[[list[Tensor], tuple, dict[str, Any]], Any]


class Graph(NamedTuple):
    """`run` takes the model's tensors and the arguments', and `rebuild` makes the result from its outputs."""

    run: Callable[..., list[Tensor]]
    serves: Callable[[list[Tensor]], bool]
    rebuild: Callable[[list[Tensor]], Any]


class Program:
    """Traces `function` when a call fits none of its graphs.

    The first dimension of each argument may have any size. So may another, once it has had two.
    """

    def __init__(self, function: Function, *, is_portable: bool = False, has_gradients: bool = True) -> None:
        self._function, self._is_portable, self._has_gradients = function, is_portable, has_gradients
        self._graphs: dict[Hashable, list[Graph]] = {}
        self._sizes: dict[Hashable, list[list[int | None]]] = {}

    def __call__(self, held: list[Tensor], args: tuple, kwargs: dict[str, Any]) -> Any:
        graph, tensors = self.prepared(held, args, kwargs)
        return graph.rebuild(graph.run(*tensors))

    def prepared(self, held: list[Tensor], args: tuple, kwargs: dict[str, Any]) -> tuple[Graph, list[Tensor]]:
        """The graph for a call, and its inputs. `held` must keep its sizes, strides, dtypes and devices."""
        leaves, layout = torch_internals.flatten((args, kwargs), Moments)
        inputs, kinds = _inputs(leaves)
        devices = {x.device.type for x in inputs}
        autocast = [torch.get_autocast_dtype(x) for x in sorted(devices) if torch.is_autocast_enabled(x)]
        has_grad = self._has_gradients and torch.is_grad_enabled() and any(x.requires_grad for x in inputs)
        key = (
            layout,
            *kinds,
            *autocast,
            requested(),
            has_grad and tuple(x.requires_grad for x in (*held, *inputs)),
        )
        tensors = [*held, *inputs]
        if not has_grad:
            tensors = [x.detach() if x.requires_grad else x for x in tensors]

        def call(*tensors: Tensor) -> Any:
            given = _leaves(kinds, tensors[len(held) :])
            return self._function(list(tensors[: len(held)]), *torch_internals.unflatten(given, layout))

        graphs = self._graphs.setdefault(key, [])
        graph = next((x for x in reversed(graphs) if x.serves(tensors)), None)
        if graph is None:
            sizes = self._sizes[key] = _merged_sizes(self._sizes.get(key), inputs)
            graphs.append(graph := self._trace(call, tensors, len(held), sizes))
        return graph, tensors

    def _trace(
        self, call: Callable, tensors: list[Tensor], held: int, sizes: list[list[int | None]]
    ) -> Graph:
        results: list[Any] = []

        def flat(*tensors: Tensor) -> list[Tensor]:
            leaves, layout = torch_internals.flatten(call(*tensors), Tensor)
            results[:] = [Tensor if isinstance(x, Tensor) else x for x in leaves], layout
            return [x for x in leaves if isinstance(x, Tensor)]

        dynamic = [set[int]()] * held + [{dim for dim, n in enumerate(x) if n is None} for x in sizes]
        with contextlib.ExitStack() as stack:
            stack.enter_context(torch.inference_mode(False))
            # Torch would otherwise choose a convolution's kernel by the batch, and so tie the graph to it.
            stack.enter_context(torch.backends.nnpack.flags(enabled=False))
            if self._is_portable:
                stack.enter_context(use_backend("reference"))
                stack.enter_context(torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH))
            try:
                table = portable.decompositions() if self._is_portable else {}
                module, serves = torch_internals.trace_graph(flat, tensors, dynamic, table)
            except UnsupportedOpError:
                raise
            except (RuntimeError, TypeError) as error:
                raise _naming_the_line(error) from error
        _finish(module)
        if self._is_portable:
            portable.check(module)
        fixed = [(held + i, dim, n) for i, x in enumerate(sizes) for dim, n in enumerate(x) if n is not None]

        def fits(tensors: list[Tensor]) -> bool:
            return all(surely(tensors[i].shape[dim] == n) for i, dim, n in fixed) and serves(tensors)

        leaves, layout = results

        def rebuild(outputs: list[Tensor]) -> Any:
            remaining = iter(outputs)
            return torch_internals.unflatten([next(remaining) if x is Tensor else x for x in leaves], layout)

        return Graph(module.forward, fits, rebuild)


def first_places(args: tuple, kwargs: dict[str, Any]) -> list[int]:
    """For each `Moments` among the arguments, the place of the first that is the same random variable.

    The compiler copies each on its way into an opaque call. `with_shared_moments` undoes that.
    """
    found = [x for x in torch_internals.leaves((args, kwargs), Moments) if isinstance(x, Moments)]
    return [[y is x for y in found].index(True) for x in found]


def with_shared_moments(
    args: tuple, kwargs: dict[str, Any], places: list[int]
) -> tuple[tuple, dict[str, Any]]:
    found = [Moments(*x) for x in torch_internals.leaves((args, kwargs), Moments) if isinstance(x, Moments)]
    shared = (found[place] for place in places)
    return torch_internals.map_leaves(
        lambda x: next(shared) if isinstance(x, Moments) else x, (args, kwargs), Moments
    )


def _inputs(leaves: list[Any]) -> tuple[list[Tensor], list[Hashable]]:
    """The arguments' tensors, and for each leaf all that a graph depends on but their sizes."""
    tensors: list[Tensor] = []
    kinds: list[Hashable] = []

    def kind_of(x: Any) -> Hashable:
        if isinstance(x, Tensor) and x.layout is torch.strided:
            tensors.append(x.contiguous())
            return Tensor, x.dtype, x.device, x.dim()
        if isinstance(x, (torch.SymInt, torch.SymFloat)):
            x = int(x) if isinstance(x, torch.SymInt) else float(x)
        if not isinstance(x, _PLAIN):
            raise UnsupportedOpError(
                "a graph takes dense tensors, numbers and strings, in tuples, lists and dicts, not a "
                f"{type(x).__name__}. Call the Predictor itself."
            )
        return type(x), x

    for x in leaves:
        if not isinstance(x, Moments):
            kinds.append(kind_of(x))
        elif (first := [y is x for y in leaves].index(True)) < len(kinds):
            kinds.append((None, first))  # One object is one random variable.
        else:
            kinds.append((Moments, *map(kind_of, x)))
    return tensors, kinds


def _leaves(kinds: list[Any], tensors: tuple[Tensor, ...]) -> list[Any]:
    """The inverse of `_inputs`."""
    remaining, leaves = iter(tensors), list[Any]()

    def leaf(kind: Any) -> Any:
        if kind[0] is Moments:
            return Moments(*map(leaf, kind[1:]))
        if kind[0] is None:
            return leaves[kind[1]]
        return next(remaining) if kind[0] is Tensor else kind[1]

    for kind in kinds:
        leaves.append(leaf(kind))
    return leaves


def _merged_sizes(before: list[list[int | None]] | None, tensors: list[Tensor]) -> list[list[int | None]]:
    """Each size that has been the same in every call, and None for the others."""
    now = [[n if dim and isinstance(n, int) else None for dim, n in enumerate(x.shape)] for x in tensors]
    if before is None or before == now:
        return now
    return [
        [a if a == b else None for a, b in zip(x, y, strict=True)] for x, y in zip(before, now, strict=True)
    ]


def _finish(module: torch.fx.GraphModule) -> None:
    """Drops what is never used, and lets the compiler take the graph's constants for literals."""
    graph, literal = module.graph, torch.ops.aten.lift_fresh_copy.default
    graph.eliminate_dead_code()
    for node in graph.find_nodes(op="get_attr"):
        if isinstance(getattr(module, node.target), Tensor) and any(
            x.target is not literal for x in node.users
        ):
            with graph.inserting_after(node):
                copy = graph.call_function(literal, (node,))
            node.replace_all_uses_with(copy, lambda user, copy=copy: user is not copy)
    module.recompile()


def _naming_the_line(error: Exception) -> UnsupportedOpError:
    frames = traceback.extract_tb(error.__traceback__)
    own = [
        x for x in frames if not x.filename.startswith((*_LIBRARIES, "<")) and "contextlib" not in x.filename
    ]
    frame = (own or [x for x in frames if x.filename.startswith(_LIBRARIES[1])])[-1]
    reason = str(error).partition("\n")[0]
    if "DataDependent" in type(error).__name__ or "data-dependent" in reason:
        reason = "it depends on the values of a tensor"
    return UnsupportedOpError(
        f"this call cannot be one graph because of {frame.filename}, line {frame.lineno}: `{frame.line}`: "
        f"{reason}. The Predictor itself still runs it."
    )

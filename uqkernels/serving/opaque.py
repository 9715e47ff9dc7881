"""A `Program` under `torch.compile`. Importing this file loads the compiler.

The compiler cannot read how graphs are traced and chosen, so it is handed two opaque calls. The first chooses
the graph, and tells its number by the size of an empty tensor. The compiler can then read that graph's
constants, and pass them as inputs to the second call, whose ops it records.
"""

import itertools
import types
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from uqkernels.serving.arguments import as_given, first_places
from uqkernels.serving.fusing import SmallProductsFused
from uqkernels.serving.program import Program
from uqkernels.serving.registry import register, registered
from uqkernels.tracing.errors import UnsupportedOpError

# No two programs share a number, so that code compiled for one cannot pass the guards for another.
_NUMBERS = itertools.count(2)


class OpaqueProgram:
    """Called like its `program`, by code that the compiler is reading."""

    def __init__(self, program: Program) -> None:
        self.program = program
        # The compiler reads a dict once, but an attribute when it is first used, which is after `_choose`.
        self.graphs = types.SimpleNamespace()
        self.key = str(id(self))  # It could make a number symbolic.
        register(self)

    def __call__(self, weights: list[Tensor], args: tuple, kwargs: dict[str, Any]) -> Any:
        """The call's result, or a string that says why it has no graph."""
        if len(args) == 1 and isinstance(args[0], Mapping) and not isinstance(args[0], dict):
            args = (dict(args[0]),)  # A tokenizer's own type of mapping cannot enter an opaque call.
        call = weights, args, kwargs, first_places(args, kwargs)
        name = f"graph_{_choose(self.key, *call).shape[1]}"
        graph = getattr(self.graphs, name)
        if isinstance(graph, str):
            return graph
        return graph.rebuild(_run(self.key, name, graph.constants, *call))


@torch.compiler.allow_in_graph
def _choose(
    key: str, weights: list[Tensor], args: tuple, kwargs: dict[str, Any], places: list[int]
) -> Tensor:
    owner = registered(int(key))
    try:
        graph_key, inputs = owner.program.inputs(weights, *as_given(args, kwargs, places))
        graph = owner.program.graph(graph_key, inputs, len(weights))
    except (UnsupportedOpError, ValueError) as refusal:
        graph = str(refusal)
    known = [name for name, x in vars(owner.graphs).items() if x == graph]
    name = known[0] if known else f"graph_{next(_NUMBERS)}"
    setattr(owner.graphs, name, graph)
    return torch.empty(0, int(name.removeprefix("graph_")))


@torch.compiler.allow_in_graph
def _run(
    key: str,
    name: str,
    constants: list[Tensor],
    weights: list[Tensor],
    args: tuple,
    kwargs: dict[str, Any],
    places: list[int],
) -> list[Tensor]:
    owner = registered(int(key))
    _, inputs = owner.program.inputs(weights, *as_given(args, kwargs, places))
    with SmallProductsFused():
        return getattr(owner.graphs, name).run(constants, inputs)

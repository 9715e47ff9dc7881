"""What a graph needs to run where uqkernels is not installed."""

from collections.abc import Callable
from typing import Any

import torch

from uqkernels._core import torch_internals
from uqkernels.prediction.class_draws import standard_normals
from uqkernels.tracing.errors import UnsupportedOpError


def decompositions() -> dict[Any, Callable]:
    """Ops that other runtimes lack, each written in ops that they have."""
    return {torch.ops.uqkernels.normals.default: _constant_normals}


def check(module: torch.fx.GraphModule) -> None:
    """Raises if the graph holds an op that is not one of ATen's."""
    for node in module.graph.nodes:
        if getattr(node.target, "namespace", "aten") != "aten":
            raise UnsupportedOpError(f"{node.target} is no op of torch's own, so the graph is not portable")


def _constant_normals(count: int, size: int, seed: int) -> torch.Tensor:
    with torch_internals.without_modes():
        draws = standard_normals(count, size, seed)
    return torch.ops.aten.lift_fresh_copy(draws)

"""Makes a graph right for any layout in memory.

A trace predicts the strides of each result, and leaves out the copies that those make needless. A real kernel
may choose other strides, as it does with channels last.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch.fx import GraphModule

from uqkernels._core import torch_internals
from uqkernels.serving.folding import storages, written_storages

aten = torch.ops.aten
_VIEWS = aten.view.default, torch_internals.UNSAFE_VIEW


def decompositions() -> dict[Any, Callable]:
    """For the kernel that reads a gradient in the layout of another operand, without checking."""
    op = aten.native_group_norm_backward.default
    return {op: torch_internals.backward_decompositions()[op]}


def loosen_views(module: GraphModule) -> None:
    """Lets a view copy where the strides allow no view, unless the graph writes to that memory."""
    written = written_storages(module.graph)
    for node in module.graph.nodes:
        if node.target in _VIEWS and written.isdisjoint(storages([node])):
            node.target = aten.reshape.default
    module.recompile()

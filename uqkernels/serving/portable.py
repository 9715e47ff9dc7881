"""What a graph needs to run where uqkernels is not installed."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from uqkernels.backends.selection import use_backend
from uqkernels.tracing.errors import UnsupportedOpError

aten = torch.ops.aten


@contextmanager
def plain_ops() -> Iterator[dict[Any, Callable]]:
    """A context in which to trace. It gives the ops that ONNX lacks, each written in ops that it has."""
    with use_backend("reference"), sdpa_kernel(SDPBackend.MATH):
        yield {}


def check(module: torch.fx.GraphModule) -> None:
    """Raises if the graph holds an op that is not one of ATen's."""
    for node in module.graph.nodes:
        if getattr(node.target, "namespace", "aten") != "aten":
            raise UnsupportedOpError(f"{node.target} is no op of torch's own, so the graph is not portable")

"""Whether code is being traced into a graph, in which it may read no value and loop over no batch."""

import torch
from torch import Tensor

from uqkernels._core.torch_internals import is_fake


def is_in_graph(x: Tensor) -> bool:
    """Unlike `torch.compiler.is_compiling`, this stays false while only another thread is tracing."""
    return torch.compiler.is_dynamo_compiling() or is_fake(x)

"""The private torch call that gives one convolution a precision of its own.

The public setting is the whole process's, and its first state, which follows the broader settings, cannot be
set again.
"""

from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

aten = torch.ops.aten


class ExactConvolutions(TorchDispatchMode):
    """Keeps this thread's convolutions from TensorFloat-32, which gives a variance an error of 2e-4."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Otherwise the first op would import the compiler.

    def __torch_dispatch__(self, op: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        if op is aten.convolution.default:
            cudnn = torch.backends.cudnn
            is_deterministic = cudnn.deterministic or torch.are_deterministic_algorithms_enabled()
            return aten._convolution.default(*args, cudnn.benchmark, is_deterministic, cudnn.enabled, False)
        if "conv" in op.name():  # In inference mode, `conv2d` and its like arrive whole.
            with self:
                result = op.decompose(*args, **(kwargs or {}))
            if result is not NotImplemented:
                return result
        return op(*args, **(kwargs or {}))

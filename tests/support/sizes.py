"""Notes the sizes of the tensors that a call makes."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode


class Sizes(TorchDispatchMode):
    """The number of elements in each result that torch computes."""

    def __init__(self):
        super().__init__()
        self.sizes = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        self.sizes += [result.numel()] if isinstance(result, torch.Tensor) else []
        return result

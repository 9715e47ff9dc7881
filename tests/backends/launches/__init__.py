"""The Triton launches that the static check compiles, a module per family of kernels.

Each has `typical()`, which calls its ops on CPU tensors at realistic sizes, and `edges()`: Triton turns a
size of 1 into a constant, and odd widths take other branches. Where a launcher picks its tiles
from the operands, `every()` makes it pick each in turn.
"""

import torch


def tensors(count, *shape, dtype=torch.float32):
    return [torch.zeros(shape, dtype=dtype, requires_grad=True) for _ in range(count)]


def backward(outputs):
    (outputs[0].sum() + outputs[1].sum()).backward()

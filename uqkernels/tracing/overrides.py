"""Methods that a replica runs in place of its class's own, since those hide what they compute.

Classes are listed by name, so that their packages need not be imported.
"""

import functools
from collections.abc import Callable

import torch.nn.functional as F
from torch import Tensor, nn

from uqkernels.hf.overrides import TRANSFORMERS_OVERRIDES
from uqkernels.tracing import quantized
from uqkernels.tracing.names import class_name


def _dropout(self: nn.Dropout, input: Tensor) -> Tensor:
    """In evaluation it makes no call, which would cost a trace as much as a product does."""
    return F.dropout(input, self.p, True, self.inplace) if self.training else input


def _flatten_parameters(self: nn.RNNBase) -> None:
    """cuDNN would move the weights into one block of memory: a pass's own, and the model's with them."""


# By a class or its full name: the name of the method, and the function that replaces it.
OVERRIDES: dict[str | type, tuple[str, Callable]] = {
    **TRANSFORMERS_OVERRIDES,
    nn.Dropout: ("forward", _dropout),
    nn.RNNBase: ("flatten_parameters", _flatten_parameters),
    **dict.fromkeys(quantized.LAYERS, ("forward", quantized.forward)),
}


def override_for(cls: type) -> tuple[str, Callable] | None:
    """A subclass shares the override of a method that it inherits."""
    for base, name in _bases(cls):
        if entry := OVERRIDES.get(base) or OVERRIDES.get(name):
            return entry if getattr(cls, entry[0]) is getattr(base, entry[0]) else None
    return None


@functools.lru_cache(1024)
def _bases(cls: type) -> list[tuple[type, str]]:
    return [(base, class_name(base)) for base in cls.__mro__ if base is not object]

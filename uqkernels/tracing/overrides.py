"""Methods that a replica runs in place of its class's own, since those hide what they compute.

Classes are listed by name, so that their packages need not be imported.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from uqkernels.tracing import quantized
from uqkernels.tracing.names import class_name


def _tanh_gelu(self: nn.Module, input: Tensor) -> Tensor:
    return F.gelu(input, approximate="tanh")


def _quick_gelu(self: nn.Module, input: Tensor) -> Tensor:
    return F.silu(1.702 * input) / 1.702


def _flatten_parameters(self: nn.RNNBase) -> None:
    """cuDNN would move the weights into one block of memory: a pass's own, and the model's with them."""


class _PatchesInOrder(TorchFunctionMode):
    """ViLT shuffles its patches, and fills up a small image with random ones that the mask then hides.

    Attention sees neither choice, so one fixed choice gives the same output. A draw that leaves patches
    out does change the output, and stays a draw.
    """

    def __torch_function__(self, func: Callable, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is torch.multinomial:
            weights, count = args
            if kwargs.get("replacement") or count == len(weights):
                return torch.arange(int(count), device=weights.device) % len(weights)
        return func(*args, **kwargs)


def _visual_embed(self: Any, *args: Any, **kwargs: Any) -> Any:
    with _PatchesInOrder():
        return type(self).visual_embed(self, *args, **kwargs)


# By a class or its full name: the name of the method, and the function that replaces it.
OVERRIDES: dict[str | type, tuple[str, Callable]] = {
    "transformers.activations.NewGELUActivation": ("forward", _tanh_gelu),
    "transformers.activations.FastGELUActivation": ("forward", _tanh_gelu),
    "transformers.activations.AccurateGELUActivation": ("forward", _tanh_gelu),
    "transformers.activations.QuickGELUActivation": ("forward", _quick_gelu),
    nn.RNNBase: ("flatten_parameters", _flatten_parameters),
    "transformers.models.vilt.modeling_vilt.ViltEmbeddings": ("visual_embed", _visual_embed),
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

"""Methods of transformers that hide what they compute, and what a replica runs in their place."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode


def _tanh_gelu(self: nn.Module, input: Tensor) -> Tensor:
    return F.gelu(input, approximate="tanh")


def _quick_gelu(self: nn.Module, input: Tensor) -> Tensor:
    return F.silu(1.702 * input) / 1.702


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


# By the full name of a class: the name of the method, and the function that replaces it.
TRANSFORMERS_OVERRIDES: dict[str | type, tuple[str, Callable]] = {
    "transformers.activations.NewGELUActivation": ("forward", _tanh_gelu),
    "transformers.activations.FastGELUActivation": ("forward", _tanh_gelu),
    "transformers.activations.AccurateGELUActivation": ("forward", _tanh_gelu),
    "transformers.activations.QuickGELUActivation": ("forward", _quick_gelu),
    "transformers.models.vilt.modeling_vilt.ViltEmbeddings": ("visual_embed", _visual_embed),
}

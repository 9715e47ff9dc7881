"""Methods of transformers that hide what they compute, and what a replica runs in their place."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from uqkernels._core.torch_internals import own_parameters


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


def _rescale_layers(self: Any) -> None:
    """On its first call in evaluation, RWKV divides some weights in place, and sets a flag.

    A replica would lose that flag, so it takes divided copies and leaves the model's own weights alone.
    Quantized weights stay undivided, which gives the same output up to rounding.
    """
    layers = [(block.attention.output, block.feed_forward.value) for block in self.blocks]
    if self.config.rescale_every <= 0 or any(type(x) is not nn.Linear for pair in layers for x in pair):
        return
    for number, pair in enumerate(layers):
        factor = 2 ** (number // self.config.rescale_every)
        if factor == 1:
            continue
        for layer in pair:
            own_parameters(layer)["weight"] = layer.weight * (factor if self.training else 1 / factor)
    self.layers_are_rescaled = not self.training


# By the full name of a class: the name of the method, and the function that replaces it.
TRANSFORMERS_OVERRIDES: dict[str | type, tuple[str, Callable]] = {
    "transformers.activations.NewGELUActivation": ("forward", _tanh_gelu),
    "transformers.activations.FastGELUActivation": ("forward", _tanh_gelu),
    "transformers.activations.AccurateGELUActivation": ("forward", _tanh_gelu),
    "transformers.activations.QuickGELUActivation": ("forward", _quick_gelu),
    "transformers.models.rwkv.modeling_rwkv.RwkvModel": ("_rescale_layers", _rescale_layers),
    "transformers.models.vilt.modeling_vilt.ViltEmbeddings": ("visual_embed", _visual_embed),
}

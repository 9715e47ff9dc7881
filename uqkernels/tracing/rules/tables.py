"""What every engine knows about torch functions, whatever it carries through them."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from uqkernels.backends.reference.moments import activations

# Torch's names for the activations that have the ops `<name>_moments` and `<name>_jvp`.
ACTIVATIONS = tuple(name for name in activations.ACTIVATIONS if hasattr(F, name))
_SETTINGS = {"leaky_relu": ("negative_slope",), "elu": ("alpha",), "softplus": ("beta", "threshold")}


def activation_options(name: str, settings: Sequence[Any], options: dict[str, Any]) -> dict[str, Any]:
    """An activation's options by name. `F.softplus`, `F.elu_` and `F.leaky_relu_` get them by position."""
    return dict(zip(_SETTINGS.get(name, ())[: len(settings)], settings, strict=True)) | options


def spellings(names: str) -> list[Callable]:
    """Each function of `torch`, `torch.nn.functional` and `Tensor` that has one of these names."""
    found: list[Callable] = []
    for name in names.split():
        functions = [f for space in (torch, F, Tensor) if callable(f := getattr(space, name, None))]
        if not functions:
            raise LookupError(f"torch has no function called {name}")
        found += functions
    return found


def by_spelling(rules: dict[str, Callable]) -> dict[Callable, Callable]:
    """A table of rules by function, from one by the functions' names."""
    return {func: rule for names, rule in rules.items() for func in spellings(names)}


def getters(names: str) -> list[Callable]:
    return [getattr(Tensor, name).__get__ for name in names.split()]


# Functions that never read the values of their first argument.
METADATA = frozenset(
    getters("shape ndim dtype device layout requires_grad is_leaf grad_fn itemsize")
    + getters("is_cpu is_cuda is_meta is_mps is_xpu is_nested is_sparse is_quantized")
    + spellings("size dim ndimension numel nelement __len__ stride is_contiguous element_size get_device")
    + spellings("is_floating_point is_complex _nested_tensor_from_mask_left_aligned")
    + spellings("empty_like zeros_like ones_like full_like new_empty new_zeros new_ones new_full")
    + spellings("new new_tensor")
)

# Methods that read only the shape, dtype or device of their other tensors.
LIKE_ANOTHER = frozenset(spellings("to type_as view_as reshape_as expand_as"))

CASTS = frozenset(spellings("to type_as float double half bfloat16 cpu cuda"))

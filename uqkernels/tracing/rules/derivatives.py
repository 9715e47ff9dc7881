"""A forward pass that takes a derivative of its own, as a model of forces does."""

import sys
import traceback
from collections.abc import Callable

import torch
from torch import Tensor

from uqkernels._core import torch_internals
from uqkernels._core.trees import find
from uqkernels.tracing.rules.tables import getters

OWN_DERIVATIVE = (
    "the model takes a derivative of an uncertain value in its forward pass, by torch.autograd or inside a "
    'torch.func transform, which this method cannot follow. Use method="mc".'
)
NO_GRAPH = (
    "the model takes a derivative in its forward pass, which runs without gradients here. "
    'Take it under torch.enable_grad(), of an input that the model marks itself, or use method="mc".'
)

BACKWARD = frozenset({torch.autograd.grad, torch.autograd.backward, Tensor.backward})
_REQUIRES_GRAD = getters("requires_grad")[0]
DERIVATIVES = BACKWARD | torch_internals.DUALS | {_REQUIRES_GRAD}

# These only prepare for a derivative, so an uncertain value ignores them.
MARKS = frozenset({Tensor.requires_grad_, Tensor.requires_grad.__set__, Tensor.retain_grad})  # type: ignore[attr-defined]


def takes_derivative(func: Callable) -> bool:
    """Whether this call of one of the `DERIVATIVES` is part of taking a derivative.

    Reading `requires_grad` usually is not. But `torch.autograd.functional` reads it first, and if it is False
    returns zeros without any other call.
    """
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    homes = (frame.f_globals.get("__name__", "") for frame in frames)
    caller = next((x for x in homes if not x.startswith(("uqkernels.", "torch.overrides"))), None)
    return func != _REQUIRES_GRAD or caller == torch.autograd.functional.__name__


def lacks_graph(func: Callable, args: tuple) -> bool:
    """Whether one of the `BACKWARD` functions would fail, as its forward pass recorded nothing."""
    tensors = find(Tensor, args[: 2 if func is torch.autograd.grad else 1])
    return not all(x.requires_grad for x in tensors)

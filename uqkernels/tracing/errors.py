"""How an engine says that it cannot follow a model."""

import sys
import traceback
from collections.abc import Callable, Sequence

import torch
from torch import nn

from uqkernels.tracing.names import canonical_modules


class UnsupportedOpError(NotImplementedError):
    """The model does something that the engine cannot carry uncertainty through."""


class Refusal(Exception):
    """Raised by a rule with its reason. The trace adds the function and the module's path."""


def unsupported(func: Callable, reason: str, models: Sequence[nn.Module]) -> UnsupportedOpError:
    name = torch.overrides.resolve_name(func) or getattr(func, "__name__", repr(func))
    return UnsupportedOpError(f"{name.removesuffix('.__get__')}, reached {_whereabouts(models)}: {reason}")


def describe(path: str, module: nn.Module) -> str:
    return f"{path or 'the top module'} ({type(module).__name__})"


def paths_in(*models: nn.Module) -> dict[int, str]:
    """The path of each module but the wrappers, by its id."""
    return {id(module): path for model in models for path, module in canonical_modules(model)}


def _whereabouts(models: Sequence[nn.Module]) -> str:
    # Reading the stack when something fails needs no hooks on the model, and costs other calls nothing.
    paths = paths_in(*models)
    for frame, _ in traceback.walk_stack(sys._getframe()):
        owner = frame.f_locals.get("self")
        if isinstance(owner, nn.Module) and id(owner) in paths:
            return f"in {describe(paths[id(owner)], owner)}"
    return "outside the model's modules"

"""How an engine says that it cannot follow a model."""

import sys
import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence

import torch
from torch import nn

from uqkernels.tracing.names import canonical_modules


class UnsupportedOpError(NotImplementedError):
    """The model does something that the engine cannot carry uncertainty through."""


class Refusal(Exception):
    """Raised by a rule with its reason. The trace adds the function and the module's path."""


def unsupported(
    func: Callable, reason: str, models: Sequence[nn.Module], inside: Iterable[nn.Module] | None = None
) -> UnsupportedOpError:
    """`inside` are the modules that called `func`, innermost first. The default is those that are running."""
    name = torch.overrides.resolve_name(func) or getattr(func, "__name__", repr(func))
    paths = paths_in(*models)
    module = next((x for x in (running_modules() if inside is None else inside) if id(x) in paths), None)
    place = "outside the model's modules" if module is None else f"in {describe(paths[id(module)], module)}"
    return UnsupportedOpError(f"{name.removesuffix('.__get__')}, reached {place}: {reason}")


def describe(path: str, module: nn.Module) -> str:
    return f"{path or 'the top module'} ({type(module).__name__})"


def paths_in(*models: nn.Module) -> dict[int, str]:
    """The path of each module but the wrappers, by its id."""
    return {id(module): path for model in models for path, module in canonical_modules(model)}


def running_modules() -> Iterator[nn.Module]:
    """The modules on the call stack, innermost first. Unlike hooks, this costs nothing until it is asked."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if frame.f_code.co_varnames[:1] == ("self",) and isinstance(frame.f_locals.get("self"), nn.Module):
            yield frame.f_locals["self"]

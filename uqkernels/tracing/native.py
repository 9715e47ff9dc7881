"""Finds parameters that native code may get behind a pass's back.

A pass replaces the parameters that the model reads from its modules, and sees any other parameter that
reaches a torch function. But a TorchScript function or an extension that gets one from a closure would take
it as certain, without any sign. So the model's own functions are searched for that combination.
"""

import functools
import sys
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from uqkernels._core import torch_internals
from uqkernels.tracing.replica import registries_of
from uqkernels.tracing.state.model import names_in, outer_variables
from uqkernels.tracing.state.purity import is_library

# Their native functions are seen by a pass, or cannot take a parameter.
_HARMLESS = frozenset({"torch", "numpy", *sys.stdlib_module_names})


def exposed_parameters(model: nn.Module) -> dict[int, str]:
    """For each such parameter, by its id: the name of the native function."""
    exposed: dict[int, str] = {}
    for module in torch_internals.modules_of(model):
        for function in _own_functions(module):
            reached = _reached_by(function, module)
            for native in filter(_is_native, reached):
                name = getattr(native, "name", None) or native.__name__
                exposed |= {id(x): name for x in reached if isinstance(x, Tensor)}
    return exposed


def _own_functions(module: nn.Module) -> list[Any]:
    """The module's hooks, the functions among its attributes, and the methods that no library has written."""
    tables = [vars(module), *(x for x in registries_of(module) if x and isinstance(x, dict))]
    cls: type = type(module)
    tables += [dict(vars(base)) for base in _own_classes(cls)]
    kinds = FunctionType, MethodType, functools.partial
    return [x for table in tables for x in table.values() if type(x) in kinds]


@functools.lru_cache(1024)
def _own_classes(cls: type) -> list[type]:
    return [base for base in cls.__mro__ if not is_library(base)]


def _reached_by(function: Any, module: nn.Module) -> list[Any]:
    """All that a function of `module` holds or names, also through the functions that it calls."""
    names: set[str] = set()
    reached: dict[int, Any] = {}
    waiting = [function]
    # A replica shares the attributes of `module`, but has its own parameters and children.
    registries = set(map(id, registries_of(module)))
    attributes = {name: x for name, x in vars(module).items() if id(x) not in registries}
    namespaces = [attributes]
    while waiting:
        x = waiting.pop()
        if id(x) not in reached:
            reached[id(x)] = x
            if isinstance(x, FunctionType) and not is_library(x):
                names |= names_in(x.__code__)
                waiting += [read() for read in outer_variables(x)]
                waiting += x.__defaults__ or ()
            elif isinstance(x, MethodType):  # The replica binds a module's own methods to itself.
                waiting += [x.__func__] if x.__self__ is module else [x.__func__, x.__self__]
            elif isinstance(x, functools.partial):
                waiting += [x.func, *x.args, *x.keywords.values()]
            elif isinstance(x, (tuple, list, dict)):
                waiting += x.values() if isinstance(x, dict) else x
            elif isinstance(x, nn.Module):
                namespaces += [vars(x), torch_internals.own_parameters(x), torch_internals.own_children(x)]
                if isinstance(x, (nn.Sequential, nn.ModuleList, nn.ModuleDict)):
                    waiting += x.children()
            elif isinstance(x, ModuleType) and x.__name__.partition(".")[0] not in _HARMLESS:
                namespaces.append(vars(x))
        if not waiting:
            named = (space[name] for space in namespaces for name in names & space.keys())
            waiting = [x for x in named if id(x) not in reached]
    return list(reached.values())


def _is_native(x: Any) -> bool:
    if isinstance(x, BuiltinFunctionType):
        return (x.__module__ or "torch").partition(".")[0] not in _HARMLESS
    return isinstance(x, torch.jit.ScriptFunction)

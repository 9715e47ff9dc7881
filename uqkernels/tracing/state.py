"""A record of all the Python state that a model's forward pass may read, to tell later whether it changed.

Tensors count by identity. Their values are read anew by whoever uses them.
"""

import collections
import copy
import functools
import logging
import sys
from collections.abc import Callable, Iterator
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from torch import Tensor, nn

_MUTABLE = (dict, list, set, collections.deque)
_PLAIN = (type(None), bool, int, float, complex, str, bytes)
# Objects are opened to this depth below a module, which is enough for a configuration.
_DEEPEST_OBJECT = 3
# These packages keep no switch of a forward pass in their classes or globals.
_STANDARD = sys.stdlib_module_names - {"__main__"}
_LIBRARIES = _STANDARD | {"torch", "uqkernels", "transformers", "peft"}
_ABSENT = object()


class ModelState:
    """Attributes, hooks and submodules, with what their lists, dicts and configurations hold.

    For the user's own classes and functions, it also has the class attributes, the variables of closures and
    the globals that they name.
    """

    def __init__(self, *roots: Any) -> None:
        self._containers: list[Any] = []
        self._readers: list[Callable[[], Any]] = []
        self._seen: dict[int, Any] = {}
        for root in roots:
            self._visit(root, _DEEPEST_OBJECT)
        self._copies = [copy.copy(x) for x in self._containers]
        self._values = [read() for read in self._readers]

    def is_current(self) -> bool:
        # One comparison of lists runs in C, and takes identical items for equal without asking them.
        try:
            return self._containers == self._copies and [read() for read in self._readers] == self._values
        except (RuntimeError, ValueError):  # A tensor or an array was replaced, and cannot answer `==`.
            return False

    def _visit(self, x: Any, depth: int) -> None:
        if isinstance(x, (*_PLAIN, Tensor, ModuleType, logging.Logger)) or id(x) in self._seen:
            return
        self._seen[id(x)] = x
        if isinstance(x, _MUTABLE):
            self._containers.append(x)
        if isinstance(x, dict):  # `==` would take another tensor of one element for the same one.
            scalars = [key for key, y in x.items() if isinstance(y, Tensor) and y.numel() <= 1]
            self._readers += [functools.partial(lambda key: id(x.get(key)), key) for key in scalars]
        for part, part_depth in self._parts(x, depth):
            self._visit(part, part_depth)

    def _parts(self, x: Any, depth: int) -> Iterator[tuple[Any, int]]:
        if isinstance(x, (*_MUTABLE, tuple)):
            parts = list(x.values() if isinstance(x, dict) else x)
        elif isinstance(x, nn.Module):
            if not is_library(type(x)):
                self._readers.append(functools.partial(type, x))
            parts = [vars(x), type(x)]
            depth = _DEEPEST_OBJECT
        elif isinstance(x, MethodType):
            parts = [x.__func__, x.__self__]
        elif isinstance(x, functools.partial):
            parts = [x.func, x.args, x.keywords]
        elif isinstance(x, (type, FunctionType)):
            readers = [] if is_library(x) else _readers_of(x)
            self._readers += readers
            parts = [*(read() for read in readers), *getattr(x, "__bases__", ())]
        else:
            parts = [vars(x), type(x)] if depth and hasattr(x, "__dict__") else []
            depth -= 1
        return ((part, depth) for part in parts)


def is_library(x: type | FunctionType) -> bool:
    return (x.__module__ or "").partition(".")[0] in _LIBRARIES


def _readers_of(x: type | FunctionType) -> list[Callable[[], Any]]:
    """A function for each attribute of a class, or for each outer variable of a function, that reads it."""
    if isinstance(x, type):
        return [functools.partial(vars(x).get, name) for name in vars(x) if not name.startswith("__")]
    return outer_variables(x)


def outer_variables(func: FunctionType) -> list[Callable[[], Any]]:
    """For each global that `func` names and each variable of its closure, a function that reads it."""
    names = names_in(func.__code__) & func.__globals__.keys()
    of_globals = [functools.partial(func.__globals__.get, name) for name in names]
    return of_globals + [functools.partial(_contents, cell) for cell in func.__closure__ or ()]


def names_in(code: CodeType) -> set[str]:
    """The globals and attributes that the code names."""
    inner = (names_in(x) for x in code.co_consts if isinstance(x, CodeType))
    return set(code.co_names).union(*inner)


def _contents(cell: Any) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # The variable is not assigned.
        return _ABSENT

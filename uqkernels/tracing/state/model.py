"""A record of all the Python state that a model's forward pass may read, to tell later whether it changed.

Tensors count by identity. Their values are read anew by whoever uses them.
"""

import copy
import enum
import functools
import logging
import operator
import weakref
from collections.abc import Callable
from pathlib import PurePath
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from uqkernels.tracing.state.purity import (
    CONTAINERS,
    has_hidden_state,
    impure_names,
    is_library,
    is_library_package,
)
from uqkernels.tracing.state.survey import STANDARD, Survey, package_of

_IMMUTABLE = (
    *(
        type(None),
        type(...),
        bool,
        int,
        float,
        complex,
        str,
        bytes,
        range,
        slice,
        frozenset,
        enum.Enum,
        PurePath,
    ),
    *(torch.dtype, torch.device, torch.layout, torch.memory_format),
)
# Objects are opened to this depth below a module, which is enough for a configuration.
_DEEPEST_OBJECT = 3
_ABSENT = object()


class ModelState:
    """Attributes, hooks and submodules, with what their lists, dicts and configurations hold.

    For the user's own classes and functions, it also has the class attributes, the variables of closures and
    the globals that they name.

    Args:
        survey: the functions that a pass runs. The state then also has the globals that any of those names,
            and leaves out what only other functions name.

    Attributes:
        tensors: all that were found.
        unwatched: given a survey, the names of things that the pass may use, and whose state or effects this
            record cannot see: a file, a random generator, the clock.
    """

    def __init__(self, *roots: Any, survey: Survey | None = None) -> None:
        self.tensors: list[Tensor] = []
        self.unwatched: list[str] = []
        self._containers: list[Any] = []
        self._readers: list[Callable[[], Any]] = []
        self._seen: dict[tuple[int, bool], Any] = {}
        self._ran = None if survey is None else survey.globals
        self._names = {"forward"}.union(*map(_words_in, self._ran or ()))
        self._closed: set[CodeType] = set()  # The functions whose closures are watched.
        for root in roots:
            self._visit(root, _DEEPEST_OBJECT, True)
        self._visit_what_ran()
        self._copies = [copy.copy(x) for x in self._containers]
        self._values = [read() for read in self._readers]
        # Most are tables of hooks, and those are quicker to check in this way.
        self._empty = [x for x in self._containers if not x]
        self._containers, self._copies = (
            list(filter(None, self._containers)),
            list(filter(None, self._copies)),
        )

    def is_current(self) -> bool:
        # One comparison of lists runs in C, and takes identical items for equal without asking them.
        try:
            if any(self._empty) or self._containers != self._copies:
                return False
            return [read() for read in self._readers] == self._values
        except (
            RuntimeError,
            ValueError,
            LookupError,
        ):  # A tensor or an array was replaced, and cannot answer `==`.
            return False

    def _watch(self, read: Callable[[], Any]) -> Any:
        """`==` would take another tensor of one element for the same one, so a tensor is read as its id."""
        value = read()
        self._readers.append((lambda: id(read())) if isinstance(value, Tensor) else read)
        return value

    def _watch_names(self, namespace: Any, names: Any) -> list[Any]:
        return [self._watch(functools.partial(namespace.get, name)) for name in names]

    def _visit(self, x: Any, depth: int, is_used: bool) -> None:
        """`is_used` says whether the pass's code names the way to `x`."""
        if isinstance(x, _IMMUTABLE) or x is _ABSENT or (id(x), is_used) in self._seen:
            return
        is_new = (id(x), not is_used) not in self._seen
        self._seen[id(x), is_used] = x
        if isinstance(x, Tensor):
            self.tensors += [x] * is_new
        elif isinstance(x, (*CONTAINERS, tuple)):
            if is_new and isinstance(x, CONTAINERS):
                self._watch_container(x)
            for part in list(x.values() if isinstance(x, dict) else x):
                self._visit(part, depth, is_used)
        elif (parts := self._parts_of_code(x)) is not None:
            for part in parts:
                self._visit(part, depth, is_used)
        else:
            self._visit_object(x, _DEEPEST_OBJECT if isinstance(x, nn.Module) else depth - 1, is_used)
        if is_used and self._ran is not None and has_hidden_state(x, depth):
            self.unwatched.append(getattr(x, "__name__", f"a {type(x).__name__}"))

    def _watch_container(self, x: Any) -> None:
        self._containers.append(x)
        if isinstance(x, (dict, list)):
            for key, part in x.items() if isinstance(x, dict) else enumerate(x):
                if isinstance(part, Tensor) and part.numel() <= 1:
                    self._watch(functools.partial(operator.getitem, x, key))

    def _visit_object(self, x: Any, depth: int, is_used: bool) -> None:
        # An alias such as `list[int]` gives the read-only attributes of its class, which are no dict.
        if depth < 0 or not isinstance(getattr(x, "__dict__", None), dict) or isinstance(x, logging.Logger):
            return
        if (id(vars(x)), True) not in self._seen:
            self._seen[id(vars(x)), True] = vars(x)
            self._watch_container(vars(x))
            if isinstance(x, nn.Module) and not is_library(type(x)):
                self._watch(functools.partial(type, x))
        self._visit(type(x), depth, is_used)
        for name, part in list(vars(x).items()):
            self._visit(part, depth, is_used and name in self._names)

    def _parts_of_code(self, x: Any) -> list[Any] | None:
        """What a function, a class or a Python module holds. None for anything else."""
        if isinstance(x, MethodType):
            return [x.__func__, x.__self__]
        if isinstance(x, functools.partial):
            return [x.func, x.args, x.keywords]
        if isinstance(x, (staticmethod, classmethod)):
            return [x.__func__]
        if isinstance(x, weakref.ref):
            return [x()]
        if isinstance(x, property):
            return [x.fget]
        if isinstance(x, ModuleType):
            is_opened = self._ran is not None and package_of(vars(x)) not in STANDARD | {"uqkernels"}
            found = self._watch_names(vars(x), self._names & vars(x).keys()) if is_opened else []
            return [part for part in found if not _of_library(vars(x)) or _is_module_of(part, x)]
        if isinstance(x, type):
            return self._parts_of_class(x)
        if not isinstance(x, FunctionType):
            return None
        if self._ran is None:
            return [] if is_library(x) else list(map(self._watch, outer_variables(x)))
        if x.__code__ not in self._ran:
            return []
        self._closed.add(x.__code__)
        cells = [self._watch(functools.partial(_contents, cell)) for cell in x.__closure__ or ()]
        if _of_library(x.__globals__):  # A decorator may hold one of the user's functions.
            return [part for part in cells if isinstance(part, FunctionType)]
        return [*cells, x.__defaults__, x.__kwdefaults__]

    def _parts_of_class(self, cls: type) -> list[Any]:
        if self._ran is None:
            names = [] if is_library(cls) else [name for name in vars(cls) if not name.startswith("__")]
            return [*self._watch_names(vars(cls), names), *cls.__bases__]
        if not is_library(cls):
            names = [
                name for name in self._names & vars(cls).keys() if name not in ("__dict__", "__weakref__")
            ]
            return [*self._watch_names(vars(cls), names), *cls.__bases__]
        if issubclass(cls, nn.Module):
            self._watch_names(vars(cls), self._names & vars(cls).keys() | {"forward"})
        return list(cls.__bases__)

    def _visit_what_ran(self) -> None:
        ran = self._ran or {}
        own = [code for code, namespace in ran.items() if not _of_library(namespace)]
        for code, namespace in ran.items():
            found = self._watch_names(namespace, namespace.keys() & set(code.co_names))
            for part in found:
                if code in own or (isinstance(part, ModuleType) and package_of(vars(part)) == "torch"):
                    self._visit(part, _DEEPEST_OBJECT, True)
        # A function that another has just made holds only the variables of that one.
        made = {inner for code in ran for inner in code.co_consts if isinstance(inner, CodeType)}
        for code in own:
            self.unwatched += impure_names(code, ran[code])
            if set(code.co_freevars) - {"__class__"} and code not in self._closed and code not in made:
                self.unwatched.append(f"the closure of {code.co_name}")


def _of_library(namespace: dict[str, Any]) -> bool:
    return is_library_package(package_of(namespace))


def _is_module_of(x: Any, parent: ModuleType) -> bool:
    return isinstance(x, ModuleType) and x.__name__.startswith(f"{parent.__name__}.")


def _words_in(code: CodeType) -> set[str]:
    """Its own name, the names that it uses, and its strings, which `getattr` may take."""
    return {code.co_name, *code.co_names, *(x for x in code.co_consts if isinstance(x, str))}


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

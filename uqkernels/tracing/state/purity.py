"""Which things have state or effects that no record of attributes can see."""

import collections
import dis
import functools
import sys
import weakref
from collections.abc import Iterator
from types import BuiltinFunctionType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from torch import Tensor, nn

from uqkernels._core.listening_internals import is_op
from uqkernels.tracing.state.survey import STANDARD

CONTAINERS = (dict, list, set, collections.deque)
# These have no state but what they hold.
_WRAPPERS = MethodType, functools.partial, staticmethod, classmethod, property, weakref.ref
_TRANSPARENT = Tensor, *CONTAINERS, tuple, *_WRAPPERS
# These packages keep no switch of a forward pass in their classes or globals.
_LIBRARIES = STANDARD | {"torch", "uqkernels", "transformers", "peft"}
# The functions and classes of these modules keep no state, and have no effect but on their arguments.
_PURE = {"builtins", "math", "operator", "_operator", "itertools", "functools", "collections", "typing"}
_PURE |= {"abc", "copy", "dataclasses", "contextlib", "enum", "types", "argparse", "numbers"}
_IMPURE_BUILTINS = {"print", "open", "input", "id", "eval", "exec", "globals", "breakpoint", "__import__"}


def is_library(x: type | FunctionType) -> bool:
    return is_library_package((x.__module__ or "").partition(".")[0])


def is_library_package(name: str) -> bool:
    # Hugging Face's `kernels` wraps transformers' layers. One of the user's modules may have that name too.
    return name in _LIBRARIES or (
        name == "kernels" and hasattr(sys.modules.get(name), "use_kernel_forward_from_hub")
    )


def has_hidden_state(x: Any, depth: int) -> bool:
    """Whether using it may read or change anything that its attributes do not show."""
    if isinstance(x, _TRANSPARENT):
        return False
    if isinstance(x, ModuleType):
        return _is_impure(x.__name__)
    if isinstance(x, BuiltinFunctionType):
        # A method of a container or of a tensor hides that object. Torch's functions belong to a class.
        is_bound = not isinstance(x.__self__, (ModuleType, type, type(None)))
        package = (x.__module__ or "torch").partition(".")[0]
        return is_bound or x.__name__ in _IMPURE_BUILTINS or package not in _PURE | {"torch"}
    if isinstance(x, type):
        return _is_impure(x.__module__) or (not is_library(x) and not _is_written_in_python(x))
    if isinstance(x, FunctionType):
        return _is_impure(x.__module__ or "")
    if is_op(x) or type(x).__module__ == "typing" or hasattr(x, "cache_info"):
        return False
    is_open = hasattr(x, "__dict__") and not any(vars(base).get("__slots__") for base in type(x).__mro__)
    return not is_open or _is_impure(type(x).__module__) or (depth <= 0 and not isinstance(x, nn.Module))


def _is_impure(module: str) -> bool:
    return module.partition(".")[0] in STANDARD - _PURE


def _is_written_in_python(cls: type) -> bool:
    return "__dict__" in dir(cls) or issubclass(cls, tuple)


def impure_names(code: CodeType, namespace: dict[str, Any]) -> Iterator[str]:
    """The builtins with side effects that the code calls, and the modules that it imports as it runs."""
    for instruction in dis.get_instructions(code):
        name = instruction.argval
        if instruction.opname == "LOAD_GLOBAL" and name in _IMPURE_BUILTINS and name not in namespace:
            yield name
        if instruction.opname == "IMPORT_NAME" and name.partition(".")[0] not in _PURE | {"torch"}:
            yield name

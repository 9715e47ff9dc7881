"""A model's arguments in any form: tensors, containers of them, or objects that hold them."""

import copy
import inspect
from collections.abc import Callable, Iterable, Mapping
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from uqkernels._core.torch_internals import leaves, map_leaves
from uqkernels.moments import Moments

# The search for tensors does not look inside these, and `with_contents` does not copy them.
_WHOLE = (Tensor, Moments, nn.Module, torch.Generator)
_OPAQUE = (str, int, float, type(None), type, ModuleType)


def contents(tree: Any) -> list[Any]:
    """The `leaves` of `tree`, and then the tensors and `Moments` in its objects, such as a graph batch."""
    found = leaves(tree, Moments)
    return found + [x for leaf in found for x in _held_by(leaf)]


def tensors_of(tree: Any) -> list[Tensor]:
    return [x for x in contents(tree) if isinstance(x, Tensor)]


def with_contents(tree: Any, substitutes: Mapping[int, Any]) -> Any:
    """`tree` in new containers and objects, with `substitutes` for its `contents`, by their ids."""
    copies = dict(substitutes)

    def substitute(leaf: Any) -> Any:
        if id(leaf) not in copies and (held := _held_by(leaf)):
            for x in held:
                copies.setdefault(id(x), x)
            return copy.deepcopy(leaf, copies)
        return copies.get(id(leaf), leaf)

    return map_leaves(substitute, tree, Moments)


def map_tensors(func: Callable[[Tensor], Any], tree: Any) -> Any:
    """`tree` with `func` applied once to each of its `tensors_of`."""
    distinct = {id(x): x for x in tensors_of(tree)}
    return with_contents(tree, {key: func(x) for key, x in distinct.items()})


def takes_whole(model: nn.Module, args: Iterable[Any], kwargs: Mapping[str, Any]) -> bool:
    """Whether `forward` cannot take these as separate arguments, but can take one that holds them."""
    signature = _signature(model)
    if signature is None or _binds(signature, *args, **kwargs) or not _binds(signature, None):
        return False
    return next(iter(signature.parameters.values())).annotation is not Tensor


def _held_by(leaf: Any) -> list[Any]:
    """The tensors, modules and generators inside an object. It is empty if there is no tensor."""
    if isinstance(leaf, (*_WHOLE, *_OPAQUE)):
        return []
    seen: dict[int, Any] = {}
    waiting = [leaf]
    while waiting:
        x = waiting.pop()
        if id(x) not in seen and not isinstance(x, _OPAQUE):
            seen[id(x)] = x
            if not isinstance(x, _WHOLE):
                waiting += _parts(x)
    held = [x for x in seen.values() if isinstance(x, _WHOLE)]
    return held if any(isinstance(x, (Tensor, Moments)) for x in held) else []


def _parts(x: Any) -> list[Any]:
    if isinstance(x, (tuple, list)):
        return list(x)
    slots = [getattr(x, name, None) for cls in type(x).__mro__ for name in vars(cls).get("__slots__", ())]
    items = x.values() if isinstance(x, dict) else ()
    return [*items, *getattr(x, "__dict__", {}).values(), *slots]


def _signature(model: nn.Module) -> inspect.Signature | None:
    """That of `forward`, or of the model inside a wrapper that passes on whatever it gets."""
    try:
        signature = inspect.signature(model.forward)
    except (TypeError, ValueError):
        return None
    children = list(model.children())
    kinds = [x.kind for x in signature.parameters.values()]
    takes_anything = kinds == [inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD]
    passes_on = takes_anything and len(children) == 1
    is_ensemble = isinstance(model, nn.ModuleList) and type(model).forward is nn.Module.forward and children
    return _signature(children[0]) if passes_on or is_ensemble else signature


def _binds(signature: inspect.Signature, /, *args: Any, **kwargs: Any) -> bool:
    try:
        signature.bind(*args, **kwargs)
    except TypeError:
        return False
    return True

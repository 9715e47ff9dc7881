"""Searching the arguments of a torch call.

This runs on every call that a model makes, where torch's pytree functions cost more than many of the calls.
"""

from collections.abc import Callable
from typing import Any

import torch

_CONTAINERS = (tuple, list, dict)
# Most arguments that are not tensors. Looking a type up is faster than `isinstance` finding no match.
_PLAIN = frozenset({int, float, bool, str, slice, type(None), torch.Size})


def find(kind: type, tree: Any) -> list[Any]:
    """Each instance of `kind` in nested tuples, lists and dicts."""
    found = []
    for x in tree.values() if isinstance(tree, dict) else tree:
        if type(x) in _PLAIN:
            continue
        if isinstance(x, kind):
            found.append(x)
        elif isinstance(x, _CONTAINERS) and x:
            found += find(kind, x)
    return found


def replace(kind: type, func: Callable, tree: Any) -> Any:
    """A copy of nested tuples, lists and dicts, with `func` applied to each instance of `kind`."""
    cls = type(tree)
    if cls is not tuple and cls is not list:
        if isinstance(tree, kind):
            return func(tree)
        if isinstance(tree, dict):
            return {name: x if type(x) in _PLAIN else replace(kind, func, x) for name, x in tree.items()}
        if not isinstance(tree, _CONTAINERS) or cls in _PLAIN:
            return tree
    items = []
    for x in tree:
        if type(x) not in _PLAIN:
            if isinstance(x, kind):
                x = func(x)
            elif isinstance(x, _CONTAINERS):
                x = replace(kind, func, x)
        items.append(x)
    if cls is tuple:
        return tuple(items)
    if isinstance(tree, list):
        return items
    # Results such as that of `max(dim)` have named fields.
    return cls(items) if hasattr(tree, "n_fields") else tuple(items)

"""Finds an object by its id. The compiler can hand a number to Python code, but not an object."""

import weakref
from typing import Any

_OBJECTS: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


def register(x: Any) -> None:
    """Makes `x` known for as long as it lives."""
    _OBJECTS[id(x)] = x


def registered(key: int) -> Any:
    """The living object with this id, or None."""
    return _OBJECTS.get(key)

"""Splits arguments and results into their tensors and a hashable layout, and joins the two again.

Torch's own pytrees take longer than a small model does, and open no dataclass that was not registered.
"""

import dataclasses
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from uqkernels._core.graphs import NotReplayable
from uqkernels.tracing.tree import ModelTree

# A tuple that starts with the type of what it describes.
Layout = tuple[Any, ...]

# These are constants of a layout.
_PLAIN = frozenset({type(None), bool, int, float, str, torch.Size, torch.dtype, torch.device, ModelTree})


def split(tree: Any) -> tuple[list[Tensor], Layout]:
    """Each distinct tensor in nested tuples, lists, dicts and dataclasses, and all the rest."""
    tensors: list[Tensor] = []
    return tensors, _layout(tree, tensors, {})


def _layout(x: Any, tensors: list[Tensor], places: dict[int, int | None]) -> Layout:
    kind = type(x)
    if kind is Tensor or kind is torch.nn.Parameter:
        if id(x) not in places:
            places[id(x)] = len(tensors)
            tensors.append(x)
        return Tensor, places[id(x)]
    if kind in _PLAIN:
        return kind, x
    if kind is tuple:
        return kind, None, *[_layout(part, tensors, places) for part in x]
    # One `Moments` that is passed twice is one random variable, which two copies of it would not be.
    if id(x) in places:
        raise NotReplayable(f"one {kind.__name__} is held twice")
    places[id(x)] = None
    if kind is list or (isinstance(x, tuple) and hasattr(x, "_make")):
        return kind, None, *[_layout(part, tensors, places) for part in x]
    if kind is dict or _is_plain_dataclass(kind):
        fields = x if kind is dict else vars(x)
        return kind, tuple(fields), *[_layout(part, tensors, places) for part in fields.values()]
    raise NotReplayable(f"a {kind.__name__} cannot be made again from its tensors")


def _is_plain_dataclass(kind: type) -> bool:
    """Whether its instances keep all their state in `vars`. The slots of an abstract class are empty."""
    if not dataclasses.is_dataclass(kind) or not kind.__dictoffset__:
        return False
    return not any(vars(base).get("__slots__") for base in kind.__mro__)


def joiner(layout: Layout) -> Callable[[Sequence[Tensor]], Any]:
    """The inverse of `split`, as a function of the tensors."""
    kind, detail, *layouts = layout
    if kind is Tensor:
        return operator.itemgetter(detail)
    if kind in _PLAIN:
        return lambda _: detail
    parts = [joiner(part) for part in layouts]

    def sequence(tensors: Sequence[Tensor]) -> Any:
        items = [part(tensors) for part in parts]
        return items if kind is list else tuple.__new__(kind, items)

    def mapping(tensors: Sequence[Tensor]) -> dict:
        return dict(zip(detail, [part(tensors) for part in parts], strict=True))

    def instance(tensors: Sequence[Tensor]) -> Any:
        made = object.__new__(kind)
        vars(made).update(mapping(tensors))
        return made

    if detail is None:
        return sequence
    return mapping if kind is dict else instance

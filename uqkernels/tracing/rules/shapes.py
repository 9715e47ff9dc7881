"""The shape rules: functions that move or copy elements without changing them."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from uqkernels._core.trees import find
from uqkernels.tracing.errors import Refusal
from uqkernels.tracing.rules.tables import getters, spellings
from uqkernels.tracing.traced import Traced

# The result of these may share memory with their first argument.
VIEWS = frozenset(
    getters("T mT data")
    + spellings("view view_as reshape reshape_as flatten unflatten squeeze unsqueeze contiguous detach")
    + spellings("t transpose swapaxes swapdims permute movedim moveaxis expand expand_as broadcast_to")
    + spellings("__getitem__ select narrow split chunk unbind tensor_split")
)
# These copy or not depending on strides, and an engine's values may have other strides than the model's.
MAY_COPY = frozenset(spellings("reshape reshape_as flatten contiguous"))
COPIES = frozenset(
    spellings("clone flip roll repeat tile repeat_interleave index_select gather")
    + spellings("pixel_shuffle pixel_unshuffle")
)
TRANSPOSES = frozenset(getters("T mT") + spellings("t"))
JOINS = frozenset(spellings("cat concat concatenate stack"))
_WHERE = frozenset(spellings("where"))
MOVES = VIEWS | COPIES | JOINS | _WHERE

# A mean and its tangent or variance may have different strides, so `view` might fail on one of them.
_ANY_STRIDES: dict[Callable, Callable] = {Tensor.view: Tensor.reshape, Tensor.view_as: Tensor.reshape_as}

_DATA = getters("data")[0]

_REFUSED_SETTINGS: Any = (Traced, torch.dtype)
_UNCERTAIN_SETTING = "an index, a size or a condition cannot be uncertain."
_OTHER_DTYPE = "the bits of an uncertain value cannot be read as another dtype."


@dataclass(eq=False, slots=True)
class Move:
    """A call of `func`, as a function of the moved tensors alone. `settings` are its other arguments."""

    func: Callable
    apply: Callable
    settings: tuple[list[Any], dict[str, Any]]

    def __call__(self, *tensors: Tensor) -> Any:
        return self.apply(*tensors)


def bind_move(func: Callable, args: tuple, kwargs: dict[str, Any]) -> tuple[Move, list[Any]]:
    """Split a call into a move and the tensors that it moves."""
    if func in _WHERE:
        return _bind_where(func, args, kwargs)
    kwargs = dict(kwargs)
    first, *rest = args or [kwargs.pop("tensors" if func in JOINS else "input")]
    for setting in find(_REFUSED_SETTINGS, [*rest, *kwargs.values()]):
        raise Refusal(_UNCERTAIN_SETTING if isinstance(setting, Traced) else _OTHER_DTYPE)
    if func in JOINS:
        return Move(func, lambda *tensors: func(tensors, *rest, **kwargs), (rest, kwargs)), list(first)
    if func in _ANY_STRIDES:
        func = _ANY_STRIDES[func]
        rest, kwargs = [*rest, *kwargs.values()], {}
    elif func == _DATA:
        func = Tensor.detach
    return Move(func, lambda tensor: func(tensor, *rest, **kwargs), (rest, kwargs)), [first]


def _bind_where(func: Callable, args: tuple, kwargs: dict[str, Any]) -> tuple[Move, list[Any]]:
    names = ("condition", "input", "other") if func is torch.where else ("input", "condition", "other")
    given = dict(zip(names, args, strict=False)) | kwargs
    tensors = [x for name in ("input", "other") if isinstance(x := given.get(name), Tensor)]
    if not tensors or isinstance(given["condition"], Traced):
        raise Refusal(_UNCERTAIN_SETTING)
    condition, branches = given["condition"], (given["input"], given["other"])
    operands = [x if isinstance(x, Tensor) else tensors[0].new_full((), x) for x in branches]
    return Move(func, lambda a, b: torch.where(condition, a, b), ([condition], {})), operands

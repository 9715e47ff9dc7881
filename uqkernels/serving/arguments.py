"""A call's arguments, split into the tensors that a graph takes and the signature that it is traced for."""

from collections.abc import Hashable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx.immutable_collections import immutable_dict, immutable_list

from uqkernels._core import torch_internals
from uqkernels.moments import Moments
from uqkernels.tracing.errors import UnsupportedOpError

_PLAIN = (type(None), bool, int, float, str, torch.dtype, torch.device)
# Marks a `Moments` that is the same object as an earlier one, and so the same random variable.
_REPEATED = "repeated"


class CallSignature(NamedTuple):
    """All of the arguments that a graph depends on, but for the sizes of their tensors.

    Attributes:
        layout: of the containers.
        kinds: a tuple for each leaf, which starts with its type.
    """

    layout: Hashable
    kinds: tuple[Any, ...]

    def arguments(self, tensors: Iterable[Tensor]) -> tuple[tuple, dict[str, Any]]:
        """The inverse of `split`."""
        remaining = iter(tensors)
        leaves: list[Any] = []

        def leaf(kind: Any) -> Any:
            if kind[0] is Moments:
                return Moments(*map(leaf, kind[1:]))
            if kind[0] is _REPEATED:
                return leaves[kind[1]]
            return next(remaining) if kind[0] is Tensor else kind[1]

        for kind in self.kinds:
            leaves.append(leaf(kind))
        return torch_internals.unflatten(leaves, self.layout)


def split(args: tuple, kwargs: dict[str, Any]) -> tuple[list[Tensor], CallSignature]:
    """The tensors are contiguous, as a graph's views hold only for the strides that it was traced with."""
    leaves, layout = torch_internals.flatten((args, kwargs), Moments)
    tensors: list[Tensor] = []

    def kind_of(x: Any) -> tuple:
        if isinstance(x, Tensor) and x.layout is torch.strided:
            tensors.append(x.contiguous())
            return Tensor, x.dtype, x.device, x.dim()
        if isinstance(x, (torch.SymInt, torch.SymFloat)):
            x = int(x) if isinstance(x, torch.SymInt) else float(x)
        if not isinstance(x, _PLAIN):
            raise UnsupportedOpError(
                "a graph takes dense tensors, numbers and strings, in tuples, lists and dicts, not a "
                f"{type(x).__name__}. Call the Predictor itself."
            )
        return type(x), x

    kinds: list[Hashable] = []
    for place, x in enumerate(leaves):
        if not isinstance(x, Moments):
            kinds.append(kind_of(x))
        elif _first_place(x, leaves) < place:
            kinds.append((_REPEATED, _first_place(x, leaves)))
        else:
            kinds.append((Moments, *map(kind_of, x)))
    return tensors, CallSignature(layout, tuple(kinds))


def first_places(args: tuple, kwargs: dict[str, Any]) -> list[int]:
    """For each `Moments` among the arguments, the place of the first that is the same random variable.

    The compiler copies each on its way into an opaque call.
    """
    found = [x for x in torch_internals.leaves((args, kwargs), Moments) if isinstance(x, Moments)]
    return [_first_place(x, found) for x in found]


def as_given(args: tuple, kwargs: dict[str, Any], places: list[int]) -> tuple[tuple, dict[str, Any]]:
    """The arguments of an opaque call as the caller gave them, with the `places` of `first_places`."""
    found = [Moments(*x) for x in torch_internals.leaves((args, kwargs), Moments) if isinstance(x, Moments)]
    shared = (found[place] for place in places)
    return torch_internals.map_leaves(
        lambda x: next(shared) if isinstance(x, Moments) else x, _mutable((args, kwargs)), Moments
    )


def _mutable(x: Any) -> Any:
    """The compiler replaces lists and dicts with immutable types of its own."""
    if isinstance(x, immutable_dict):
        return {name: _mutable(value) for name, value in x.items()}
    if isinstance(x, immutable_list):
        return [_mutable(value) for value in x]
    return tuple(map(_mutable, x)) if type(x) is tuple else x


def _first_place(x: Any, among: list[Any]) -> int:
    return [y is x for y in among].index(True)

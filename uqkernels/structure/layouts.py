"""Where the last layer's features lie in the output, after all that was done to them."""

import itertools
import math

from uqkernels.structure.paths import numbers_along
from uqkernels.structure.products import CONVOLUTIONS, PRODUCTS, channel_dim
from uqkernels.structure.steps import Step, overwritten
from uqkernels.tracing.rules.tables import CASTS


def feature_dims(last: Step) -> tuple[int, ...]:
    """The dimensions, counted from the end, that they may lie in. There are none if no layer says."""
    path = [last]
    while path[0].parents and path[0].func not in PRODUCTS:
        path.insert(0, main_parent(path[0]))
    dims = _of_layer(path[0])
    for before, step in itertools.pairwise(path):
        dims = _followed(dims, before, step) if dims else ()
    return tuple(dim for dim in dims if -dim < len(last.shape))


def squeezes_channels(last: Step) -> bool:
    """Whether a tensor whose features are not last is squeezed on its way to `last`, as [N, C, H, W] is."""
    while last.parents and last.name != "squeeze":
        last = last.parents[0]
    return bool(last.parents) and feature_dims(last.parents[0]) not in ((), (-1,))


def main_parent(step: Step) -> Step:
    """Where branches join, the largest gives the layout, and an input says nothing."""
    if step.func is overwritten:
        return step.parents[0]
    return max(step.parents, key=lambda x: (bool(x.func), math.prod(x.shape), x.order))


def _of_layer(step: Step) -> tuple[int, ...]:
    if step.func is None:
        return ()
    if step.func in CONVOLUTIONS:
        return (channel_dim(step.func),)
    is_recorded = [isinstance(x, Step) for x in step.arguments[0][:2]]
    if step.name == "einsum":
        return _of_einsum(step)
    is_weight_first = step.name in ("matmul", "__matmul__", "mm", "bmm") and is_recorded == [False, True]
    return (-2,) if is_weight_first else (-1,)


def _of_einsum(step: Step) -> tuple[int, ...]:
    """The indices of the result that only a weight has."""
    equation, *operands = step.arguments[0]
    if not isinstance(equation, str) or "->" not in equation:
        return _every(step)
    terms, result = equation.replace(" ", "").split("->")
    operands = list(operands[0]) if isinstance(operands[0], (tuple, list)) else operands
    taken = "".join(term for term, x in zip(terms.split(","), operands, strict=True) if isinstance(x, Step))
    result = result.replace("...", "." * (len(step.shape) - len(result.replace("...", ""))))
    return tuple(i - len(result) for i, x in enumerate(result) if x != "." and x not in taken) or _every(step)


def _followed(dims: tuple[int, ...], before: Step, step: Step) -> tuple[int, ...]:
    """Where `step` takes the dimensions `dims` of its parent `before`."""
    args, kwargs = step.arguments
    rank = len(before.shape)
    dims = tuple(dim for dim in dims if -dim <= rank)
    # A pixel shuffle spreads the channels over the pixels, but the classes stay where the channels were.
    if step.is_move and step.func not in CASTS and "pixel" not in step.name:
        return tuple(sorted({moved for dim in dims for moved in _moved(dim, before, step)}))
    if step.name != "stack" and len(step.shape) >= rank:
        return dims
    # What remains is a stack or a reduction, along the dimensions that its arguments name.
    named = kwargs.get("dim", kwargs.get("axis", args[1] if len(args) > 1 else 0))
    named = list(named) if isinstance(named, (tuple, list)) else [named]
    if not all(isinstance(x, int) for x in named) or len(named) != abs(len(step.shape) - rank):
        return _every(step)
    if step.name == "stack":
        return tuple(dim - (named[0] % (rank + 1) > dim + rank) for dim in dims)
    gone = [x % rank - rank for x in named]
    return tuple(dim + sum(x > dim for x in gone) for dim in dims if dim not in gone)


def _moved(dim: int, before: Step, step: Step) -> list[int]:
    """Moves each element's index along `dim`, and sees in which dimensions that varies."""
    size = before.shape[dim]
    everywhere = range(-len(step.shape), 0)
    if size == 1:  # Nothing varies, so it is taken to be a dimension of size 1, unless one was dropped.
        if len(step.shape) < len(before.shape):
            return []
        singles = [x for x in everywhere[1:] if step.shape[x] == 1]
        return [dim] if dim in singles else singles[-1:]
    if not math.prod(step.shape):
        return [x for x in everywhere if step.shape[x] == size]
    places = step.on_probes({before: numbers_along(before.shape, dim, "cpu")})
    return [x for x in everywhere if (places != places.narrow(x, 0, 1)).any()]


def _every(step: Step) -> tuple[int, ...]:
    return tuple(range(1 - len(step.shape), 0))

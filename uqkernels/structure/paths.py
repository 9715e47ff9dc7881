"""Follows an output back through moves and elementwise steps, and finds where a product's rows went.

The results follow from what the model did, and not from the values that it gave. The steps are those of a
`Recorder`, or the nodes of the adjoint engine, which keeps a record of the call anyway.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from uqkernels._core.sizes import numel, same_shape, surely
from uqkernels._core.torch_internals import is_fake, require_later
from uqkernels.tracing.rules.shapes import JOINS, Move
from uqkernels.tracing.rules.tables import CASTS, spellings

_SUMS = frozenset(spellings("add sub subtract"))
# These work element by element, though torch does not tag an op of their name as pointwise.
_UNTAGGED = frozenset(
    spellings("where subtract multiply divide true_divide __rsub__ __rdiv__ __pow__ __rpow__ arctan arcsinh")
    + spellings("gelu softsign tanhshrink logsigmoid hardswish")
)
# An ending is a few steps. Without a limit, the search would follow a recurrence to its start.
_MOST_STEPS = 32

# It has a `shape`, `parents`, and the `operation` that made it: a `Move`, a torch function or a `Product`.
RecordedStep = Any
# For an elementwise step: its slopes in the parent with this number, times that parent's slopes if it has
# any. None if they cannot be had.
ChainRule = Callable[[RecordedStep, int, Tensor | None], Tensor | None]


class Path(NamedTuple):
    """To first order, a tensor is `moves` of the tensor of `source`, times `slopes` in its own shape."""

    source: RecordedStep
    moves: tuple[Callable, ...] = ()
    slopes: Tensor | None = None


class Places(NamedTuple):
    """Where the rows of a moved tensor come from.

    Attributes:
        rows: for each row, the number of the product's row that it was taken from.
        classes: the numbers of the classes that each row holds. None if it is known to hold all, in order.
    """

    rows: Tensor
    classes: Tensor | None


class LastProduct(NamedTuple):
    """The product that gives each example's C logits.

    Attributes:
        weight: [C, D], the rows of its weight that those logits use.
        classes: [C], the numbers of those rows, or None if they are all rows in order.
        features: for its weight and its bias by name, where they are uncertain, what each multiplies in each
            example: [B, D] and [B, 1].
    """

    weight: Tensor
    classes: Tensor | None
    features: dict[str, Tensor]


class LastSteps(NamedTuple):
    """To first order, the output is `slopes` times some earlier logits, which may come from a `product`.

    Attributes:
        slopes: [B, C], or None if they are all 1.
    """

    slopes: Tensor | None = None
    product: LastProduct | None = None


def follow(last: RecordedStep, chain_rule: ChainRule | None = None) -> Path:
    """The longest path to `last` of moves and casts, and with a `chain_rule` also of elementwise steps."""
    return _path_to(last, chain_rule, _MOST_STEPS, {})


def places(moves: Sequence[Callable], shape: Sequence[int], class_dim: int, device: Any) -> Places | None:
    """Moves the numbers of the rows and the classes of a result of this `shape`, and reads them off.

    None unless each row along the last dimension comes from one row, and all hold the same classes.
    """
    sizes = list(shape)
    sizes[class_dim] = 1
    rows = torch.arange(numel(sizes), dtype=torch.int32, device=device).view(sizes).expand(*shape)
    columns = numbers_along(shape, class_dim, device)
    for move in moves:
        rows, columns = move(rows), move(columns)
    if surely(numel(columns.shape[:-1]) == 0):
        return Places(rows[..., 0], None) if columns.shape[-1] == shape[class_dim] else None
    classes = columns[(0,) * (columns.dim() - 1)]

    if _repeats(rows, -1) and all(_repeats(columns, dim) for dim in range(columns.dim() - 1)):
        # Views keep the strides with which the numbers were laid out, so no value need be read.
        is_in_order = surely(classes.stride(0) == 1) or surely(classes.shape[0] == 1)
    else:
        regular = ((rows == rows[..., :1]) & (columns == classes)).all()
        if is_fake(regular):
            require_later(regular, "a graph cannot follow logits that each example selects in another way")
            return Places(rows[..., 0], classes)
        in_order = (classes == torch.arange(classes.shape[0], device=device)).all()
        is_regular, is_in_order = torch.stack([regular, in_order]).tolist()  # One wait for the device.
        if not is_regular:
            return None
    has_all = is_in_order and surely(classes.shape[0] == shape[class_dim])
    return Places(rows[..., 0], None if has_all else classes)


def numbers_along(shape: Sequence[int], dim: int, device: Any) -> Tensor:
    """A view of this shape that holds each element's index along `dim`, which is counted from the end."""
    numbers = torch.arange(shape[dim], dtype=torch.int32, device=device)
    return numbers.view(shape[dim], *[1] * (-1 - dim)).expand(*shape)


def _repeats(x: Tensor, dim: int) -> bool:
    return surely(x.stride(dim) == 0) or surely(x.shape[dim] == 1)


def _path_to(step: RecordedStep, chain_rule: ChainRule | None, steps: int, known: dict[Any, Path]) -> Path:
    """At most so many `steps` long. Branches that join again meet in `known`."""
    if step not in known:
        path = _through(step, chain_rule, steps - 1, known) if steps and step.parents else None
        known[step] = path or Path(step)
    return known[step]


def _through(
    step: RecordedStep, chain_rule: ChainRule | None, steps: int, known: dict[Any, Path]
) -> Path | None:
    """The path that ends with this step, or None if no path passes through it."""
    operation = step.operation
    if isinstance(operation, Move):
        if operation.func in JOINS:
            return None
        source, moves, slopes = _path_to(step.parents[0], chain_rule, steps, known)
        return Path(source, (*moves, operation), None if slopes is None else operation(slopes))
    if not callable(operation):
        return None
    if operation in CASTS:
        return _path_to(step.parents[0], chain_rule, steps, known)
    if chain_rule is None or not _is_elementwise(operation):
        return None

    # An uncertain bias adds little. The other operands must all be functions of one tensor.
    operands = {i: x for i, x in enumerate(step.parents) if not (operation in _SUMS and _is_bias(x))}
    if not all(same_shape(x.shape, step.shape) for x in operands.values()):
        return None
    paths = {i: _path_to(x, chain_rule, steps, known) for i, x in operands.items()}
    if len({(x.source, x.moves) for x in paths.values()}) != 1:
        return None
    terms: list[Any] = [chain_rule(step, i, path.slopes) for i, path in paths.items()]
    if any(x is None for x in terms):
        return None
    return next(iter(paths.values()))._replace(slopes=sum(terms[1:], terms[0]))


def _is_bias(step: RecordedStep) -> bool:
    return not step.parents and len(step.shape) <= 1


@functools.cache
def _is_elementwise(func: Callable) -> bool:
    """`max` and `min` also name reductions, whose results the caller tells by their shape."""
    op = getattr(torch.ops.aten, getattr(func, "__name__", "").strip("_"), None)
    overloads = [getattr(op, name) for name in op.overloads()] if callable(op) else []
    return func in _UNTAGGED or any(torch.Tag.pointwise in x.tags for x in overloads)

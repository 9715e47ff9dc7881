"""The values of the tensors that no layer has made: weights, inputs, and what is made of them.

In a trace all tensors are fake. Weights and inputs stand for real ones, and the others are computed again.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from uqkernels._core.torch_internals import concrete, is_fake, map_leaves, real_values, unobserved, writes_to
from uqkernels._core.trees import find
from uqkernels.tracing.traced import Traced


class _Recipe(NamedTuple):
    """The call that made a fake tensor, and the `versions` that its operands and that tensor had then."""

    func: Callable
    arguments: tuple[tuple, dict[str, Any]]
    item: int
    versions: list[int]


def value_of(x: Tensor) -> Tensor:
    """The ordinary tensor that `x` is, or whose uncertainty it carries."""
    return x.value.mean if isinstance(x, Traced) else x


def version_of(x: Tensor) -> int:
    """The number of writes to its memory. Those to an inference tensor are not counted."""
    if isinstance(x, Traced):
        return x.memory.writes
    with unobserved():
        return 0 if x.is_inference() else writes_to(x)


def note_recipes(result: Any, func: Callable, args: tuple, kwargs: dict[str, Any]) -> None:
    """Lets `known_values` compute the fake tensors that this call has made."""
    operands = find(Tensor, (args, kwargs))
    for item, x in enumerate(find(Tensor, [result])):
        if is_fake(value_of(x)) and id(x) not in map(id, operands):
            vars(x)["uqkernels_recipe"] = _Recipe(
                func, (args, kwargs), item, [*map(version_of, (*operands, x))]
            )


def known_values(x: Tensor) -> Tensor | None:
    """None for a fake tensor that was written to, or made out of the record's sight."""
    values, recipe = real_values(value_of(x)), vars(x).get("uqkernels_recipe")
    if values is not None or recipe is None:
        return values
    operands = find(Tensor, recipe.arguments)
    known = {id(operand): known_values(operand) for operand in operands}
    if [*map(version_of, (*operands, x))] != recipe.versions or any(y is None for y in known.values()):
        return None
    args, kwargs = real_arguments(recipe.arguments, lambda operand: known[id(operand)])
    return find(Tensor, [recipe.func(*args, **kwargs)])[recipe.item]


def stand_in(x: Tensor) -> Tensor:
    """`x` on the CPU, in float32 if it is floating. Unknown values become ones, or zeros as an index."""
    values = known_values(x)
    if values is None:
        like = value_of(x)
        return torch.full(tuple(map(concrete, like.shape)), like.is_floating_point(), dtype=like.dtype)
    return values.detach().to("cpu", torch.float32 if values.is_floating_point() else values.dtype)


def real_arguments(arguments: Any, real: Callable[[Tensor], Any]) -> Any:
    """With `real` of each tensor, and numbers for symbolic sizes, which a real call would pin down."""

    def convert(x: Any) -> Any:
        if isinstance(x, slice):
            return slice(convert(x.start), convert(x.stop), convert(x.step))
        if isinstance(x, torch.Size):
            return tuple(map(concrete, x))
        if isinstance(x, torch.SymInt):
            return concrete(x)
        return real(x) if isinstance(x, Tensor) else x

    return map_leaves(convert, arguments, torch.Size)

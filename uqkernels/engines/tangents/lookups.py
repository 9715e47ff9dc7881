"""Values that repeat the entries of a small table many times, as a bias by relative position does.

Their tangents would be S times as large as they are. So they keep where each element came from instead, and
attention takes the tangents of a few queries at a time.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from uqkernels._core.locks import cached_property
from uqkernels._core.torch_internals import concrete
from uqkernels.engines.tangents import products
from uqkernels.engines.tangents.dual import Dual
from uqkernels.tracing.rules.shapes import Move
from uqkernels.tracing.rules.tables import by_spelling, spellings
from uqkernels.tracing.trace import mean_of

# A lookup's result counts as large at this many times the size of its table.
_LEAST_REPEATS = 8
_LOOKUPS = frozenset(spellings("__getitem__ index_select"))


class Gathered(Dual):
    """Its tangents are `table[:, positions]`. Position 0 holds zeros, for elements that are certain."""

    def __init__(self, mean: Tensor, table: Tensor, positions: Tensor) -> None:
        self.mean = mean
        self.count = len(table)
        self.table = table
        self.positions = positions.expand(mean.shape)

    @classmethod
    def whole(cls, x: Dual) -> "Gathered":
        positions = torch.arange(1, x.mean.numel() + 1, dtype=torch.int32, device=x.mean.device)
        return cls(x.mean, F.pad(x.tangent.reshape(x.count, -1), (1, 0)), positions.view(x.mean.shape))

    @cached_property
    def tangent(self) -> Tensor:
        return self.at(self.positions)

    def parts(self) -> tuple[Tensor, Tensor | None]:
        return self.tangent, None

    def at(self, positions: Tensor) -> Tensor:
        tangent = self.table.index_select(1, positions.flatten()).to(self.mean.dtype)
        return tangent.view(self.count, *positions.shape)


def moved(move: Move, operands: Sequence[Any], mean: Any) -> Gathered | None:
    """The result of a move of a `Gathered`, or of a large lookup in a small table. None for any other."""
    source, *others = (x for x in operands if isinstance(x, Dual))
    if others or not isinstance(mean, Tensor):
        return None
    if isinstance(source, Gathered):
        gathered = source
    elif move.func in _LOOKUPS and _is_large(mean, source):
        gathered = Gathered.whole(source)
    else:
        return None
    zero = gathered.positions.new_zeros(())
    positions = move(*(gathered.positions if x is source else zero.expand(x.shape) for x in operands))
    return Gathered(mean, gathered.table, positions)


def _is_large(mean: Tensor, table: Dual) -> bool:
    return concrete(mean.numel()) >= _LEAST_REPEATS * concrete(table.mean.numel()) > 0


def embedding(input: Any, weight: Dual, **options: Any) -> Dual:
    if options.get("max_norm") is not None or concrete(input.numel()) < _LEAST_REPEATS * len(weight.mean):
        return products.embedding(input, weight, **options)
    whole = Gathered.whole(weight)
    return Gathered(F.embedding(input, weight.mean, **options), whole.table, whole.positions[input])


def add(input: Any, other: Any, *, alpha: float = 1) -> Dual:
    """A `Gathered` plus a certain value, such as a mask, is still a `Gathered`."""
    a, b = (input, other) if isinstance(input, Gathered) else (other, input)
    if not isinstance(a, Gathered) or isinstance(b, Dual) or alpha != 1:
        return products.add(input, other, alpha=alpha)
    return Gathered(torch.add(mean_of(input), mean_of(other)), a.table, a.positions)


RULES: dict[Callable, Callable] = by_spelling({"add": add}) | {F.embedding: embedding}

"""Gradients whose elements each have one owner, but in no regular order.

The tokens that go to one expert are such, and so are sequences that were sorted by length. Each group of
elements passes through the rules as if it were an example. At a weight, the groups of one example are joined.
"""

import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from uqkernels._core.sizes import numel, quotient, same_shape
from uqkernels._core.torch_internals import is_fake, require_later
from uqkernels.engines.adjoint.gradients import (
    Gradient,
    Lookup,
    OnDemand,
    Outer,
    Patches,
    PerExampleGrad,
    Placed,
    Stacked,
    total,
)

# The owner of what has no gradient.
_NOBODY = -1
# The share of the largest gradient that rounding may move, in the check of `assumed`.
_MOST_MIXING = 1e-2


@dataclass(frozen=True)
class Routed:
    """The "examples" of `groups` belong to `owners`, which number the real `examples`."""

    groups: Any
    owners: Tensor
    examples: int

    def dense(self, some: slice) -> Tensor:
        numbers = torch.arange(self.examples, device=self.owners.device)
        return self.groups.masked((self.owners == numbers[some, None]).to(self.groups.grad.device))

    def regrouped(self, gradient: Gradient | None) -> Gradient | None:
        """What a rule has made of `groups`, by real example. None if that cannot be told."""
        if isinstance(gradient, (PerExampleGrad, Placed)):
            return replace(self, groups=gradient)
        if isinstance(gradient, Stacked):
            sums = gradient.grad.new_zeros(len(gradient.grad), self.examples, *gradient.grad.shape[2:])
            return Stacked(sums.index_add_(1, self.owners.clamp_min(0).to(sums.device), gradient.grad))
        if not isinstance(gradient, (Outer, Lookup, Patches)):
            return None
        # For each example, its groups, and then as many blanks as make all the lists equally long.
        is_own = self.owners == torch.arange(self.examples, device=self.owners.device)[:, None]
        most = max(int(is_own.sum(1).max()), 1)
        is_own, table = (x[:, :most] for x in is_own.sort(dim=1, descending=True, stable=True))

        def joined(x: Tensor, dim: int) -> Tensor:
            x = x.index_select(dim, table.flatten().to(x.device))
            is_blank = ~is_own.reshape(-1, *[1] * (x.dim() - dim - 1)).to(x.device)
            return x.masked_fill_(is_blank, 0).unflatten(dim, table.shape).flatten(dim + 1, dim + 2)

        grads = joined(gradient.grads, 1)
        if isinstance(gradient, Outer):
            return replace(gradient, grads=grads, inputs=joined(gradient.inputs, 0), spans=None)
        if isinstance(gradient, Lookup):
            return replace(gradient, grads=grads, ids=joined(gradient.ids, 0))
        return replace(gradient, grads=grads, images=joined(gradient.images, 0))


Owned = PerExampleGrad | Routed


def groups_of(g: Any) -> Any:
    return g.groups if isinstance(g, Routed) else g


def _owners_of(g: Owned) -> Tensor:
    return g.owners if isinstance(g, Routed) else torch.arange(g.examples, device=g.grad.device)


def _scaled(g: PerExampleGrad, weights: Tensor) -> PerExampleGrad:
    """`g`, with each example's gradients times its weight."""
    blocks = g.grad.reshape(g.count, -1, g.examples, g.block) * weights[:, None].to(g.grad)
    return g.with_grad(blocks.reshape(g.grad.shape))


def placed(gradients: list[Gradient]) -> list[Gradient]:
    """The gradients of a tensor, with those of its slices written into as few whole ones as can be."""
    if len(gradients) == 1 and type(gradients[0]) is PerExampleGrad:
        return gradients
    slices: dict[tuple, list[Any]] = {}
    whole = []
    for g in gradients:
        if isinstance(x := groups_of(g), Placed):
            slices.setdefault((str(x.examples), str(x.block), id(getattr(g, "owners", None))), []).append(g)
        else:
            whole.append(g)
    for alike in slices.values():
        split = Placed.together([groups_of(g) for g in alike])
        whole.append(replace(alike[0], groups=split) if isinstance(alike[0], Routed) else split)
    return whole


def owners_of_sum(gradients: Sequence[Owned], examples: int) -> Callable[[Tensor, bool], Owned] | None:
    """What makes the sum of these, and a hint that it is sparse, a gradient. None if their owners clash."""
    splits: list[PerExampleGrad] = [groups_of(g) for g in gradients]
    groups, block = splits[0].examples, splits[0].block
    if all(same_shape((x.examples, x.block), (groups, block)) for x in splits):
        if all(isinstance(g, PerExampleGrad) for g in gradients):
            return lambda grad, is_sparse: PerExampleGrad(grad, groups, block, is_sparse)
        if (owners := _agreed([_owners_of(g) for g in gradients])) is not None:
            return lambda grad, is_sparse: Routed(
                PerExampleGrad(grad, groups, block, is_sparse), owners, examples
            )
    if is_fake(splits[0].grad):
        return None

    def by_element(g: Owned, x: PerExampleGrad) -> Tensor:
        is_reached = x.grad.ne(0).any(0).reshape(-1, x.examples, x.block)
        return torch.where(is_reached, _owners_of(g)[:, None].to(x.grad.device), _NOBODY).view(x.shape)

    each = _agreed(list(map(by_element, gradients, splits)))
    return None if each is None else lambda grad, _: _arranged(grad, each, examples)


def _agreed(claims: list[Tensor]) -> Tensor | None:
    owners = claims[0]
    for other in (x for x in claims if x is not claims[0]):
        both = torch.maximum(owners, other := other.to(owners.device))
        if not (_fits(owners, both) and _fits(other, both)):
            return None
        # `placed` tells owners by their identity.
        owners = owners if torch.equal(owners, both) else both
    return owners


def _fits(claim: Tensor, owners: Tensor) -> bool:
    return bool(((claim == owners) | (claim == _NOBODY)).all())


def _arranged(grad: Tensor, owners: Tensor, examples: int) -> Owned:
    """From the owner of each element: a regular layout if one fits, or else few groups."""
    shape, numbers = owners.shape, torch.arange(examples, device=owners.device)
    trailing = [numel(shape[dim + 1 :]) for dim in range(len(shape))]
    for size, rest in zip(shape, trailing, strict=True):
        for run in {1, size // examples} if size % examples == 0 else ():
            if _fits(owners.reshape(-1, examples, run * rest), numbers[:, None]):
                return PerExampleGrad(grad, examples, run * rest, is_sparse=True)
    rows = [(numel(shape) // rest, rest) for rest in (*trailing, 1)]
    for groups, block in (*zip(shape, trailing, strict=True), *rows):
        grouped = owners.reshape(-1, groups, block)
        if _fits(grouped, own := grouped.amax((0, 2), keepdim=True)):
            break
    return Routed(PerExampleGrad(grad, groups, block, is_sparse=True), own.flatten(), examples)


def probed(
    pull: Callable[[PerExampleGrad], Sequence[Any]], g: Owned, operands: Sequence[int]
) -> dict[int, Gradient]:
    """The gradients of these operands, where no rule tells their owners.

    Any two examples differ in some bit of their number. So pulling back each half of the batch, for each
    bit, shows by its exact zeros whether each element has one owner, and spells out which.
    """
    split, numbers = groups_of(g), _owners_of(g)

    # Unequal weights keep the gradients of different examples from cancelling.
    weights = 1 + torch.rand(split.examples, generator=torch.Generator().manual_seed(0), device="cpu")
    owners: dict[int, Any] = dict.fromkeys(operands, _NOBODY)
    for bit in itertools.takewhile(lambda _: owners, range((g.examples - 1).bit_length())):
        sides = (numbers >> bit) & 1 == torch.arange(2, device=numbers.device)[:, None]
        halves = _scaled(split, weights).masked(sides.to(split.grad.device)).unbind(1)
        clear, set_ = (
            {i: x.ne(0).any(0) for i, x in _pull_whole(pull, half, owners).items()} for half in halves
        )
        for i in clear:
            if (clear[i] & set_[i]).any():
                del owners[i]
            else:
                known = torch.as_tensor(owners[i], device=clear[i].device)
                owners[i] = torch.where(
                    clear[i] | set_[i], known.clamp_min(0) + (set_[i].long() << bit), known
                )

    grads = _pull_whole(pull, split.grad, owners) if owners else {}
    return {
        i: _arranged(grads[i], owners[i], g.examples)
        if i in owners and grads[i].numel()
        else _on_demand(pull, g, i)
        for i in operands
    }


def assumed(
    pull: Callable[[PerExampleGrad], Sequence[Any]],
    g: PerExampleGrad,
    shapes: Mapping[int, torch.Size],
    name: str,
) -> dict[int, Gradient]:
    """`probed` for a graph, which has no values to probe with. `shapes` has those of the operands.

    An operand's examples are taken to lie in its first dimension that is a multiple of their number. The
    graph checks that when it runs: scaling each example's cotangent must scale its own gradients alone.
    """
    blocks = {
        i: block for i, shape in shapes.items() if (block := _first_block(shape, g.examples)) is not None
    }
    found: dict[int, Gradient] = {i: _on_demand(pull, g, i) for i in shapes if i not in blocks}
    if not blocks:
        return found
    # Powers of two scale without rounding. There are 14 of these, with both signs.
    numbers = torch.arange(g.examples, device=g.grad.device)
    weights = 2.0 ** (numbers % 7 - 3) * (1 - 2 * (numbers % 2))
    plain, scaled = (_pull_whole(pull, x.grad, blocks) for x in (g, _scaled(g, weights)))
    for i, block in blocks.items():
        expected = _scaled(PerExampleGrad(plain[i], g.examples, block), weights).grad
        is_wrong = (scaled[i] - expected).abs().max() > _MOST_MIXING * expected.abs().max()
        require_later(~is_wrong, f"{name} mixes or reorders the examples, which a graph cannot follow")
        # Some runtimes drop assertions. There the result is NaN, and not a wrong number.
        found[i] = PerExampleGrad(plain[i].masked_fill(is_wrong, torch.nan), g.examples, block)
    return found


def _first_block(shape: torch.Size, examples: int) -> int | None:
    for dim, size in enumerate(shape):
        if (run := quotient(size, examples)) is not None:
            return run * numel(shape[dim + 1 :])
    return None


def _pull_whole(
    pull: Callable[[PerExampleGrad], Sequence[Any]], grad: Tensor, operands: Iterable[int]
) -> dict[int, Tensor]:
    """The gradients of these operands, summed over the examples."""
    pulled = pull(PerExampleGrad.whole(grad))
    return {i: total([pulled[i]])[:, 0] for i in operands}


def _on_demand(pull: Callable[[PerExampleGrad], Sequence[Any]], g: Owned, operand: int) -> Gradient:
    def compute(some: slice) -> Tensor:
        dense = g.dense(some)
        return _pull_whole(pull, dense.flatten(0, 1), [operand])[operand].unflatten(0, dense.shape[:2])

    return OnDemand(compute)

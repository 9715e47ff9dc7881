"""The record of a forward pass, and the sweep back through it that keeps examples apart.

Autograd would add up the gradients of all examples wherever they share a tensor. This sweep instead takes
the whole batch at once for as long as each element has one owner. What remains, such as a position embedding
or a step that really mixes examples, it finishes with each example's gradient as a cotangent of its own.
"""

import functools
import heapq
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol

from torch import Tensor

from uqkernels._core import torch_internals
from uqkernels._core.memory import parts
from uqkernels._core.sizes import numel
from uqkernels.engines.adjoint.amplification import RoundedSweep
from uqkernels.engines.adjoint.gradients import Gradient, PerExampleGrad, total, unmerged
from uqkernels.engines.adjoint.routing import Owned, Routed, assumed, groups_of, owners_of_sum, placed, probed
from uqkernels.tracing.errors import UnsupportedOpError
from uqkernels.tracing.trace import Value

# From a result's gradients to its operands'. None stands for those whose owners the rule cannot tell.
Pull = Callable[..., Sequence[Gradient | None]]

_CLOCK = itertools.count(1)


class Node:
    """How a tensor was made. It does not hold the tensor. A leaf is a parameter or an input."""

    operation: Any = None  # The move, function or product that made it, as `last_steps.py` notes.
    may_round = False  # Whether its pull also takes the `RoundedSweep`.
    link: Any = None  # Its pull as steps of a chain, if `chains/links.py` has those.
    uses = 0  # How often it is an operand of another node.

    def __init__(self, mean: Tensor, parents: Sequence["Node"] = (), pull: Pull | None = None) -> None:
        self.shape, self.dtype, self.device = mean.shape, mean.dtype, mean.device
        self.parents, self.pull = parents, pull
        # A leaf dates from its first use, so the sweep finishes it as soon as it has passed that use.
        for parent in parents:
            parent.time = parent.time or next(_CLOCK)
            parent.uses += 1
        self.time: int = next(_CLOCK) if parents else 0

    def is_like(self, x: Tensor) -> bool:
        return x.dtype == self.dtype and x.device == self.device

    def release(self) -> None:
        """Frees what its step has saved."""
        self.parents, self.pull, self.operation, self.link = (), None, None, None


class Recorded(Value):
    """The value that the adjoint engine carries. A matrix may know which other one it `transposes`."""

    def __init__(self, mean: Tensor, operands: Sequence["Recorded"] = (), pull: Pull | None = None) -> None:
        self.mean = mean
        self.node: Node = Node(mean, [x.node for x in operands], pull)
        self.transposes: Recorded | None = None

    def linked(self, link: Any) -> "Recorded":
        self.node.link = link
        return self


def record(mean: Tensor, *pulls: tuple[Any, Callable[[PerExampleGrad], Gradient | None]]) -> Recorded:
    """A value, from a pull for each operand. Certain operands are left out."""
    operands, kept = [], []
    for operand, pull in pulls:
        if isinstance(operand, Recorded):
            operands.append(operand)
            kept.append(pull)
    return Recorded(mean, operands, lambda g: [pull(g) for pull in kept])


def saved(x: Any) -> Callable[[], Any]:
    """Keeps `x` for the sweep, and checks then that the model has not written to it since."""
    if not isinstance(x, Tensor) or x.is_inference():
        return lambda: x
    writes = torch_internals.writes_to(x)

    def read() -> Tensor:
        if torch_internals.writes_to(x) != writes:
            raise UnsupportedOpError(
                f"the model wrote in place to a tensor of shape {tuple(x.shape)} after multiplying it by an "
                "uncertain value. Write that step out of place."
            )
        return x

    return read


class Finished(NamedTuple):
    """The gradients from every use of a leaf, for so many `examples`, from the `first` on."""

    leaf: Node
    gradients: list[Gradient]
    first: int
    examples: int


class Chains(Protocol):
    """Takes runs of small steps off the sweep. `chains/builder.py` explains the methods."""

    def holds(self, node: Node) -> bool: ...
    def take(self, node: Node, gradients: Sequence[Gradient]) -> bool: ...
    def run(self) -> dict[Node, PerExampleGrad]: ...


def sweep(
    pending: dict[Node, list[Gradient]],
    examples: int,
    count: int,
    *,
    release: bool,
    rounded: RoundedSweep | None,
    chains: Chains | None = None,
) -> Iterator[Finished]:
    """Takes `count` gradients back from the `pending` nodes. With `release`, nodes are emptied on the way."""
    queue = [(-node.time, node) for node in pending]
    heapq.heapify(queue)
    # Nodes that examples share, with their gradients, and the nodes before those, which must wait for them.
    waiting: set[Node] = set()
    postponed: dict[Node, list[Gradient]] = {}

    def send(node: Node, *gradients: Gradient) -> None:
        if node in pending:
            pending[node] += gradients
        else:
            heapq.heappush(queue, (-node.time, node))
            pending[node] = list(gradients)

    def step(node: Node, gradients: list[Gradient]) -> None:
        g = None if node in waiting else _merged(gradients, node, examples)
        if g is None:
            postponed[node] = gradients
            waiting.update(node.parents)
            for parent in node.parents:
                send(parent)
            return
        for parent, gradient in zip(node.parents, _pulled(node, g, rounded), strict=True):
            send(parent, gradient)
        if release:
            node.release()

    def chain_takes(node: Node, chains: Chains) -> bool:
        if node not in waiting and chains.take(node, pending[node]):
            del pending[node]
            for parent in filter(chains.holds, node.parents):
                send(parent)
            if release:
                node.release()
            return True
        if chains.holds(node):
            for held, gradient in chains.run().items():
                send(held, gradient)
        return False

    while queue:
        node = heapq.heappop(queue)[1]
        if numel(node.shape) == 0:
            del pending[node]
            continue
        pending[node] = placed(pending[node])
        if chains is not None and chain_takes(node, chains):
            continue
        if node.parents or node in waiting:
            step(node, pending.pop(node))
        else:
            yield Finished(node, pending.pop(node), 0, examples)
    if chains is not None:
        chains.run()

    if postponed:
        widest = max(torch_internals.concrete(numel(x.shape)) for x in (*postponed, *waiting))
        yield from _finish(postponed, examples, count, widest, rounded)


def _finish(
    postponed: dict[Node, list[Gradient]], examples: int, count: int, size: int, rounded: RoundedSweep | None
) -> Iterator[Finished]:
    """Takes each example's `count` gradients back as so many more cotangents of a single example."""
    for some in parts(examples, count * size, next(iter(postponed)).device):
        dense = {node: total(gradients, some) for node, gradients in postponed.items() if gradients}
        merged: dict[Node, list[Gradient]] = {
            node: [PerExampleGrad.whole(x.flatten(0, 1))] for node, x in dense.items()
        }
        covered = next(iter(dense.values())).shape[1]
        for leaf, gradients, *_ in sweep(merged, 1, count * covered, release=False, rounded=rounded):
            yield Finished(leaf, [unmerged(x, count) for x in gradients], some.start or 0, covered)


def _merged(gradients: list[Gradient], node: Node, examples: int) -> Owned | None:
    """The sum of a node's gradients, if each element still has one owner."""
    first = gradients[0]
    if len(gradients) == 1 and isinstance(first, PerExampleGrad) and node.is_like(first.grad):
        return first

    owned = [x for x in gradients if isinstance(x, Owned)]
    are_all_owned = len(owned) == len(gradients)
    with_owners: Callable[[Tensor, bool], Owned] | None
    if examples == 1:
        with_owners = PerExampleGrad.whole
    else:
        with_owners = owners_of_sum(owned, examples) if are_all_owned else None
    if with_owners is None:
        return None
    grads = [groups_of(x).grad if isinstance(x, Owned) else total([x])[:, 0] for x in gradients]
    grad, *others = (x.to(node.device, node.dtype) for x in grads)
    if others:
        # The first sum is a tensor of our own, which can take the rest in place.
        grad = functools.reduce(Tensor.add_, others[1:], grad + others[0])
    return with_owners(grad, are_all_owned and all(groups_of(x).is_sparse for x in owned))


def _pulled(node: Node, g: Owned, rounded: RoundedSweep | None) -> Sequence[Any]:
    """The gradients of a node's operands. Where its rule cannot tell their owners, those are looked for."""
    assert node.pull is not None
    pull = functools.partial(node.pull, rounded=rounded) if node.may_round else node.pull
    pulled = [g.regrouped(x) for x in pull(g.groups)] if isinstance(g, Routed) else pull(g)
    unknown = [i for i, gradient in enumerate(pulled) if gradient is None]
    if not unknown:
        return pulled
    if isinstance(g, PerExampleGrad) and torch_internals.is_fake(g.grad):
        name = getattr(getattr(node.operation, "func", node.operation), "__name__", "a step")
        found = assumed(node.pull, g, {i: node.parents[i].shape for i in unknown}, name)
    else:
        found = probed(node.pull, g, unknown)
    return [found[i] if gradient is None else gradient for i, gradient in enumerate(pulled)]

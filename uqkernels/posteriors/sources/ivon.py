"""The variances that the IVON optimizer (Shen et al., 2024) holds, read from its fields.

Each parameter group has one flat `hess` over its parameters, frozen ones included, in the group's order.
"""

import itertools
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor, nn

from uqkernels._core.precision import widened
from uqkernels.jacobians.subsets import Subset, chosen_parameters, within
from uqkernels.tracing.call import named_parameters
from uqkernels.tracing.names import canonical_parameters

Group = Mapping[str, Any]

# The search for a group's members gives up after this many steps.
_PATIENCE = 100_000


def ivon_variances(
    model: nn.Module, optimizer: Any, names: Sequence[Sequence[str]] | None, subset: Subset
) -> dict[str, Tensor]:
    chosen, groups = chosen_parameters(model, subset), _groups(optimizer)
    own_names = {id(x): name for name, x in canonical_parameters(model).items()}
    variances = {}
    for i, (group, members) in enumerate(zip(groups, _members(model, groups, names), strict=True)):
        sizes = [x.numel() for x in members]
        if _extent_of(members) != _extent(group):
            raise ValueError(
                f"group {i} of the optimizer has {_extent(group)[1]:,} elements in {_extent(group)[0]} "
                f"parameters, but {[own_names[id(x)] for x in members]} have {sum(sizes):,}"
            )
        var = (group["ess"] * (widened(group["hess"]) + group["weight_decay"])).reciprocal_()
        for x, part in zip(members, var.split(sizes), strict=True):
            variances[own_names[id(x)]] = part.view(x.shape)
    return {name: variances[name] for name in within(chosen, variances, "the optimizer")}


def _groups(optimizer: Any) -> list[Group]:
    is_state = isinstance(optimizer, Mapping)
    groups = optimizer.get("param_groups") if is_state else getattr(optimizer, "param_groups", None)
    if not groups or any({"hess", "ess", "weight_decay"} - group.keys() for group in groups):
        raise TypeError(
            "optimizer must be an IVON optimizer or its state_dict, whose param_groups hold hess, ess and "
            f"weight_decay. This {type(optimizer).__name__} has no such groups."
        )
    return groups


def _extent(group: Group) -> tuple[int, int]:
    return len(group["params"]), group["hess"].numel()


def _extent_of(parameters: Sequence[Tensor]) -> tuple[int, int]:
    return len(parameters), sum(x.numel() for x in parameters)


def _members(model: nn.Module, groups: list[Group], names: Any) -> list[list[Tensor]]:
    """The model's parameters in each group."""
    if names is None and all(isinstance(x, Tensor) for group in groups for x in group["params"]):
        known = set(map(id, model.parameters()))
        for i, x in ((i, x) for i, group in enumerate(groups) for x in group["params"]):
            if id(x) not in known:
                raise ValueError(
                    f"group {i} of the optimizer holds a tensor of shape {tuple(x.shape)} that is not a "
                    "parameter of the model. Pass the model that it trained, or names=."
                )
        return [group["params"] for group in groups]
    if names is None and not all("param_names" in group for group in groups):
        return _deduced(model, groups)
    source = "the optimizer" if names is None else "names"
    names = [group["param_names"] for group in groups] if names is None else list(names)
    if len(names) != len(groups) or any(isinstance(x, str) for x in names):
        raise ValueError(f"names must hold a list of names for each of the optimizer's {len(groups)} groups")
    names = [list(x) for x in names]
    listed = list(itertools.chain(*names))
    parameters = named_parameters(model, listed, source)
    if len(parameters) < len(listed):
        raise ValueError(f"{source} lists {next(x for x in listed if listed.count(x) > 1)!r} twice")
    return [[parameters[name] for name in group] for group in names]


def _deduced(model: nn.Module, groups: list[Group]) -> list[list[Tensor]]:
    """For a state_dict without names: the only parameters that give each group its count and its size.

    Within a group they are taken in the model's order, as `load_state_dict` takes them in the optimizer's.
    """
    everything: list[Tensor] = list(model.parameters())
    trainable = [x for x in everything if x.requires_grad]
    extents = [_extent(group) for group in groups]
    whole = tuple(map(sum, zip(*extents, strict=True)))
    free = trainable if whole == _extent_of(trainable) else everything
    if extents == [_extent_of(free)]:
        return [free]
    members: dict[int, list[Tensor]] = {}
    while len(members) < len(groups):
        choices = ((i, _only_choice(free, *extent)) for i, extent in enumerate(extents) if i not in members)
        if (found := next(((i, x) for i, x in choices if x is not None), None)) is None:
            raise ValueError(
                "the state_dict has no names, and the sizes of its groups do not tell which of the model's "
                "parameters they hold. Pass names=, with a list of names for each group, or the optimizer."
            )
        members[found[0]] = found[1]
        taken = set(map(id, found[1]))
        free = [x for x in free if id(x) not in taken]
    warnings.warn(
        "the state_dict has no names. The sizes of its groups tell which parameters they hold, and each is "
        "taken to list them in the model's order. Pass names= to state the order.",
        stacklevel=5,
    )
    return [members[i] for i in range(len(groups))]


def _only_choice(parameters: list[Tensor], count: int, size: int) -> list[Tensor] | None:
    """The `count` parameters with `size` elements between them, if no other choice has as many."""
    ordered = sorted(parameters, key=Tensor.numel, reverse=True)
    before = [0, *itertools.accumulate(map(Tensor.numel, ordered))]
    found: list[tuple[int, ...]] = []
    stack: list[tuple[int, int, tuple[int, ...]]] = [(0, size, ())]
    for _ in range(_PATIENCE):
        if not stack or len(found) > 1:
            break
        at, left, taken = stack.pop()
        wanted = count - len(taken)
        # What is left lies between the sizes of the smallest and of the largest parameters to come.
        if wanted > len(ordered) - at:
            continue
        if not before[-1] - before[-1 - wanted] <= left <= before[at + wanted] - before[at]:
            continue
        if wanted == 0:
            found.append(taken)
            continue
        # To pass over one parameter and take another of its size would be one of two choices.
        equals = itertools.takewhile(lambda x: x.numel() == ordered[at].numel(), ordered[at:])  # noqa: B023
        stack += [(at + len(list(equals)), left, taken), (at + 1, left - ordered[at].numel(), (*taken, at))]
    if stack or len(found) != 1:
        return None
    sizes = {ordered[i].numel() for i in found[0]}
    chosen = [x for x in parameters if x.numel() in sizes]
    return chosen if len(chosen) == count else None

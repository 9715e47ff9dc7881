"""The variances that the IVON optimizer (Shen et al., 2024) holds, read from its fields.

Each parameter group has one flat `hess` over its parameters, frozen ones included, in the group's order.
"""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor, nn

from uqkernels._core.precision import widened
from uqkernels.engines.jacobians.subsets import Subset, chosen_parameters, within
from uqkernels.tracing.call import named_parameters
from uqkernels.tracing.names import canonical_parameters

Group = Mapping[str, Any]


def ivon_variances(
    model: nn.Module, optimizer: Any, names: Sequence[Sequence[str]] | None, subset: Subset
) -> dict[str, Tensor]:
    chosen = chosen_parameters(model, subset)
    groups = _groups(optimizer)
    own_names = {id(x): name for name, x in canonical_parameters(model).items()}
    variances = {}
    for i, (group, members) in enumerate(zip(groups, _members(model, groups, names), strict=True)):
        sizes = [x.numel() for x in members]
        if not _matches(group, members):
            raise ValueError(
                f"group {i} of the optimizer has {group['hess'].numel():,} elements in "
                f"{len(group['params'])} parameters, but {[own_names[id(x)] for x in members]} have "
                f"{sum(sizes):,}"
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


def _matches(group: Group, parameters: Sequence[Tensor]) -> bool:
    """Whether the group has as many parameters as these, and as many elements."""
    elements = sum(x.numel() for x in parameters)
    return len(group["params"]) == len(parameters) and group["hess"].numel() == elements


def _members(model: nn.Module, groups: list[Group], names: Any) -> list[list[Tensor]]:
    """The model's parameters in each group."""
    if names is None and all(isinstance(x, Tensor) for group in groups for x in group["params"]):
        known = set(map(id, model.parameters()))
        for i, group in enumerate(groups):
            for x in group["params"]:
                if id(x) not in known:
                    raise ValueError(
                        f"group {i} of the optimizer holds a tensor of shape {tuple(x.shape)} that is not a "
                        "parameter of the model. Pass the model that it trained, or names=."
                    )
        return [group["params"] for group in groups]
    if names is None and not all("param_names" in group for group in groups):
        return [_whole_model(model, groups)]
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


def _whole_model(model: nn.Module, groups: list[Group]) -> list[Tensor]:
    """For a state_dict without names, whose one group must be `model.parameters()` or the trainable ones."""
    everything: list[Tensor] = list(model.parameters())
    trainable = [x for x in everything if x.requires_grad]
    for parameters in trainable, everything:
        if len(groups) == 1 and _matches(groups[0], parameters):
            return parameters
    raise ValueError(
        "the state_dict has no names, so it does not tell which parameters each group holds, or in which "
        "order. Pass names=, with a list of names for each group, or the optimizer."
    )

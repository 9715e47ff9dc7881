"""Which of a model's parameters a posterior covers."""

from collections.abc import Container, Iterable, Mapping

from torch import Tensor, nn

from uqkernels.tracing.call import check_model, named_parameters
from uqkernels.tracing.names import canonical_modules, canonical_parameters
from uqkernels.tracing.quantized import is_quantized_layer, may_vary
from uqkernels.tracing.replica import refuse_offloaded

Subset = str | Iterable[str]


def chosen_parameters(model: nn.Module, subset: Subset) -> dict[str, Tensor]:
    """The floating-point parameters of `subset`, by their canonical names, in the model's order.

    Quantized weights are left out.

    Args:
        subset: "trainable" for those that require gradients, "all", or a collection of names of parameters
            and of modules, frozen or not.
    """
    check_model(model, None)
    refuse_offloaded(model)
    parameters = {name: x for name, x in canonical_parameters(model).items() if may_vary(x)}
    if isinstance(subset, str):
        if subset not in ("trainable", "all"):
            raise ValueError(f'subset must be "trainable", "all" or a list of names, got {subset!r}')
        wanted = {id(x) for x in parameters.values() if x.requires_grad or subset == "all"}
        if parameters and not wanted:
            raise ValueError('every parameter of the model is frozen. Pass subset="all", or a list of names.')
    else:
        wanted = set()
        modules = dict(canonical_modules(model, remove_duplicate=False))
        modules |= model.named_modules(remove_duplicate=False)
        for name in subset:
            if not isinstance(name, str):
                raise TypeError(f"subset must hold names, got a {type(name).__name__}")
            if name in modules and is_quantized_layer(modules[name]):
                raise TypeError(f"{name!r} is a quantized layer, so its weight cannot be uncertain")
            if name in modules:
                wanted.update(map(id, modules[name].parameters()))
            else:
                wanted.add(id(named_parameters(model, [name], "subset")[name]))
    chosen = {name: x for name, x in parameters.items() if id(x) in wanted}
    if not chosen:
        raise ValueError("subset holds no floating-point parameter")
    return chosen


def by_parameter(model: nn.Module, values: Mapping[str, float], names: Iterable[str]) -> dict[str, float]:
    """For each named parameter, the prior precision of the smallest part in `values` that has it."""
    parts = {}
    for part in values:
        try:
            parts[part] = set(map(id, chosen_parameters(model, [part]).values()))
        except ValueError:
            raise ValueError(
                f"prior_precision names {part!r}, which is no parameter of the model, nor a module with any"
            ) from None
    found = {}
    for name, x in named_parameters(model, names, "the posterior").items():
        holders = [part for part in parts if id(x) in parts[part]]
        if not holders:
            raise ValueError(f'prior_precision has no value for {name!r}. The name "" stands for all others.')
        # A module may have just the parameters of its child, whose name is then the longer.
        found[name] = values[min(holders, key=lambda part: (len(parts[part]), -len(part)))]
    return found


def within(chosen: Iterable[str], known: Container[str], source: str) -> list[str]:
    """Those of the `chosen` names that `source` has a variance for."""
    names = [name for name in chosen if name in known]
    if not names:
        raise ValueError(f"{source} holds none of the parameters in subset")
    return names

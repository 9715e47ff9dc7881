"""Names that are the same whether or not a model, or any part of it, is compiled or distributed."""

from collections.abc import Collection, Iterator
from typing import Any

from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from uqkernels._core import torch_internals

# What each wrapper adds to a name.
_PREFIXES = ("_orig_mod", "module")


def class_name(cls: type) -> str:
    return f"{cls.__module__}.{cls.__qualname__}"


def is_wrapper(module: nn.Module) -> bool:
    """Whether it wraps a module for `torch.compile` or DDP. Importing the former's class would be slow."""
    is_compiled = class_name(type(module)) == torch_internals.COMPILED_MODULE
    return is_compiled or isinstance(module, DistributedDataParallel)


def canonical_modules(model: nn.Module, *, remove_duplicate: bool = True) -> Iterator[tuple[str, nn.Module]]:
    """`model.named_modules()`, as it would be without the wrappers of `torch.compile` and DDP."""
    # By a module's real path: the canonical path, and whether the module is a wrapper.
    seen: dict[str, tuple[str, bool]] = {}
    for real, module in model.named_modules(remove_duplicate=remove_duplicate):
        parent, _, name = real.rpartition(".")
        above, is_wrapped = seen.get(parent, ("", True))
        path = above if is_wrapped else _join(above, name)
        seen[real] = path, is_wrapper(module)
        if not is_wrapper(module):
            yield path, module


def canonical_parameters(model: nn.Module, *, remove_duplicate: bool = True) -> dict[str, Tensor]:
    """`dict(model.named_parameters())`, as it would be without those wrappers."""
    found: dict[str, Tensor] = {}
    seen: set[int] = set()
    for path, module in canonical_modules(model, remove_duplicate=remove_duplicate):
        for name, x in module.named_parameters(recurse=False, remove_duplicate=False):
            if not (remove_duplicate and id(x) in seen):
                found[_join(path, name)] = x
            seen.add(id(x))
    return found


def find_parameters(model: nn.Module, names: Collection[str]) -> dict[str, Tensor]:
    """The parameter that each name means, if any. They may come from the model wrapped in another way."""
    real = {name: x for name in names if (x := _parameter_at(model, name)) is not None}
    if all(name in real for name in names):
        return real
    canonical = canonical_parameters(model, remove_duplicate=False)
    found = {}
    for name in names:
        meant = [x for x in _readings(name) if x in canonical] if isinstance(name, str) else []
        if meant:
            found[name] = canonical[meant[0]]
    return found


def _parameter_at(model: Any, name: str) -> Tensor | None:
    """The parameter with exactly this name, if any."""
    *path, own = str(name).split(".")
    for part in path:
        if (model := torch_internals.own_children(model).get(part)) is None:
            return None
    return torch_internals.own_parameters(model).get(own)


def _readings(name: str) -> list[str]:
    """`name` with and without each wrapper's prefix, longest first. A real child may be called "module"."""
    readings = [""]
    for part in name.split("."):
        readings = [_join(x, part) for x in readings] + (readings if part in _PREFIXES else [])
    return sorted(readings, key=len, reverse=True)


def _join(path: str, name: str) -> str:
    return f"{path}.{name}" if path else name

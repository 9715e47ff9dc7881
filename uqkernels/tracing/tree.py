"""What follows from a model's tree of modules, worked out once and kept while the tree is unchanged."""

import itertools
import operator
from collections.abc import Callable, Container, Hashable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, TypeVar

from torch import Tensor, nn

from uqkernels._core import torch_internals
from uqkernels.tracing.errors import UnsupportedOpError
from uqkernels.tracing.names import canonical_parameters
from uqkernels.tracing.native import exposed_parameters
from uqkernels.tracing.overrides import override_for
from uqkernels.tracing.quantized import is_quantized_layer
from uqkernels.tracing.replica import refuse_offloaded, registries_of, replicate, writes_buffers

T = TypeVar("T")

_METADATA = operator.attrgetter("shape", "dtype", "device")


class ModelTree:
    """A model's modules and parameters, its idle replicas, and whatever else was derived from its tree.

    Whoever keeps one from call to call asks `is_current` first. Threads may share it. It reads no tensor's
    values, so it stays current while the model trains.

    Args:
        keeps_modes: whether replicas stay in training mode where the model is, as for a training step.
        shares_buffers: whether a pass may write to the model's own buffers, such as its running statistics.

    Attributes:
        modules, parameters, buffers: those of `model`, in its order.
    """

    def __init__(self, model: nn.Module, *, keeps_modes: bool = False, shares_buffers: bool = False) -> None:
        self.model = model
        self._keeps_modes = keeps_modes
        self._shares_buffers = shares_buffers
        self.modules = torch_internals.modules_of(model)
        self._snapshot = _Snapshot(self.modules)
        self.parameters = torch_internals.parameters_of(model)
        tables = map(torch_internals.own_buffers, self.modules)
        self.buffers = [x for table in tables for x in table.values() if x is not None]
        if any(x.is_meta for x in self.parameters):
            refuse_offloaded(model)
        # A lazy tensor has no shape yet, and a nested one has none at all.
        tensors = (x for x in self.parameters + self.buffers if not nn.parameter.is_lazy(x))
        self._tensors = [x for x in tensors if not x.is_nested]
        # The parameters whose writes torch counts.
        self._counted = [x for x in self.parameters if not nn.parameter.is_lazy(x) and not x.is_inference()]
        self._classes = set(map(type, self.modules))
        self._outside_modules = self._read_outside_modules()
        self._derived: dict[Hashable, Any] = {}
        self._idle: dict[tuple[bool, bool], list[_Replica]] = {}

    def is_current(self) -> bool:
        """Whether the model has the same modules, attributes and hooks, and tensors of the same kinds."""
        return self._snapshot.is_current() and self._read_outside_modules() == self._outside_modules

    def derived(self, derive: Callable[..., T], *args: Hashable) -> T:
        """`derive(model, *args)`, which is called once. It may read only what `is_current` checks."""
        key = derive, *args
        if key not in self._derived:
            self._derived[key] = derive(self.model, *args)
        return self._derived[key]

    def of(self, module: nn.Module) -> "ModelTree":
        """The tree of another module. That of a part of the model, such as an ensemble's member, is kept."""
        if module is self.model:
            return self
        if id(module) not in map(id, self.modules):
            return ModelTree(module)
        if id(module) not in self._derived:
            self._derived[id(module)] = ModelTree(module)
        return self._derived[id(module)]

    @contextmanager
    def replica(self, substitutes: Mapping[int, Tensor], *, may_draw: bool = False) -> Iterator[nn.Module]:
        """Lends a replica for one pass, with `substitutes` for the parameters that have their ids.

        No other pass has it meanwhile. It is lent again only if this pass leaves it as it was, so nothing
        that a forward pass sets on its modules reaches a later pass, or is kept alive.
        """
        if substitutes:
            self._refuse_native_reads(substitutes)
        kind = (True, False) if self._keeps_modes else (may_draw, bool(substitutes))
        idle = self._idle.setdefault(kind, [])
        try:
            replica = idle.pop()
        except IndexError:
            replica = _Replica(self.model, *kind, self._shares_buffers)
        replica.substitute(substitutes)
        writes = self._count_writes()
        yield replica.modules[0]
        if replica.is_reusable():
            idle.append(replica)
        elif self._count_writes() != writes:
            replica.copy_flags_to(self.modules)

    def _count_writes(self) -> int:
        return sum(map(torch_internals.writes_to, self._counted))

    def _refuse_native_reads(self, uncertain: Container[int]) -> None:
        for key, function in self.derived(exposed_parameters).items():
            if key in uncertain:
                name = next(name for name, x in canonical_parameters(self.model).items() if id(x) == key)
                raise UnsupportedOpError(
                    f"the native function {function} may get {name!r} from a closure or a container, and "
                    'would take it as certain. Call Python code, or read it from self and use method="mc".'
                )

    def _read_outside_modules(self) -> tuple[list, list]:
        """What can change while every attribute stays the same object, as in `model.half()`."""
        return list(map(_METADATA, self._tensors)), list(map(override_for, self._classes))


def tree_of(model: nn.Module | ModelTree) -> ModelTree:
    return model if isinstance(model, ModelTree) else ModelTree(model)


class _Replica:
    """A replica, with the places where its modules hold each parameter."""

    def __init__(self, model: nn.Module, may_draw: bool, has_substitutes: bool, shares_buffers: bool) -> None:
        is_sampled = may_draw and has_substitutes
        replica = replicate(model, may_draw=may_draw, is_sampled=is_sampled, shares_buffers=shares_buffers)
        self.modules = torch_internals.modules_of(replica)
        self._snapshot = _Snapshot(self.modules)
        # Each pass needs fresh copies of the buffers that it may write to.
        self._owns_buffers = not shares_buffers and any(
            map(writes_buffers, torch_internals.modules_of(model))
        )
        self._places: dict[int, list[tuple[dict, str, Tensor]]] = {}
        for table in map(torch_internals.own_parameters, self.modules):
            for name, x in table.items():
                self._places.setdefault(id(x), []).append((table, name, x))
        self._substituted: list[tuple[dict, str, Tensor]] = []

    def substitute(self, substitutes: Mapping[int, Tensor]) -> None:
        self._substituted = []
        for key, substitute in substitutes.items():
            for table, name, parameter in self._places.get(key, ()):
                table[name] = substitute
                self._substituted.append((table, name, parameter))

    def is_reusable(self) -> bool:
        """Puts the model's own parameters back, and says whether the replica is then as it was made."""
        for table, name, parameter in self._substituted:
            table[name] = parameter
        return not self._owns_buffers and self._snapshot.is_current()

    def copy_flags_to(self, originals: list[nn.Module]) -> None:
        """For a pass that has written to the model's weights, as a layer does that initializes itself once.

        The flag by which the layer remembers that belongs with the weights. If it were lost with the replica,
        every call would write to them again.
        """
        for module, original in zip(self.modules, originals, strict=True):
            for name, x in vars(module).items():
                if type(x) is bool and name != "training" and not is_quantized_layer(module):
                    vars(original)[name] = x


class _Snapshot:
    """The classes and attributes of some modules, and their parameters, buffers, children and hooks.

    All are compared by identity. The loops run in C, at a small part of the cost of walking the modules.
    """

    def __init__(self, modules: list[nn.Module]) -> None:
        self._watched = modules
        registries = [x for module in modules for x in registries_of(module)]
        self._empty = [x for x in registries if not x]
        self._tables = [x for x in registries if x and isinstance(x, dict)]
        self._sets = [x for x in registries if x and isinstance(x, set)]
        self._names, self._objects = self._read()

    def is_current(self) -> bool:
        names, objects = self._read()
        return (
            not any(self._empty) and names == self._names and all(map(operator.is_, objects, self._objects))
        )

    def _read(self) -> tuple[list[Any], list[Any]]:
        tables = [*map(vars, self._watched), *self._tables]
        names = [*map(len, tables), *itertools.chain.from_iterable(tables + self._sets)]
        values = itertools.chain.from_iterable(map(dict.values, tables))
        return names, [*map(type, self._watched), *values]

"""Finds the `Traced` that stands for an ordinary tensor in a pass.

Three kinds of ordinary tensors are uncertain: a parameter that the model reaches through a closure, a view of
a parameter that was made before the call, and a tensor into whose memory an uncertain value was written.
"""

from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from uqkernels._core.torch_internals import storage_id
from uqkernels.tracing import aliases
from uqkernels.tracing.errors import Refusal
from uqkernels.tracing.rules.writes import written
from uqkernels.tracing.traced import Memory, Owner, Traced, Value


class StandIns:
    """The stand-ins of one pass."""

    def __init__(self, trace: Owner, parameters: Mapping[int, Value]) -> None:
        """`parameters` holds the value of each uncertain parameter, by the parameter's id."""
        self._trace = trace
        self._by_id = {
            key: Traced(trace, value, Memory(1 << bit, is_parameter=True))
            for bit, (key, value) in enumerate(parameters.items())
        }
        self._by_mean = {id(x.value.mean): x for x in self._by_id.values()}
        self._aliases = aliases.Aliases(x.mean for x in parameters.values())
        # For each storage that was written to: an ordinary tensor that spans the writes, and its stand-in.
        self._overwritten: dict[int | None, tuple[Tensor, Traced]] = {}
        # The other tensors in `_by_id`. They are kept alive, so that no new tensor takes over their ids.
        self._kept: list[Tensor] = []

    def has(self, tensor: Tensor) -> bool:
        """Whether this ordinary tensor is uncertain."""
        if id(tensor) in self._by_id or (self._overwritten and self._is_overwritten(tensor)):
            return True
        return type(tensor) is not nn.Parameter and bool(self._aliases.behind(tensor))

    def lift(self, tensor: Tensor) -> Tensor:
        """The stand-in of `tensor`, or else `tensor`."""
        if type(tensor) is Traced or not self.has(tensor):
            return tensor
        if id(tensor) in self._by_id:
            return self._by_id[id(tensor)]
        if self._is_overwritten(tensor):
            return self._view_of_overwritten(tensor)
        view: Any = self._aliases.rebuilt(tensor, lambda weight: self._by_mean[id(weight)])
        sources = sum(self._by_mean[id(weight)].memory.sources for weight in self._aliases.behind(tensor))
        return self._keep(tensor, Traced(self._trace, view.value, Memory(sources, is_parameter=True)))

    def overwrite(self, target: Tensor, value: Traced) -> Traced:
        """Gives an ordinary tensor, and so each view of its memory, an uncertain value."""
        if (key := storage_id(target)) is None:
            raise Refusal("an uncertain value must stay dense.")
        if key in self._overwritten:
            self._view_of_overwritten(target).write(value.value)
        else:
            whole = aliases.covering(target)
            held: Any = value if whole is target else written(whole, aliases.window(whole, target), value)
            self._overwritten[key] = whole, self._keep(whole, Traced(self._trace, held.value))
        return self._by_id[id(target)] if id(target) in self._by_id else self._view_of_overwritten(target)

    def clear(self) -> None:
        """Ends the pass. This breaks the cycle between a trace and its stand-ins, so both are freed now."""
        self._by_id, self._by_mean, self._overwritten, self._kept = {}, {}, {}, []
        del self._trace

    def _is_overwritten(self, tensor: Tensor) -> bool:
        entry = self._overwritten.get(storage_id(tensor))
        return entry is not None and aliases.overlap(entry[0], tensor)

    def _view_of_overwritten(self, tensor: Tensor) -> Traced:
        """The stand-in of a tensor whose storage was written to, as a view of that storage's stand-in."""
        key = storage_id(tensor)
        base, root = self._overwritten[key]
        whole = aliases.covering(base, tensor)
        if whole is not base:
            # The tensor reaches beyond the writes, so the storage needs a wider stand-in.
            held: Any = aliases.overlaid(whole, whole, base, root)
            wider = self._keep(whole, Traced(self._trace, held.value, root.memory))
            root.source = wider, aliases.window(whole, base)
            base, root = self._overwritten[key] = whole, wider
        if tensor is base:
            return root
        window: Any = aliases.window(base, tensor)
        view = Traced(self._trace, window(root).value, root.memory)
        view.source = root, window
        return self._keep(tensor, view)

    def _keep(self, tensor: Tensor, stand_in: Traced) -> Traced:
        self._kept.append(tensor)
        self._by_id[id(tensor)] = stand_in
        return stand_in

"""Uncertainty that meets a step, such as `round`, `x > 0` or `argmax`.

A step has no slope, so its result is an ordinary tensor. A trace therefore follows two things for each
tensor: the uncertain parameters and inputs that reach it smoothly, and the steps that it depends on. At the
output, it refuses the call if a step has swallowed uncertainty:

- A choice (a comparison, a sign, an index) is constant nearly everywhere. It is harmless if all that it
  depends on also reaches the output smoothly, as in `x * (x > 0)` and in a router that weights its experts.
- Rounding follows its input at any scale above its grid, so a rounded value may not reach the output at all.
"""

import re
import weakref
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from uqkernels._core.torch_internals import storage_id
from uqkernels._core.trees import find
from uqkernels.structure.products import PRODUCTS
from uqkernels.tracing.errors import UnsupportedOpError, running_modules, unsupported
from uqkernels.tracing.names import canonical_parameters
from uqkernels.tracing.rules.tables import LIKE_ANOTHER, spellings
from uqkernels.tracing.traced import Traced

# Steps that return floats. They are listed by name, which also covers `torch.special` and `torch.ops.aten`.
_ROUNDINGS = frozenset(
    ["round", "floor", "ceil", "trunc", "fix", "floor_divide", "__floordiv__", "__rfloordiv__"]
)
_FLAT = _ROUNDINGS | {"sign", "sgn", "heaviside", "histc"}
# These round to integers.
_QUANTIZERS = re.compile("long$|int$|short$|char$|byte$|type$|bucketize|searchsorted|quantize")
_LOOKUPS = frozenset(spellings("__getitem__ gather index_select take take_along_dim")) | {F.embedding}

_ROUNDED = (
    "it rounds an uncertain value on the way to the output, and has no slope to carry the uncertainty. "
    'Write it straight-through, as x + (step(x) - x).detach(), or use method="mc".'
)
_ONLY_THROUGH = (
    "the uncertainty of {} reaches the output only through this step, which has no slope to carry it. "
    'Leave that certain, write the step straight-through, as x + (step(x) - x).detach(), or use method="mc".'
)


@dataclass(frozen=True)
class Jump:
    """One call of a step on uncertain values.

    Attributes:
        number: its place among the steps of its pass.
        sources: a bit for each uncertain parameter and input that reached it smoothly.
        is_rounding: whether it is rounding, and not a choice.
    """

    number: int
    func: Callable
    sources: int
    is_rounding: bool
    module: weakref.ref | None = field(compare=False)

    def as_choice(self) -> "Jump":
        return replace(self, is_rounding=False) if self.is_rounding else self

    def as_rounding(self) -> "Jump":
        return replace(self, is_rounding=True)


Jumps = frozenset[Jump]
_NONE = Jumps()


def is_flat(func: Callable, args: tuple, kwargs: dict[str, Any]) -> bool:
    """Whether this call is a step that returns floating-point numbers."""
    if _name(func) == "copysign":
        return not find(Traced, args[:1])
    return _name(func) in _FLAT or kwargs.get("rounding_mode") is not None


def as_choices(jumps: Iterable[Jump]) -> Jumps:
    return Jumps(jump.as_choice() for jump in jumps)


class Dependence:
    """What the tensors of one pass depend on. `sources` and `jumps` are those of the call in progress.

    A `Traced` holds its own in its `memory`. Those of an ordinary tensor are held here, by its storage.
    """

    def __init__(self, is_first_order: bool) -> None:
        """Unless the engine `is_first_order`, every step that returns floats counts as rounding."""
        self.is_first_order = is_first_order
        self.count = 0  # The number of steps so far.
        self.sources = 0
        self.jumps = Jumps()
        # The steps behind each ordinary tensor, by storage. The tensor is kept so that no other takes that.
        self.stepped: dict[int | None, tuple[Tensor, Jumps]] = {}
        self._read_in_python = Jumps()

    def jumps_of(self, x: Any) -> Jumps:
        if type(x) is Traced:
            return x.memory.jumps
        entry = self.stepped.get(storage_id(x)) if self.stepped and isinstance(x, Tensor) else None
        return entry[1] if entry else _NONE

    def set_jumps(self, x: Tensor, jumps: Jumps) -> None:
        if type(x) is Traced:
            x.memory.jumps = jumps
        elif (key := storage_id(x)) is not None:
            self.stepped[key] = x, jumps

    def begin(self, func: Callable, tensors: Sequence[Tensor]) -> None:
        """Starts a call. Each `Traced` that is made during it depends on all these operands."""
        # A value that was read in Python may have decided which layers run after it.
        jumps = self._read_in_python if func in PRODUCTS else _NONE
        sources = 0
        for x in tensors[:1] if func in LIKE_ANOTHER else tensors:
            if type(x) is Traced:
                sources |= x.memory.sources
                own = x.memory.jumps
            else:
                own = self.jumps_of(x)
                # A rounded value that only picks elements has become a choice.
                if own and self.is_first_order and _only_picks(func, x, tensors):
                    own = as_choices(own)
            if own:
                jumps = jumps | own if jumps else own
        self.sources, self.jumps = sources, jumps

    def step(self, func: Callable, kwargs: dict[str, Any], *, is_rounding: bool = False) -> None:
        """Says that the call in progress is a step."""
        name = _name(func)
        is_rounding |= name in _ROUNDINGS or "rounding_mode" in kwargs or bool(_QUANTIZERS.match(name))
        is_rounding |= name in _FLAT and not self.is_first_order
        module = next(map(weakref.ref, running_modules()), None)
        self.count += 1
        self.jumps |= {Jump(self.count, func, self.sources, is_rounding, module)}

    def end(self, func: Callable, args: tuple, result: Any) -> None:
        """Ends a call that depends on steps, and passes them on to what it has returned or written."""
        results = [args[0]] if func is Tensor.__setitem__ else find(Tensor, [result])
        for x in results:
            self.set_jumps(x, self.jumps_of(x) | self.jumps)
        if not results:
            self._read_in_python |= as_choices(self.jumps)

    def check(self, output: Tensor, models: Sequence[nn.Module], parameter_ids: Sequence[int]) -> None:
        """Raises if uncertainty was lost in a step. `parameter_ids` are in the order of the sources' bits."""
        sources = 0
        jumps = self.jumps_of(output)
        if type(output) is Traced:
            sources = output.memory.sources
        else:
            # A value that was read in Python may also have become the output.
            jumps |= self._read_in_python
        for jump in sorted(jumps, key=lambda jump: jump.number):
            if jump.is_rounding or jump.sources & ~sources:
                raise _refusal(jump, jump.sources & ~sources, models, parameter_ids)


def _refusal(jump: Jump, lost: int, models: Sequence[nn.Module], ids: Sequence[int]) -> UnsupportedOpError:
    names = {id(x): repr(name) for name, x in canonical_parameters(models[0]).items()}
    bits = [bit for bit in range(lost.bit_length()) if lost >> bit & 1]
    blamed = [names.get(ids[bit], "a parameter") if bit < len(ids) else "an input" for bit in bits]
    listed = ", ".join(blamed[:3]) + (f" and {len(blamed) - 3} more" if len(blamed) > 3 else "")
    module = None if jump.module is None else jump.module()
    reason = _ROUNDED if jump.is_rounding else _ONLY_THROUGH.format(listed)
    return unsupported(jump.func, reason, models, [] if module is None else [module])


def _only_picks(func: Callable, x: Tensor, operands: Sequence[Tensor]) -> bool:
    """Whether the operand `x` of this call is a mask or an index."""
    is_index = func in _LOOKUPS and (x is not operands[0] or func is F.embedding)
    return is_index or x.dtype == torch.bool


def _name(func: Callable) -> str:
    """The function's name, or an op's without its overload."""
    return getattr(func, "__name__", "").removeprefix("special_").partition(".")[0]

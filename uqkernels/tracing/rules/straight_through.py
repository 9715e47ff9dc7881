"""Recognises the straight-through estimator, which has the value of a step q(w) and the slope of w.

Noise passes through `detach`, so as written the two uses of w would cancel and leave no uncertainty. In these
spellings, the w that is subtracted counts as a constant instead:

    w + (q - w).detach()        q - w.detach() + w        q + (w - w.detach())

The terms may come in any order, and the first `detach` may be missing, as under `torch.no_grad()`.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from uqkernels._core.trees import find
from uqkernels.tracing.rules.tables import getters, spellings
from uqkernels.tracing.steps import Dependence, Jumps, as_choices
from uqkernels.tracing.traced import Traced

_DETACHES = frozenset(spellings("detach") + getters("data"))
_ADDITIONS = frozenset(spellings("add __add__ __radd__"))
_SUBTRACTIONS = frozenset(spellings("sub subtract __sub__"))
_SUMS = _ADDITIONS | _SUBTRACTIONS
_SUBTRACTIONS_IN_PLACE = frozenset(spellings("sub_ __isub__"))
PARTS = _DETACHES | _SUMS | _SUBTRACTIONS_IN_PLACE
REMAINDERS = frozenset(spellings("frac fmod remainder __mod__"))


class Remainder(NamedTuple):
    """A note on the result of one of the `REMAINDERS`. Subtracting it from `w` rounds `w`."""

    w: Traced
    func: Callable


class Detached(NamedTuple):
    """A note on `w.detach()`."""

    w: Traced


class Residual(NamedTuple):
    """A note on q − w, or with a `sign` of −1 on w − q. `held` is the same with w as a constant."""

    w: Traced
    sign: int
    held: Tensor


class Surrogate(NamedTuple):
    """A note on w − w.detach(). `held` is the same with the second w as a constant."""

    w: Traced
    held: Tensor


def recognise(dependence: Dependence, func: Callable, args: tuple, kwargs: dict[str, Any]) -> Tensor | None:
    """The result of a call of one of the `PARTS`, or None if it is to be made as any other call is."""
    if func in _DETACHES:
        return _detach(func, args[0]) if args else None
    if len(args) != 2:
        return None
    if func in _SUBTRACTIONS_IN_PLACE:
        dependence.jumps |= _unrecognised(dependence, *args)
    elif not kwargs and (dependence.jumps or _note(args[0]) is not None or _note(args[1]) is not None):
        return _add_or_subtract(dependence, func, *args)
    return None


def _detach(func: Callable, x: Traced) -> Tensor:
    if isinstance(note := x.note, Residual):
        return note.held.detach() if torch.is_grad_enabled() else note.held
    out = x.owner.dispatch(func, (x,), {})
    out.note = Detached(x)
    return out


def _add_or_subtract(dependence: Dependence, func: Callable, a: Any, b: Any) -> Tensor:
    sign = 1 if func in _ADDITIONS else -1
    for x, other in (a, b), (b, a):
        note = _note(x)
        cancels = isinstance(note, Residual) and note.w is other and note.sign == sign
        if cancels or (isinstance(note, Surrogate) and _steps_from(dependence, note.w, other)):
            operands = (note.held, b) if x is a else (a, note.held)
            return _accepted(dependence, func, *operands, _steps_from(dependence, note.w, a, b))
    return _call(dependence, func, a, b) if sign == 1 else _subtract(dependence, a, b)


def _subtract(dependence: Dependence, a: Any, b: Any) -> Tensor:
    if isinstance(note := _note(b), Remainder) and note.w is a:
        dependence.step(note.func, {}, is_rounding=True)
        rounded = a.read().mean - b.read().mean
        dependence.set_jumps(rounded, dependence.jumps)
        return rounded

    steps_in_a, steps_in_b = _steps_from(dependence, b, a), _steps_from(dependence, a, b)
    detached = note.w if isinstance(note, Detached) else None
    if steps_in_a and detached is not None:
        return _accepted(dependence, torch.sub, a, b.read().mean, steps_in_a)

    if steps_in_a:
        held = _held(dependence, _apart_from(b, a), b.read().mean, (a, b), steps_in_a)
        out: Any = _call(dependence, torch.sub, a, b)
        out.note = Residual(b, 1, held)
        out.memory.jumps |= _unrecognised(dependence, a, b)
    elif steps_in_b:
        held = _held(dependence, a.read().mean, _apart_from(a, b), (a, b), steps_in_b)
        # A remainder, such as x - x.floor(), has the slope of x.
        out = _accepted(dependence, torch.sub, a, b, steps_in_b if dependence.is_first_order else Jumps())
        out.note = Residual(a, -1, held)
    else:
        out = _call(dependence, torch.sub, a, b)
        if detached is not None and detached is a:
            out.note = Surrogate(a, _call(dependence, torch.sub, a, b.read().mean))
    return out


def _unrecognised(dependence: Dependence, q: Any, w: Any) -> Jumps:
    """The steps that refuse any other use of q − w, as adding w back would cancel all its uncertainty."""
    steps = Jumps() if type(q) is Traced else _steps_from(dependence, w, q)
    return Jumps(jump.as_rounding() for jump in steps)


def _steps_from(dependence: Dependence, w: Any, *results: Any) -> Jumps:
    """The steps of `results` that `w` lacks, and that some of the uncertainty of `w` has reached."""
    if type(w) is not Traced:
        return Jumps()
    known = as_choices(w.memory.jumps)
    jumps = Jumps().union(*map(dependence.jumps_of, results))
    return Jumps(x for x in jumps if x.as_choice() not in known and x.sources & w.memory.sources)


def _apart_from(w: Traced, q: Tensor) -> Tensor:
    """`q` keeps uncertainty of its own, such as a codebook's. A scale taken from `w` is a constant."""
    return q.read().mean if type(q) is Traced and q.memory.sources & w.memory.sources else q


def _held(dependence: Dependence, a: Tensor, b: Tensor, written: tuple, steps: Jumps) -> Tensor:
    """a − b, which stands for the difference of the `written` operands."""
    out = _call(dependence, torch.sub, a, b)
    jumps = Jumps().union(*map(dependence.jumps_of, written))
    dependence.set_jumps(out, jumps - steps | as_choices(steps))
    return out


def _accepted(dependence: Dependence, func: Callable, a: Any, b: Any, steps: Jumps) -> Tensor:
    """The call's result, in which these `steps` no longer count as rounding."""
    out = _call(dependence, func, a, b)
    dependence.set_jumps(out, dependence.jumps - steps | as_choices(steps))
    return out


def _call(dependence: Dependence, func: Callable, a: Any, b: Any) -> Tensor:
    dependence.begin(func, find(Tensor, (a, b)))
    return func(a, b)


def _note(x: Any) -> Any:
    return x.note if type(x) is Traced else None

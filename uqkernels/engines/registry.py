"""Rules that users add for their own functions and modules."""

import functools
import inspect
import itertools
from collections.abc import Callable
from numbers import Number
from typing import Any, Literal, overload

import torch
from torch import Tensor, nn
from torch.overrides import handle_torch_function

from uqkernels._core.trees import find, replace
from uqkernels.engines.moments.engine import MomentsTrace
from uqkernels.engines.moments.gaussian import REGISTERED, Gaussian
from uqkernels.engines.moments.lineage import intersect
from uqkernels.moments import Moments
from uqkernels.ops.moments.operands import check_moments
from uqkernels.tracing.errors import Refusal
from uqkernels.tracing.overrides import OVERRIDES
from uqkernels.tracing.replica import copy_tree
from uqkernels.tracing.rules.composites import COMPOSITES, RANDOM
from uqkernels.tracing.rules.shapes import MOVES
from uqkernels.tracing.rules.tables import CASTS, METADATA
from uqkernels.tracing.rules.writes import IN_PLACE
from uqkernels.tracing.traced import Traced

Kind = Literal["moments", "rewrite"]

# A table, a key, and what the table holds for it while a rule is registered.
Entry = tuple[dict[Any, Any], Any, Any]

# For each table and key that a rule has taken: the built-in entry or None, then those registered since.
HISTORY: dict[tuple[int, Any], list[Any]] = {}


class Rule:
    """A registered rule. It holds in every thread until `remove()`, or the end of its `with` block.

    Calling it calls the function that was registered, so decorators may be stacked.
    """

    def __init__(self, func: Callable, entries: list[Entry]) -> None:
        functools.update_wrapper(self, func, updated=())
        self._func, self._entries = func, entries
        for table, key, entry in entries:
            HISTORY.setdefault((id(table), key), [table.get(key)]).append(entry)
            table[key] = entry

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._func(*args, **kwargs)

    def remove(self) -> None:
        """Bring back the rule that this one replaced, if any."""
        entries, self._entries = self._entries, []
        for table, key, entry in entries:
            history = HISTORY[id(table), key]
            history.remove(entry)
            if history[-1] is None:
                del table[key], HISTORY[id(table), key]
            else:
                table[key] = history[-1]

    def __enter__(self) -> "Rule":
        return self

    def __exit__(self, *exception: object) -> None:
        self.remove()


@overload
def register_rule(target: Callable, rule: Callable, *, kind: Kind = ..., mixes: bool = ...) -> Rule: ...
@overload
def register_rule(target: Callable, *, kind: Kind = ..., mixes: bool = ...) -> Callable[[Callable], Rule]: ...
def register_rule(
    target: Callable, rule: Callable | None = None, *, kind: Kind = "moments", mixes: bool = False
) -> Any:
    """Teach the engines a function or a module. Without `rule`, it is a decorator.

    At its first use, a rule is compared with its target at zero variance, and refused if they differ.

    That check is skipped for a call with other objects among its arguments, such as a cache. Nothing checks
    the variance that a rule gives: compare with "mc".

    - A rule must not write to its arguments, which may be the model's own tensors. Its mean must keep the
      target's dtype.
    - A module's rule covers the subclasses that inherit `forward`.
    - Of a plain Python function, only the torch calls inside are seen. Register the module that calls it, or
      decorate it with `torch.overrides.wrap_torch_function`.
    - A rule is not saved with a Predictor, and a moment rule gets no scale from `calibrate`.

    Args:
        target: a torch function, or a subclass of `nn.Module`. A function of `torch` includes its method.
        rule: takes the target's arguments. For a module these start with `self`, as those of `forward` do.
        kind: one of these.

            - "moments": for that method only. Each uncertain argument or parameter is a `Moments`,
              independent of the others, and each certain one a tensor. `rule` returns a `Moments`.
            - "rewrite": for every method but "mc", which runs the target itself. `rule` computes the same
              tensor as the target, with functions that have rules.
        mixes: whether each element of a moment rule's result depends on many inputs, as in a linear layer.
            It then counts as independent of them. By default, `x + f(x)` is refused.

    Returns:
        The `Rule`, whose `remove()` undoes the registration. The latest rule for a target is the one used.
    """
    if kind not in ("moments", "rewrite"):
        raise ValueError(f'kind must be "moments" or "rewrite", got {kind!r}')
    if mixes and kind == "rewrite":
        raise ValueError('mixes is for kind="moments": a rewrite mixes wherever its functions do')
    is_module = isinstance(target, type) and issubclass(target, nn.Module)
    if not is_module:
        _check_function(target, kind)
    if rule is None:
        return lambda rule: register_rule(target, rule, kind=kind, mixes=mixes)
    if not callable(rule):
        raise TypeError(f"rule must be callable, got {type(rule).__name__}")
    if is_module:
        return Rule(rule, _module_entries(target, rule, kind, mixes))
    table = REGISTERED if kind == "moments" else COMPOSITES
    make = functools.partial(_moment_rule, mixes=mixes) if kind == "moments" else _rewrite
    return Rule(rule, [(table, func, make(func, rule)) for func in _with_method(target)])


def _check_function(target: Any, kind: Kind) -> None:
    if isinstance(target, nn.Module):
        raise TypeError(f"target must be a module's class, such as {type(target).__name__}, not an instance")
    if not callable(target) or isinstance(target, type):
        raise TypeError(f"target must be a torch function or a subclass of nn.Module, got {target!r}")
    name = getattr(target, "__name__", repr(target))
    if not _is_visible(target):
        raise TypeError(
            f"calls of {name} cannot be seen, only those of the torch functions inside it. Register the "
            "module that calls it, or decorate it with torch.overrides.wrap_torch_function."
        )
    if target in IN_PLACE or (name.endswith("_") and not name.endswith("__")):
        raise ValueError(f"{name} writes in place. Register the function that returns its result.")
    if any(target in table for table in (MOVES, METADATA, CASTS, RANDOM)):
        raise ValueError(f"{name} is handled alike in every method, and cannot have another rule")
    if kind == "moments" and target in COMPOSITES:
        raise ValueError(f"{name} is rewritten as other functions, so a moment rule would not be used")


def _is_visible(func: Any) -> bool:
    """Whether calls of `func` reach `__torch_function__`."""
    if inspect.isfunction(func):
        return "handle_torch_function" in func.__code__.co_names or bool(torch.overrides.resolve_name(func))
    return bool(torch.overrides.resolve_name(func))


def _with_method(func: Callable) -> list[Callable]:
    name = getattr(func, "__name__", "")
    pair = [getattr(space, name, None) for space in (torch, Tensor)]
    return [x for x in pair if x is not None] if func in pair else [func]


def _module_entries(cls: Any, rule: Callable, kind: Kind, mixes: bool) -> list[Entry]:
    """Overrides `forward`, so a trace sees a module as one function of its parameters and arguments."""

    def on_copy(method: Callable) -> Callable:
        def call(module: nn.Module, parameters: list[Any], /, *args: Any, **kwargs: Any) -> Any:
            given = dict(zip(map(id, module.parameters()), parameters, strict=True))
            copy = copy_tree(list(module.modules()), lambda x: given[id(x)])
            return method(copy, *args, **kwargs)

        call.__name__ = f"{cls.__name__}.forward"
        return call

    original = on_copy(cls.forward)
    comparison = _Comparison()

    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        operands = self, list(self.parameters()), *args
        traced = find(Traced, (operands, kwargs))
        if traced and kind == "rewrite":
            if not comparison.has_passed:
                handle_torch_function(original, traced, *operands, **kwargs)
            return rule(self, *args, **kwargs)
        if traced and isinstance(traced[0].owner, MomentsTrace):
            return handle_torch_function(original, traced, *operands, **kwargs)
        return cls.forward(self, *args, **kwargs)

    def compare(*args: Any, **kwargs: Any) -> None:
        comparison.run(original, on_copy(rule), args, kwargs)

    entries: list[Entry] = [(OVERRIDES, cls, ("forward", forward))]
    if kind == "rewrite":
        return [*entries, (COMPOSITES, original, compare)]
    return [*entries, (REGISTERED, original, _moment_rule(original, on_copy(rule), mixes))]


def _rewrite(func: Callable, rule: Callable) -> Callable:
    comparison = _Comparison()

    def composite(*args: Any, **kwargs: Any) -> Any:
        kwargs.pop("inplace", None)
        comparison.run(func, rule, args, kwargs)
        return rule(*args, **kwargs)

    return composite


def _moment_rule(func: Callable, rule: Callable, mixes: bool) -> Callable:
    comparison = _Comparison()

    def apply(var_of: Callable[[Gaussian], Tensor], args: tuple, kwargs: dict[str, Any]) -> Moments:
        args, kwargs = replace(Gaussian, lambda x: Moments(x.mean, var_of(x)), (args, kwargs))
        result = rule(*args, **kwargs)
        if not isinstance(result, Moments) or result.var is None:
            got = "no variance" if isinstance(result, Moments) else f"a {type(result).__name__}"
            raise Refusal(f"its registered rule must return Moments(mean, var), and returned {got}.")
        try:
            mean, var = check_moments("the result", result)
        except (TypeError, ValueError) as error:
            raise Refusal(f"its registered rule returned unusable moments: {error}") from error
        assert var is not None
        return Moments(mean, var.masked_fill(var < 0, torch.nan))

    def checked(*args: Any, **kwargs: Any) -> Gaussian:
        kwargs.pop("inplace", None)
        operands = find(Gaussian, (args, kwargs))
        if any(intersect(a.lineage, b.lineage) for a, b in itertools.combinations(operands, 2)):
            raise Refusal("its operands are functions of the same uncertain elements, so not independent.")
        if not comparison.has_passed:
            mean, var = apply(lambda x: torch.zeros_like(x.var), args, kwargs)
            comparison.run(func, lambda *_, **__: mean, args, kwargs, var)
        mean, var = apply(lambda x: x.var, args, kwargs)
        # The result is taken as an elementwise function of each operand that broadcasts to it.
        links = [link for x in operands if _broadcasts(x.mean, mean) for link in x.lineage]
        return Gaussian(mean, var, None if mixes else tuple(links) or None)

    return checked


def _broadcasts(x: Tensor, to: Tensor) -> bool:
    return x.dim() <= to.dim() and all(
        a in (1, b) for a, b in zip(x.shape[::-1], to.shape[::-1], strict=False)
    )


def _is_repeatable(x: Any) -> bool:
    """Whether an extra call with these arguments leaves no mark, as it would on a cache."""
    if isinstance(x, (tuple, list, dict)):
        return all(map(_is_repeatable, x.values() if isinstance(x, dict) else x))
    return x is None or isinstance(x, (Tensor, Gaussian, nn.Module, Number, str, torch.dtype, torch.device))


class _Comparison:
    """Checks a rule against its target once, at the means of the arguments that it first meets."""

    has_passed = False

    @torch.no_grad()
    def run(self, func: Callable, rule: Callable, args: Any, kwargs: Any, var: Tensor | None = None) -> None:
        if self.has_passed or not _is_repeatable((args, kwargs)):
            return

        def copied(x: Any) -> Tensor:
            # The target may write to its arguments.
            x = x.read() if isinstance(x, Traced) else x
            return (x if isinstance(x, Tensor) else x.mean).clone()

        kinds: Any = (Tensor, Gaussian)
        expected, got = (
            f(*replace(kinds, copied, args), **replace(kinds, copied, kwargs)) for f in (func, rule)
        )
        try:
            tensors = [x for x in find(Tensor, [expected]) if x.is_floating_point() and x.numel()]
            # Loose enough for another order of rounding, and for the fitted formulas of the ops.
            tolerance = max([1e-3, *(8 * torch.finfo(x.dtype).eps for x in tensors)])
            size = max((float(x.nan_to_num(0, 0, 0).abs().max()) for x in tensors), default=0)
            torch.testing.assert_close(got, expected, rtol=0, atol=tolerance * size, equal_nan=True)
            if var is not None and not (var <= tolerance * size**2)[got.isfinite()].all():
                raise AssertionError("The variance is not zero.")
        except (AssertionError, TypeError) as error:
            raise Refusal(f"at zero variance, its registered rule gives another result. {error}") from None
        self.has_passed = size > 0

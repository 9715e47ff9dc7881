"""The tracing core: runs a model and hands each torch call on an uncertain value to an engine's rule.

Values are immutable. An in-place function rebinds its target to a new value, so the parameters and the
caller's tensors are never written to, and a value may cache what it derives from itself.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from uqkernels._core.trees import find, replace
from uqkernels.tracing.call import Call
from uqkernels.tracing.composites import COMPOSITES, RANDOM
from uqkernels.tracing.errors import Refusal, UnsupportedOpError, unsupported
from uqkernels.tracing.randomness import DRAWS, gaussian_draw
from uqkernels.tracing.replica import replicate
from uqkernels.tracing.shapes import MOVES, VIEWS, Move, bind_move
from uqkernels.tracing.tables import IN_PLACE, LIKE_ANOTHER, METADATA
from uqkernels.tracing.traced import STALE, Memory, Traced, Value

_LEFT_OVER = (
    "this uncertain value is left over from another call, as in a cache that the call filled. "
    "To generate with a cache, use uqkernels.generate."
)
_NOISE = (
    "the model draws noise, so the result would be one random draw. "
    'Call model.eval() first, and for EVE or Bayes layers uqkernels.nn.set_mode(model, "mean"). '
    'Or use method="mc".'
)


def mean_of(x: Any) -> Any:
    return x.mean if isinstance(x, Value) else x


def has_tensor(options: Mapping[str, Any]) -> bool:
    """Whether an option, which a kernel would take as a number, is a tensor or an uncertain value."""
    return any(isinstance(x, (Tensor, Value)) for x in options.values())


def cast_rule(func: Callable, with_mean: Callable[[Any, Tensor], Value]) -> Callable:
    """The rule for a change of dtype or device, given how a value takes a new mean."""

    def rule(input: Value, *args: Any, **kwargs: Any) -> Value:
        mean = func(input.mean, *args, **kwargs)
        if not mean.is_floating_point():
            raise Refusal(f"an uncertain value cannot become {mean.dtype}.")
        return input if mean is input.mean else with_mean(input, mean)

    return rule


class Trace(TorchFunctionMode, ABC):
    """One pass of an engine through a model. While it is entered, this thread's torch calls come to it.

    The pass runs on a replica of the model that holds a `Traced` for each uncertain parameter. Code that
    reaches the original parameter instead, through a closure or a bound method, is caught by its identity.

    A rule has the signature of its torch function, takes a `Value` for each uncertain tensor, and returns
    a `Value`, or NotImplemented to leave the call to `without_rule`.
    """

    def __init__(
        self, model: nn.Module, parameters: Mapping[int, Value], rules: Mapping[Callable, Callable]
    ) -> None:
        """`parameters` holds the value of each uncertain parameter, by the parameter's id."""
        super().__init__()
        self._rules, self._has_ended = rules, False
        self._parameters = {key: Traced(self, x, Memory(is_parameter=True)) for key, x in parameters.items()}
        # Certain tensors that took an uncertain value in place. Like parameters, they are lifted by identity.
        self._overwritten: list[Tensor] = []
        self._models = [model, replicate(model, self.lift)]

    def run(self, call: Call, inputs: Mapping[int, Value], *, repeats: bool = False) -> Any:
        """The value of the call's output, or a bare tensor if it is certain. A trace runs once.

        `inputs` holds the value of each uncertain argument, by the argument's id.
        """
        traced = {key: Traced(self, x) for key, x in inputs.items()}
        call.caches.hand_over(self)
        try:
            with self:
                result = self.lift(call.run(self._models[-1], traced, repeats=repeats))
            if self._overwritten and not isinstance(result, Traced) and self._is_stale(result):
                raise Refusal(STALE)
            return result.read() if isinstance(result, Traced) else result
        except Refusal as refusal:
            raise UnsupportedOpError(f"the model's output: {refusal}") from None
        finally:
            # Traced tensors refer back to their trace. Without that cycle, memory is freed at once.
            self._parameters, self._models, self._has_ended = {}, self._models[:1], True
            self._overwritten = []

    @abstractmethod
    def move(self, move: Move, operands: Sequence[Any]) -> Any:
        """The value, or tuple of values, of `move(*operands)`, which only moves or copies elements."""

    @abstractmethod
    def without_rule(self, func: Callable, args: tuple, kwargs: dict[str, Any]) -> Any:
        """The result of any other function, with a `Value` for each uncertain tensor, or a `Refusal`."""

    def lift(self, tensor: Tensor) -> Tensor:
        return self._parameters.get(id(tensor), tensor)

    def __torch_function__(self, func: Callable, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        is_uncertain = has_parameter = False
        if func in DRAWS and DRAWS[func](*args, **kwargs):
            if func is not gaussian_draw or func not in self._rules:
                raise unsupported(func, _NOISE, self._models)
            is_uncertain = True
        for tensor in find(Tensor, (*args, *kwargs.values())):
            if type(tensor) is not Traced:
                has_parameter |= id(tensor) in self._parameters
                if self._overwritten and func not in METADATA and self._is_stale(tensor):
                    raise unsupported(func, STALE, self._models)
            elif tensor.owner is self:
                is_uncertain = True
            else:
                raise unsupported(func, _LEFT_OVER, self._models)
        if has_parameter:
            return self.dispatch(func, *replace(Tensor, self.lift, (args, kwargs)))
        return self.dispatch(func, args, kwargs) if is_uncertain or func in RANDOM else func(*args, **kwargs)

    def dispatch(self, func: Callable, args: tuple, kwargs: dict[str, Any]) -> Any:
        try:
            if func in METADATA and not find(Traced, (*args[1:], *kwargs.values())):
                return func(args[0].value.mean, *args[1:], **kwargs)
            if self._has_ended:
                raise Refusal(_LEFT_OVER)
            if func in LIKE_ANOTHER and not isinstance(args[0], Traced):
                args, kwargs = replace(Traced, _mean, (args, kwargs))
                return func(*args, **kwargs)
            if kwargs.get("out") is not None:
                raise Refusal("out= cannot receive an uncertain value. Use the function's result.")
            if func in IN_PLACE:
                return self._write(IN_PLACE[func], args, kwargs)
            if func not in RANDOM and kwargs.get("inplace"):
                return self._write(func, args, {**kwargs, "inplace": False})
            return self._apply(func, args, kwargs)
        except Refusal as refusal:
            raise unsupported(func, str(refusal), self._models) from None

    def _apply(self, func: Callable, args: tuple, kwargs: dict[str, Any]) -> Any:
        if func in COMPOSITES:
            return COMPOSITES[func](*args, **kwargs)
        if func in LIKE_ANOTHER:
            rest, kwargs = replace(Traced, _mean, (args[1:], kwargs))
            args = (args[0], *rest)
        if func in MOVES:
            move, operands = bind_move(func, args, kwargs)
            if find(Traced, move.settings):
                raise Refusal("an index, a size or a condition cannot be uncertain.")
            memory = operands[0].memory if func in VIEWS else None
            moved = self.move(move, replace(Traced, Traced.read, operands))
            if isinstance(moved, Value):
                return Traced(self, moved, memory)
            return replace(Value, lambda value: Traced(self, value, memory), moved)
        values = replace(Traced, Traced.read, args)
        keywords = kwargs and replace(Traced, Traced.read, kwargs)
        result = self._rules[func](*values, **keywords) if func in self._rules else NotImplemented
        if result is NotImplemented:
            result, operands = self.without_rule(func, values, keywords), find(Traced, (args, kwargs))
            return replace(Value, lambda value: Traced(self, value, _shared_memory(value, operands)), result)
        # As in torch, a function that has nothing to do returns the very tensor it was given.
        return args[0] if args and result is values[0] else Traced(self, result)

    def _write(self, func: Callable, args: tuple, kwargs: dict[str, Any]) -> Tensor:
        target = args[0]
        if isinstance(target, Traced) and target.memory.is_parameter:
            raise Refusal("the model writes to an uncertain parameter during its forward pass.")
        result = self._apply(func, args, kwargs).to(target.dtype)
        if result.shape != target.shape:
            raise RuntimeError(f"cannot write a result of shape {result.shape} into {target.shape}")
        if not isinstance(target, Traced):
            self._overwritten.append(target)
            return self._parameters.setdefault(id(target), Traced(self, result.value))
        target.memory.writes += 1
        target.value, target.writes_seen = result.value, target.memory.writes
        return target

    def _is_stale(self, tensor: Tensor) -> bool:
        """Whether a certain tensor is a view of memory that should now hold an uncertain value."""
        if id(tensor) in self._parameters or tensor.layout != torch.strided:
            return False
        return any(tensor.untyped_storage() is x.untyped_storage() for x in self._overwritten)


def _shared_memory(value: Value, operands: Sequence[Traced]) -> Memory | None:
    """The memory of the operand of which `value` is a view, if there is one."""
    address = value.mean.untyped_storage().data_ptr()
    return next((x.memory for x in operands if _mean(x).untyped_storage().data_ptr() == address), None)


def _mean(traced: Traced) -> Tensor:
    return traced.value.mean

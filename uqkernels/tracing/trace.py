"""The tracing core: runs a model and hands each torch call on an uncertain value to an engine's rule.

Values are immutable. An in-place function rebinds its target to a new value, so the parameters and the
caller's tensors are never written to, and a value may cache what it derives from itself.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from uqkernels._core import torch_internals
from uqkernels._core.torch_internals import storage_id, transform_level
from uqkernels._core.trees import find, replace
from uqkernels.structure.constants import value_of
from uqkernels.structure.products import PRODUCTS
from uqkernels.tracing import functions, steps
from uqkernels.tracing.call import Call
from uqkernels.tracing.errors import Refusal, UnsupportedOpError, unsupported
from uqkernels.tracing.lifting import StandIns
from uqkernels.tracing.quantized import dequantized, has_quantized, is_quantized
from uqkernels.tracing.rules import derivatives, rms_norm, straight_through
from uqkernels.tracing.rules.composites import COMPOSITES, RANDOM, SPARSE
from uqkernels.tracing.rules.ragged import RAGGED
from uqkernels.tracing.rules.randomness import DRAWS, gaussian_draw
from uqkernels.tracing.rules.shapes import MAY_COPY, MOVES, VIEWS, Move, bind_move
from uqkernels.tracing.rules.tables import CASTS, LIKE_ANOTHER, METADATA, getters, spellings
from uqkernels.tracing.rules.writes import ASSIGNMENTS, IN_PLACE
from uqkernels.tracing.traced import Memory, Traced, Value

_LEFT_OVER = (
    "this uncertain value is left over from another call, as in a cache that the call filled. "
    "To generate with a cache, use uqkernels.generate."
)
_NOISE = (
    "the model draws noise, so the result would be one random draw. "
    'Call model.eval() first, and for EVE or Bayes layers uqkernels.nn.set_mode(model, "mean"). '
    'Or use method="mc".'
)
# These pass on nothing of a step that made their operand. `new_tensor` reads the values of its second one.
_SHAPE_ONLY = METADATA - {Tensor.new_tensor}
# What models ask of nearly every tensor.
_SIZES = frozenset(getters("shape ndim dtype device") + spellings("size dim"))
# The functions that `dispatch` treats apart from the rest.
_EXCEPTIONS = METADATA | derivatives.DERIVATIVES | derivatives.MARKS | LIKE_ANOTHER | IN_PLACE.keys()


def mean_of(x: Any) -> Any:
    return x.mean if isinstance(x, Value) else x


def has_tensor(options: Mapping[str, Any]) -> bool:
    """Whether an option, which a kernel would take as a number, is a tensor or an uncertain value."""
    return any(isinstance(x, (Tensor, Value)) for x in options.values())


def cast_rule(func: Callable, with_mean: Callable[[Any, Tensor], Value]) -> Callable:
    """The rule for a change of dtype or device, given how a value takes a new mean."""

    def rule(input: Value, *args: Any, **kwargs: Any) -> Value:
        mean = func(input.mean, *args, **kwargs)
        # In 8 bits, a small tangent or gradient would be rounded to zero.
        if not mean.is_floating_point() or mean.element_size() == 1:
            raise Refusal(f"an uncertain value cannot become {mean.dtype}.")
        return input if mean is input.mean else with_mean(input, mean)

    return rule


class Trace(TorchFunctionMode, ABC):
    """One pass of an engine through a model. While it is entered, this thread's torch calls come to it.

    The pass runs on a replica of the model that holds a `Traced` for each uncertain parameter. A call goes
    through three steps. `__torch_function__` sees the model's own calls, and runs those on certain tensors as
    they are. `dispatch` takes the others, and also the calls that a rewrite makes. `_apply` finds the rule.

    A rule has the signature of its torch function, takes a `Value` for each uncertain tensor, and returns
    a `Value`, or NotImplemented to leave the call to its rewrite, or else to `without_rule`.
    """

    # Functions that are written in terms of others, unless the engine has a rule for them.
    rewrites: Mapping[Callable, Callable] = RAGGED
    # Whether the engine carries derivatives. Only such an engine can take a comparison for a constant, or use
    # the backward of an `autograd.Function`.
    is_first_order = False

    def __init__(
        self, model: nn.Module, parameters: Mapping[int, Value], rules: Mapping[Callable, Callable]
    ) -> None:
        """`parameters` holds the value of each uncertain parameter, by the parameter's id."""
        super().__init__()
        self._rules = rules
        self._level = transform_level()
        self._has_ended = False
        self._has_complex = False
        # Whether the steps of an RMSNorm are deferred. They are not while a deferred one is computed.
        self._defers = True
        self.dependence = steps.Dependence(self.is_first_order)
        self._functions = functions.FunctionWatch(Trace.run.__code__)
        # Each uncertain parameter has the bit of its place in this list. The inputs' bits follow.
        self._source_ids = list(parameters)
        self._stand_ins = StandIns(self, parameters)
        # The model, and during the pass also its replica.
        self._models = [model]

    def run(self, call: Call, inputs: Mapping[int, Value], *, repeats: bool = False) -> Any:
        """The value of the call's output, or a bare tensor if it is certain. A trace runs once.

        `inputs` holds the value of each uncertain argument, by the argument's id.
        """
        numbered = enumerate(inputs.items(), len(self._source_ids))
        traced = {key: Traced(self, x, Memory(1 << bit)) for bit, (key, x) in numbered}
        call.caches.hand_over(self)
        substitutes = {id(x): lifted for x in call.all_parameters if (lifted := self.lift(x)) is not x}
        try:
            with call.tree.replica(substitutes) as replica:
                self._models.append(replica)
                with self:
                    result = call.run(replica, traced, repeats=repeats)
                self._functions.check(self._models)
                result = self.lift(result)
                self.dependence.check(result, self._models, self._source_ids)
                return result.read() if isinstance(result, Traced) else result
        except Refusal as refusal:
            raise UnsupportedOpError(f"the model's output: {refusal}") from None
        finally:
            self._has_ended = True
            self._models = self._models[:1]
            self._stand_ins.clear()
            self.dependence.stepped.clear()
            self._functions.refused.clear()

    @abstractmethod
    def move(self, move: Move, operands: Sequence[Any]) -> Any:
        """The value, or tuple of values, of `move(*operands)`, which only moves or copies elements."""

    @abstractmethod
    def without_rule(self, func: Callable, args: tuple, kwargs: dict[str, Any]) -> Any:
        """The result of any other function, with a `Value` for each uncertain tensor, or a `Refusal`."""

    @abstractmethod
    def quantized_linear(self, mean: Tensor, input: Any, weight: Tensor) -> Value:
        """The value of an uncertain `input` times a quantized `weight`, given the product's `mean`."""

    def lift(self, tensor: Tensor) -> Tensor:
        """The `Traced` that stands for a parameter or for a view of uncertain memory, or else `tensor`."""
        return self._stand_ins.lift(tensor)

    def __torch_function__(self, func: Callable, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _SIZES and type(args[0]) is Traced and args[0].owner is self:
            return func(args[0].value.mean, *args[1:], **kwargs)
        if func is functions.in_trace:
            return args[0]()
        is_uncertain = needs_lifting = has_sparse = False
        if func in DRAWS and DRAWS[func](*args, **kwargs):
            if func is not gaussian_draw or func not in self._rules:
                raise unsupported(func, _NOISE, self._models)
            is_uncertain = True
        tensors = find(Tensor, (*args, *kwargs.values()) if kwargs else args)
        for tensor in tensors:
            if type(tensor) is not Traced:
                needs_lifting |= self._stand_ins.has(tensor)
                has_sparse |= tensor.layout is not torch.strided
            elif tensor.owner is self:
                is_uncertain = True
            else:
                raise unsupported(func, _LEFT_OVER, self._models)
        if needs_lifting:
            try:
                args, kwargs = replace(Tensor, self.lift, (args, kwargs))
            except Refusal as refusal:
                raise unsupported(func, str(refusal), self._models) from None
            tensors = find(Tensor, (args, kwargs))
        elif not is_uncertain and func not in RANDOM:
            return self._run_certain(func, args, kwargs, tensors)
        if func in _SHAPE_ONLY:
            return self.dispatch(func, args, kwargs)
        self.dependence.begin(func, tensors)
        if has_sparse and func in SPARSE:
            return SPARSE[func](*args, **kwargs)
        return self._run_uncertain(func, args, kwargs)

    def _run_certain(self, func: Callable, args: tuple, kwargs: dict[str, Any], tensors: list[Tensor]) -> Any:
        """A call that the model makes on ordinary `tensors`. Those may still depend on a step."""
        if func in derivatives.BACKWARD and derivatives.lacks_graph(func, args):
            raise unsupported(func, derivatives.NO_GRAPH, self._models)
        result = func(*args, **kwargs)
        if self.dependence.stepped and func not in _SHAPE_ONLY:
            self.dependence.begin(func, tensors)
            if self.dependence.jumps:
                self.dependence.end(func, args, result)
        return result

    def _run_uncertain(self, func: Callable, args: tuple, kwargs: dict[str, Any]) -> Any:
        """A call that the model makes on uncertain values. Its steps are followed: see `steps.py`."""
        dependence = self.dependence
        if func in straight_through.PARTS:
            result = straight_through.recognise(dependence, func, args, kwargs)
            if result is not None:
                return result
        steps_before = dependence.count
        try:
            result = self.dispatch(func, args, kwargs)
        except UnsupportedOpError as refusal:
            running = None if func in RANDOM else self._functions.innermost(self)
            if running is None:
                raise
            # The backward of the `autograd.Function` around this call may know the slope.
            result = running.bypass(refusal, func, args, kwargs)
            dependence.step(func, kwargs, is_rounding=True)
        else:
            if dependence.count != steps_before:
                # The call was a step. If an `autograd.Function` made it, that is watched from here on.
                self._functions.innermost(self)
        if func in straight_through.REMAINDERS and args:
            result.note = straight_through.Remainder(args[0], func)
        if dependence.jumps:
            dependence.end(func, args, result)
        return result

    def substitute(self, tensor: Tensor, value: Traced) -> None:
        """From here on, `tensor` stands for `value`."""
        if isinstance(lifted := self.lift(tensor), Traced):
            lifted.become(value)
        else:
            self.dependence.stepped.pop(storage_id(tensor), None)
            self._stand_ins.overwrite(tensor, value)

    def dispatch(self, func: Callable, args: tuple, kwargs: dict[str, Any]) -> Any:
        """The result of a call that has a `Traced` among its arguments."""
        try:
            is_usual = func not in _EXCEPTIONS and not self._has_ended and transform_level() == self._level
            if is_usual and "out" not in kwargs and not kwargs.get("inplace"):
                return self._apply(func, args, kwargs)
            return self._dispatch_unusual(func, args, kwargs)
        except Refusal as refusal:
            raise unsupported(func, str(refusal), self._models) from None

    def _dispatch_unusual(self, func: Callable, args: tuple, kwargs: dict[str, Any]) -> Any:
        if func in derivatives.DERIVATIVES and derivatives.takes_derivative(func):
            raise Refusal(derivatives.OWN_DERIVATIVE)
        if func in METADATA and not find(Traced, (*args[1:], *kwargs.values())):
            return func(args[0].value.mean, *args[1:], **kwargs)
        if self._has_ended:
            raise Refusal(_LEFT_OVER)
        if transform_level() != self._level and find(Traced, (args, kwargs)):
            raise Refusal(derivatives.OWN_DERIVATIVE)
        if func in derivatives.MARKS:
            return args[0] if func is Tensor.requires_grad_ else None
        if func in LIKE_ANOTHER and not isinstance(args[0], Traced):
            args, kwargs = replace(Traced, value_of, (args, kwargs))
            return func(*args, **kwargs)
        if kwargs.get("out") is not None:
            raise Refusal("out= cannot receive an uncertain value. Use the function's result.")
        if func in IN_PLACE:
            return self._write(func, IN_PLACE[func], args, kwargs)
        if func not in RANDOM and kwargs.get("inplace"):
            return self._write(func, func, args, {**kwargs, "inplace": False})
        return self._apply(func, args, kwargs)

    def compute(self, func: Callable, args: tuple, kwargs: dict[str, Any]) -> Any:
        """The result of a call that was deferred."""
        defers, self._defers = self._defers, False
        try:
            return func(*args, **kwargs)
        finally:
            self._defers = defers

    def _apply(self, func: Callable, args: tuple, kwargs: dict[str, Any]) -> Any:
        rewrite = COMPOSITES.get(func) or self.rewrites.get(func)
        if rewrite and func not in self._rules:
            return rewrite(*args, **kwargs)
        if func in LIKE_ANOTHER:
            rest, kwargs = replace(Traced, value_of, (args[1:], kwargs))
            args = (args[0], *rest)
        if func in MOVES:
            return self._move(func, args, kwargs)
        if func in PRODUCTS and has_quantized((*args, *kwargs.values())):
            if func is not F.linear:
                raise Refusal("a quantized weight has a rule only in F.linear.")
            return self._quantized_linear(*args, **kwargs)
        may_be_norm = func in rms_norm.STEPS and self._defers
        if may_be_norm and (step := rms_norm.recognise(func, args, kwargs)) is not None:
            return step
        values = replace(Traced, Traced.read, args)
        keywords = kwargs and replace(Traced, Traced.read, kwargs)
        # Rules are written for real numbers.
        is_complex = self._has_complex and _has_complex((values, keywords))
        rule = None if is_complex else self._rules.get(func)
        result = NotImplemented if rule is None else rule(*values, **keywords)
        if result is NotImplemented and rewrite:
            return rewrite(*args, **kwargs)
        if result is NotImplemented and not is_complex and steps.is_flat(func, args, kwargs):
            self.dependence.step(func, kwargs)
            means, keywords = replace(Value, mean_of, (values, keywords))
            return func(*means, **keywords)
        is_value = isinstance(result, Value)
        if result is NotImplemented or (is_value and result.mean.is_complex()):
            return self._apply_without_rule(func, args, kwargs, values, keywords)
        # As in torch, a function that has nothing to do returns the very tensor it was given.
        if args and result is values[0]:
            return args[0]
        if func in CASTS:
            result.note_cast_of(values[0])
        return Traced(self, result) if is_value else self._wrapped(func, result, [])

    def _apply_without_rule(
        self, func: Callable, args: tuple, kwargs: dict[str, Any], values: tuple, keywords: dict[str, Any]
    ) -> Any:
        """`values` and `keywords` are `args` and `kwargs` with a `Value` for each `Traced`."""
        is_library_op = self.is_first_order and torch_internals.is_library_op(func)
        if is_library_op and not all(functions.has_gradients(func, args, kwargs).values()):
            raise Refusal(functions.NO_DERIVATIVE)
        result = self.without_rule(func, values, keywords)
        self._has_complex |= _has_complex([result])
        return self._wrapped(func, result, find(Traced, (*args, *kwargs.values())))

    def _wrapped(self, func: Callable, result: Any, operands: Sequence[Traced]) -> Any:
        """`result` with a `Traced` for each value, which may be a view of one of the `operands`."""
        if isinstance(result, Value):
            return Traced(self, result, _shared_memory(result, operands))
        wrapped = replace(Value, lambda value: Traced(self, value, _shared_memory(value, operands)), result)
        if find(Tensor, [result]):  # An ordinary tensor in a result is a mask or an index, and so a step.
            self.dependence.step(func, {})
        return wrapped

    def _quantized_linear(self, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        if isinstance(weight, Traced) or is_quantized(input):
            raise Refusal("a quantized tensor has a rule only as the weight of F.linear.")
        x, offset = replace(Traced, lambda x: x.read().mean.detach(), (input, bias))
        out = F.linear(x, weight, offset)
        if isinstance(input, Traced):
            value = input.read()
            if self.is_first_order and torch.is_grad_enabled() and value.mean.requires_grad:
                # Not every quantized layer has a backward. This adds zero, with the dequantized matrix's.
                out = out.detach() + F.linear(value.mean - x, dequantized(weight).to(x)).to(out.dtype)
            out = Traced(self, self.quantized_linear(out, value, weight))
        # The layer has added the bias's mean, so this adds only its uncertainty.
        return out + (bias - offset).to(out.dtype) if isinstance(bias, Traced) else out

    def _move(self, func: Callable, args: tuple, kwargs: dict[str, Any]) -> Any:
        move, operands = bind_move(func, args, kwargs)
        moved = self.move(move, replace(Traced, Traced.read, operands))
        base = operands[0]
        if len(operands) > 1:  # A certain operand may be complex.
            self._has_complex |= _has_complex([moved])
        # Indexing with a tensor or a list copies.
        if func not in VIEWS or (func is Tensor.__getitem__ and _shared_memory(moved, [base]) is None):
            return Traced(self, moved)
        if isinstance(moved, Value):
            view = Traced(self, moved, base.memory)
            if func not in MAY_COPY:
                view.source = base, move
            return view
        views = tuple(Traced(self, value, base.memory) for value in moved)
        for index, view in enumerate(views):
            view.source = base, partial(piece, move, index)
        return views

    def _write(self, func: Callable, pure: Callable, args: tuple, kwargs: dict[str, Any]) -> Tensor | None:
        """A call of `func`, which writes the result of `pure` to its first argument."""
        target = args[0]
        if isinstance(target, Traced) and target.memory.is_parameter:
            raise Refusal("the model writes to an uncertain parameter during its forward pass.")
        result = pure(*args, **kwargs) if func in ASSIGNMENTS else self._apply(pure, args, kwargs)
        result = result.to(target.dtype)
        if result.shape != target.shape:
            raise RuntimeError(f"cannot write a result of shape {result.shape} into {target.shape}")
        if not isinstance(result, Traced) and isinstance(target, Traced):
            raise Refusal("there is no rule for it in place. Write the step out of place.")
        if isinstance(target, Traced):
            target.write(result.value)
        elif result is not target:
            target = self._stand_ins.overwrite(target, result)
        return None if func is Tensor.__setitem__ else target


def piece(func: Callable, index: int, *tensors: Tensor) -> Tensor:
    """One of the results of a function that returns several, such as `split`."""
    return func(*tensors)[index]


def _has_complex(tree: Any) -> bool:
    return any(x.mean.is_complex() for x in find(Value, tree))


def _shared_memory(value: Value, operands: Sequence[Traced]) -> Memory | None:
    """The memory of the operand of which `value` is a view, if there is one."""
    storage = storage_id(value.mean)
    for x in operands:
        if storage_id(x.value.mean) == storage:
            return x.memory
    return None

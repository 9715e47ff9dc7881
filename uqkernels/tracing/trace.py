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
from uqkernels.structure.products import PRODUCTS
from uqkernels.structure.steps import value_of
from uqkernels.tracing import aliases, functions, steps, straight_through
from uqkernels.tracing.call import Call
from uqkernels.tracing.errors import Refusal, UnsupportedOpError, unsupported
from uqkernels.tracing.quantized import is_quantized
from uqkernels.tracing.rules import derivatives, rms_norm
from uqkernels.tracing.rules.composites import COMPOSITES, RANDOM, SPARSE
from uqkernels.tracing.rules.ragged import RAGGED
from uqkernels.tracing.rules.randomness import DRAWS, gaussian_draw
from uqkernels.tracing.rules.shapes import MAY_COPY, MOVES, VIEWS, Move, bind_move
from uqkernels.tracing.rules.tables import CASTS, LIKE_ANOTHER, METADATA
from uqkernels.tracing.rules.writes import ASSIGNMENTS, IN_PLACE, written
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

    The pass runs on a replica of the model that holds a `Traced` for each uncertain parameter. Code that
    reaches the original parameter instead, through a closure or a bound method, is caught by its identity,
    and a view of it by its storage.

    A rule has the signature of its torch function, takes a `Value` for each uncertain tensor, and returns
    a `Value`, or NotImplemented to leave the call to its rewrite, or else to `without_rule`.
    """

    # Functions that are written in terms of others, unless the engine has a rule for them.
    rewrites: Mapping[Callable, Callable] = RAGGED
    # Whether the engine carries slopes. Only then is a choice a constant, and a backward of any use.
    is_first_order = False

    def __init__(
        self, model: nn.Module, parameters: Mapping[int, Value], rules: Mapping[Callable, Callable]
    ) -> None:
        """`parameters` holds the value of each uncertain parameter, by the parameter's id."""
        super().__init__()
        self._rules, self._has_ended, self._defers = rules, False, True
        self._level, self._has_complex = transform_level(), False
        self.dependence = steps.Dependence(self.is_first_order)
        self._functions = functions.FunctionWatch(Trace.run.__code__)
        # Each uncertain parameter has the bit of its place in this list. The inputs' bits follow.
        self._source_ids = list(parameters)
        self._parameters = {
            key: Traced(self, x, Memory(1 << bit, is_parameter=True))
            for bit, (key, x) in enumerate(parameters.items())
        }
        self._weights = {id(x.value.mean): x for x in self._parameters.values()}
        self._aliases = aliases.Aliases(x.mean for x in parameters.values())
        # By storage: the certain tensor that covers all that took an uncertain value in place, and its value.
        self._overwritten: dict[int | None, tuple[Tensor, Traced]] = {}
        # Other tensors that are lifted by identity, as parameters are. No tensor may take over their ids.
        self._lifted: list[Tensor] = []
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
            # Traced tensors refer back to their trace. Without that cycle, memory is freed at once.
            self._parameters, self._models, self._has_ended = {}, self._models[:1], True
            self._weights, self._overwritten, self._lifted = {}, {}, []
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
        if id(tensor) in self._parameters:
            return self._parameters[id(tensor)]
        if type(tensor) is Traced or not self._is_alias(tensor):
            return tensor
        if self._is_overwritten(tensor):
            return self._cover(tensor)
        view: Any = self._aliases.rebuilt(tensor, lambda weight: self._weights[id(weight)])
        sources = sum(self._weights[id(weight)].memory.sources for weight in self._aliases.behind(tensor))
        return self._keep(tensor, Traced(self, view.value, Memory(sources, is_parameter=True)))

    def __torch_function__(self, func: Callable, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is functions.in_trace:
            return args[0]()
        kwargs = kwargs or {}
        is_uncertain = has_parameter = has_sparse = False
        if func in DRAWS and DRAWS[func](*args, **kwargs):
            if func is not gaussian_draw or func not in self._rules:
                raise unsupported(func, _NOISE, self._models)
            is_uncertain = True
        tensors = find(Tensor, (*args, *kwargs.values()))
        for tensor in tensors:
            if type(tensor) is not Traced:
                has_parameter |= id(tensor) in self._parameters or self._is_alias(tensor)
                has_sparse |= tensor.layout is not torch.strided
            elif tensor.owner is self:
                is_uncertain = True
            else:
                raise unsupported(func, _LEFT_OVER, self._models)
        if has_parameter:
            try:
                args, kwargs = replace(Tensor, self.lift, (args, kwargs))
            except Refusal as refusal:
                raise unsupported(func, str(refusal), self._models) from None
            tensors = find(Tensor, (args, kwargs))
        if has_parameter or is_uncertain or func in RANDOM:
            if func in _SHAPE_ONLY:
                return self.dispatch(func, args, kwargs)
            self.dependence.begin(func, tensors)
            if has_sparse and func in SPARSE:
                return SPARSE[func](*args, **kwargs)
            return self._follow(func, args, kwargs)
        if func in derivatives.BACKWARD and derivatives.lacks_graph(func, args):
            raise unsupported(func, derivatives.NO_GRAPH, self._models)
        result = func(*args, **kwargs)
        if self.dependence.stepped and func not in _SHAPE_ONLY:
            self.dependence.begin(func, tensors)
            if self.dependence.jumps:
                self.dependence.end(func, args, result)
        return result

    def _follow(self, func: Callable, args: tuple, kwargs: dict[str, Any]) -> Any:
        """A call that the model itself makes on uncertain values."""
        dependence, steps_before = self.dependence, self.dependence.count
        if func in straight_through.DETACHES and args:
            return straight_through.detach(func, args[0])
        if func in straight_through.SUMS and straight_through.may_be_part(dependence, args, kwargs):
            return straight_through.add_or_subtract(dependence, func, *args)
        if func in straight_through.SUBTRACTIONS_IN_PLACE and len(args) == 2:
            dependence.jumps |= straight_through.unrecognised(dependence, *args)
        try:
            result = self.dispatch(func, args, kwargs)
        except UnsupportedOpError as refusal:
            if func in RANDOM or (running := self._functions.innermost(self)) is None:
                raise
            # The backward of the `autograd.Function` around this call may know the slope.
            result = running.bypass(refusal, func, args, kwargs)
            dependence.step(func, kwargs, is_rounding=True)
        else:
            if dependence.count != steps_before:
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
            self._overwrite(tensor, value)

    def dispatch(self, func: Callable, args: tuple, kwargs: dict[str, Any]) -> Any:
        try:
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
        except Refusal as refusal:
            raise unsupported(func, str(refusal), self._models) from None

    def compute(self, func: Callable, args: tuple, kwargs: dict[str, Any]) -> Any:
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
            return self._move(func, *bind_move(func, args, kwargs))
        if func in PRODUCTS and any(map(is_quantized, (*args, *kwargs.values()))):
            if func is not F.linear:
                raise Refusal("a quantized weight has a rule only in F.linear.")
            return self._quantized_linear(*args, **kwargs)
        may_be_norm = func in rms_norm.STEPS and self._defers
        if may_be_norm and (step := rms_norm.recognise(func, args, kwargs)) is not None:
            return step
        values = replace(Traced, Traced.read, args)
        keywords = kwargs and replace(Traced, Traced.read, kwargs)
        # Rules are written for real numbers.
        is_real = not (
            self._has_complex and any(x.mean.is_complex() for x in find(Value, (values, keywords)))
        )
        result = self._rules[func](*values, **keywords) if is_real and func in self._rules else NotImplemented
        if result is NotImplemented and rewrite:
            return rewrite(*args, **kwargs)
        if result is NotImplemented and is_real and steps.is_flat(func, args, kwargs):
            self.dependence.step(func, kwargs)
            means, keywords = replace(Value, mean_of, (values, keywords))
            return func(*means, **keywords)
        if result is NotImplemented or (isinstance(result, Value) and result.mean.is_complex()):
            is_library_op = self.is_first_order and torch_internals.is_library_op(func)
            if is_library_op and not all(functions.has_gradients(func, args, kwargs).values()):
                raise Refusal(functions.NO_DERIVATIVE)
            result, operands = self.without_rule(func, values, keywords), find(Traced, (args, kwargs))
            self._has_complex |= any(x.mean.is_complex() for x in find(Value, [result]))
            return self._wrapped(func, result, lambda value: _shared_memory(value, operands))
        # As in torch, a function that has nothing to do returns the very tensor it was given.
        if args and result is values[0]:
            return args[0]
        if func in CASTS:
            result.note_cast_of(values[0])
        if isinstance(result, Value):
            return Traced(self, result)
        return self._wrapped(func, result, lambda _: None)

    def _wrapped(self, func: Callable, result: Any, memory: Callable[[Value], Memory | None]) -> Any:
        """`result` with a `Traced` for each value. Its ordinary tensors are masks or indices: steps."""
        wrapped = replace(Value, lambda value: Traced(self, value, memory(value)), result)
        if find(Tensor, [result]):
            self.dependence.step(func, {})
        return wrapped

    def _quantized_linear(self, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        if isinstance(weight, Traced) or is_quantized(input):
            raise Refusal("a quantized tensor has a rule only as the weight of F.linear.")
        x, offset = replace(Traced, lambda x: x.read().mean.detach(), (input, bias))
        out = F.linear(x, weight, offset)
        if isinstance(input, Traced):
            out = Traced(self, self.quantized_linear(out, input.read(), weight))
        # The layer has added the bias's mean, so this adds only its uncertainty.
        return out + (bias - offset).to(out.dtype) if isinstance(bias, Traced) else out

    def _move(self, func: Callable, move: Move, operands: list[Any]) -> Any:
        if find(Traced, move.settings):
            raise Refusal("an index, a size or a condition cannot be uncertain.")
        moved = self.move(move, replace(Traced, Traced.read, operands))
        base = operands[0]
        self._has_complex |= isinstance(moved, Value) and moved.mean.is_complex()
        # Indexing with a tensor or a list copies.
        if func not in VIEWS or (func is Tensor.__getitem__ and _shared_memory(moved, [base]) is None):
            return Traced(self, moved)

        def view(value: Value, window: Callable[[Tensor], Tensor]) -> Traced:
            out = Traced(self, value, base.memory)
            out.source = None if func in MAY_COPY else (base, window)
            return out

        if isinstance(moved, Value):
            return view(moved, move)
        return tuple(view(x, partial(piece, move, i)) for i, x in enumerate(moved))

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
            target = self._overwrite(target, result)
        return None if func is Tensor.__setitem__ else target

    def _is_alias(self, tensor: Tensor) -> bool:
        return bool(self._aliases.behind(tensor) or (self._overwritten and self._is_overwritten(tensor)))

    def _is_overwritten(self, tensor: Tensor) -> bool:
        entry = self._overwritten.get(storage_id(tensor))
        return entry is not None and aliases.overlap(entry[0], tensor)

    def _overwrite(self, target: Tensor, value: Traced) -> Traced:
        """Gives a certain tensor, and so each view of its memory, an uncertain value."""
        if (key := storage_id(target)) is None:
            raise Refusal("an uncertain value must stay dense.")
        if key in self._overwritten:
            self._cover(target).write(value.value)
        else:
            whole = aliases.covering(target)
            held: Any = value if whole is target else written(whole, aliases.window(whole, target), value)
            self._overwritten[key] = whole, self._keep(whole, Traced(self, held.value))
        return self._parameters[id(target)] if id(target) in self._parameters else self._cover(target)

    def _cover(self, tensor: Tensor) -> Traced:
        """Lifts a tensor whose storage has been written to, as a view of one value that covers both."""
        base, root = self._overwritten[storage_id(tensor)]
        if (whole := aliases.covering(base, tensor)) is not base:
            held: Any = aliases.overlaid(whole, whole, base, root)
            wider = self._keep(whole, Traced(self, held.value, root.memory))
            root.source = wider, aliases.window(whole, base)
            base, root = self._overwritten[storage_id(tensor)] = whole, wider
        if tensor is base:
            return root
        window: Any = aliases.window(base, tensor)
        view = Traced(self, window(root).value, root.memory)
        view.source = root, window
        return self._keep(tensor, view)

    def _keep(self, tensor: Tensor, lifted: Traced) -> Traced:
        self._lifted.append(tensor)
        self._parameters[id(tensor)] = lifted
        return lifted


def piece(func: Callable, index: int, *tensors: Tensor) -> Tensor:
    return func(*tensors)[index]


def _shared_memory(value: Value, operands: Sequence[Traced]) -> Memory | None:
    """The memory of the operand of which `value` is a view, if there is one."""
    storage = storage_id(value.mean)
    return next((x.memory for x in operands if storage_id(x.value.mean) == storage), None)

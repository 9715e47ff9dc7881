"""The model's own `autograd.Function`s and library ops, whose derivative is whatever their author gave them.

A trace sees the calls inside a Function's `forward`, and where it can follow them all, that gives the true
slope, also behind a gradient reversal. If one is a step or has no derivative, the Function is run again as a
single op, and its `backward` gives the slope.

Torch tells no mode that `Function.apply` was called, and patching it would reach other threads. So the
Function is found on the call stack, and its results are caught as its frame returns, as a profiler would.
That is done only for a Function inside which the trace has met a step or a refusal.
"""

import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from types import CodeType, FrameType
from typing import Any

import torch
from torch import Tensor, nn

from uqkernels._core import torch_internals
from uqkernels._core.trees import find, replace
from uqkernels.tracing.errors import Refusal, UnsupportedOpError, running_modules, unsupported
from uqkernels.tracing.traced import Traced

NO_DERIVATIVE = (
    "its result has no derivative, so the uncertainty would be lost. "
    'Give it one with a torch.autograd.Function, or use method="mc".'
)


class Apply:
    """`function.apply`, as a function that returns the results that have a derivative.

    Attributes:
        places: where those stand among the tensors that `function.apply` returned last.
    """

    def __init__(self, function: Any) -> None:
        self.function = function
        self.__name__ = f"{function.__name__}.apply"
        self.places: list[int] = []

    @property
    def has_jvp(self) -> bool:
        return self.function.jvp is not torch.autograd.Function.jvp

    @torch.enable_grad()
    def __call__(self, *args: Any, **kwargs: Any) -> list[Tensor]:
        # Autograd refuses a Function that writes to a leaf, so no operand of ours is changed.
        results = find(Tensor, [self.function.apply(*args, **kwargs)])
        self.places = [i for i, x in enumerate(results) if x.requires_grad]
        return [results[i] for i in self.places]


def is_foreign(func: Callable) -> bool:
    """Whether the derivative of `func` was written outside torch."""
    return isinstance(func, Apply) or torch_internals.is_library_op(func)


def has_gradients(func: Callable, args: tuple, kwargs: dict[str, Any]) -> dict[int, bool]:
    """Whether a foreign function's backward gives a gradient to each `Traced` operand, by its id."""
    if not isinstance(func, Apply) and not torch_internals.has_autograd_kernel(func):
        raise Refusal(NO_DERIVATIVE)
    with torch.inference_mode(False), torch.enable_grad():
        leaves = {
            id(x): x.read().mean.detach().clone().requires_grad_() for x in find(Traced, (args, kwargs))
        }
        args, kwargs = replace(Traced, lambda x: leaves[id(x)], (args, kwargs))
        try:
            outputs = [
                x for x in find(Tensor, [func(*args, **kwargs)]) if x.is_floating_point() or x.is_complex()
            ]
            if not outputs or not all(x.requires_grad for x in outputs):
                raise Refusal(NO_DERIVATIVE)
            cotangents = probes_like(outputs)
            once, scaled = (
                pull_back(outputs, list(leaves.values()), [scale * x for x in cotangents])
                for scale in (1, -4)
            )
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            raise Refusal(f'autograd cannot differentiate it: {error} Use method="mc".') from error
    for a, b in zip(once, scaled, strict=True):
        if a is not None and b is not None and differs(-4 * a, b, b.norm()):
            raise Refusal(
                'its backward is not linear in the gradient, so it is no derivative. Use method="mc".'
            )
    return {key: gradient is not None for key, gradient in zip(leaves, once, strict=True)}


def pull_back(outputs: Sequence[Tensor], leaves: Sequence[Tensor], cotangents: Sequence[Tensor]) -> Any:
    """The gradient of each leaf, or None. The cotangents are copied, as a backward may write to them."""
    copies = [x.clone() for x in cotangents]
    return torch.autograd.grad(outputs, leaves, copies, retain_graph=True, allow_unused=True)


def probes_like(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Standard normal numbers, the same at every call."""
    if any(map(torch_internals.is_fake, tensors)):
        return [torch.ones_like(x) for x in tensors]
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(x.shape, generator=generator, device="cpu").to(x) for x in tensors]


def differs(a: Tensor, b: Tensor, size: Tensor) -> bool:
    """Whether they are further apart than rounding explains. In a graph being traced, they never are."""
    tolerance = max(1e-2, 8 * torch.finfo(size.dtype).eps)
    return not torch_internals.is_fake(a) and bool((a - b).norm() > tolerance * size)


@dataclass
class Running:
    """A call of `function.apply`, inside which the trace has met a step or its `refusal`.

    Attributes:
        sources: the uncertain parameters and inputs that reached those calls.
        copies: the means that those calls were given. Native code may hold their addresses.
    """

    function: Any
    args: tuple
    kwargs: dict[str, Any]
    sources: int = 0
    refusal: UnsupportedOpError | None = None
    copies: list[Tensor] = field(default_factory=list)

    def bypass(self, refusal: UnsupportedOpError, func: Callable, args: tuple, kwargs: dict[str, Any]) -> Any:
        """Makes a refused call on the means, so that the Function's forward can go on."""
        self.refusal = self.refusal or refusal
        args, kwargs = replace(Traced, lambda x: x.read().mean.detach().clone(), (args, kwargs))
        self.copies += find(Tensor, (args, kwargs))
        return func(*args, **kwargs)

    def finish(self, trace: Any, results: list[Tensor]) -> None:
        """Gives the call's `results` the slopes of the Function's backward, or raises a `Refusal`."""
        func = Apply(self.function)
        dependence = trace.dependence
        args, kwargs = replace(Tensor, trace.lift, (self.args, self.kwargs))
        operands = find(Tensor, (args, kwargs))
        dependence.begin(func, operands)
        if self.sources & ~dependence.sources:
            raise Refusal("it reads an uncertain value that is not among its arguments.")
        has_gradient = has_gradients(func, args, kwargs)
        if not any(has_gradient.values()):
            raise Refusal(NO_DERIVATIVE)
        if not all(has_gradient.values()):
            # An operand without a gradient, such as a scale, counts as part of a choice.
            dependence.step(func, {})
            jumps = dependence.jumps
            dependence.begin(func, [x for x in operands if has_gradient.get(id(x))])
            dependence.jumps = jumps
        args, kwargs = replace(Traced, lambda x: x if has_gradient[id(x)] else x.read().mean, (args, kwargs))
        values = trace.dispatch(func, args, kwargs)
        for place, value in zip(func.places, values, strict=True):
            trace.substitute(results[place], value)


class FunctionWatch:
    """Finds the Functions that are running in one pass, and finishes each as it returns.

    Attributes:
        refused: each Function that neither the trace nor its own backward could follow, with the reason.
    """

    def __init__(self, boundary: CodeType) -> None:
        """The search stops at the frame that runs `boundary`, where the pass began."""
        self._boundary = boundary
        self._running: dict[FrameType, Running] = {}
        self.refused: list[tuple[Apply, str, list[nn.Module]]] = []

    def innermost(self, trace: Any) -> Running | None:
        """The Function that made the trace's call in progress, if any. It is watched from here on."""
        frame: Any = sys._getframe() if trace.is_first_order else None
        while frame is not None and frame.f_code is not self._boundary:
            if (call := torch_internals.applied_function(frame)) is not None:
                if frame not in self._running:
                    self._running[frame] = Running(*call)
                    _on_return(frame, partial(self._returned, trace))
                self._running[frame].sources |= trace.dependence.sources
                return self._running[frame]
            frame = frame.f_back
        return None

    def check(self, models: Sequence[nn.Module]) -> None:
        """Raises the first refusal. It could not be raised where it arose, in a hook of the interpreter."""
        for func, reason, inside in self.refused:
            raise unsupported(func, reason, models, inside)

    def _returned(self, trace: Any, frame: FrameType, results: Any) -> None:
        running = self._running.pop(frame)
        if results is None:  # The forward has raised.
            return
        try:
            in_trace(partial(running.finish, trace, find(Tensor, [results])))
        except (Refusal, UnsupportedOpError) as error:
            # If the Function only held a step, its traced result stands, and the output's check judges that.
            if running.refusal:
                reason = f"{error} The trace could not follow {running.refusal}"
                self.refused.append((Apply(running.function), reason, list(running_modules())))


def _on_return(frame: FrameType, action: Callable[[FrameType, Any], None]) -> None:
    """Calls `action(frame, result)` as the frame returns.

    This borrows the thread's profile hook until then, as debuggers and coverage use the trace hook. A native
    profiler such as cProfile could not be put back, so while one runs the trace hook is borrowed instead.
    """
    previous: Any = sys.getprofile()
    is_profiled = previous is not None and not callable(previous)

    def watch(current: FrameType, event: str, result: Any) -> Any:
        if current is not frame:
            return None
        if event == "return":
            set_hook(previous)
            action(frame, result)
        return watch

    set_hook: Callable = sys.setprofile
    if is_profiled:
        set_hook, previous = sys.settrace, sys.gettrace()
        frame.f_trace = watch
    set_hook(watch)


def in_trace(action: Callable[[], None]) -> None:
    """Runs `action` as a rule runs: inside the trace's handler, with the trace's mode switched off."""
    torch.overrides.handle_torch_function(in_trace, (), action)

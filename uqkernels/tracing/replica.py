"""The replica of a model that a trace runs, and the modules that it cannot run."""

import functools
import inspect
import weakref
from collections.abc import Callable
from types import FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.ao.quantization import FakeQuantizeBase, ObserverBase

from uqkernels._core import torch_internals
from uqkernels.hf.accelerate import HOOKED_FORWARD, is_offloaded
from uqkernels.tracing.aliases import Aliases
from uqkernels.tracing.errors import UnsupportedOpError, describe, paths_in
from uqkernels.tracing.names import is_wrapper
from uqkernels.tracing.overrides import override_for
from uqkernels.tracing.quantized import is_quantized_layer

# The attributes in which every module keeps its parameters, buffers, children and hooks.
_REGISTRIES = tuple(name for name, x in vars(nn.Module()).items() if isinstance(x, (dict, set)))
# The base class of torch's dropout layers, which has no public name, and the one activation that draws.
_NOISY = (nn.Dropout.__mro__[1], nn.RReLU)
_OFFLOADED = (
    "is offloaded by accelerate, so its weights exist only while it runs. Load the model with a device_map "
    "that offloads nothing, quantized if it would not fit."
)


def replicate(
    model: nn.Module, *, may_draw: bool = False, is_sampled: bool = False, shares_buffers: bool = False
) -> nn.Module:
    """`copy_tree`, after checking that the model can run.

    A trace cannot see a branch on `self.training`, so the replica's modules are put in evaluation mode. They
    stay in training mode only where the model's own noise is plainly what the user wants.

    Args:
        may_draw: whether the pass may draw noise, as dropout does.
        is_sampled: whether the pass runs on sampled parameters.
        shares_buffers: whether the pass may write to the model's own buffers, as a training step does.
    """
    modules = torch_internals.modules_of(model)
    # A model that is in training mode as a whole was more likely left so than meant to add noise to a sample.
    is_left_training = is_sampled and model.training
    for module in modules:
        if reason := _why_it_cannot_run(module, may_draw, is_left_training, shares_buffers):
            raise _refusal(model, module, reason)
    evaluates = is_left_training or not may_draw
    return copy_tree(modules, lambda x: x, evaluates=evaluates, shares_buffers=shares_buffers)


def copy_tree(
    modules: list[nn.Module],
    lift: Callable[[Tensor], Any],
    *,
    evaluates: bool = False,
    shares_buffers: bool = False,
) -> nn.Module:
    """A tree of new modules with the attributes of a model's `modules`, and `lift` applied to parameters.

    Whatever a forward pass sets on its modules, hooks included, stays with the replica. Tensors are shared,
    except for the buffers that a pass may write to, unless it `shares_buffers`.
    The replica runs eagerly and on this process alone, however the model was compiled or distributed.
    """
    replicas = {id(module): object.__new__(type(module)) for module in modules}
    aliases: Aliases | None = None
    for module in modules:
        replica = replicas[id(module)]
        state = vars(replica)
        # This leaves out what `module.compile()` has stored.
        state.update(nn.Module.__getstate__(module))
        for name in _REGISTRIES:
            state[name] = state[name].copy()
        parameters = torch_internals.own_parameters(replica)
        for name, x in parameters.items():
            parameters[name] = None if x is None else lift(x)
        children = torch_internals.own_children(replica)
        for name, child in children.items():
            children[name] = replicas.get(id(child))
        if not shares_buffers and writes_buffers(module):
            aliases = aliases or Aliases(torch_internals.parameters_of(modules[0]))
            for name, buffer in module.named_buffers(recurse=False):
                # A buffer that is a view of a parameter must stay one.
                setattr(replica, name, buffer if aliases.behind(buffer) else buffer.clone())
        if evaluates and module.training and not _keeps_mode(module):
            replica.training = False
        if isinstance(module, nn.RNNBase):
            # Setting one of its weights also writes to its list of them.
            state.update({name: x.copy() for name, x in state.items() if type(x) is list})
        state.update(_rebound(module, replica))
    return replicas[id(modules[0])]


def writes_buffers(module: nn.Module) -> bool:
    """Whether it may write to a buffer, as spectral norms do in training, and observers always."""
    if not torch_internals.own_buffers(module):
        return False
    return module.training or isinstance(module, (ObserverBase, FakeQuantizeBase))


def registries_of(module: nn.Module) -> list[dict | set]:
    """The live tables of a module's parameters, buffers, children and hooks."""
    state = vars(module)
    return [state[name] for name in _REGISTRIES]


class _Method:
    """A bound method that does not keep its module alive, so a replica is freed without the collector."""

    def __init__(self, func: Callable, module: nn.Module) -> None:
        self.__wrapped__, self._module = func, weakref.ref(module)

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(MethodType(self.__wrapped__, self))

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.__wrapped__(self._module(), *args, **kwargs)


_FUNCTIONS = frozenset({FunctionType, MethodType, _Method, functools.partial})


def _rebound(module: nn.Module, replica: nn.Module) -> dict[str, Callable]:
    """The replica's own functions: those of `module` uncompiled and bound to it, and its overrides."""
    if is_wrapper(module):
        return {"forward": _Method(_call_child, replica)}
    cls: Any = type(module)
    functions: dict[str, Any] = {
        name: _Method(_uncompiled(getattr(cls, name)), replica) for name in _compiled_methods(cls)
    }
    for name, attribute in vars(module).items():
        if type(attribute) not in _FUNCTIONS:
            continue
        func = functions[name] = _uncompiled(attribute)
        if isinstance(func, _Method):
            functions[name] = _Method(func.__wrapped__, replica)
        elif isinstance(func, MethodType) and func.__self__ is module:
            functions[name] = _Method(_uncompiled(func.__func__), replica)
        elif isinstance(func, functools.partial) and func.args and func.args[0] is module:
            # accelerate binds the `forward` of its hooks in this way.
            functions[name] = _Method(_without_first_argument(func), replica)
    if override := override_for(cls):
        method, replacement = override
        name = HOOKED_FORWARD if method == "forward" and HOOKED_FORWARD in functions else method
        # A method that was replaced on this one module may compute something else, so it is not overridden.
        own = getattr(functions.get(name), "__wrapped__", None)
        if name not in vars(module) or own is _uncompiled(getattr(cls, method)):
            functions[name] = _Method(replacement, replica)
    return functions


def _without_first_argument(func: functools.partial) -> Callable:
    """`func` as a function of its first argument, with the signature of the method that it wraps."""

    def method(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        return func.func(self, *func.args[1:], *args, **func.keywords | kwargs)

    wrapped = getattr(func, "__wrapped__", None)
    return functools.wraps(wrapped.__func__)(method) if isinstance(wrapped, MethodType) else method


@functools.lru_cache(1024)
def _compiled_methods(cls: type) -> list[str]:
    members = {name: x for base in reversed(cls.__mro__) for name, x in vars(base).items()}
    return [name for name, x in members.items() if _uncompiled(x) is not x]


def _call_child(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    return next(self.children())(*args, **kwargs)


def _uncompiled(func: Any) -> Any:
    """The function that was given to `torch.compile`, or else `func`."""
    home = func.__globals__.get("__name__", "") if inspect.isfunction(func) else ""
    is_compiled = home.startswith(torch_internals.COMPILER) and hasattr(func, "__wrapped__")
    return _uncompiled(func.__wrapped__) if is_compiled else func


def _why_it_cannot_run(
    module: nn.Module, may_draw: bool, is_left_training: bool, shares_buffers: bool
) -> str | None:
    if isinstance(module, torch.jit.ScriptModule):
        return "is TorchScript, whose calls cannot be seen. Pass the Python module."
    if isinstance(module, nn.DataParallel):
        return "copies parameters in native code, whose calls cannot be seen. Pass its .module."
    if is_offloaded(module):
        return _OFFLOADED
    if not module.training or is_wrapper(module):
        return None
    if not shares_buffers and getattr(module, "track_running_stats", False):
        return "is in training mode, and would update its running statistics. Call model.eval() first."
    if not may_draw and _has_own_dropout(module):
        return "has active dropout, so the result would be one random draw. Call model.eval() first."
    is_noisy = isinstance(module, _NOISY) and getattr(module, "p", 1) > 0
    if is_left_training and (is_noisy or _has_own_dropout(module)):
        return (
            "is in training mode with the rest of the model, and would add its noise to the posterior's. "
            "Call model.eval() first. To sample both, then put only the dropout layers back in training mode."
        )
    return None


def _refusal(model: nn.Module, module: nn.Module, reason: str) -> UnsupportedOpError:
    return UnsupportedOpError(f"{describe(paths_in(model)[id(module)], module)} {reason}")


def refuse_offloaded(model: nn.Module) -> None:
    """For code that reads a model's weights before it runs the model."""
    for module in torch_internals.modules_of(model):
        if is_offloaded(module):
            raise _refusal(model, module, _OFFLOADED)


def _keeps_mode(module: nn.Module) -> bool:
    """Whether a replica of it stays in training mode, if the module is.

    Torch's layers do, so that a trace can refuse their noise. So do quantized ones: in evaluation, a layer of
    bitsandbytes may repack its weight in a form that has no backward.
    """
    return _is_torch_layer(type(module)) or is_quantized_layer(module)  # type: ignore[arg-type]


def _has_own_dropout(module: nn.Module) -> bool:
    return isinstance(module, (nn.MultiheadAttention, nn.RNNBase)) and module.dropout > 0


@functools.lru_cache(1024)
def _is_torch_layer(cls: Any) -> bool:
    return issubclass(cls, _NOISY) or all(x.__module__.startswith("torch.") for x in cls.__mro__[:-1])

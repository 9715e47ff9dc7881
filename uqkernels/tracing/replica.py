"""The replica of a model that a trace runs, and the modules that it cannot run."""

import functools
import inspect
import warnings
import weakref
from collections.abc import Callable
from types import FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor, nn

from uqkernels._core import torch_internals
from uqkernels.tracing.errors import UnsupportedOpError, describe, paths_in
from uqkernels.tracing.names import is_wrapper
from uqkernels.tracing.overrides import override_for

# Where every module keeps its buffers, children and hooks.
_REGISTRIES = tuple(name for name, x in vars(nn.Module()).items() if isinstance(x, (dict, set)))


def replicate(model: nn.Module, lift: Callable[[Tensor], Tensor], *, may_draw: bool = False) -> nn.Module:
    """`copy_tree`, after checking that the model can run. Only a pass that `may_draw` can run dropout."""
    modules = torch_internals.modules_of(model)
    for module in modules:
        if reason := _objection(module, may_draw):
            raise UnsupportedOpError(f"{describe(paths_in(model)[id(module)], module)} {reason}")
    # With no uncertain parameter, the noise of training mode is what a pass that may draw is there for.
    if model.training and (not may_draw or any(lift(x) is not x for x in model.parameters())):
        _warn_of_training_mode(model, modules, may_draw)
    return copy_tree(modules, lift)


def copy_tree(modules: list[nn.Module], lift: Callable[[Tensor], Any]) -> nn.Module:
    """A tree of new modules with the attributes of a model's `modules`, and `lift` applied to parameters.

    Whatever a forward pass sets on its modules, hooks included, stays with the replica. No tensor is copied
    but the buffers of modules in training mode, which may write to them, as spectral normalization does.
    The replica runs eagerly and on this process alone, however the model was compiled or distributed.
    """
    replicas = {id(module): object.__new__(type(module)) for module in modules}
    for module in modules:
        replica = replicas[id(module)]
        state = vars(replica)
        # This leaves out what `module.compile()` has stored.
        state.update(nn.Module.__getstate__(module))
        for name in _REGISTRIES:
            state[name] = table.copy() if (table := state[name]) else type(table)()
        parameters, children = torch_internals.own_parameters(replica), torch_internals.own_children(replica)
        for name, x in parameters.items():
            parameters[name] = None if x is None else lift(x)
        for name, child in children.items():
            children[name] = replicas.get(id(child))
        for name, buffer in module.named_buffers(recurse=False) if module.training else ():
            setattr(replica, name, buffer.clone())
        state.update(_rebound(module, replica))
    return replicas[id(modules[0])]


class _Method:
    """A bound method that does not keep its module alive, so a replica is freed as soon as its pass ends."""

    def __init__(self, func: Callable, module: nn.Module) -> None:
        self.__wrapped__, self._module = func, weakref.ref(module)

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(MethodType(self.__wrapped__, self))

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.__wrapped__(self._module(), *args, **kwargs)


_FUNCTIONS = frozenset({FunctionType, MethodType, _Method})


def _rebound(module: nn.Module, replica: nn.Module) -> dict[str, Callable]:
    """The replica's own functions: those of `module` uncompiled and bound to it, and its overrides."""
    if is_wrapper(module):
        return {"forward": _Method(_call_child, replica)}
    cls: Any = type(module)
    functions: dict[str, Any] = {
        name: _Method(_uncompiled(getattr(cls, name)), replica) for name in _compiled_methods(cls)
    }
    for name in [name for name, x in vars(module).items() if type(x) in _FUNCTIONS]:
        func = functions[name] = _uncompiled(vars(module)[name])
        if isinstance(func, _Method):
            functions[name] = _Method(func.__wrapped__, replica)
        elif isinstance(func, MethodType) and func.__self__ is module:
            functions[name] = _Method(_uncompiled(func.__func__), replica)
    if override := override_for(cls):
        name, func = override
        # A method that was replaced on this one module may compute something else.
        own = getattr(functions.get(name), "__wrapped__", None)
        if name not in vars(module) or own is _uncompiled(getattr(cls, name)):
            functions[name] = _Method(func, replica)
    return functions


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


def _objection(module: nn.Module, may_draw: bool) -> str | None:
    if isinstance(module, torch.jit.ScriptModule):
        return "is TorchScript, whose calls cannot be seen. Pass the Python module."
    if isinstance(module, nn.DataParallel):
        return "copies parameters in native code, whose calls cannot be seen. Pass its .module."
    if not module.training or is_wrapper(module):
        return None
    if getattr(module, "track_running_stats", False):
        return "is in training mode, and would update its running statistics. Call model.eval() first."
    if not may_draw and _has_own_dropout(module):
        return "has active dropout, so the result would be one random draw. Call model.eval() first."
    return None


def _has_own_dropout(module: nn.Module) -> bool:
    return isinstance(module, (nn.MultiheadAttention, nn.RNNBase)) and module.dropout > 0


def _warn_of_training_mode(model: nn.Module, modules: list[nn.Module], may_draw: bool) -> None:
    """No trace sees a branch on `self.training`, nor noise from Python or NumPy behind one."""
    for module in modules:
        cls: type = type(module)
        if not module.training or not _reads_training(cls) or is_wrapper(module):
            continue
        # Torch's own layers draw only through functions that a trace refuses.
        draws = _has_own_dropout(module) or isinstance(module, nn.RReLU) or vars(module).get("p")
        if not cls.__module__.startswith("torch.nn.modules.") or (may_draw and draws):
            warnings.warn(
                f"the model is in training mode, and {describe(paths_in(model)[id(module)], module)} may "
                "compute something else there than in evaluation. Call model.eval() first. To sample "
                "dropout on purpose, then put only the dropout layers back in training mode.",
                stacklevel=2,
            )
            return


@functools.lru_cache(1024)
def _reads_training(cls: type) -> bool:
    bases = (base for base in cls.__mro__ if base is not nn.Module)
    methods = (inspect.unwrap(x) for base in bases for x in vars(base).values() if inspect.isfunction(x))
    return any("training" in x.__code__.co_names for x in methods if inspect.isfunction(x))

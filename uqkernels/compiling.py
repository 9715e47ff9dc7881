"""A Predictor under `torch.compile` and `torch.export`. Importing this file loads the compiler.

Dynamo cannot read the tracing core, so it is handed one opaque call. The stage after it runs that call on
fake tensors and records each torch function that the rules make: the graph holds our ops and no Python.
"""

import contextlib
import threading
import weakref
from collections.abc import Callable
from dataclasses import replace
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from uqkernels._core import torch_internals
from uqkernels._core.data import arguments_of
from uqkernels._core.trees import find
from uqkernels.covariances import Blocks, Factors, Independent
from uqkernels.moments import Moments
from uqkernels.pipeline import SERVED, Derived, Pipeline
from uqkernels.prediction.estimate import Estimate
from uqkernels.prediction.prediction import Prediction
from uqkernels.tracing.aliases import Aliases, contains
from uqkernels.tracing.call import Call
from uqkernels.tracing.errors import UnsupportedOpError
from uqkernels.tracing.readout import Reading
from uqkernels.tracing.replica import copy_tree
from uqkernels.tracing.state import ModelState


class Served(Protocol):
    """A Predictor."""

    model: nn.Module
    pipeline: Pipeline


# Of this thread's last recorded call, what a graph cannot return: its reading, and the kind of its factors.
_LAST = threading.local()
# An older compiler cannot read a module's `vars`.
_READS_VARS = torch.__version__ >= "2.13"
_FACTORS: dict[str, Any] = {x.__name__: x for x in (Independent, Blocks, Factors)}


def predict(
    predictor: Served, eagerly: Callable[..., Prediction], args: tuple, kwargs: dict[str, Any]
) -> Prediction:
    key, pipeline = id(predictor), predictor.pipeline
    if not torch.compiler.is_dynamo_compiling():  # Export may call a proxy of the Predictor.
        SERVED[key] = predictor
    if not pipeline.estimator.compiles(pipeline.posterior.form):
        if _is_exporting():
            raise ValueError(
                f'method="{pipeline.estimator.name}" cannot be exported here. Only '
                'method="moments" can, and a last layer that was solved by "direct" or "kronecker", '
                "without top_k."
            )
        return _uncompiled(eagerly, args, kwargs)
    _place_form(key)
    # Dynamo compiles again when something that it has read changes.
    watched = None if pipeline.calibration is None else id(pipeline.calibration)
    if torch.compiler.is_dynamo_compiling():
        _watch_model(key)
    inputs = [x for x in torch_internals.leaves((args, kwargs), Moments) if isinstance(x, Moments)]
    firsts = [[y is x for y in inputs].index(True) for x in inputs]
    mean, var, *tables = _estimate(key, watched, _tensors(predictor), args, kwargs, firsts)
    kind, *reading = _last_call()
    factors = _FACTORS[kind](*tables) if kind in _FACTORS else None
    estimate = Estimate(mean, var, tables[0] if tables and factors is None else None, factors=factors)
    return pipeline.prediction(estimate, Reading(*reading))


@torch.compiler.disable
def _uncompiled(func: Callable[..., Prediction], *args: Any) -> Prediction:
    return func(*args)


@torch_internals.constant_when_compiled
def _is_exporting() -> bool:
    """Asked outside the compiler, which in torch 2.11 always answers yes."""
    return torch.compiler.is_exporting()


@torch_internals.constant_when_compiled
def _watch_model(key: int) -> None:
    """Dynamo does not see the model run, so it does not know what the forward pass reads."""

    def make_check() -> Callable[[], bool]:
        predictor = SERVED[key]
        state = ModelState(predictor.model, predictor.pipeline.readout.output)
        # The Predictor owns the state, as the compiler's cache must not keep a model alive.
        predictor.pipeline.derived.states.append(state)
        reference = weakref.ref(state)
        return lambda: (alive := reference()) is not None and alive.is_current()

    torch_internals.compile_again_unless(make_check)


@torch_internals.constant_when_compiled
def _place_form(key: int) -> None:
    """Otherwise the graph would give it the calibration's prior, and move it, on every call."""
    with torch_internals.without_modes():
        SERVED[key].pipeline.request(SERVED[key].model, (), {})


@torch_internals.constant_when_compiled
def _last_call() -> tuple:
    shape, *rest = _LAST.reading
    return _LAST.kind, tuple(map(torch_internals.concrete, shape)), *rest


@torch_internals.constant_when_compiled
def _attribute_names(key: int) -> tuple[tuple[str, ...], ...]:
    """For each module, those that hold a tensor, or None and so perhaps one later."""
    tables = map(vars, SERVED[key].model.modules())
    return tuple(tuple(name for name, x in own.items() if isinstance(x, Tensor | None)) for own in tables)


def _tensors(predictor: Served) -> list[Tensor]:
    """All that the graph reads on every call. So it follows the weights, and squares them each time."""
    model, placed = predictor.model, predictor.pipeline.derived.placed
    if _READS_VARS or not torch.compiler.is_dynamo_compiling():
        values = [x for module in model.modules() for x in vars(module).values()]
    else:
        each = zip(model.modules(), _attribute_names(id(predictor)), strict=True)
        values = [getattr(module, name) for module, names in each for name in names]
    attributes = [x for x in values if isinstance(x, Tensor)]
    return [*model.parameters(), *model.buffers(), *attributes, *(placed[1].tensors() if placed else ())]


@torch.compiler.allow_in_graph
def _estimate(
    key: int, watched: Any, tensors: list[Tensor], args: tuple, kwargs: dict[str, Any], firsts: list[int]
) -> tuple[Tensor, ...]:
    """The mean, the variance, and the covariance or its factors.

    `firsts` names, for each `Moments` among the arguments, the first that was the same random variable.
    """
    inputs = [x for x in torch_internals.leaves((args, kwargs), Moments) if isinstance(x, Moments)]
    inputs = [Moments(*x) for x in inputs]
    shared = (inputs[i] for i in firsts)
    args, kwargs = torch_internals.map_leaves(
        lambda x: next(shared) if isinstance(x, Moments) else x, (args, kwargs), Moments
    )
    predictor = SERVED[key]
    is_fake = any(map(torch_internals.is_fake, find(Tensor, (tensors, args, kwargs))))
    if is_fake and not Call(predictor.model, args, kwargs, None).wants_grad():
        tensors = [x.detach() if x.requires_grad else x for x in tensors]
    model, pipeline = _holding(predictor, tensors)
    replaced = set(map(id, predictor.model.parameters())) - set(map(id, model.parameters()))
    with contextlib.ExitStack() as modes:
        if is_fake:
            modes.enter_context(torch_internals.known_as_compiling())
            modes.enter_context(_Recording(replaced, Aliases(predictor.model.parameters())))
        request = pipeline.request(model, *arguments_of(model, args, kwargs))
        estimate = pipeline.estimate(request)
    _LAST.reading, _LAST.kind = request.call.reading, type(estimate.factors).__name__
    return tuple(x for x in torch_internals.leaves(tuple(estimate), Tensor) if x is not None)


class _Recording(TorchFunctionMode):
    """Stands between the rules and the compiler."""

    def __init__(self, replaced: set[int], aliases: Aliases) -> None:
        super().__init__()
        self._replaced, self._aliases = replaced, aliases

    def __torch_function__(self, func: Callable, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # Export would make a nested graph of each change, and cannot load all of those. Detached weights
        # have the same effect.
        if torch_internals.sets_grad_mode(func):
            with torch_internals.unobserved():
                return func(*args, **(kwargs or {}))
        # Only the copy's parameters have variances.
        tensors = find(Tensor, (args, kwargs))
        real = (x for x in tensors if not torch_internals.is_fake(x))
        if any(type(x) is nn.Parameter or id(x) in self._replaced for x in tensors) or any(
            map(self._aliases.behind, real)
        ):
            raise UnsupportedOpError(
                "the model reaches a parameter through a closure or a bound method, which cannot be "
                "compiled. Read it from its module."
            )
        return func(*args, **(kwargs or {}))


def _holding(predictor: Served, tensors: list[Tensor]) -> tuple[nn.Module, Pipeline]:
    """Copies with `tensors` in place of their own, which keep nothing for later calls."""
    given = dict(zip(map(id, _tensors(predictor)), tensors, strict=True))
    # Inputs of a graph share no memory, so a view of a weight is taken again.
    aliases = Aliases(predictor.model.parameters())
    for x, weights in ((x, aliases.behind(x)) for x in _tensors(predictor)):
        if len(weights) == 1 and contains(weights[0], x) and x.dtype == weights[0].dtype:
            given[id(x)] = given[id(weights[0])].as_strided(x.shape, x.stride(), x.storage_offset())

    def swap(x: Tensor) -> Tensor:
        return given.get(id(x), x)

    model, placed = copy_tree(list(predictor.model.modules()), swap), predictor.pipeline.derived.placed
    for module in model.modules():
        for table in vars(module), torch_internals.own_buffers(module):
            table.update({name: swap(x) for name, x in table.items() if isinstance(x, Tensor)})
    derived = Derived(placed and (placed[0], placed[1].mapped(swap)))
    return model, replace(predictor.pipeline, derived=derived)

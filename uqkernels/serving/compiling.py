"""A Predictor under `torch.compile` and `torch.export`. Importing this file loads the compiler.

The compiler cannot read the engines, so it is handed one opaque call, and records the ops of the graph that
this call runs. That graph takes the model's tensors as inputs, so it follows their values. A guard compiles
again when anything else about the model changes.
"""

import weakref
from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from uqkernels._core import torch_internals
from uqkernels.estimators.pipeline import Pipeline
from uqkernels.prediction.estimate import Estimate
from uqkernels.prediction.prediction import Prediction
from uqkernels.serving.opaque import OpaqueProgram
from uqkernels.serving.program import Program
from uqkernels.serving.registry import registered
from uqkernels.serving.weights import Weights, check_traceable, predict
from uqkernels.structure.readout import Reading
from uqkernels.tracing.errors import UnsupportedOpError
from uqkernels.tracing.state.model import ModelState


class Served(Protocol):
    """A Predictor."""

    model: nn.Module
    pipeline: Pipeline


class _Compiled:
    """The graphs of a Predictor, for one state of its model."""

    def __init__(self, model: nn.Module, pipeline: Pipeline) -> None:
        check_traceable(model, pipeline)
        weights = Weights(model, pipeline.placed_form(model))
        self.pipeline = pipeline
        self.tensors = weights.tensors
        self.state: ModelState | None = None

        def function(*call: Any) -> Any:
            _, estimate, reading = predict(weights, pipeline, *call)
            shape = tuple(map(torch_internals.concrete, reading.shape))
            return tuple(estimate), (shape, *reading[1:])

        self.opaque = OpaqueProgram(Program(function, model))


def compiled_call(
    predictor: Served, eagerly: Callable[..., Prediction], args: tuple, kwargs: dict[str, Any]
) -> Prediction:
    """`eagerly` runs a call that cannot be one graph, if the compiler may break its own."""
    if not torch.compiler.is_dynamo_compiling():
        # `is_compiling` holds for the whole process, so it may be another thread that is tracing.
        is_exporting = torch_internals.dispatch_mode_active()
        return _exported_call(predictor, args, kwargs) if is_exporting else eagerly(args, kwargs)

    key, pipeline = id(predictor), predictor.pipeline
    torch_internals.count_compilations_apart(key)
    result = _prepare(key)
    if isinstance(result, int):
        compiled = pipeline.derived.compiled[result]
        result = compiled.opaque(compiled.tensors, args, kwargs)
    if isinstance(result, str):
        torch_internals.break_graph(result)
        return _uncompiled(eagerly, args, kwargs)
    estimate, reading = Estimate(*result[0]), Reading(*result[1])
    is_stale = None if pipeline.calibration is None else _is_stale(key, estimate.mean.detach())
    return pipeline.prediction(estimate, reading, is_stale)


def _exported_call(predictor: Served, args: tuple, kwargs: dict[str, Any]) -> Prediction:
    """Export has put stand-ins for the weights in the model. Its program keeps them as they are now."""
    pipeline = predictor.pipeline
    compiled = _Compiled(predictor.model, pipeline)
    estimate, reading = compiled.opaque.program(compiled.tensors, args, kwargs)
    is_stale = pipeline.is_stale(predictor.model)
    is_stale = None if is_stale is None else bool(is_stale)
    return pipeline.prediction(Estimate(*estimate), Reading(*reading), is_stale)


@torch_internals.constant_when_compiled
def _prepare(key: int) -> int | str:
    """The number of a new `_Compiled`, or why there can be none. The compiler only runs this."""
    predictor = registered(key)
    try:
        with torch_internals.without_modes():
            compiled = _Compiled(predictor.model, predictor.pipeline)
    except (UnsupportedOpError, ValueError) as refusal:
        return str(refusal)
    # The Predictor owns it, as the compiler's cache must not keep a model alive.
    table = predictor.pipeline.derived.compiled
    number = len(table)
    table[number] = compiled
    reference = weakref.ref(compiled)

    def is_current() -> bool:
        alive, owner = reference(), registered(key)
        if alive is None or alive.state is None or getattr(owner, "pipeline", None) is not alive.pipeline:
            return False
        return alive.state.is_current()

    def make_check() -> Callable[[], bool]:
        # Only now, as a hook that ran while the graph was traced may have changed its own variables.
        if alive := reference():
            alive.state = ModelState(registered(key).model, alive.pipeline.readout.output)
        return is_current

    torch_internals.compile_again_unless(make_check)
    return number


@torch.compiler.disable
def _uncompiled(func: Callable[..., Prediction], *args: Any) -> Prediction:
    return func(*args)


@torch.library.custom_op("uqkernels::is_stale", mutates_args=(), tags=torch.Tag.cudagraph_unsafe)
def _is_stale(key: int, like: Tensor) -> Tensor:
    """A compiled graph follows the weights, so each run compares them with the calibration."""
    predictor = registered(key)
    found = predictor.pipeline.is_stale(predictor.model)
    if isinstance(found, Tensor):
        return found.to(like.device)
    return like.new_full((), bool(found), dtype=torch.bool)


@_is_stale.register_fake
def _(key: int, like: Tensor) -> Tensor:
    return like.new_empty((), dtype=torch.bool)

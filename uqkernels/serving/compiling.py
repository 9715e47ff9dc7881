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
from uqkernels.pipeline import SERVED, Pipeline
from uqkernels.prediction.estimate import Estimate
from uqkernels.prediction.prediction import Prediction
from uqkernels.serving.program import Program, first_places, with_shared_moments
from uqkernels.serving.weights import Weights, predict
from uqkernels.structure.readout import Reading
from uqkernels.tracing.errors import UnsupportedOpError
from uqkernels.tracing.state import ModelState


class Served(Protocol):
    """A Predictor."""

    model: nn.Module
    pipeline: Pipeline


class _Compiled:
    """The graphs of a Predictor, for one state of its model.

    Attributes:
        results: by a number for each graph, what makes its result from its outputs. For a call that has no
            graph, the reason.
    """

    def __init__(self, model: nn.Module, pipeline: Pipeline) -> None:
        self.pipeline, self.results = pipeline, dict[int, Any]()
        weights = Weights(model, pipeline.placed_form(model))
        self.tensors = weights.tensors
        self.state: ModelState | None = None

        def function(tensors: list[Tensor], args: tuple, kwargs: dict[str, Any]) -> Any:
            with predict(weights, pipeline, tensors, args, kwargs) as (_, estimate, reading):
                shape = tuple(map(torch_internals.concrete, reading.shape))
                return tuple(estimate), (shape, *reading[1:])

        self.program = Program(function)


def compiled_call(
    predictor: Served, eagerly: Callable[..., Prediction], args: tuple, kwargs: dict[str, Any]
) -> Prediction:
    """`eagerly` runs a call that cannot be one graph, if the compiler may break its own."""
    pipeline = predictor.pipeline
    if not torch.compiler.is_dynamo_compiling():
        # Export has put stand-ins for the weights in the model. Its program keeps them as they are now.
        compiled = _Compiled(predictor.model, pipeline)
        estimate, reading = compiled.program(compiled.tensors, args, kwargs)
        is_stale = pipeline.is_stale(predictor.model)
        is_stale = None if is_stale is None else bool(is_stale)
        return pipeline.prediction(Estimate(*estimate), Reading(*reading), is_stale)

    key = id(predictor)
    result = number = _prepare(key)
    if isinstance(number, int):
        compiled = pipeline.derived.compiled[number]
        *outputs, marker = _in_graph(key, number, compiled.tensors, args, kwargs, first_places(args, kwargs))
        result = compiled.results[marker.shape[1]]
    if isinstance(result, str):
        torch_internals.break_graph(result)
        return _uncompiled(eagerly, args, kwargs)
    estimate, reading = result(outputs)
    is_stale = None if pipeline.calibration is None else _is_stale(key, outputs[0].detach())
    return pipeline.prediction(Estimate(*estimate), Reading(*reading), is_stale)


@torch_internals.constant_when_compiled
def _prepare(key: int) -> int | str:
    """The number of a new `_Compiled`, or why there can be none. The compiler runs this, unread."""
    predictor = SERVED[key]
    try:
        with torch_internals.without_modes():
            compiled = _Compiled(predictor.model, predictor.pipeline)
    except UnsupportedOpError as refusal:
        return str(refusal)
    # The Predictor owns it, as the compiler's cache must not keep a model alive.
    table, reference = predictor.pipeline.derived.compiled, weakref.ref(compiled)
    table[number := len(table)] = compiled

    def is_current() -> bool:
        alive = reference()
        is_in_use = alive is not None and key in SERVED and SERVED[key].pipeline is alive.pipeline
        return is_in_use and alive.state.is_current()  # type: ignore[union-attr]

    def make_check() -> Callable[[], bool]:
        # Only now, as a hook that ran while the graph was traced may have changed its own variables.
        if alive := reference():
            alive.state = ModelState(SERVED[key].model, alive.pipeline.readout.output)
        return is_current

    torch_internals.compile_again_unless(make_check)
    return number


@torch.compiler.allow_in_graph
def _in_graph(
    key: int, number: int, tensors: list[Tensor], args: tuple, kwargs: dict[str, Any], places: list[int]
) -> list[Tensor]:
    """The graph's outputs, and an empty tensor whose second size is the number of its entry in `results`."""
    compiled = SERVED[key].pipeline.derived.compiled[number]
    try:
        graph, inputs = compiled.program.prepared(tensors, *with_shared_moments(args, kwargs, places))
    except (UnsupportedOpError, ValueError) as refusal:
        outputs, result = [], str(refusal)
    else:
        outputs, result = graph.run(*inputs), graph.rebuild
    known = [n for n, x in compiled.results.items() if x == result] or [len(compiled.results) + 2]
    compiled.results[known[0]] = result
    return [*outputs, torch.empty(0, known[0])]


@torch.compiler.disable
def _uncompiled(func: Callable[..., Prediction], *args: Any) -> Prediction:
    return func(*args)


@torch.library.custom_op("uqkernels::is_stale", mutates_args=(), tags=torch.Tag.cudagraph_unsafe)
def _is_stale(key: int, like: Tensor) -> Tensor:
    """A compiled graph follows the weights, so each run compares them with the calibration."""
    found = SERVED[key].pipeline.is_stale(SERVED[key].model)
    return (
        found.to(like.device)
        if isinstance(found, Tensor)
        else like.new_full((), bool(found), dtype=torch.bool)
    )


@_is_stale.register_fake
def _(key: int, like: Tensor) -> Tensor:
    return like.new_empty((), dtype=torch.bool)

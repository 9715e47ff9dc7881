"""A Predictor as it is at one moment, for serving."""

from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from uqkernels._core import torch_internals
from uqkernels.estimators.pipeline import Pipeline
from uqkernels.ops.cache import weight_cache
from uqkernels.prediction.estimate import Estimate
from uqkernels.prediction.likelihoods import LIKELIHOODS
from uqkernels.prediction.prediction import Prediction
from uqkernels.serving.opaque import OpaqueProgram
from uqkernels.serving.program import Program
from uqkernels.serving.replay.replayer import Replayer
from uqkernels.serving.weights import Weights, check_traceable, predict, snapshot
from uqkernels.structure.readout import Reading
from uqkernels.tracing.errors import UnsupportedOpError


class Answers(NamedTuple):
    """Which statistics and decisions a frozen predictor gives."""

    has_logits: bool
    risk: float | None
    tolerance: float | None
    level: float | None
    false_alarm: float | None

    def names(self) -> tuple[str, ...]:
        names = ["decision", "probs", "entropy", "mutual_information"] if self.has_logits else ["mean", "var"]
        if self.risk is not None:
            names += ["abstain"]
        if self.level is not None:
            names += ["prediction_set"] if self.has_logits else ["low", "high"]
        if self.false_alarm is not None:
            names += ["novelty", "unfamiliar"]
        return tuple(names)

    def of(self, prediction: Prediction) -> list[Tensor]:
        """In the order of `names`."""
        if self.has_logits:
            found = [
                prediction.decision(),
                prediction.probs(),
                prediction.entropy(),
                prediction.mutual_information(),
            ]
        else:
            found = [prediction.mean, prediction.var]
        if self.risk is not None:
            found.append(prediction.abstain(self.risk, tolerance=self.tolerance))
        if self.level is not None and self.has_logits:
            found.append(prediction.prediction_set(self.level))
        elif self.level is not None:
            found += prediction.interval(self.level)
        if self.false_alarm is not None:
            found += prediction.novelty(), prediction.unfamiliar(self.false_alarm)
        return found


class FrozenPredictor(nn.Module):
    """What `Predictor.freeze` returns. Call it with the model's arguments, and it gives a dict of tensors.

    It runs graphs that it traces when it first meets a kind of arguments. It may be moved to another device.

    Attributes:
        output_names: the keys of that dict, in order.
    """

    def __init__(
        self,
        model: nn.Module,
        pipeline: Pipeline,
        risk: float | None,
        level: float | None,
        false_alarm: float | None,
        tolerance: float | None,
        portable: bool,
    ) -> None:
        super().__init__()
        likelihood = LIKELIHOODS.get(pipeline.likelihood or "")
        has_logits = likelihood is not None and likelihood.has_logits
        self._answers = Answers(has_logits, risk, tolerance, level, false_alarm)
        check_traceable(model, pipeline)
        _check_calibration(self._answers, pipeline, model)
        self.output_names = self._answers.names()
        self.training = False
        self._is_portable = portable
        with torch.inference_mode(False):
            # In a tuple the copy is no submodule, so `train` and `load_state_dict` do not reach it.
            self._snapshot = snapshot(model, pipeline)
        self._hold()

    def forward(self, *args: Any, **kwargs: Any) -> dict[str, Tensor]:
        if not torch.compiler.is_dynamo_compiling():
            return self._replayer(self._run_graph, (args, kwargs))
        torch_internals.count_compilations_apart(id(self))
        result = self._opaque(self._weights(), args, kwargs)
        if isinstance(result, str):
            torch_internals.break_graph(result)
            raise UnsupportedOpError(result)
        return result

    def _weights(self) -> list[Tensor]:
        return list(torch_internals.own_buffers(self).values())

    def _run_graph(self, args: tuple, kwargs: dict[str, Any]) -> dict[str, Tensor]:
        return self._opaque.program(self._weights(), args, kwargs)

    def __getstate__(self) -> dict[str, Any]:
        # `_hold` makes the graphs and the buffers again.
        buffers = torch_internals.own_buffers(self)
        state = super().__getstate__() | {"_opaque": None, "_replayer": None}
        return {name: {} if x is buffers else x for name, x in state.items()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._hold()

    def _apply(self, fn: Any, recurse: bool = True) -> "FrozenPredictor":
        # `.to()` ends here. The posterior follows the model's device, and keeps its own precision.
        torch_internals.convert(self._snapshot[0], fn)
        self._hold()
        return self

    def _hold(self) -> None:
        """Makes all tensors buffers, which the compiler and export then pass to the graph."""
        model, pipeline = self._snapshot
        answers = self._answers
        weights = Weights(model, pipeline.placed_form(model))
        tensors = [x.detach() for x in weights.tensors]
        weight_cache.declare_constant(x for x in tensors if x.is_cpu)
        torch_internals.own_buffers(self).clear()
        for name, x in zip(weights.names(), tensors, strict=True):
            self.register_buffer(name, x, persistent=False)

        def function(
            tensors: list[Tensor], args: tuple, kwargs: dict[str, Any], verdicts: list[Tensor] | None
        ) -> dict[str, Tensor]:
            used, estimate, reading = predict(
                weights,
                pipeline,
                tensors,
                args,
                kwargs,
                verdicts,
                needs_joint=False,
                needs_distance=answers.false_alarm is not None,
            )
            return dict(zip(answers.names(), answers.of(used.prediction(estimate, reading)), strict=True))

        program = Program(function, model, frozen_weights=tensors, is_portable=self._is_portable)
        self._opaque = OpaqueProgram(program)
        # A graph serves any sizes. For sizes that keep coming, a replay also spares its views and dispatch.
        self._replayer = Replayer()


def _check_calibration(answers: Answers, pipeline: Pipeline, model: nn.Module) -> None:
    """Asks a prediction of no examples, so that a missing or outdated calibration is refused at once."""
    if answers.tolerance is not None and answers.risk is None:
        raise ValueError("tolerance says which answers are wrong for a risk: give risk too")
    if answers.risk is None and answers.level is None and answers.false_alarm is None:
        return
    empty = torch.zeros(0, 2, device="cpu")
    estimate = Estimate(empty, empty, distance=empty if pipeline.features else None)
    prediction = pipeline.prediction(estimate, Reading(), pipeline.is_stale(model))
    noise = prediction.noise_var
    answers.of(replace(prediction, noise_var=None if noise is None else noise.mean().cpu()))

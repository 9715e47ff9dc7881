"""A Predictor as it is at one moment, for serving."""

import copy
import weakref
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from uqkernels._core import torch_internals
from uqkernels.likelihoods import LIKELIHOODS
from uqkernels.pipeline import Derived, Pipeline
from uqkernels.prediction.estimate import Estimate
from uqkernels.prediction.prediction import Prediction
from uqkernels.serving.program import Program, first_places, with_shared_moments
from uqkernels.serving.weights import Weights, predict
from uqkernels.structure.readout import Reading

# By its id, as the compiler can hand a number to `_in_graph`, but not an object.
_FROZEN: weakref.WeakValueDictionary[int, "FrozenPredictor"] = weakref.WeakValueDictionary()


class Answers(NamedTuple):
    """Which statistics and decisions a frozen predictor gives."""

    has_logits: bool
    risk: float | None
    tolerance: float | None
    level: float | None

    def names(self) -> tuple[str, ...]:
        names = ["decision", "probs", "entropy", "mutual_information"] if self.has_logits else ["mean", "var"]
        if self.risk is not None:
            names += ["abstain"]
        if self.level is not None:
            names += ["prediction_set"] if self.has_logits else ["low", "high"]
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
        if self.level is not None:
            found += (
                [prediction.prediction_set(self.level)]
                if self.has_logits
                else prediction.interval(self.level)
            )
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
        tolerance: float | None,
        portable: bool,
    ) -> None:
        super().__init__()
        likelihood = LIKELIHOODS.get(pipeline.likelihood or "")
        self._answers = Answers(likelihood is not None and likelihood.has_logits, risk, tolerance, level)
        _check(self._answers, pipeline, model)
        self.output_names, self._is_portable, self.training = self._answers.names(), portable, False
        with torch.inference_mode(False):
            # In a tuple the copy is no submodule, so `train` and `load_state_dict` do not reach it.
            self._snapshot = copy.deepcopy(model).requires_grad_(False), replace(pipeline, derived=Derived())
        self._hold()

    def forward(self, *args: Any, **kwargs: Any) -> dict[str, Tensor]:
        tensors = list(torch_internals.own_buffers(self).values())
        if torch.compiler.is_dynamo_compiling():
            outputs = _in_graph(id(self), tensors, args, kwargs, first_places(args, kwargs))
        else:
            outputs = self.outputs(tensors, args, kwargs)
        return dict(zip(self.output_names, outputs, strict=True))

    def outputs(self, tensors: list[Tensor], args: tuple, kwargs: dict[str, Any]) -> list[Tensor]:
        return self._program(tensors, args, kwargs)

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_program": None}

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
        (model, pipeline), answers = self._snapshot, self._answers
        weights = Weights(model, pipeline.placed_form(model))
        torch_internals.own_buffers(self).clear()
        for name, x in zip(weights.names(), weights.tensors, strict=True):
            self.register_buffer(name, x.detach(), persistent=False)

        def function(tensors: list[Tensor], args: tuple, kwargs: dict[str, Any]) -> list[Tensor]:
            with predict(weights, pipeline, tensors, args, kwargs) as (used, estimate, reading):
                return answers.of(used.prediction(estimate, reading))

        self._program = Program(function, is_portable=self._is_portable, has_gradients=False)
        _FROZEN[id(self)] = self


@torch.compiler.allow_in_graph
def _in_graph(
    key: int, tensors: list[Tensor], args: tuple, kwargs: dict[str, Any], places: list[int]
) -> list[Tensor]:
    """The compiler cannot read how graphs are traced and chosen. It only records the ops that they run."""
    return _FROZEN[key].outputs(tensors, *with_shared_moments(args, kwargs, places))


def _check(answers: Answers, pipeline: Pipeline, model: nn.Module) -> None:
    """Asks a prediction of no examples, so that a missing or outdated calibration is refused at once."""
    if answers.tolerance is not None and answers.risk is None:
        raise ValueError("tolerance says which answers are wrong for a risk: give risk too")
    if answers.risk is None and answers.level is None:
        return
    empty = torch.zeros(0, 2, device="cpu")
    prediction = pipeline.prediction(Estimate(empty, empty), Reading(), pipeline.is_stale(model))
    noise = prediction.noise_var
    answers.of(replace(prediction, noise_var=None if noise is None else noise.mean().cpu()))

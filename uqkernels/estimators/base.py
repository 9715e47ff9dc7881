"""What a Predictor, `generate`, `audit` and the compiler may ask of a method."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar

from torch import nn

from uqkernels.engines.moments.engine import MomentsEngine
from uqkernels.engines.moments.scales import Scales
from uqkernels.forms.base import Form
from uqkernels.prediction.estimate import Estimate
from uqkernels.tracing.call import Call


@dataclass(frozen=True)
class Request:
    """One call, with all that is uncertain about it.

    Attributes:
        form: on the device of the call's parameters. Without a posterior it is an empty diagonal.
        keeps_samples: whether a likelihood could use draws of the output.
        moments: keeps what the moments engine derives from the weights, from call to call.
        layer_scales: those of a calibration.
    """

    call: Call
    form: Form
    keeps_samples: bool
    moments: MomentsEngine
    layer_scales: Scales | None = None


@dataclass(frozen=True)
class Estimator(ABC):
    """A method with a Predictor's options. A new one needs a `name` and `estimate`.

    Attributes:
        default_samples: the posterior's number of draws, which stands for a `num_samples` of None.
        is_chosen: whether "auto" chose it, and not the user.
        calibrates: the field of a `Calibration` that is fitted for this method.
    """

    name: ClassVar[str]
    calibrates: ClassVar[str] = "scale"
    has_layer_scales: ClassVar[bool] = False

    num_samples: int | None = None
    top_k: int | None = None
    seed: int = 0
    default_samples: int = 32
    is_chosen: bool = False

    @property
    def count(self) -> int:
        return self.num_samples or self.default_samples

    @abstractmethod
    def estimate(self, request: Request) -> Estimate:
        """The distribution of the call's output, before any calibration of it."""

    def serves(self, form: Form) -> bool:
        return True

    def cost(self, form: Form, outputs: float) -> float:
        """In ordinary passes, for so many outputs per example. "auto" takes no method that costs infinity."""
        return math.inf

    def compiles(self, form: Form) -> bool:
        """Whether `estimate` can be recorded as one graph."""
        return False

    def chosen(
        self, model: nn.Module, form: Form, call: Call | None, outputs: int | None = None
    ) -> "Estimator":
        """The estimator that does the work for a call, or for all calls with so many `outputs`."""
        return self

    def restored(self, name: str) -> "Estimator | None":
        """The estimator that a file or a state dict names, if this one is it or could have chosen it."""
        return self if name == self.name else None

    def for_generation(self, form: Form) -> "Estimator":
        """The estimator for a step that describes a whole vocabulary, with a cache."""
        return self

    def sampled_model(self, model: nn.Module) -> nn.Module:
        """The model whose ordinary passes with sampled weights this method stands for, as in an audit."""
        return model

"""What a Predictor, `generate`, `audit` and the compiler may ask of a method."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, Protocol

from torch import Tensor, nn

from uqkernels._core.sizes import surely
from uqkernels.engines.adjoint.engine import Recording
from uqkernels.engines.moments.scales import Scales
from uqkernels.ops.rounded import Rounding
from uqkernels.posteriors.forms.base import Form
from uqkernels.prediction.covariances import Covariance
from uqkernels.prediction.estimate import MAX_JOINT_OUTPUTS, Estimate, examples_and_outputs
from uqkernels.prediction.likelihoods import Likelihood
from uqkernels.tracing.call import Call

# These are estimates anyway, so they take shortcuts unless they are told not to.
_FAST_BY_DEFAULT = ("margin", "tangents", "moments", "auto")


class Sink(Protocol):
    """Summarizes draws that are too many to keep, and becomes the estimate's `factors`.

    It is made with a point, and takes the draws' deviations from that point, [S, *shape]. If it `needs_mean`,
    the point must be the mean of the draws.
    """

    needs_mean: bool

    def add(self, deviations: Tensor) -> None: ...


@dataclass(frozen=True)
class Request:
    """One call, with all that is uncertain about it.

    Attributes:
        form: on the device of the call's parameters. Without a posterior it is an empty diagonal.
        likelihood: says which outputs belong to one decision, and so need their covariance.
        rounding: for a method that may round. None forbids it.
        layer_scales: the calibration's factors on the variances inside the model.
        sink: makes a `Sink` from the mean.
        fitted_state: what `Estimator.fit_state` gave the calibration.
        recording: the pass from which "auto" chose its method, which that method need not repeat.
        needs_joint: whether the covariance between an example's decisions may be read.
    """

    call: Call
    form: Form
    likelihood: Likelihood | None
    rounding: Rounding | None
    layer_scales: Scales | None = None
    sink: Callable[..., Sink] | None = None
    fitted_state: Tensor | None = None
    recording: Recording | None = None
    needs_joint: bool = True

    @property
    def applied(self) -> Likelihood | None:
        """After a pass: the likelihood, if it applies to the output that the call has."""
        return None if self.call.reading.objection else self.likelihood

    def is_joint(self, output: Tensor) -> bool:
        """Whether each example gets one covariance of all its outputs."""
        is_small = examples_and_outputs(output)[1] <= MAX_JOINT_OUTPUTS
        # Where nobody reads it, a graph is not tied to one side of the limit.
        return bool(is_small) if self.needs_joint else surely(is_small)


class EstimatesByPrior(NamedTuple):
    """A call's estimates under several prior precisions, from one pass. A method may give just one estimate.

    Attributes:
        covariances: from some rows and the outputs chosen in each, their covariance under each prior. It is
            None for a single estimate.
        estimate: from the index of a prior, and a request of the calibrated predictor if there is one yet.
        size: the number of elements that all this holds.
        state_sums: a row for each prior. `Estimator.fit_state` gets its total over the held-out data.
    """

    mean: Tensor
    covariances: Callable[[Tensor, Tensor], list[Covariance]] | None
    estimate: Callable[[int, Any], Estimate]
    size: int
    state_sums: Tensor | None = None

    def only(self) -> Estimate:
        return self.estimate(0, None)

    @classmethod
    def of(cls, each: list[Estimate]) -> "EstimatesByPrior":
        def covariances(rows: Tensor, chosen: Tensor) -> list[Covariance]:
            return [x.within_rows().select(rows, chosen) for x in each]

        size = sum(tensor.numel() for x in each for tensor in x.tensors())
        if len(each) == 1:
            return cls(each[0].mean, None, lambda *_: each[0], size)
        return cls(each[0].mean, covariances, lambda index, _: each[index], size)


@dataclass(frozen=True)
class Estimator(ABC):
    """A method with a Predictor's options. A new one needs a `name` and `estimate`.

    Attributes:
        default_samples: the posterior's number of draws, which stands for a `num_samples` of None.
        is_chosen: whether "auto" chose it, and not the user.
        precision: "fast", "full", or None for the method's default.
        has_variance, has_temperature, has_layer_scales: what a calibration fits.
        tempers_mean: whether the temperature divides `mean` itself, and not only the logits of `probs`.
        keeps_mean: whether its mean is the model's ordinary output.
        is_traceable: whether a graph of its ops gives what a call gives.
    """

    name: ClassVar[str]
    has_variance: ClassVar[bool] = True
    has_temperature: ClassVar[bool] = True
    tempers_mean: ClassVar[bool] = False
    has_layer_scales: ClassVar[bool] = False
    keeps_mean: ClassVar[bool] = False
    is_traceable: ClassVar[bool] = True

    num_samples: int | None = None
    top_k: int | None = None
    seed: int = 0
    default_samples: int = 32
    is_chosen: bool = False
    directions: int | None = None
    precision: str | None = None

    @property
    def is_fast(self) -> bool:
        """Whether it may take the shortcuts of docs/reference/precision.md."""
        return self.name in _FAST_BY_DEFAULT if self.precision is None else self.precision == "fast"

    def takes_shortcuts(self, form: Form) -> bool:
        """Whether its results with this form may differ from those of precision="full"."""
        return self.is_fast

    @property
    def count(self) -> int:
        return self.num_samples or self.default_samples

    def rounding(self, request: Request) -> Rounding | None:
        """What it gives its engine. In a correlated form large terms cancel, and rounding would show."""
        return request.rounding if self.is_fast and request.form.independent() is not None else None

    @abstractmethod
    def estimate(self, request: Request) -> Estimate:
        """The distribution of the call's output, before any calibration of it."""

    def by_prior(self, request: Request, priors: Sequence[float]) -> EstimatesByPrior:
        return EstimatesByPrior.of([self.estimate(request)])

    def fit_state(self, sums: Tensor) -> Tensor:
        """A few numbers of the method's own, from the `state_sums` that it gave for the held-out data."""
        raise NotImplementedError

    def plain(self, request: Request, mean: Tensor) -> Tensor:
        """The model's ordinary output, given the mean of this call's estimate."""
        return mean

    def serves(self, form: Form) -> bool:
        return True

    def has_gradients(self, form: Form) -> bool:
        """Whether the ops of `estimate` are themselves differentiable in the inputs, as a graph needs."""
        return False

    def for_model(self, model: nn.Module, form: Form) -> "Estimator":
        """The estimator that does the work in every call, if that is known before any."""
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

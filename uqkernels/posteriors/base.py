"""What all posteriors share."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

from torch import Tensor, nn

from uqkernels._core import migrations, storage
from uqkernels.posteriors.curvature.fit import Fit
from uqkernels.posteriors.curvature.options import Earlier, Options
from uqkernels.posteriors.features import FeatureStatistics
from uqkernels.posteriors.fingerprint import check_fitted_weights, weights_fingerprint
from uqkernels.posteriors.forms.base import Form
from uqkernels.posteriors.forms.rescaled import in_prior_units
from uqkernels.structure.readout import Facts
from uqkernels.tracing.call import check_model

_P = TypeVar("_P", bound="Posterior")


@dataclass(frozen=True)
class FitRecord:
    """What is recorded of a fit, beside its result. The defaults are for a posterior that was not fitted.

    Attributes:
        readout: how it read the model's output.
        num_samples: the number of draws that a Predictor takes by default.
        weights: the fingerprint of the model's parameters at the time.
        holds_examples: whether its inputs were so sparse or so few that the curvature gives them back.
        features: what `Prediction.novelty` measures from.
    """

    readout: Facts = field(default_factory=Facts)
    num_samples: int = 32
    weights: dict[str, Any] = field(default_factory=dict, repr=False)
    holds_examples: bool = False
    features: FeatureStatistics | None = field(default=None, repr=False)


class Posterior:
    """A Gaussian over some of a model's parameters, whose mean is the model's own values.

    Attributes:
        likelihood: the name of the likelihood with which it was fitted, or None.
        noise_var: for regression, the variance of the observation noise, or None.
        is_overfitted: whether the fit found that the model's errors on its real training targets may
            understate those on new ones. All that rests on the noise then raises, until `calibrate`.
    """

    likelihood: str | None = None
    noise_var: Tensor | None = None
    is_overfitted: bool = False

    def __init__(self, form: Form) -> None:
        self.form = form
        self.record = FitRecord()

    @property
    def holds_examples(self) -> bool:
        """Whether training examples could be read from its file, so that `save` needs `include_data`."""
        return self.form.holds_examples or self.record.holds_examples

    def save(self, path: storage.PathLike, *, include_data: bool = False) -> None:
        """Writes a safetensors file. If that is interrupted, a file already at `path` stays whole.

        A posterior that holds its training examples is refused, unless `include_data` is True.
        """
        storage.write(path, _kind(type(self)), packed(self, include_data))

    @classmethod
    def load(cls: type[_P], path: storage.PathLike) -> _P:
        """The posterior that `save` wrote. No code in the file is run."""
        return unpacked(storage.read(path, _kind(cls)), cls)

    def _pack(self) -> dict[str, Any]:
        """All but the attributes above, as JSON values and tensors, nested in any way."""
        raise TypeError(f"a {type(self).__name__} has no file format")

    @classmethod
    def _unpack(cls: type[_P], contents: dict[str, Any]) -> _P:
        """The inverse of `_pack`. A change to the layout needs a step in `_core/migrations.py`."""
        raise TypeError(f"a {cls.__name__} has no file format")


def record_fit(posterior: Posterior, fit: Fit, model: nn.Module, likelihood: str, samples: int = 32) -> None:
    """Gives the posterior what either Laplace fit has found, beside its form."""
    posterior.likelihood = likelihood
    posterior.noise_var = fit.noise_var
    posterior.is_overfitted = fit.is_overfitted
    posterior.record = FitRecord(
        fit.facts, samples, weights_fingerprint(model), fit.holds_examples, fit.features
    )


def update_options(posterior: Any, model: nn.Module, check_weights: bool, **options: Any) -> Options:
    """Those of a fit that adds to a fitted posterior, under its prior and its noise."""
    check_model(model, options["output"])
    check_fitted_weights(posterior.record.weights if check_weights else {}, model)
    prior = posterior.prior_precision
    scales = {name: x**-0.5 for name, x in prior.items()} if isinstance(prior, Mapping) else None
    earlier = Earlier(
        in_prior_units(posterior.form, scales), posterior.record.readout, posterior.record.features
    )
    noise = posterior.noise_var
    return Options(posterior.likelihood, prior_precision=prior, noise_var=noise, earlier=earlier, **options)


def record_update(posterior: Posterior, fit: Fit, model: nn.Module, earlier: Posterior) -> None:
    """`record_fit`, with what the earlier fit has found of the model and of its own data."""
    posterior.likelihood, posterior.noise_var = earlier.likelihood, earlier.noise_var
    posterior.is_overfitted = earlier.is_overfitted
    posterior.record = replace(
        earlier.record,
        weights=weights_fingerprint(model),
        holds_examples=earlier.record.holds_examples or fit.holds_examples,
        features=fit.features,
    )


def packed(posterior: Posterior, include_data: bool) -> dict[str, Any]:
    if posterior.record.holds_examples and not include_data:
        raise ValueError(
            "anyone with this posterior's file could read training examples from it, as it covers a layer "
            "that reads sparse inputs, rare ids, or no more examples than features. Fit a subset without "
            "that layer, such as the last layer of a deeper network, or pass include_data=True."
        )
    if posterior.holds_examples and not include_data:
        raise ValueError(
            "this posterior was solved exactly on few examples, so anyone with its file could read them, or "
            'their features. Fit with solver="kronecker", "cg" or "sgd", or pass include_data=True.'
        )
    return {
        "kind": _kind(type(posterior)),
        "contents": posterior._pack(),
        "likelihood": posterior.likelihood,
        "noise_var": posterior.noise_var,
        "is_overfitted": posterior.is_overfitted,
        "holds_examples": posterior.record.holds_examples,
        "readout": posterior.record.readout._asdict(),
        "weights": posterior.record.weights,
        "features": posterior.record.features and posterior.record.features.state(),
    }


def unpacked(state: dict[str, Any], cls: Any = None) -> Any:
    state = migrations.posterior(state)
    cls = cls or {_kind(x): x for x in Posterior.__subclasses__()}[state["kind"]]
    posterior = cls._unpack(state["contents"])
    posterior.likelihood = state["likelihood"]
    posterior.noise_var = state["noise_var"]
    posterior.is_overfitted = state["is_overfitted"]
    holds_examples = state["holds_examples"]
    if holds_examples is None:
        holds_examples = migrations.may_hold_examples(posterior)
    posterior.record = replace(
        posterior.record,
        readout=Facts(**state["readout"]),
        weights=state["weights"],
        holds_examples=holds_examples,
        features=state["features"] and FeatureStatistics(**state["features"]),
    )
    return posterior


def _kind(cls: type) -> str:
    """The name of the public class that this one is, or derives from."""
    return next((x for x in cls.__mro__ if Posterior in x.__bases__), cls).__name__

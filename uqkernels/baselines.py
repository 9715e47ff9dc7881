"""Methods to compare with. Each is a `Predictor`: it calibrates, saves, and returns a `Prediction`."""

from collections.abc import Iterable

from torch import nn

from uqkernels.engines.moments.activations import Variant
from uqkernels.estimators.baselines import Dropout, Ensemble, Mean, Streamlined, Tempered
from uqkernels.estimators.dropout import check_may_drop
from uqkernels.posteriors.diagonal import DiagonalPosterior
from uqkernels.prediction.likelihoods import likelihood_named
from uqkernels.predictor import Predictor
from uqkernels.tracing.call import Output, check_model

__all__ = ["DeepEnsemble", "MCDropout", "MeanNetwork", "Streamlining", "TemperatureScaling"]


class MeanNetwork(Predictor):
    """The model's ordinary output, with zero variance. `calibrate` fits the noise and the abstention rule."""

    def __init__(
        self,
        model: nn.Module,
        *,
        likelihood: str | None = None,
        output: Output = None,
        class_dim: int | None = None,
    ) -> None:
        super().__init__(model, None, Mean(), likelihood=likelihood, output=output, class_dim=class_dim)
        self._settings = {"likelihood": likelihood}


class TemperatureScaling(Predictor):
    """The logits over one temperature, which `calibrate` fits (Guo et al., 2017).

    Unlike other Predictors, it divides `mean` itself.
    """

    def __init__(
        self, model: nn.Module, *, likelihood: str, output: Output = None, class_dim: int | None = None
    ) -> None:
        if not likelihood_named(likelihood).has_logits:
            raise ValueError(f'likelihood must be "classification" or "multilabel", got {likelihood!r}')
        super().__init__(model, None, Tempered(), likelihood=likelihood, output=output, class_dim=class_dim)
        self._settings = {"likelihood": likelihood}


class Streamlining(Predictor):
    """Diagonal moments through locally linearized activations and norms (Li et al., 2025).

    Each switch turns on one part of Calibrated Variance Propagation. With all three, this is "moments".

    Args:
        exact_activations: Gaussian moments, in place of f(μ) and f′(μ)²v.
        expected_norms: a norm's denominator includes the variance of its input.
        per_layer_scales: `calibrate` fits a scale for each activation and norm, beside the output's.
    """

    def __init__(
        self,
        model: nn.Module,
        posterior: DiagonalPosterior | None = None,
        *,
        likelihood: str | None = None,
        output: Output = None,
        seed: int = 0,
        exact_activations: bool = False,
        expected_norms: bool = False,
        per_layer_scales: bool = False,
        class_dim: int | None = None,
        check_weights: bool = True,
    ) -> None:
        variant = Variant(exact_activations, expected_norms)
        method = Streamlined(variant=variant, has_layer_scales=per_layer_scales)
        super().__init__(
            model,
            posterior,
            method,
            likelihood=likelihood,
            output=output,
            class_dim=class_dim,
            seed=seed,
            check_weights=check_weights,
        )
        self._settings = {"likelihood": likelihood, "seed": int(seed), "per_layer_scales": per_layer_scales}
        self._settings |= vars(variant)


class MCDropout(Predictor):
    """Passes with the model's dropout turned on (Gal and Ghahramani, 2016). The model keeps its own mode.

    That covers dropout layers, the dropout inside attention and recurrent layers, and calls such as
    `F.dropout(x, p, self.training)`. BatchNorm stays as it is. It raises if the model runs no dropout.
    """

    def __init__(
        self,
        model: nn.Module,
        *,
        likelihood: str | None = None,
        output: Output = None,
        num_samples: int | None = None,
        seed: int = 0,
        class_dim: int | None = None,
    ) -> None:
        super().__init__(
            model,
            None,
            Dropout(),
            likelihood=likelihood,
            output=output,
            class_dim=class_dim,
            num_samples=num_samples,
            seed=seed,
        )
        check_may_drop(model)
        self._settings = {name: self._settings[name] for name in ("likelihood", "num_samples", "seed")}


class DeepEnsemble(Predictor):
    """An equal mixture of separately trained models (Lakshminarayanan et al., 2017)."""

    def __init__(
        self,
        model: Iterable[nn.Module],
        *,
        likelihood: str | None = None,
        output: Output = None,
        class_dim: int | None = None,
    ) -> None:
        members = (
            [model] if isinstance(model, nn.Module) and not isinstance(model, nn.ModuleList) else list(model)
        )
        if len(members) < 2:
            raise ValueError(f"an ensemble needs two or more models, got {len(members)}")
        for member in members:
            check_model(member, output)
        super().__init__(
            nn.ModuleList(members),
            None,
            Ensemble(),
            likelihood=likelihood,
            output=output,
            class_dim=class_dim,
        )
        self._settings = {"likelihood": likelihood}

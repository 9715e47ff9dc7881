"""Methods to compare with. Each is a `Predictor`: it calibrates, saves, and returns a `Prediction`."""

import copy
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from uqkernels._core.precision import variance_dtype
from uqkernels.engines.moments.activations import Variant
from uqkernels.engines.moments.engine import MomentsTrace
from uqkernels.engines.moments.scales import Scales
from uqkernels.engines.spread import Estimate, sample_moments
from uqkernels.methods import DROPOUTS
from uqkernels.posteriors.diagonal import DiagonalPosterior
from uqkernels.predictor import Predictor
from uqkernels.tracing.call import Call, Output, check_model
from uqkernels.tracing.replica import replicate

__all__ = ["DeepEnsemble", "MCDropout", "MeanNetwork", "Streamlining", "TemperatureScaling"]


class MeanNetwork(Predictor):
    """The model's ordinary output, with zero variance. `calibrate` fits the noise and the abstention rule."""

    def __init__(self, model: nn.Module, *, likelihood: str | None = None, output: Output = None) -> None:
        super().__init__(model, None, "moments", likelihood=likelihood, output=output)
        self._method, self._settings = "mean", {"likelihood": likelihood}

    def _estimate(self, call: Call, method: str, scales: Scales | None = None) -> Estimate:
        mean = _certain_pass(call, call.model)
        return Estimate(mean, torch.zeros_like(mean, dtype=variance_dtype(mean)))


class TemperatureScaling(MeanNetwork):
    """The logits over one temperature, which `calibrate` fits (Guo et al., 2017)."""

    _knob = "temperature"

    def __init__(self, model: nn.Module, *, likelihood: str, output: Output = None) -> None:
        if likelihood not in ("classification", "multilabel"):
            raise ValueError(f'likelihood must be "classification" or "multilabel", got {likelihood!r}')
        super().__init__(model, likelihood=likelihood, output=output)
        self._method = "temperature"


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
    ) -> None:
        super().__init__(model, posterior, "moments", likelihood=likelihood, output=output, seed=seed)
        self._variant, self._per_layer = Variant(exact_activations, expected_norms), per_layer_scales
        self._settings = {"likelihood": likelihood, "seed": self._seed, "per_layer_scales": per_layer_scales}
        self._settings |= vars(self._variant)


class MCDropout(Predictor):
    """Passes with the model's dropout turned on (Gal and Ghahramani, 2016). The model keeps its own mode."""

    def __init__(
        self,
        model: nn.Module,
        *,
        likelihood: str | None = None,
        output: Output = None,
        num_samples: int | None = None,
        seed: int = 0,
    ) -> None:
        super().__init__(
            model, None, "mc", likelihood=likelihood, output=output, num_samples=num_samples, seed=seed
        )
        if not any(map(_has_dropout, model.modules())):
            raise ValueError("model has no dropout with a rate above zero")
        self._settings = {name: self._settings[name] for name in ("likelihood", "num_samples", "seed")}

    def _bind(self, args: tuple, kwargs: dict[str, Any]) -> Call:
        replica = replicate(self.model, lambda x: x, may_draw=True)
        for module in replica.modules():
            # Attention layers read their dropout's rate, and apply it if they themselves are training.
            module.training |= any(map(_has_dropout, (module, *module.children())))
        return Call(replica, args, kwargs, self._output)


class DeepEnsemble(Predictor):
    """An equal mixture of separately trained models (Lakshminarayanan et al., 2017)."""

    def __init__(
        self, model: Iterable[nn.Module], *, likelihood: str | None = None, output: Output = None
    ) -> None:
        members = (
            [model] if isinstance(model, nn.Module) and not isinstance(model, nn.ModuleList) else list(model)
        )
        if len(members) < 2:
            raise ValueError(f"an ensemble needs two or more models, got {len(members)}")
        for member in members:
            check_model(member, output)
        super().__init__(nn.ModuleList(members), None, "mc", likelihood=likelihood, output=output)
        self._method, self._settings = "ensemble", {"likelihood": likelihood}

    def _estimate(self, call: Call, method: str, scales: Scales | None = None) -> Estimate:
        assert isinstance(call.model, nn.ModuleList)
        return sample_moments((_certain_pass(call, member) for member in call.model), keep_samples=True)

    def _monte_carlo(self, call: Call, num_samples: int, seed: int) -> Estimate:
        raise TypeError("an ensemble has no posterior for Monte Carlo to sample")


@torch.no_grad()
def _certain_pass(call: Call, model: nn.Module) -> Tensor:
    """A trace with nothing uncertain, which still refuses a model that draws noise."""
    if call.inputs:
        raise TypeError("this baseline cannot carry the variance of an input: pass its mean")
    call = copy.copy(call)
    call.model = model
    return MomentsTrace(model, {}, {}).run(call, {}, repeats=True)


def _has_dropout(module: nn.Module) -> bool:
    if isinstance(module, DROPOUTS):
        return module.p > 0
    return any("dropout" in name and isinstance(x, float) and x > 0 for name, x in vars(module).items())

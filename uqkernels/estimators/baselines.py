"""The estimators of the baselines."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from uqkernels._core.precision import variance_dtype
from uqkernels.engines.moments.activations import Variant
from uqkernels.engines.moments.engine import MomentsTrace
from uqkernels.estimators.base import Estimator, Request
from uqkernels.estimators.dropout import WithDropout
from uqkernels.estimators.moments import MomentPropagation
from uqkernels.estimators.monte_carlo import MonteCarlo
from uqkernels.estimators.sample_moments import sample_moments
from uqkernels.prediction.covariances import Certain
from uqkernels.prediction.estimate import Estimate
from uqkernels.tracing.call import Call


class Mean(Estimator):
    name = "mean"
    has_variance = has_temperature = False

    def estimate(self, request: Request) -> Estimate:
        mean = _certain_pass(request.call)
        var = torch.zeros_like(mean, dtype=variance_dtype(mean))
        return Estimate(mean, var, factors=Certain(var.reshape(-1, var.shape[-1] if var.dim() > 1 else 1)))


class Tempered(Mean):
    name = "temperature"
    has_temperature = tempers_mean = True


@dataclass(frozen=True)
class Streamlined(MomentPropagation):
    precision: str | None = "full"
    variant: Variant = MomentPropagation.variant
    has_layer_scales: bool = False  # type: ignore[misc]


class Dropout(MonteCarlo):
    def sampled_model(self, model: nn.Module) -> nn.Module:
        return WithDropout(model)


class Ensemble(Estimator):
    name = "ensemble"

    def estimate(self, request: Request) -> Estimate:
        members = request.call.model
        assert isinstance(members, nn.ModuleList)
        return sample_moments(
            lambda: (_certain_pass(request.call.with_model(x)) for x in members),
            len(members),
            request,
            correction=0,
        )

    def sampled_model(self, model: nn.Module) -> nn.Module:
        raise TypeError("an ensemble has no posterior for Monte Carlo to sample")


@torch.no_grad()
def _certain_pass(call: Call) -> Tensor:
    """A trace with nothing uncertain, which still refuses a model that draws noise."""
    if call.inputs:
        raise TypeError("this baseline cannot carry the variance of an input: pass its mean")
    return MomentsTrace(call.model, {}, {}).run(call, {}, repeats=True)

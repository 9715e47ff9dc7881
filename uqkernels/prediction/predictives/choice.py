"""Which predictive distribution serves an output."""

from collections.abc import Callable

from torch import Tensor

from uqkernels._core.graphs import is_in_graph
from uqkernels._core.torch_internals import transform_active
from uqkernels.backends.interface.softmax import FEW_CLASSES
from uqkernels.backends.selection import active_backend
from uqkernels.ops.fused import is_observed, needs_grad
from uqkernels.prediction.covariances import Certain
from uqkernels.prediction.estimate import Estimate
from uqkernels.prediction.likelihoods import (
    Classification,
    Heteroscedastic,
    Multilabel,
    Regression,
    likelihood_named,
)
from uqkernels.prediction.predictives.base import Predictive
from uqkernels.prediction.predictives.classes import (
    Bernoulli,
    Categorical,
    Summarized,
    Swept,
    SweptGaussian,
    SweptLabels,
)
from uqkernels.prediction.predictives.continuous import HeteroscedasticNormal, Normal
from uqkernels.prediction.summary import SoftmaxSummary

_PREDICTIVES: dict[str, Callable[..., Predictive]] = {
    Classification.name: Categorical,
    Multilabel.name: Bernoulli,
    Regression.name: Normal,
    Heteroscedastic.name: HeteroscedasticNormal,
}


def predictive(
    likelihood: str, output: Estimate, noise_var: Tensor | None, seed: int, temperature: float | None = None
) -> Predictive:
    if isinstance(output.factors, SoftmaxSummary):  # Its sums include the temperature.
        return Summarized(output, noise_var, seed)
    kind = _PREDICTIVES[likelihood_named(likelihood).name]
    if not isinstance(temperature, Tensor) and (swept := _sweep_for(kind, output)):
        return swept(output, noise_var, seed, temperature or 1.0)
    return kind(output.tempered(temperature), noise_var, seed)


def _sweep_for(kind: Callable[..., Predictive], output: Estimate) -> Callable[..., Predictive] | None:
    """The predictive that finds the statistics of this `kind` in one sweep, if any can."""
    mean, var, cov, indices, samples, factors, _ = output
    if kind not in (Categorical, Bernoulli) or isinstance(factors, Certain):
        return None
    tensors = mean, var, cov, samples, getattr(factors, "table", None)
    if needs_grad(tensors) or transform_active():
        return None
    is_gaussian = samples is None or factors is not None
    if kind is Bernoulli:
        return SweptLabels if is_gaussian else None
    if mean.dim() < 2 or indices is not None:
        return None
    if mean.shape[-1] <= FEW_CLASSES:
        return SweptGaussian if is_gaussian and mean.shape[-1] > 1 else None
    if mean.numel() == 0:
        return None
    if is_in_graph(mean):
        # Without a kernel, as in a portable graph, the reference would unroll its loop over the draws.
        return Swept if active_backend(mean) != "reference" else None
    return None if is_observed(tensors) else Swept

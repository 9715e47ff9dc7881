"""The variances that Bayes-by-Backprop layers have learned."""

from collections.abc import Container

from torch import Tensor, nn

from uqkernels._core.precision import widened
from uqkernels.jacobians.subsets import Subset, chosen_parameters
from uqkernels.nn.bayes import BayesLayer
from uqkernels.tracing.names import canonical_modules
from uqkernels.tracing.replica import replicate


def bayes_variances(model: nn.Module, subset: Subset) -> dict[str, Tensor]:
    parameters = chosen_parameters(model, subset)
    log_vars: dict[int, Tensor] = {}
    for path, layer in canonical_modules(model):
        for mean, log_var in layer.gaussians() if isinstance(layer, BayesLayer) else ():
            if log_vars.setdefault(id(mean), log_var) is not log_var:
                raise ValueError(f"{path!r} shares a mean with another layer, but has a variance of its own")
    variances = {
        name: widened(log_vars[id(x)].detach()).exp() for name, x in parameters.items() if id(x) in log_vars
    }
    if not variances:
        where = "subset" if log_vars else "model"
        raise ValueError(f"{where} has no BayesLinear or Bayes convolution. to_bayes converts a model.")
    return variances


def without_own_noise(model: nn.Module, uncertain: Container[int]) -> nn.Module:
    """`model`, or a replica of it in which a Bayes layer leaves its noise to the posterior.

    That is each layer whose weight and bias both have their ids among the `uncertain`.
    """

    def noisy(tree: nn.Module) -> list[BayesLayer]:
        layers = (x for x in tree.modules() if isinstance(x, BayesLayer) and x.mode != "mean")
        return [x for x in layers if all(id(mean) in uncertain for mean, _ in x.gaussians())]

    if not noisy(model):
        return model
    replica = replicate(model, lambda x: x, may_draw=True)
    for layer in noisy(replica):
        layer.mode = "mean"
    return replica

"""The variances that Bayes-by-Backprop layers have learned."""

from collections.abc import Mapping

from torch import Tensor, nn

from uqkernels._core.precision import widened
from uqkernels._core.torch_internals import own_buffers
from uqkernels.engines.jacobians.subsets import Subset, chosen_parameters
from uqkernels.nn.bayes import BayesLayer
from uqkernels.tracing.names import canonical_modules
from uqkernels.tracing.replica import copy_tree
from uqkernels.tracing.tree import ModelTree


def bayes_variances(model: nn.Module, subset: Subset) -> dict[str, Tensor]:
    parameters = chosen_parameters(model, subset)
    log_vars: dict[int, Tensor] = {}
    for path, layer in canonical_modules(model):
        if not isinstance(layer, BayesLayer):
            continue
        for mean, log_var in layer.gaussians():
            if log_vars.setdefault(id(mean), log_var) is not log_var:
                raise ValueError(f"{path!r} shares a mean with another layer, but has a variance of its own")
    variances = {
        name: widened(log_vars[id(x)].detach()).exp() for name, x in parameters.items() if id(x) in log_vars
    }
    if not variances:
        where = "subset" if log_vars else "model"
        raise ValueError(f"{where} has no BayesLinear or Bayes convolution. to_bayes converts a model.")
    return variances


def without_own_noise(tree: ModelTree, uncertain: Mapping[str, Tensor]) -> ModelTree:
    """`tree`, or that of a replica in which a Bayes layer leaves its noise to the posterior.

    That is each layer whose weight and bias are both among the `uncertain` parameters.
    """
    if not tree.derived(_noisy_layers):
        return tree
    ids = frozenset(map(id, uncertain.values()))
    return tree.derived(_with_means, ids) or tree


def _with_means(model: nn.Module, uncertain: frozenset[int]) -> ModelTree | None:
    def is_covered(layer: BayesLayer) -> bool:
        return all(id(mean) in uncertain for mean, _ in layer.gaussians())

    if not any(map(is_covered, _noisy_layers(model))):
        return None
    replica = copy_tree(list(model.modules()), lambda x: x)
    for module, copy in zip(model.modules(), replica.modules(), strict=True):
        # This replica serves many calls, so it must see what is written to the model's buffers.
        own_buffers(copy).update(own_buffers(module))
    for layer in filter(is_covered, _noisy_layers(replica)):
        layer.mode = "mean"
    return ModelTree(replica)


def _noisy_layers(model: nn.Module) -> list[BayesLayer]:
    return [x for x in model.modules() if isinstance(x, BayesLayer) and x.mode != "mean"]

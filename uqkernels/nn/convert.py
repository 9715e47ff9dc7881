"""Making a trained model variational, in place. Every check comes before the first change."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

from uqkernels._core import torch_internals
from uqkernels.nn.bayes import BayesConv2d, BayesLayer, BayesLinear, add_posterior
from uqkernels.nn.eve import EVE
from uqkernels.nn.variational import Model, check_model, check_variances

# The first product of each kind of feed-forward block. Classes are named, so that none need be imported.
_FIRST_PRODUCTS = {
    "torch.nn.modules.transformer.TransformerEncoderLayer": "linear1",
    "torch.nn.modules.transformer.TransformerDecoderLayer": "linear1",
    "transformers.models.bert.modeling_bert.BertIntermediate": "dense",
    "transformers.models.gpt2.modeling_gpt2.GPT2MLP": "c_fc",
}
_TRANSPOSED_LINEAR = "transformers.pytorch_utils.Conv1D"

# Exact types: a subclass may compute something else, or never be called. nn.MultiheadAttention's out_proj is
# one, and only its parameters are read.
_BAYESIAN: dict[type, type[BayesLayer]] = {nn.Linear: BayesLinear, nn.Conv2d: BayesConv2d}


def to_eve(
    model: Model,
    *,
    exclude: Iterable[str] = (),
    prior_var: float = 1.0,
    initial_var: float = 1e-2,
    log_var_bounds: tuple[float, float] | None = None,
) -> Model:
    """Give the feed-forward blocks of a torch.nn Transformer, BERT or GPT-2 Gaussian hidden units.

    Each block's first linear layer becomes an `EVE` with that layer as its mean. The block then computes what
    an `EVEFeedForward` does, and in "mean" mode what it did before. Returns `model`, changed in place.

    Args:
        exclude: paths of modules to leave as they are, with everything inside them.
        prior_var, initial_var, log_var_bounds: as in `EVE`.
    """
    modules = _included(model, exclude)
    sites = [
        (f"{path}.{name}".lstrip("."), block, name)
        for path, block in modules.items()
        for cls in type(block).__mro__
        if (name := _FIRST_PRODUCTS.get(_qualified(cls)))
    ]
    sites = [site for site in sites if site[0] in modules and not isinstance(modules[site[0]], EVE)]
    if not sites:
        raise ValueError(
            "model has no feed-forward block left to convert. to_eve knows those of torch.nn Transformers, "
            "BERT and GPT-2. In other models, put EVE or EVEFeedForward in place yourself."
        )
    for path, module in modules.items():
        if getattr(module, "chunk_size_feed_forward", 0):
            raise ValueError(f"{path!r} has a chunk_size_feed_forward, and each chunk would count as a use")
    linears = {path: modules[path] for path, _, _ in sites}
    _check_plain(model, linears)
    options = {"prior_var": prior_var, "initial_var": initial_var, "log_var_bounds": log_var_bounds}
    replacements = {linear: _as_eve(path, linear, options) for path, linear in linears.items()}
    for path, block, name in sites:
        setattr(block, name, replacements[linears[path]])
    _close_fast_paths(model, set(replacements.values()))
    return model


def to_bayes(
    model: Model,
    *,
    exclude: Iterable[str] = (),
    prior_var: float = 1.0,
    initial_var: float = 1e-5,
    local_reparam: bool = False,
) -> Model:
    """Turn each trainable `nn.Linear` and `nn.Conv2d` into a `BayesLinear` or a `BayesConv2d`.

    The trained parameters become the means, so the "mean" mode computes what the model did before. Frozen
    layers, subclasses and the projections of `nn.MultiheadAttention` stay certain. Returns `model`, changed
    in place.

    Args:
        exclude: paths of modules to leave as they are, with everything inside them.
        prior_var, initial_var, local_reparam: as in `BayesLinear`.
    """
    check_variances(prior_var, initial_var)
    layers = {
        path: module
        for path, module in _included(model, exclude).items()
        if type(module) in _BAYESIAN and module.weight.requires_grad
    }
    if not layers:
        raise ValueError("model has no trainable nn.Linear or nn.Conv2d left to convert")
    _check_plain(model, layers)
    for layer in set(layers.values()):
        # Changing the class keeps the layer's hooks, and every reference to it or to its parameters.
        layer.__class__ = _BAYESIAN[type(layer)]
        add_posterior(layer, prior_var, initial_var, local_reparam)
    _close_fast_paths(model, set(layers.values()))
    return model


def _included(model: nn.Module, exclude: Iterable[str]) -> dict[str, Any]:
    """The modules by path. One with several paths is under each, and is excluded by any."""
    check_model(model)
    if isinstance(exclude, str):
        raise TypeError(f"exclude must be a list of paths, such as [{exclude!r}]")
    modules = dict(model.named_modules(remove_duplicate=False))
    excluded: set[nn.Module] = set()
    for path in exclude:
        if path not in modules:
            raise ValueError(f"exclude names {path!r}, which is not a module of the model")
        excluded.update(modules[path].modules())
    return {path: module for path, module in modules.items() if module not in excluded}


def _check_plain(model: nn.Module, layers: dict[str, Any]) -> None:
    """Each layer runs its class's forward, on plain parameters that belong to no other module."""
    owners = defaultdict(list)
    for path, module in model.named_modules():
        for parameter in module.parameters(recurse=False):
            owners[id(parameter)].append((path, module))
    for path, layer in layers.items():
        remedy = f"Leave it out with exclude=[{path!r}]."
        if "forward" in vars(layer):
            raise ValueError(f"{path!r} has a patched forward, which would bypass the conversion. {remedy}")
        for x in (getattr(layer, "weight", None), getattr(layer, "bias", None)):
            if x is not None and type(x) is not nn.Parameter:
                raise ValueError(f"{path!r} has a pruned, parametrized or quantized weight. {remedy}")
            for other, module in owners[id(x)]:
                if module is not layer:
                    raise ValueError(
                        f"{path!r} is tied to {other!r}, and converting would undo that. {remedy}"
                    )


@torch.no_grad()
def _as_eve(path: str, linear: Any, options: dict[str, Any]) -> EVE:
    is_transposed = _qualified(type(linear)) == _TRANSPOSED_LINEAR
    if type(linear) is not nn.Linear and not is_transposed:
        raise ValueError(f"{path!r} is a {type(linear).__name__}, not a plain linear layer. Exclude it.")
    if torch_internals.has_forward_hooks(linear):
        raise ValueError(f"{path!r} has forward hooks, which would be lost. Add them after converting.")
    weight = linear.weight.T if is_transposed else linear.weight
    units, features = weight.shape
    eve = EVE(features, units, device=weight.device, dtype=weight.dtype, **options)
    eve.weight[:units] = weight
    eve.bias[:units] = 0 if linear.bias is None else linear.bias
    eve.weight.requires_grad = linear.weight.requires_grad
    eve.bias.requires_grad = (linear.weight if linear.bias is None else linear.bias).requires_grad
    eve.host_needs_tensors = True
    return eve.train(linear.training)


def _close_fast_paths(model: nn.Module, converted: set[Any]) -> None:
    """In evaluation, torch's encoder hands its layers' weights to one native call, and never calls them."""
    for module in model.modules():
        if isinstance(module, nn.TransformerEncoderLayer) and not converted.isdisjoint(module.modules()):
            module.activation_relu_or_gelu = 0  # Read only to choose that call.
        if isinstance(module, nn.TransformerEncoder) and not converted.isdisjoint(module.modules()):
            module.use_nested_tensor = False


def _qualified(cls: type) -> str:
    return f"{cls.__module__}.{cls.__qualname__}"

"""Making a trained model variational, in place. Every check comes before the first change."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import nn

from uqkernels._core import torch_internals
from uqkernels.nn import bayes
from uqkernels.nn.bayes import BayesLayer, add_posterior
from uqkernels.nn.eve import EVE
from uqkernels.nn.variational import Model, Variational, check_variances
from uqkernels.nn.weights import product_weights, warn_of_certain
from uqkernels.tracing.call import check_model
from uqkernels.tracing.names import class_name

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
_BAYESIAN: dict[type, type[BayesLayer]] = {
    nn.Linear: bayes.BayesLinear,
    nn.Conv1d: bayes.BayesConv1d,
    nn.Conv2d: bayes.BayesConv2d,
    nn.Conv3d: bayes.BayesConv3d,
    nn.ConvTranspose1d: bayes.BayesConvTranspose1d,
    nn.ConvTranspose2d: bayes.BayesConvTranspose2d,
    nn.ConvTranspose3d: bayes.BayesConvTranspose3d,
}
# A checkpoint of a converted model always has variances for these layers. For the other kinds, one that an
# earlier release saved has none.
_ALWAYS_CONVERTED = (nn.Linear, nn.Conv2d)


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

    A frozen layer stays frozen. A layer without a bias gets one, which starts at zero. Subclasses and layers
    with forward hooks are refused.

    Args:
        exclude: paths of modules to leave as they are, with everything inside them.
        prior_var, initial_var, log_var_bounds: as in `EVE`.
    """
    modules = _included(model, exclude)
    sites = [
        (f"{path}.{name}".lstrip("."), block, name)
        for path, block in modules.items()
        for cls in type(block).__mro__
        if (name := _FIRST_PRODUCTS.get(class_name(cls)))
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
    obstacles = _obstacles(model, linears)
    if obstacles:
        raise ValueError(next(iter(obstacles.values())))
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
    """Give each trainable linear layer and convolution Gaussian weights. Returns `model`, changed in place.

    The trained parameters become the means, so the "mean" mode computes what the model did before. Frozen
    layers, embeddings and norms stay certain. A warning names any other layer with weights that does, such
    as a subclass, a recurrent layer or `nn.MultiheadAttention`.

    A state dict without variances loads with `strict=False`, and sets the means. One with variances for
    `nn.Linear` and `nn.Conv2d` alone makes the other layers ordinary again, with a warning, so make the
    optimizer after loading.

    Args:
        exclude: paths of modules to leave as they are, with everything inside them.
        prior_var, initial_var, local_reparam: as in `BayesLinear`.
    """
    check_variances(prior_var, initial_var)
    modules = _included(model, exclude)
    layers = {path: x for path, x in modules.items() if _bayesian(x) and x.weight.requires_grad}
    obstacles = _obstacles(model, layers)
    for path, obstacle in obstacles.items():
        if isinstance(layers.pop(path), _ALWAYS_CONVERTED):
            raise ValueError(obstacle)
    if not layers:
        cause = f". {next(iter(obstacles.values()))}" if obstacles else ""
        raise ValueError(f"model has no trainable linear layer or convolution left to convert{cause}")
    converted = set(layers.values())
    for layer in converted:
        _make_bayesian(layer, prior_var, initial_var, local_reparam)
    _close_fast_paths(model, converted)
    optional = {layer for layer in converted if not isinstance(layer, _ALWAYS_CONVERTED)}
    for module in model.modules():
        if module in optional:
            module.follows_checkpoint = True  # type: ignore[assignment]
        elif not optional.isdisjoint(module.modules()):
            module.register_load_state_dict_pre_hook(follow_checkpoint)
    warn_of_certain(
        {
            path: module
            for path, module in modules.items()
            if not isinstance(module, Variational) and any(x.requires_grad for x in product_weights(module))
        },
        "to_bayes left these layers certain: {}. It converts plain linear layers and convolutions whose "
        "weights are their own, untied and unpruned. List a layer in exclude to accept that.",
        stacklevel=2,
    )
    return model


def follow_checkpoint(model: nn.Module, state: Mapping[str, Any], prefix: str, *_: Any) -> None:
    """A hook before a load, for a checkpoint that has variances only for the `_ALWAYS_CONVERTED` layers.

    The other layers were trained as ordinary ones, so they become ordinary again, until a checkpoint with
    their variances is loaded. Any other mismatch is reported by torch, as missing keys.
    """
    modules: dict[str, Any] = dict(model.named_modules(prefix=prefix[:-1], remove_duplicate=False))
    stored = {x for path, x in modules.items() if f"{path}.weight".lstrip(".") in state}
    varied = {x for path, x in modules.items() if f"{path}.weight_log_var".lstrip(".") in state}
    optional = {path: x for path, x in modules.items() if x in stored and hasattr(x, "follows_checkpoint")}
    bayesian = [x for x in varied if isinstance(x, BayesLayer)]
    if not bayesian:
        return
    returning = varied.intersection(optional.values())
    if returning:
        for layer in returning.difference(bayesian):
            _make_bayesian(layer, layer.prior_var, layer.initial_var, layer.local_reparam)
            layer.mode = bayesian[0].mode
        return
    certain = {path: x for path, x in optional.items() if isinstance(x, BayesLayer)}
    for layer in set(certain.values()):
        del layer.weight_log_var, layer.bias_log_var
        layer.__class__ = type(layer).__bases__[-1]
    warn_of_certain(
        certain,
        "the checkpoint has no variances for these layers, so they are certain, as when it was saved: {}. "
        "Make the optimizer after loading. To give them variances, call to_bayes again.",
        stacklevel=1,
    )


def _bayesian(module: nn.Module) -> type[BayesLayer] | None:
    if class_name(type(module)) == _TRANSPOSED_LINEAR:
        from uqkernels.nn.gpt2 import BayesGPT2Linear

        return BayesGPT2Linear
    return _BAYESIAN.get(type(module))


def _make_bayesian(layer: Any, prior_var: float, initial_var: float, local_reparam: bool) -> None:
    """Changing the class keeps the layer's hooks, and every reference to it or to its parameters."""
    layer.__class__ = _bayesian(layer)
    add_posterior(layer, prior_var, initial_var, local_reparam)


def _included(model: nn.Module, exclude: Iterable[str]) -> dict[str, Any]:
    """The modules by path. A module with several paths is listed under each, and any of them excludes it."""
    check_model(model, None)
    if isinstance(exclude, str):
        raise TypeError(f"exclude must be a list of paths, such as [{exclude!r}]")
    modules = dict(model.named_modules(remove_duplicate=False))
    excluded: set[nn.Module] = set()
    for path in exclude:
        if path not in modules:
            raise ValueError(f"exclude names {path!r}, which is not a module of the model")
        excluded.update(modules[path].modules())
    return {path: module for path, module in modules.items() if module not in excluded}


def _obstacles(model: nn.Module, layers: dict[str, Any]) -> dict[str, str]:
    """By path, why a layer cannot be converted: it must run its class's forward on parameters of its own."""
    owners = defaultdict(list)
    for path, module in model.named_modules():
        for parameter in module.parameters(recurse=False):
            owners[id(parameter)].append((path, module))

    def causes(layer: nn.Module) -> Iterator[str]:
        if "forward" in vars(layer):
            yield "has a patched forward, which would bypass the conversion"
        for x in (getattr(layer, "weight", None), getattr(layer, "bias", None)):
            if x is not None and type(x) is not nn.Parameter:
                yield "has a pruned, parametrized or quantized weight"
            for other, module in owners[id(x)]:
                if module is not layer:
                    yield f"is tied to {other!r}, and converting would undo that"

    return {
        path: f"{path!r} {cause}. Leave it out with exclude=[{path!r}]."
        for path, layer in layers.items()
        if (cause := next(causes(layer), None))
    }


@torch.no_grad()
def _as_eve(path: str, linear: Any, options: dict[str, Any]) -> EVE:
    is_transposed = class_name(type(linear)) == _TRANSPOSED_LINEAR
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

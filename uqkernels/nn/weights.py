"""Which of a model's tensors are the weights of products, and not biases, norms or embeddings.

The model is not run, so a tensor of an unknown module is judged by its shape and its name.
"""

import re
import warnings
from collections import defaultdict
from collections.abc import Iterator, Mapping

from torch import Tensor, nn
from torch.nn.utils.parametrize import ParametrizationList

from uqkernels.nn.bayes import BayesLayer

_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)
_PRODUCTS = (nn.Linear, nn.Bilinear, nn.RNNBase, nn.RNNCellBase, *_CONVOLUTIONS)
# Classes whose `weight` is a table or a scale. The names cover torch's own, and others' copies of them.
_NO_PRODUCT = re.compile(r"(Embedding(s|Bag)?|Norm(\dd)?)$")
_PACKED = re.compile(r"^(Linear|Conv|LSTM|GRU|RNN)(?!Packed)")
# Names of tensors that are added, not multiplied, as in bias_k, pos_embed and cls_token.
_ADDED = re.compile(r"(^|_)(bias(es)?(_|$)|(emb|embed|embeddings?|encoding|tokens?|pos|positions?|pe)$)")
_MOST_NAMED = 8


def product_weights(module: nn.Module) -> Iterator[Tensor]:
    """The module's own. A parametrized or pruned weight is given as the tensors that it is made from."""
    if isinstance(module, ParametrizationList):  # Its tensors count as those of the layer above it.
        return
    stored: dict[str, Tensor] = dict(module.named_parameters(recurse=False))
    stored |= {name: x for name, x in module.named_buffers(recurse=False) if name.endswith("weight")}
    for name, x in stored.items():
        # The older `weight_norm` stores a weight as lengths, `_g`, and directions, `_v`.
        is_length = name.endswith("_g") and f"{name[:-2]}_v" in stored
        is_variance = isinstance(module, BayesLayer) and name.endswith("_log_var")
        if not (is_length or is_variance) and _is_weight(module, re.sub("_(orig|v)$", "", name), x):
            yield x
    for name, steps in getattr(module, "parametrizations", {}).items():
        originals = list(steps.parameters(recurse=False))
        # The first of weight normalization's two holds the rows' lengths, and is a scale like a norm's.
        is_normalized = type(steps[0]).__name__ == "_WeightNorm"
        yield from (x for x in originals[is_normalized:] if _is_weight(module, name, x))


def _is_weight(module: nn.Module, name: str, x: Tensor) -> bool:
    if nn.parameter.is_lazy(x):  # It has no shape yet.
        return name == "weight" and isinstance(module, _PRODUCTS)
    if x.dim() < 2 or _ADDED.search(name):
        return False
    if isinstance(module, _PRODUCTS):
        return True
    if name == "weight" and any(_NO_PRODUCT.search(cls.__name__) for cls in type(module).__mro__):
        return False
    # A scale of shape [C, 1, 1] is a vector.
    return x.dim() == 2 or sum(size > 1 for size in x.shape) > 1


def is_packed(module: nn.Module) -> bool:
    """Whether it is one of torch's quantized layers, which keep their weights in no tensor."""
    cls = type(module)
    is_layer = cls.__module__.startswith("torch.ao.nn.") and _PACKED.search(cls.__name__) is not None
    return is_layer and next(module.parameters(), None) is None


def warn_of_certain(layers: Mapping[str, nn.Module], message: str, stacklevel: int) -> None:
    """Names `layers` by class and path, in place of the message's braces."""
    paths = defaultdict(list)
    for path, layer in layers.items():
        paths[type(layer).__name__].append(repr(path) if path else "the top level")
    if paths:
        names = "; ".join(f"{kind} at {_first_few(found)}" for kind, found in paths.items())
        warnings.warn(message.format(names), stacklevel=stacklevel + 1)


def _first_few(paths: list[str]) -> str:
    """A quantized language model has hundreds."""
    rest = len(paths) - _MOST_NAMED
    return ", ".join(paths[:_MOST_NAMED]) + (f" and {rest} more" if rest > 0 else "")

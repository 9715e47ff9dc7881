"""A model's last layer, and the features that it reads if the output is that layer's own rows."""

from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor, nn

from uqkernels._core.precision import without_autocast
from uqkernels._core.sizes import numel
from uqkernels._core.torch_internals import is_fake, require_later
from uqkernels.prediction.likelihoods import LIKELIHOODS
from uqkernels.structure.constants import version_of
from uqkernels.structure.parameters import LayerCall, ParameterRecorder
from uqkernels.structure.paths import Path, follow, places
from uqkernels.structure.products import Product
from uqkernels.structure.steps import Step
from uqkernels.tracing.call import Call
from uqkernels.tracing.errors import UnsupportedOpError, describe, paths_in
from uqkernels.tracing.rules.tables import spellings

_SUMS = frozenset(spellings("add add_ __add__ __radd__ __iadd__"))
# Linear in each channel, and alike for all, so they may be applied to the features instead.
_RESAMPLINGS = frozenset(
    spellings("interpolate " + " ".join(f"avg_pool{n}d adaptive_avg_pool{n}d" for n in (1, 2, 3)))
)


class LinearOutput(NamedTuple):
    """Says that an output is `features`, [B, T, D], times the weight of `product`, plus its bias.

    Attributes:
        is_tied: whether that weight is also an embedding table. Only `search` finds that out.
    """

    product: Product
    features: Tensor
    is_tied: bool = False


def search(call: Call, named: Iterable[Tensor] | None) -> tuple[Tensor, frozenset[int], LinearOutput | None]:
    """The call's output, the ids of its last layer's parameters, and whether it is linear in just those.

    That layer has the `named` parameters, or else those of the last products and all that are applied since.
    """
    recorder = ParameterRecorder(call)
    output, last, provenance = recorder.run()
    if named is not None:
        found = frozenset(map(id, named))
    else:
        found = provenance.parameters or frozenset(recorder.transformed)
    for module in (x for key, x in recorder.quantized.items() if key in found):
        raise UnsupportedOpError(
            f"the last layer, {describe(paths_in(*recorder.models)[id(module)], module)}, is quantized, so "
            "its weight cannot be uncertain. Leave it out of the quantization, or fit other "
            "parameters, such as an adapter's, with subset=."
        )
    if not found:
        raise ValueError("no parameter was seen to reach the output. Name the layer with last_layer=.")

    layer, family = provenance.layer, LIKELIHOODS.get(call.readout.likelihood or "")
    if layer is None or any(recorder.uses[key] != 1 for key in found):
        return output, found, None
    linear = _linear_output(output, last, layer, family is not None and not family.is_along_classes)
    if linear is None:
        return output, found, None
    product = linear.product
    is_tied = id(product.weight) in recorder.tables
    is_head = (
        found == {id(x) for x in (product.weight, product.bias) if x is not None}
        and (product.bias is None or product.bias.shape == (product.classes,))
        and (layer.is_linear or not is_tied)  # Monte Carlo tells a tied head from its table by `F.linear`.
    )
    return output, found, linear._replace(is_tied=is_tied) if is_head else None


def run_to_head(call: Call, weight: Tensor) -> tuple[Tensor, LinearOutput | None]:
    """The call's output, and whether it is still linear in the `weight` that a search has found."""
    output, last, provenance = ParameterRecorder(call, weight).run()
    return output, provenance.layer and _linear_output(output, last, provenance.layer, True)


def _linear_output(output: Tensor, last: Step, layer: LayerCall, by_element: bool) -> LinearOutput | None:
    """With one class, each element is a row of its own if the output is read `by_element`."""
    classes = layer.product.classes
    has_rows = output.dim() > 1 and output.shape[-1] == classes
    has_elements = classes == 1 and (output.dim() == 1 or (by_element and output.dim() > 1))
    if not (has_rows or has_elements) or version_of(layer.product.input) != layer.input_version:
        return None
    path = follow(last)
    if not has_rows:
        path = path._replace(moves=(*path.moves, lambda x: x[..., None]))
    with without_autocast(layer.product.input.device):
        found = _along(path, layer)
    if found is None:
        return None
    rows = numel(output.shape[1:-1] if has_rows else output.shape[1:])
    return found._replace(features=found.features.reshape(output.shape[0], rows, found.features.shape[-1]))


def _along(path: Path, layer: LayerCall) -> LinearOutput | None:
    """With the features, [..., D], of each row at the end of `path`, if each holds all classes in order."""
    source = path.source
    if source.func in _RESAMPLINGS and source.parents:
        found = _resampled(source, layer)
    else:
        product = layer.product if source is layer.step else _with_bias(source, layer)
        found = product and LinearOutput(product, product.rows())
    if found is None or (not path.moves and found.product.class_dim == -1):
        return found

    product, features = found.product, found.features
    shape = list(features.shape[:-1])
    shape.insert(features.dim() + product.class_dim, product.classes)
    moved = places(path.moves, shape, product.class_dim, features.device)
    if moved is None or not _is_in_order(moved.classes, product.classes):
        return None
    return LinearOutput(product, features.reshape(-1, features.shape[-1])[moved.rows])


def _with_bias(step: Step, layer: LayerCall) -> Product | None:
    """The layer's product, if `step` adds a parameter to it as its bias."""
    product, (args, kwargs) = layer.product, step.arguments
    if step.func not in _SUMS or kwargs or len(args) != 2 or len(step.parents) != 1:
        return None
    bias = args[1] if args[0] is step.parents[0] else args[0]
    is_bias = isinstance(bias, nn.Parameter) and bias.shape == (product.classes,) and product.class_dim == -1
    if not is_bias or product.bias is not None or follow(step.parents[0]) != Path(layer.step):
        return None
    return product._replace(bias=bias)


def _resampled(step: Step, layer: LayerCall) -> LinearOutput | None:
    """For a step that interpolates or pools a tensor with its classes second."""
    path = follow(step.parents[0])
    found = _along(path._replace(moves=(*path.moves, lambda x: x.movedim(1, -1))), layer)
    if found is None or found.features.dim() < 3:
        return None
    channels = found.features.movedim(-1, 1)
    # The bias is multiplied by a feature of ones, which must stay ones.
    if not _holds((step.applied(torch.ones_like(channels[:1, :1])) - 1).abs() < 1e-5):
        return None
    product = found.product._replace(class_dim=1 - channels.dim())
    return LinearOutput(product, step.applied(channels).movedim(1, -1))


def _is_in_order(numbers: Tensor | None, classes: int) -> bool:
    if numbers is None:
        return True
    return numbers.shape[0] == classes and _holds(numbers == torch.arange(classes, device=numbers.device))


def _holds(everywhere: Tensor) -> bool:
    """A trace has no values to tell from, so its graph makes the check when it runs."""
    if is_fake(everywhere):
        require_later(everywhere.all(), "the output is no longer made of whole rows of the last layer")
        return True
    return bool(everywhere.all())

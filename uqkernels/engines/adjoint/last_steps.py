"""What the adjoint's own record says of the steps from the last product to the output.

Each node notes the operation that made it, for `structure/paths.py` to follow. The slopes are those of the
sweep itself, so they also hold behind a straight-through estimator or a custom backward.
"""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from uqkernels.engines.adjoint.gradients import PerExampleGrad, total
from uqkernels.engines.adjoint.graph import Node, Recorded
from uqkernels.structure.paths import LastProduct, LastSteps, Path, follow, places
from uqkernels.structure.products import ARGUMENTS, Product, product_of
from uqkernels.tracing.rules.shapes import Move
from uqkernels.tracing.rules.tables import CASTS
from uqkernels.tracing.trace import mean_of


def noting(func: Callable, rule: Callable) -> Callable:
    """`rule`, which then also notes its operation."""

    def noted(*args: Any, **kwargs: Any) -> Any:
        result = rule(*args, **kwargs)
        # A cast that changes nothing returns its operand.
        if type(result) is not Recorded or result.node.operation or (args and result is args[0]):
            return result
        if func in ARGUMENTS:
            result.node.operation = _without_activations(product_of(func, args, kwargs))
        elif func not in CASTS or result.node.device == result.node.parents[0].device:
            result.node.operation = func
        return result

    return noted


def note(result: Any, operation: Callable) -> Any:
    """`result`, with a note that this function or move made it."""
    if type(result) is Recorded:
        is_where = isinstance(operation, Move) and operation.func in (torch.where, Tensor.where)
        result.node.operation = torch.where if is_where else operation
    return result


def last_steps(root: Node, names: Mapping[Node, Any]) -> LastSteps:
    """For an output with one row of classes per example. `names` has those of the uncertain parameters."""
    path = follow(root, _chain_rule)
    slopes = None if path.slopes is None else path.slopes.flatten(1)
    has_product = isinstance(path.source.operation, Product)
    return LastSteps(slopes, _last_product(path, names) if has_product else None)


def _without_activations(product: Product | None) -> Product | None:
    """A note keeps an input alive only where the sweep does too: for an uncertain `F.linear`."""
    if product is None or (isinstance(product.weight, Recorded) and _is_linear(product)):
        return product
    return Product(None, *product[1:])


def _is_linear(product: Product) -> bool:
    return not product.is_transposed and product.convolve is None


def _chain_rule(node: Node, operand: int, slopes: Tensor | None) -> Tensor | None:
    """An elementwise step's Jacobian is diagonal, so its backward pass also carries slopes forward."""
    parent = node.parents[operand]
    if node.pull is None or parent.device != node.device or parent.dtype.is_complex or node.dtype.is_complex:
        return None
    slopes = torch.ones(node.shape, dtype=node.dtype, device=node.device) if slopes is None else slopes
    gradient = node.pull(PerExampleGrad.whole(slopes.to(node.dtype)[None]))[operand]
    return None if gradient is None else total([gradient])[0, 0]


def _last_product(path: Path, names: Mapping[Node, Any]) -> LastProduct | None:
    """None unless each example's logits lie in one row of the product, and in the same columns for all."""
    product, shape = path.source.operation, path.source.shape
    weight = mean_of(product.weight).detach()
    weight = weight.T if product.is_transposed else weight.flatten(1)
    rows = classes = None
    if path.moves or len(shape) != 2:
        found = places([*path.moves, lambda x: x.flatten(1)], shape, product.class_dim, path.source.device)
        if found is None:
            return None
        rows, classes = found

    features = {}
    if _is_linear(product):
        if name := _name(product.weight, names):
            inputs = mean_of(product.input).reshape(-1, weight.shape[1])
            features[name] = inputs if rows is None else inputs[rows]
        if (name := _name(product.bias, names)) and product.bias.mean.shape == weight.shape[:1]:
            features[name] = weight.new_ones(shape[0] if rows is None else rows.shape[0], 1)
    return LastProduct(weight if classes is None else weight[classes], classes, features)


def _name(operand: Any, names: Mapping[Node, Any]) -> str | None:
    """Of an uncertain parameter. An uncertain input has a number instead."""
    name = names.get(operand.node) if isinstance(operand, Recorded) else None
    return name if isinstance(name, str) else None

"""How a recorded pass gets from its last product to its output.

After that product a model may select some logits, as a language model does with label words, and apply
functions element by element, such as a soft cap. Each node notes the step that made it, and the notes are
read back from the output. So the result follows from what the model did, and not from the values it gave.
"""

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from uqkernels._core.sizes import surely
from uqkernels._core.torch_internals import is_fake, require_later
from uqkernels.engines.adjoint.gradients import PerExampleGrad, total
from uqkernels.engines.adjoint.graph import Node, Recorded
from uqkernels.tracing.rules.shapes import JOINS, Move
from uqkernels.tracing.rules.tables import CASTS, spellings
from uqkernels.tracing.trace import mean_of

_MATMULS = frozenset(spellings("matmul __matmul__ mm"))
_CONVOLUTIONS = frozenset[Callable]({F.conv1d, F.conv2d, F.conv3d})
_PRODUCTS = _MATMULS | _CONVOLUTIONS | {F.linear}
_SUMS = frozenset(spellings("add sub subtract"))
# These work element by element, though torch does not tag an op of their name as pointwise.
_UNTAGGED = CASTS | frozenset(
    spellings("where subtract multiply divide true_divide __rsub__ __rdiv__ __pow__ __rpow__ arctan arcsinh")
    + spellings("gelu softsign tanhshrink logsigmoid hardswish")
)
# An ending is a few steps. Without a limit, the search would follow a recurrence to its start.
_MOST_STEPS = 32


class LastProduct(NamedTuple):
    """The product that gives each example's C logits.

    Attributes:
        weight: [C, D], the rows of its weight that those logits use.
        classes: [C], the numbers of those rows, or None if they are all rows in order.
        features: for its weight and its bias by name, where they are uncertain, what each multiplies in each
            example: [B, D] and [B, 1].
    """

    weight: Tensor
    classes: Tensor | None
    features: dict[str, Tensor]


class LastSteps(NamedTuple):
    """To first order, the output is `slopes` times some earlier logits, which may come from a `product`.

    Attributes:
        slopes: [B, C], or None if they are all 1.
    """

    slopes: Tensor | None = None
    product: LastProduct | None = None


class _ProductStep(NamedTuple):
    """`input` is kept only where the sweep keeps it too. `class_dim` is the result's, from the end."""

    matrix: Tensor
    class_dim: int
    input: Tensor | None = None
    weight: Node | None = None
    bias: Node | None = None


class _Path(NamedTuple):
    """A tensor as `moves` of the `source`, times `slopes` in its own shape."""

    source: Node
    moves: tuple[Move, ...] = ()
    slopes: Tensor | None = None


def noting(func: Callable, rule: Callable) -> Callable:
    """`rule`, which then also notes its step."""

    def noted(*args: Any, **kwargs: Any) -> Any:
        result = rule(*args, **kwargs)
        # A cast that changes nothing returns its operand.
        if type(result) is Recorded and result.node.step is None and not (args and result is args[0]):
            result.node.step = _product_step(func, args, kwargs) if func in _PRODUCTS else func
        return result

    return noted


def note(result: Any, step: Callable) -> Any:
    """`result`, with a note that the function or move `step` made it."""
    if type(result) is Recorded:
        is_where = isinstance(step, Move) and step.func in (torch.where, Tensor.where)
        result.node.step = torch.where if is_where else step
    return result


def last_steps(root: Node, names: Mapping[Node, Any]) -> LastSteps:
    """For an output with one row of classes per example. `names` has those of the uncertain parameters."""
    path = _follow(root, _MOST_STEPS, {})
    slopes = None if path.slopes is None else path.slopes.flatten(1)
    step = path.source.step
    return LastSteps(slopes, _last_product(step, path, names) if isinstance(step, _ProductStep) else None)


def _product_step(func: Callable, args: tuple, kwargs: dict[str, Any]) -> _ProductStep | None:
    given = dict(zip(("input", "weight", "bias"), args, strict=False)) | kwargs
    input, weight, bias = mean_of(given["input"]), given.get("weight"), given.get("bias")
    if weight is None:
        return None
    matrix = mean_of(weight)
    if func in _MATMULS:
        return _ProductStep(matrix.T, -1)
    if func in _CONVOLUTIONS:
        is_grouped = matrix.shape[1] != input.shape[1]
        return None if is_grouped else _ProductStep(matrix, 1 - matrix.dim())
    weight_node, bias_node = (x.node if isinstance(x, Recorded) else None for x in (weight, bias))
    return _ProductStep(matrix, -1, input if weight_node else None, weight_node, bias_node)


def _follow(node: Node, steps: int, known: dict[Node, _Path]) -> _Path:
    """The longest path of moves and elementwise steps, at most so many, by which one tensor makes `node`."""
    if node not in known:
        known[node] = (_through(node, steps, known) if steps and node.parents else None) or _Path(node)
    return known[node]


def _through(node: Node, steps: int, known: dict[Node, _Path]) -> _Path | None:
    """The path that ends with this node's own step, or None if that step starts one."""
    step = node.step
    if isinstance(step, Move) and step.func not in JOINS:
        before = _follow(node.parents[0], steps - 1, known)
        return _Path(
            before.source, (*before.moves, step), None if before.slopes is None else step(before.slopes)
        )
    if not callable(step) or isinstance(step, Move) or not _is_elementwise(step):
        return None
    if step in CASTS and node.device == node.parents[0].device:
        return _follow(node.parents[0], steps - 1, known)

    # An uncertain bias adds little, and the other operands must all be functions of one tensor.
    operands = {
        i: x for i, x in enumerate(node.parents) if x.parents or len(x.shape) > 1 or step not in _SUMS
    }
    if any((x.shape, x.device) != (node.shape, node.device) for x in operands.values()):
        return None
    if any(x.dtype.is_complex for x in (node, *operands.values())):
        return None
    paths = {i: _follow(x, steps - 1, known) for i, x in operands.items()}
    if len({(x.source, x.moves) for x in paths.values()}) != 1:
        return None
    slopes = [_times_slope(node, i, x.slopes) for i, x in paths.items()]
    return next(iter(paths.values()))._replace(slopes=sum(slopes[1:], slopes[0]))


def _times_slope(node: Node, operand: int, slopes: Tensor | None) -> Tensor:
    """An elementwise step's Jacobian is diagonal, so its backward pass also carries slopes forward."""
    assert node.pull is not None
    slopes = torch.ones(node.shape, dtype=node.dtype, device=node.device) if slopes is None else slopes
    gradient = node.pull(PerExampleGrad.whole(slopes.to(node.dtype)[None]))[operand]
    assert gradient is not None
    return total([gradient])[0, 0]


@functools.cache
def _is_elementwise(func: Callable) -> bool:
    op = getattr(torch.ops.aten, getattr(func, "__name__", "").strip("_"), None)
    overloads = [getattr(op, name) for name in op.overloads()] if callable(op) else []
    # `max` and `min` also name reductions, whose results the caller tells by their shape.
    return func in _UNTAGGED or any(torch.Tag.pointwise in x.tags for x in overloads)


def _last_product(step: _ProductStep, path: _Path, names: Mapping[Node, Any]) -> LastProduct | None:
    """None unless each example's logits lie in one row of the product, and in the same columns for all."""
    shape, weight = path.source.shape, step.matrix.detach().flatten(1)
    if path.moves or len(shape) != 2:
        if (places := _places(path, step.class_dim)) is None:
            return None
        rows, classes = places
    else:
        rows = classes = None

    features = {}
    if step.input is not None and isinstance(name := names.get(step.weight), str):
        inputs = step.input.reshape(-1, weight.shape[1])
        features[name] = inputs if rows is None else inputs[rows]
    if (
        step.bias is not None
        and step.bias.shape == weight.shape[:1]
        and isinstance(name := names.get(step.bias), str)
    ):
        features[name] = weight.new_ones(shape[0] if rows is None else rows.shape[0], 1)
    return LastProduct(weight if classes is None else weight[classes], classes, features)


def _places(path: _Path, class_dim: int) -> tuple[Tensor, Tensor | None] | None:
    """Each example's row of the product, [B], and `LastProduct.classes`, from moves of their numbers."""
    shape, options = list(path.source.shape), {"dtype": torch.int32, "device": path.source.device}
    columns = torch.arange(shape[class_dim], **options).view(-1, *[1] * (-1 - class_dim))
    shape[class_dim] = 1
    rows = torch.arange(math.prod(shape), **options).view(shape)
    rows, columns = rows.expand(path.source.shape), columns.expand(path.source.shape)
    for move in path.moves:
        rows, columns = move(rows), move(columns)
    rows, columns = rows.flatten(1), columns.flatten(1)
    is_all = surely(columns.shape[1] == path.source.shape[class_dim])
    # Views keep the strides of zero with which the numbers were repeated, and so show the order.
    is_repeated = (surely(columns.shape[0] == 1) or surely(columns.stride(0) == 0)) and surely(
        rows.stride(1) == 0
    )
    if is_repeated and surely(columns.stride(1) == 1) and is_all:
        return rows[:, 0], None
    if is_repeated:
        return rows[:, 0], columns[0]
    is_regular = ((rows == rows[:, :1]) & (columns == columns[:1])).all()
    if is_fake(is_regular):
        require_later(
            is_regular, "a graph cannot follow logits that are selected in another way for each example"
        )
        return rows[:, 0], columns[0]
    is_in_order = (columns[0] == torch.arange(columns.shape[1], device=columns.device)).all()
    is_regular, is_in_order = torch.stack([is_regular, is_in_order]).tolist()
    return (rows[:, 0], None if is_all and is_in_order else columns[0]) if is_regular else None

"""The features that a model's last layer reads, and which of them each element of the output comes from.

They are taken from a pass that is made anyway, by any engine.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from uqkernels._core.sizes import numel, same_shape, surely
from uqkernels.structure.layouts import main_parent
from uqkernels.structure.products import ARGUMENTS, CONVOLUTIONS, channel_dim
from uqkernels.structure.record import Recorder
from uqkernels.structure.steps import Step
from uqkernels.tracing.rules.shapes import Move
from uqkernels.tracing.traced import Traced

# A layer is known by the numbers of its features and its outputs. Unlike its weight, which an engine may
# replace or sample, those are the same in every pass.
Layer = tuple[int, int]

_PRODUCTS = CONVOLUTIONS | ARGUMENTS.keys()


class Features(NamedTuple):
    """`rows` is [N, D]. `sources` expands to the output, and holds the number of each element's row."""

    rows: Tensor
    sources: Tensor
    layer: Layer


class FeatureTap:
    """Watches the first pass of a call that comes to an end.

    Args:
        layer: the last layer, if it is known. Then nothing is recorded until the pass reaches it.
    """

    def __init__(self, layer: Layer | None) -> None:
        self.is_waiting = True
        self._layer = layer
        self._found: tuple[Tensor, list[tuple[Step, Sequence[int]]]] | None = None

    def watch(self, run: Callable[[], tuple[Tensor, Any]]) -> tuple[Tensor, Any]:
        """`run()`, whose first result is the output."""
        with _LayerRecorder(self._layer) as recorder:
            result = run()
        self.is_waiting = False
        path = [recorder.finish(result[0])[-1].step]
        while path[0].parents:
            path.insert(0, main_parent(path[0]))
        input = _input_of(path[0].func, *path[0].arguments) if path[0].order in recorder.products else None
        if input is not None:
            input = input.read().mean if isinstance(input, Traced) else input
            self._found = input, [(step, recorder.shapes[step.order]) for step in path]
        return result

    def take(self) -> Features | None:
        """What the pass showed, once. None if its output comes from no linear layer or convolution."""
        if self._found is None:
            return None
        (input, path), self._found = self._found, None
        (product, shape), output = path[0], path[-1][1]
        dim = _feature_dim(product.func)
        if isinstance(input, nn.Parameter) or input.layout != torch.strided:
            return None
        layer, features = (input.shape[dim], shape[dim]), input.detach().movedim(dim, -1)
        if not all(isinstance(size, int) for size in layer) or not all(layer):
            return None

        # The rows' numbers take the way of the product's result.
        positions = list(shape)
        positions[dim] = 1
        index: Tensor | None = (
            torch.arange(numel(positions), device=input.device).view(positions).expand(shape)
        )
        for step, sizes in path[1:]:
            index = None if index is None else _followed(index, step, sizes)
        if index is not None:
            has_classes_last = layer[1] > 1 and len(output) > 1 and surely(output[-1] == layer[1])
            if has_classes_last or (len(output) > 1 and surely(index.stride(-1) == 0)):
                index = index[..., :1]
            return Features(features.reshape(-1, layer[0]), index, layer)

        # The output mixes the rows, as a pooling does. Each example then gets the mean of its own.
        if not output or features.dim() < 2 or not surely(features.shape[0] == output[0]):
            return None
        index = torch.arange(output[0], device=input.device).view(output[0], *[1] * (len(output) - 1))
        return Features(features[:, None].flatten(1, -2).mean(1), index, layer)


class _LayerRecorder(Recorder):
    """Starts a step at each product that may be the last layer.

    Attributes:
        products: the `order` of each such step.
        shapes: by each step's `order`. Unlike the step's own, these may be symbolic.
    """

    def __init__(self, layer: Layer | None) -> None:
        super().__init__()
        self.products: set[int] = set()
        self.shapes: dict[int, Sequence[int]] = {}
        self._layer = layer

    def __torch_function__(self, func: Callable, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        # Nearly every call ends here, so this must stay cheap.
        if func not in _PRODUCTS:
            return (
                super().__torch_function__(func, types, args, kwargs)
                if self.products
                else func(*args, **kwargs)
            )
        result = func(*args, **kwargs)
        if self._may_be_last(func, _input_of(func, args, kwargs), result):
            step = self._start(result).step
            step.func, step.arguments = func, (args, kwargs)
            self._note_layer(step)
            self.products.add(step.order)
        return result

    def _may_be_last(self, func: Callable, input: Any, result: Any) -> bool:
        if not isinstance(input, Tensor) or not isinstance(result, Tensor) or result.is_nested:
            return False
        before, after, dim = input.shape, result.shape, _feature_dim(func)
        if len(before) != len(after) or (
            func not in CONVOLUTIONS and not same_shape(before[:-1], after[:-1])
        ):
            return False
        return self._layer is None or same_shape((before[dim], after[dim]), self._layer)

    def _step(self, x: Tensor, *fields: Any) -> Step:
        step = super()._step(x, *fields)
        self.shapes[step.order] = () if x.is_nested else x.shape
        return step


def _input_of(func: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
    place = ARGUMENTS.get(func, ("input",)).index("input")
    return args[place] if place < len(args) else None if place else kwargs.get("input")


def _feature_dim(func: Any) -> int:
    return channel_dim(func) if func in CONVOLUTIONS else -1


def _followed(index: Tensor, step: Step, shape: Sequence[int]) -> Tensor | None:
    """`index` after a step whose result has this `shape`, or None if an element has no single row."""
    if isinstance(step.operation, Move):
        return step.applied(index)
    if same_shape(index.shape, shape):
        return index
    if step.name != "interpolate":
        return None
    for dim in range(2, len(shape)):  # Each pixel takes the nearest row.
        centres = 2 * torch.arange(shape[dim], device=index.device) + 1
        index = index.index_select(dim, centres * index.shape[dim] // (2 * shape[dim]))
    return index

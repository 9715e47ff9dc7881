"""An ordinary pass that finds the last layer, and keeps the features that it reads."""

import math
import weakref
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Generic, NamedTuple, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from uqkernels._core.torch_internals import transform_level, writes_to
from uqkernels._core.trees import find
from uqkernels.engines.linearization import differentiating
from uqkernels.tracing.aliases import Aliases
from uqkernels.tracing.call import Call
from uqkernels.tracing.composites import COMPOSITES, RANDOM
from uqkernels.tracing.derivatives import BACKWARD, NO_GRAPH, lacks_graph
from uqkernels.tracing.errors import Refusal, unsupported
from uqkernels.tracing.randomness import DRAWS
from uqkernels.tracing.replica import replicate
from uqkernels.tracing.shapes import COPIES, VIEWS, bind_move
from uqkernels.tracing.tables import CASTS, METADATA, spellings

_T = TypeVar("_T")

_SELECTIONS = VIEWS | COPIES
_PRODUCTS = frozenset(
    spellings("linear bilinear matmul __matmul__ mm mv bmm addmm baddbmm einsum tensordot")
    + spellings("conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d")
)


class _Notes(Generic[_T]):
    """A note on each of some tensors, which keeps none of them alive."""

    def __init__(self) -> None:
        self.by_id: dict[int, tuple[weakref.ref, _T]] = {}

    def set(self, x: Tensor, note: _T) -> None:
        key, notes = id(x), self.by_id
        notes[key] = weakref.ref(x, lambda _: notes.pop(key, None)), note

    def get(self, x: Any) -> _T | None:
        entry = self.by_id.get(id(x))
        return entry and entry[1]


@dataclass(frozen=True)
class Product:
    """Says that a tensor is `F.linear(input, weight, bias)`, after `moves`, if nothing has been written."""

    input: Tensor
    weight: Tensor
    bias: Tensor | None
    input_writes: int
    writes: int
    moves: tuple[Callable, ...] = ()

    def features(self, output: Tensor) -> Tensor | None:
        """The input of each row of `output`, [B, T, D]. None unless they are the product's own rows."""
        classes, width = self.weight.shape
        is_row_wise = output.dim() > 1 and output.shape[-1] == classes
        if _writes(self.input) != self.input_writes or not (is_row_wise or output.dim() == classes == 1):
            return None
        features = self.input.reshape(-1, width)
        if self.moves:
            shape, options = (
                (*self.input.shape[:-1], classes),
                {"dtype": torch.int32, "device": output.device},
            )
            rows = torch.arange(len(features), **options).view(*shape[:-1], 1).expand(shape)  # type: ignore[call-overload]
            order = torch.arange(classes, **options)  # type: ignore[call-overload]
            columns = order.expand(shape)
            for move in self.moves:
                rows, columns = move(rows), move(columns)
            if not is_row_wise:
                rows, columns = rows[:, None], columns[:, None]
            if not ((columns == order).all() and (rows == rows[..., :1]).all()):
                return None
            features = features[rows[..., 0].flatten()]
        return features.reshape(len(output), math.prod(output.shape[1:-1]), width)


class HeadTracker(TorchFunctionMode):
    """Follows the results of `F.linear` with one `weight` for as long as they are only moved or cast."""

    def __init__(self, weight: Tensor | None) -> None:
        super().__init__()
        self._weight, self._products = weight, _Notes[Product]()

    def run(self, call: Call) -> tuple[Tensor, Product | None]:
        self._models = [call.model, replicate(call.model, lambda x: x)]
        with differentiating(), self:
            output = call.run(self._models[1], {})
        product = self._product(output)
        self._products.by_id.clear()
        return output, product

    def follows(self, weight: Tensor) -> bool:
        return weight is self._weight

    def __torch_function__(self, func: Callable, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in DRAWS or func in RANDOM:
            self._refuse_noise(func, args, kwargs)
        if func in BACKWARD and lacks_graph(func, args):
            raise unsupported(func, NO_GRAPH, self._models)
        result = func(*args, **kwargs)
        if func is F.linear:
            self._start(result, *args, **kwargs)
        elif self._products.by_id and args and (product := self._product(args[0])):
            self._follow(product, result, func, args, kwargs)
        return result

    def _start(self, result: Tensor, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> None:
        if self.follows(weight) and weight.dim() == 2 and not result.is_inference():
            self._products.set(result, Product(input, weight, bias, _writes(input), writes_to(result)))

    def _follow(self, product: Product, result: Any, func: Callable, args: tuple, kwargs: dict) -> None:
        if not isinstance(result, Tensor) or not result.is_floating_point() or result.is_inference():
            return
        if func in CASTS:
            self._products.set(result, replace(product, writes=writes_to(result)))
        elif func in _SELECTIONS and not find(torch.dtype, (args, kwargs)):
            moves: Any = (*product.moves, bind_move(func, args, kwargs)[0])
            self._products.set(result, replace(product, writes=writes_to(result), moves=moves))

    def _product(self, x: Any) -> Product | None:
        product = self._products.get(x)
        return product if product and product.writes == writes_to(x) else None

    def _refuse_noise(self, func: Callable, args: tuple, kwargs: dict[str, Any]) -> None:
        try:
            if func in RANDOM:
                COMPOSITES[func](*args, **kwargs)
            elif DRAWS[func](*args, **kwargs):
                raise Refusal("the model draws noise, so the result would be one random draw.")
        except Refusal as refusal:
            raise unsupported(func, str(refusal), self._models) from None


class _Source(NamedTuple):
    """The ids of the parameters behind a tensor. One that no input has touched `is_weight`."""

    parameters: frozenset[int]
    is_weight: bool


class LastLayerSearch(HeadTracker):
    """Finds, for each tensor, the parameters of the last products on the way to it and all applied since.

    Attributes:
        uses: how often each parameter was read, by its id, but not as an embedding table.
        tables: the ids of the embedding tables.
    """

    def __init__(self, call: Call) -> None:
        super().__init__(None)
        self._sources = _Notes[_Source]()
        self._parameters = {id(x) for x in call.model.parameters()}
        self._aliases = Aliases(call.model.parameters())
        # No note survives the end of a transform of torch.func.
        self._transformed: set[int] = set()
        self.uses: Counter[int] = Counter()
        self.tables: set[int] = set()
        for x in call.model.parameters():
            self._sources.set(x, _Source(frozenset({id(x)}), True))
        for buffer in call.model.buffers():
            self._sources.set(buffer, _Source(frozenset(), True))

    def follows(self, weight: Tensor) -> bool:
        return id(weight) in self._parameters

    def last_layer(self, output: Tensor) -> frozenset[int]:
        """The ids of its parameters. This ends the search."""
        source = self._sources.get(output)
        self._sources.by_id.clear()
        return source.parameters if source and source.parameters else frozenset(self._transformed)

    def __torch_function__(self, func: Callable, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = super().__torch_function__(func, types, args, kwargs)
        results = [args[0]] if func is Tensor.__setitem__ else find(Tensor, [result])
        if func in METADATA or not (results := [x for x in results if x.is_floating_point()]):
            return result
        operands = [args[0]] if func in CASTS and args else find(Tensor, (args, kwargs))
        # A view that was made before the call stands for its weight.
        operands = [y for x in operands for y in self._aliases.behind(x) or [x]]
        read = [id(x) for x in operands if id(x) in self._parameters]
        (self.tables if func is F.embedding else self.uses).update(read)
        self._transformed.update(read if transform_level() else ())

        sources = [source for x in operands if (source := self._sources.get(x))]
        weights = [source for source in sources if source.is_weight]
        is_weight = len(weights) == len(operands)
        if func in _PRODUCTS and any(source.parameters for source in weights):
            sources = weights
        parameters = frozenset[int]().union(*(source.parameters for source in sources))
        for x in results if operands else ():
            if id(x) not in self._parameters:
                self._sources.set(x, _Source(parameters, is_weight))
        return result


def _writes(x: Tensor) -> int:
    # Outside inference mode, nothing can write to a tensor that was made in it.
    return 0 if x.is_inference() else writes_to(x)

"""An ordinary pass that finds the last layer, and keeps the features that it reads."""

import functools
import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from uqkernels._core.precision import widened, without_autocast
from uqkernels._core.torch_internals import is_fake, require_later, transform_level, writes_to
from uqkernels._core.trees import find
from uqkernels.structure.record import PRODUCTS, Notes
from uqkernels.tracing.aliases import Aliases
from uqkernels.tracing.call import Call
from uqkernels.tracing.errors import (
    Refusal,
    UnsupportedOpError,
    describe,
    paths_in,
    running_modules,
    unsupported,
)
from uqkernels.tracing.quantized import is_quantized
from uqkernels.tracing.replica import replicate
from uqkernels.tracing.rules.composites import COMPOSITES, RANDOM
from uqkernels.tracing.rules.derivatives import BACKWARD, NO_GRAPH, lacks_graph
from uqkernels.tracing.rules.randomness import DRAWS
from uqkernels.tracing.rules.shapes import COPIES, VIEWS, bind_move
from uqkernels.tracing.rules.tables import CASTS, METADATA, getters, spellings

_SELECTIONS = VIEWS | COPIES
_CONVOLUTIONS = frozenset(spellings("conv1d conv2d conv3d"))
_MATMULS = frozenset(spellings("matmul __matmul__ mm"))
_ADDMMS = frozenset(spellings("addmm"))
_SUMS = frozenset(spellings("add add_ __add__ __radd__ __iadd__"))
_TRANSPOSES = frozenset(getters("T mT") + spellings("t transpose swapaxes swapdims permute"))
# Linear in each channel, and alike for all, so they may be applied to the features instead.
_RESAMPLINGS = frozenset(
    spellings("interpolate " + " ".join(f"avg_pool{n}d adaptive_avg_pool{n}d" for n in (1, 2, 3)))
)


@dataclass(frozen=True)
class Product:
    """Says that a tensor is rows of features times `weight`, plus `bias`, after `moves`, unless written to.

    Attributes:
        rows: makes [..., D] from the `input`. For a convolution, they are its patches.
        is_transposed: whether the weight is [D, classes].
        is_linear: whether `F.linear` read the weight itself.
    """

    input: Tensor
    weight: Tensor
    bias: Tensor | None
    input_writes: int
    writes: int = 0
    moves: tuple[Callable, ...] = ()
    rows: Callable[[Tensor], Tensor | None] = widened
    is_transposed: bool = False
    is_linear: bool = False

    @property
    def classes(self) -> int:
        return self.weight.shape[self.is_transposed]

    def features(self, output: Tensor, by_element: bool) -> Tensor | None:
        """The input of each row of `output`, [B, T, D]. None unless they are the product's own rows.

        With one class, each element is a row if the output is `by_element`.
        """
        is_row_wise = output.dim() > 1 and output.shape[-1] == self.classes
        if not (is_row_wise or (self.classes == 1 and (output.dim() == 1 or (by_element and output.dim())))):
            return None
        if (features := self.at(-1 if is_row_wise else None)) is None:
            return None
        rows = math.prod(output.shape[1:-1] if is_row_wise else output.shape[1:])
        return features.reshape(output.shape[0], rows, features.shape[-1])

    def at(self, dim: int | None) -> Tensor | None:
        """The features, [..., D], of each row along `dim` of the moved tensor, if it holds all classes."""
        if _writes(self.input) != self.input_writes:
            return None
        with without_autocast(self.input.device):
            if (features := self.rows(self.input)) is None:
                return None
        if not self.moves and dim is not None:
            return features if dim % features.dim() == features.dim() - 1 else None
        shape, options = (
            (*features.shape[:-1], self.classes),
            {"dtype": torch.int32, "device": features.device},
        )
        rows = torch.arange(math.prod(shape[:-1]), **options).view(*shape[:-1], 1).expand(shape)  # type: ignore[call-overload]
        order = torch.arange(self.classes, **options)  # type: ignore[call-overload]
        columns = order.expand(shape)
        for move in self.moves:
            rows, columns = move(rows), move(columns)
        rows, columns = (x[..., None] if dim is None else x.movedim(dim, -1) for x in (rows, columns))
        if rows.shape[-1] != self.classes or not _holds((columns == order) & (rows == rows[..., :1])):
            return None
        return features.reshape(-1, features.shape[-1])[rows[..., 0]]


class HeadTracker(TorchFunctionMode):
    """Follows the products with one `weight` for as long as they are only moved, cast or resampled."""

    def __init__(self, weight: Tensor | None) -> None:
        super().__init__()
        self._weight, self._products = weight, Notes[Product]()
        # Casts and transposes of weights, with the weight and whether they are its transpose.
        self._turned = Notes[tuple[Tensor, bool]]()

    def run(self, call: Call) -> tuple[Tensor, Product | None]:
        self._models = [call.model, replicate(call.model, lambda x: x)]
        with self:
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
        # This is looked up first, as the call may write to it.
        product = self._product(args[0]) if self._products.by_id and args else None
        result = func(*args, **kwargs)
        if func in PRODUCTS:
            product = self._started(func, args, kwargs)
        elif self._products.by_id and func in _SUMS and len(args) == 2 and not kwargs:
            product = _with_bias(product, args[1]) or _with_bias(self._product(args[1]), args[0])
        elif product:
            product = _followed(product, func, args, kwargs)
        elif args and (func in _TRANSPOSES or func in CASTS) and result is not args[0]:
            self._note_weight(args[0], result, func in CASTS)
        if (
            product
            and isinstance(result, Tensor)
            and result.is_floating_point()
            and not result.is_inference()
        ):
            self._products.set(result, replace(product, writes=writes_to(result)))
        return result

    def _started(self, func: Callable, args: tuple, kwargs: dict[str, Any]) -> Product | None:
        names = ("bias", "input", "weight") if func in _ADDMMS else ("input", "weight", "bias")
        if func is not F.linear and func not in _CONVOLUTIONS and (kwargs or func not in _MATMULS | _ADDMMS):
            return None
        given = dict(zip((*names, "stride", "padding", "dilation", "groups"), args, strict=False)) | kwargs
        input, alias, bias = given.pop("input"), self._weight_of(given.pop("weight")), given.pop("bias", None)
        if alias is None:
            return None
        (weight, is_turned), product = alias, Product(input, alias[0], bias, _writes(input))
        if func in _CONVOLUTIONS:
            if given.pop("groups", 1) != 1 or input.dim() != weight.dim():
                return None
            patches = functools.partial(_patches, func, weight.shape[2:], given)
            return replace(product, rows=patches, moves=(_classes_second,))
        if weight.dim() != 2:
            return None
        is_linear = func is F.linear and any(x is weight for x in (*args, *kwargs.values()))
        return replace(product, is_transposed=is_turned == (func is F.linear), is_linear=is_linear)

    def _note_weight(self, x: Tensor, result: Tensor, is_cast: bool) -> None:
        if (alias := self._weight_of(x)) and result.dim() == 2 and result.is_floating_point():
            turns = not is_cast and (result.shape, result.stride()) != (x.shape, x.stride())
            self._turned.set(result, (alias[0], alias[1] != turns))

    def _weight_of(self, x: Any) -> tuple[Tensor, bool] | None:
        return (x, False) if self.follows(x) else self._turned.get(x)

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
        quantized: the layer of each quantized weight, by the id that stands for that weight.
    """

    def __init__(self, call: Call) -> None:
        super().__init__(None)
        self._sources = Notes[_Source]()
        self._parameters = {id(x) for x in call.model.parameters()}
        self._aliases = Aliases(call.model.parameters())
        # No note survives the end of a transform of torch.func.
        self._transformed: set[int] = set()
        self.uses: Counter[int] = Counter()
        self.tables: set[int] = set()
        self.quantized: dict[int, nn.Module] = {}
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
        for key in self.quantized.keys() & (source.parameters if source else ()):
            layer = self.quantized[key]
            raise UnsupportedOpError(
                f"the last layer, {describe(paths_in(*self._models)[id(layer)], layer)}, is quantized, so "
                "its weight cannot be uncertain. Leave it out of the quantization, or fit other "
                "parameters, such as an adapter's, with subset=."
            )
        return source.parameters if source and source.parameters else frozenset(self._transformed)

    def __torch_function__(self, func: Callable, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = super().__torch_function__(func, types, args, kwargs)
        results = [args[0]] if func is Tensor.__setitem__ else find(Tensor, [result])
        if func in METADATA or not (results := [x for x in results if x.is_floating_point()]):
            return result
        operands = [args[0]] if func in CASTS and args else find(Tensor, (args, kwargs))
        # A view that was made before the call stands for its weight.
        operands = [y for x in operands for y in self._aliases.behind(x) or [x]]
        # So does its transpose, which is no use of it yet.
        read = [
            id(each[0]) for x in operands if (each := self._weight_of(x)) and not self._turned.get(result)
        ]
        (self.tables if func is F.embedding else self.uses).update(read)
        self._transformed.update(read if transform_level() else ())

        sources = [source for x in operands if (source := self._sources.get(x))]
        weights = [source for source in sources if source.is_weight]
        is_weight = len(weights) == len(operands)
        if func in PRODUCTS and any(source.parameters for source in weights):
            sources = weights
        parameters = frozenset[int]().union(*(source.parameters for source in sources))
        if func is F.linear and any(map(is_quantized, operands)):
            layer = next(running_modules(), self._models[1])
            self.quantized[id(layer)], parameters = layer, frozenset({id(layer)})
        for x in results if operands else ():
            if id(x) not in self._parameters:
                self._sources.set(x, _Source(parameters, is_weight))
        return result


def _followed(product: Product, func: Callable, args: tuple, kwargs: dict[str, Any]) -> Product | None:
    if func in CASTS:
        return product
    if func in _SELECTIONS and not find(torch.dtype, (args, kwargs)):
        return replace(product, moves=(*product.moves, bind_move(func, args, kwargs)[0]))
    if func not in _RESAMPLINGS:
        return None
    rest = args[1:]

    def resampled(x: Tensor) -> Tensor:
        return func(_classes_second(x), *rest, **kwargs).movedim(1, -1)

    def rows(_: Tensor) -> Tensor | None:
        if (features := product.at(1)) is None or features.dim() < 3:
            return None
        # The bias is multiplied by a feature of ones, which must stay ones.
        is_average = _holds((resampled(torch.ones_like(features[:1, ..., :1])) - 1).abs() < 1e-5)
        return resampled(features) if is_average else None

    return replace(product, rows=rows, moves=(_classes_second,))


def _with_bias(product: Product | None, bias: Any) -> Product | None:
    if not product or product.moves or product.bias is not None or not isinstance(bias, nn.Parameter):
        return None
    return replace(product, bias=bias) if bias.shape == (product.classes,) else None


def _patches(conv: Callable, kernel: torch.Size, options: dict[str, Any], input: Tensor) -> Tensor:
    """[B, *pixels, channels · kernel], by the same convolution with a unit vector for each kernel."""
    input, channels, size = widened(input), input.shape[1], kernel.numel()
    units = torch.eye(size, dtype=input.dtype, device=input.device).view(size, 1, *kernel)
    return conv(input, torch.cat([units] * channels), None, **options, groups=channels).movedim(1, -1)


def _holds(everywhere: Tensor) -> bool:
    """The compiler has no values to tell from, so its program makes the check when it runs."""
    if is_fake(everywhere):
        require_later(everywhere.all(), "the output is no longer made of whole rows of the last layer")
    return is_fake(everywhere) or bool(everywhere.all())


def _classes_second(x: Tensor) -> Tensor:
    return x.movedim(-1, 1)


def _writes(x: Tensor) -> int:
    # Outside inference mode, nothing can write to a tensor that was made in it.
    return 0 if x.is_inference() else writes_to(x)

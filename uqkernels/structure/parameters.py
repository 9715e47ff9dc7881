"""The record of an ordinary pass, which also knows where the model's parameters enter it."""

from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch.nn.functional as F
from torch import Tensor, nn

from uqkernels._core.torch_internals import transform_level
from uqkernels._core.trees import find
from uqkernels.structure.constants import version_of
from uqkernels.structure.products import ARGUMENTS, PRODUCTS, Product, product_of
from uqkernels.structure.record import QUERIES, Notes, Recorder
from uqkernels.structure.steps import Step
from uqkernels.tracing.aliases import Aliases
from uqkernels.tracing.call import Call
from uqkernels.tracing.errors import Refusal, running_modules, unsupported
from uqkernels.tracing.quantized import is_quantized
from uqkernels.tracing.rules.composites import COMPOSITES, RANDOM
from uqkernels.tracing.rules.derivatives import BACKWARD, NO_GRAPH, lacks_graph
from uqkernels.tracing.rules.randomness import DRAWS
from uqkernels.tracing.rules.tables import CASTS, METADATA, getters, spellings

_TRANSPOSES = frozenset(getters("T mT") + spellings("t transpose swapaxes swapdims permute"))
# One of these is the first to read a weight on its way into a product.
_READ_WEIGHTS = frozenset(ARGUMENTS) | _TRANSPOSES | CASTS
_MAY_BE_REFUSED = frozenset(DRAWS) | RANDOM | BACKWARD


class LayerCall(NamedTuple):
    """A `product` whose weight is a parameter as it is stored, and the `step` that made it.

    Attributes:
        input_version: that of the product's input at the time.
        is_linear: whether `F.linear` read the parameter itself, and no cast or transpose of it.
    """

    product: Product
    step: Step
    input_version: int
    is_linear: bool


class Provenance(NamedTuple):
    """Which parameters a tensor comes from.

    Attributes:
        parameters: the ids of those of the last products on the way to it, and of all applied since.
        is_weight: whether it is made of parameters and buffers alone.
        stored, is_transposed: the parameter that it is, apart from casts and transposes.
        layer: the call of the last product on the way to it, if there is just one.
    """

    parameters: frozenset[int] = frozenset()
    is_weight: bool = False
    stored: Tensor | None = None
    is_transposed: bool = False
    layer: LayerCall | None = None


class ParameterRecorder(Recorder):
    """Runs a call with no uncertainty, and refuses a model that draws noise.

    With a `weight`, it follows only that parameter, and records nothing until the model reads it.

    Attributes:
        uses: how often each parameter was read, by its id, but not as an embedding table.
        tables: the ids of the embedding tables.
        quantized: each quantized layer, by its id, which stands for its weight among the parameters.
        transformed: the ids of the parameters that were read in a transform of torch.func. No note on a
            tensor survives the end of one.
    """

    def __init__(self, call: Call, weight: Tensor | None = None) -> None:
        super().__init__()
        self.uses: Counter[int] = Counter()
        self.tables: set[int] = set()
        self.quantized: dict[int, nn.Module] = {}
        self.transformed: set[int] = set()
        self.models = [call.model]
        self._call, self._awaited = call, weight
        parameters = call.all_parameters if weight is None else [weight]
        self._aliases = Aliases(parameters)
        self._provenance = Notes[Provenance]()
        for x in parameters:
            self._provenance.set(x, Provenance(frozenset({id(x)}), is_weight=True, stored=x))
        for x in call.model.buffers() if weight is None else ():
            if not self._aliases.behind(x):
                self._provenance.set(x, Provenance(is_weight=True))

    def run(self) -> tuple[Tensor, Step, Provenance]:
        """The call's output, and what is known of it."""
        with self._call.tree.replica({}) as replica, self:
            self.models.append(replica)
            output = self._call.run(replica, {})
        provenance = self._provenance.get(output) or Provenance()
        self._provenance.by_id.clear()
        return output, self.finish(output)[-1].step, provenance

    def __torch_function__(self, func: Callable, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _MAY_BE_REFUSED:
            self._check(func, args, kwargs)
        # Nearly every call of a known last layer's pass ends here, so this must stay cheap.
        if self._awaited is not None:
            if func not in _READ_WEIGHTS or id(self._awaited) not in map(id, (*args, *kwargs.values())):
                return func(*args, **kwargs)
            self._awaited = None
        if func in QUERIES:
            return func(*args, **kwargs)

        result = super().__torch_function__(func, types, args, kwargs)
        results = [args[0]] if func is Tensor.__setitem__ else find(Tensor, [result])
        results = [x for x in results if x.is_floating_point() and self._of(x).stored is not x]
        if results and func not in METADATA:
            provenance = self._provenance_of(results[0], func, args, kwargs)
            for x in results:
                self._provenance.set(x, provenance)
        return result

    def _provenance_of(
        self, result: Tensor, func: Callable, args: tuple, kwargs: dict[str, Any]
    ) -> Provenance:
        tensors = [args[0]] if func in CASTS and args else find(Tensor, (args, kwargs))
        operands = [known for x in tensors for known in self._behind(x)]
        if operands and operands[0].stored is not None and result.dim() == 2:
            if func in CASTS:
                return operands[0]
            if func in _TRANSPOSES:
                turns = (result.shape, result.stride()) != (tensors[0].shape, tensors[0].stride())
                return operands[0]._replace(is_transposed=operands[0].is_transposed != turns)

        read = [id(x.stored) for x in operands if x.stored is not None]
        (self.tables if func is F.embedding else self.uses).update(read)
        if transform_level():
            self.transformed.update(read)
        if func is F.linear and any(map(is_quantized, tensors)):
            module = next(running_modules(), self.models[1])
            self.quantized[id(module)] = module
            return Provenance(frozenset({id(module)}))

        is_weight = bool(operands) and all(x.is_weight for x in operands)
        weights = [x for x in operands if x.is_weight and x.parameters]
        if func in PRODUCTS and weights:
            return Provenance(_parameters(weights), is_weight, layer=self._layer(result, func, args, kwargs))
        layers = [x.layer for x in operands if x.layer]
        return Provenance(_parameters(operands), is_weight, layer=layers[0] if len(layers) == 1 else None)

    def _of(self, x: Tensor) -> Provenance:
        return self._provenance.get(x) or Provenance()

    def _behind(self, x: Tensor) -> list[Provenance]:
        """A view that was made before the call stands for the parameters whose memory it shares."""
        if known := self._provenance.get(x):
            return [known]
        return [self._of(weight) for weight in self._aliases.behind(x)] or [Provenance()]

    def _layer(self, result: Tensor, func: Callable, args: tuple, kwargs: dict[str, Any]) -> LayerCall | None:
        product = product_of(func, args, kwargs)
        # In inference mode, a later write to the product's input or result could go unnoticed.
        if product is None or result.is_inference():
            return None
        weight = self._of(product.weight)
        if weight.stored is None or weight.stored.dim() != (product.input.dim() if product.convolve else 2):
            return None
        is_linear = func is F.linear and product.weight is weight.stored
        is_transposed = product.is_transposed != weight.is_transposed
        product = product._replace(weight=weight.stored, is_transposed=is_transposed)
        return LayerCall(product, self.step_of(result), version_of(product.input), is_linear)

    def _check(self, func: Callable, args: tuple, kwargs: dict[str, Any]) -> None:
        try:
            if func in RANDOM:
                COMPOSITES[func](*args, **kwargs)
            elif func in BACKWARD:
                if lacks_graph(func, args):
                    raise Refusal(NO_GRAPH)
            elif DRAWS[func](*args, **kwargs):
                raise Refusal("the model draws noise, so the result would be one random draw.")
        except Refusal as refusal:
            raise unsupported(func, str(refusal), self.models) from None


def _parameters(operands: Iterable[Provenance]) -> frozenset[int]:
    return frozenset[int]().union(*(x.parameters for x in operands))

"""Which parameters are uncertain, and how they are laid out.

Parameters are laid end to end in vectors, [S, P]. Each is a block, and the weight and the bias of a linear
last layer make one block together, [classes, features + 1].
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from torch import Tensor, nn

from uqkernels._core.locks import cached_property
from uqkernels.engines.tangents.dual import SAMPLES_PER_PASS
from uqkernels.tracing.call import named_parameters
from uqkernels.tracing.replica import refuse_offloaded

# Draws are made about this many elements at a time.
_WORKSPACE = 1 << 26


@dataclass(frozen=True)
class Subspace:
    """The uncertain parameters.

    Attributes:
        is_head: whether they are the weight, and then any bias, of a product that gives the output.
        is_tied: whether that weight is also an embedding table, as which it stays certain.
        is_transposed: whether that weight is stored as [features, classes].
    """

    shapes: dict[str, tuple[int, ...]]
    is_head: bool = False
    is_tied: bool = False
    is_transposed: bool = False

    @classmethod
    def of(cls, parameters: Mapping[str, Tensor], *kind: bool) -> "Subspace":
        return cls({name: tuple(x.shape) for name, x in parameters.items()}, *kind)

    @cached_property
    def blocks(self) -> dict[str, tuple[int, int]]:
        """Each block's shape as a matrix."""
        if self.is_head:
            name, shape = next(iter(self.shapes.items()))
            classes, *features = shape[::-1] if self.is_transposed else shape
            return {name: (classes, math.prod(features) + len(self.shapes) - 1)}
        return {name: (math.prod(x[:1]), math.prod(x[1:])) for name, x in self.shapes.items()}

    @cached_property
    def size(self) -> int:
        return sum(map(math.prod, self.blocks.values()))

    @property
    def draws_at_once(self) -> int:
        """How many vectors to draw at a time: one pass's worth, if they fit the workspace."""
        return min(max(_WORKSPACE // self.size, 1), SAMPLES_PER_PASS)

    def split(self, vectors: Tensor) -> dict[str, Tensor]:
        """Views of the blocks, [S, rows, columns]."""
        views, start = {}, 0
        for name, shape in self.blocks.items():
            # Autograd lets nothing write to the results of `Tensor.split`.
            views[name] = vectors.narrow(1, start, math.prod(shape)).unflatten(1, shape)
            start += math.prod(shape)
        return views

    def by_parameter(self, vectors: Tensor) -> dict[str, Tensor]:
        """Views of the parameters, [S, *shape]."""
        pieces = list(self.split(vectors).values())
        if len(pieces) < len(self.shapes):  # A bias is the last column of its block.
            pieces = [pieces[0][..., :-1], pieces[0][..., -1]]
        if self.is_transposed:
            pieces[0] = pieces[0].mT
        pairs = zip(self.shapes.items(), pieces, strict=True)
        return {name: x.view(x.shape[0], *shape) for (name, shape), x in pairs}

    def parameters(self, model: nn.Module) -> dict[str, Tensor]:
        parameters = named_parameters(model, self.shapes, "the posterior")
        for name, x in parameters.items():
            if x.is_meta:
                refuse_offloaded(model)
            if x.shape != self.shapes[name]:
                raise ValueError(
                    f"the variance of {name!r} has shape {self.shapes[name]}, "
                    f"but the parameter has shape {tuple(x.shape)}"
                )
        return parameters

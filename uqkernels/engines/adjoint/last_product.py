"""The last product of a recorded pass, through which everything before it reaches the output."""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from uqkernels.engines.adjoint import products
from uqkernels.engines.adjoint.graph import Node, Recorded
from uqkernels.tracing.tables import spellings
from uqkernels.tracing.trace import mean_of

_MATMULS = frozenset(spellings("matmul __matmul__ mm"))
_PRODUCTS = _MATMULS | frozenset[Callable]({F.linear, F.conv1d, F.conv2d, F.conv3d})


class LastProduct(NamedTuple):
    """For an output of C classes.

    Attributes:
        weight: [C, D].
        features: for its weight and its bias by name, where they are uncertain, what each multiplies in each
            example: [B, D] and [B, 1]. They are zero where the output is not simply a row of the product.
    """

    weight: Tensor
    features: dict[str, Tensor]


class ProductWatch:
    """Its `rules` are those for products, and keep the latest one."""

    def __init__(self) -> None:
        self._latest: tuple[Callable, Recorded, list[Any]] | None = None

    def rules(self) -> dict[Callable, Callable]:
        def watched(func: Callable) -> Callable:
            def rule(*args: Any, **kwargs: Any) -> Any:
                if (out := products.RULES[func](*args, **kwargs)) is not NotImplemented:
                    named = (kwargs.get(x) for x in ("input", "weight", "bias")[len(args) :])
                    self._latest = func, out, [*args[:3], *named]
                return out

            return rule

        return {func: watched(func) for func in _PRODUCTS}

    def found(self, root: Node | None, mean: Tensor, names: Mapping[Node, Any]) -> LastProduct | None:
        """None unless the output is one row for each example, which follows from that product alone."""
        is_one_row = mean.dim() > 1 and mean.shape[1:].numel() == mean.shape[-1]
        if root is None or not is_one_row or self._latest is None or self._latest[2][1] is None:
            return None
        func, out, (input, weight, bias) = self._latest
        matrix = mean_of(weight).T if func in _MATMULS else mean_of(weight).flatten(1)
        while root is not out.node and len(inner := [x for x in root.parents if x.parents]) == 1:
            root = inner[0]
        if root is not out.node or len(matrix) != mean.shape[-1]:
            return None
        features, size = {}, len(mean)
        if func is F.linear and out.mean.dim() > 1 and len(out.mean) == size:
            # Only values can tell which token a model has picked, and that it has done nothing else.
            rows, logits = out.mean.reshape(size, -1, len(matrix)), mean.reshape(size, 1, -1)
            is_found, place = ((rows == logits) | (logits == -math.inf)).all(2).max(1)
            own = (
                mean_of(input).reshape(size, rows.shape[1], -1).take_along_dim(place[:, None, None], 1)[:, 0]
            )
            for x, factor in (weight, own), (bias, torch.ones_like(own[:, :1])):
                name = names.get(x.node) if isinstance(x, Recorded) else None
                if isinstance(name, str) and x.mean.shape[:1] == matrix.shape[:1]:
                    features[name] = factor.where(is_found[:, None], 0)
        return LastProduct(matrix.detach(), features)

"""Whole chains of narrow layers."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from torch import Tensor

from uqkernels.backends.interface.types import Size, only_on


class DenseLayer(NamedTuple):
    """One step of the CPU's `dense_jvp`: h' ← (h'·weightᵀ + x·weight_dotᵀ + bias_dot)·slope."""

    weight: Tensor
    weight_dot: Tensor | None
    bias_dot: Tensor | None
    x: Tensor | None
    slope: Tensor | None


class DenseJvp(NamedTuple):
    y: Tensor  # The chain's result, of which only the shape is read.
    x_dot: Tensor | None
    layers: Sequence[Tensor | None]  # The fields of one `DenseLayer` after another.
    samples: Size


class ChainKernels(Protocol):
    @only_on("cpu")
    def dense_jvp(self, x_dot: Tensor | None, layers: Sequence[DenseLayer], y_dot: Tensor) -> None: ...

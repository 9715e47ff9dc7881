"""Products with a weight or its variance, exact or rounded."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

from torch import Tensor

from uqkernels.backends.interface.types import Size, only_on


class WeightProduct(NamedTuple):
    x: Tensor
    matrix: Tensor
    shares: Tensor | None  # As in `Epilogue`.
    loadings: Tensor | None
    is_parameter: bool  # Whether the matrix outlives the call, so that its packed copy is worth caching.


class VarianceProduct(NamedTuple):
    """x·(weight² + S)ᵀ + addend. S is `var`, or the outer product of `rows` and `columns`, or absent."""

    x: Tensor
    weight: Tensor | None
    var: Tensor | None
    rows: Tensor | None
    columns: Tensor | None
    addend: Tensor | None
    is_parameter: bool


class SignProduct(NamedTuple):
    """x·(√var ∘ E)ᵀ·flips + addend, where the signs E come from the `stream`."""

    x: Tensor
    var: Tensor
    flips: Tensor
    addend: Tensor | None
    stream: int
    is_transposed: bool
    may_round: bool
    compares_rows: bool


class LiveRows(NamedTuple):
    grads: Tensor


class BackwardProduct(NamedTuple):
    grads: Tensor
    matrix: Tensor
    is_live: Tensor | None
    examples: Size
    block: Size  # So many rows in a run belong to one example.
    may_round: bool
    is_parameter: bool


class BackwardConvolution(NamedTuple):
    grads: Tensor
    weight: Tensor  # This, the padding and the dilation are those of the forward convolution.
    padding: Sequence[int]
    dilation: Sequence[int]
    is_parameter: bool


class OuterCovariance(NamedTuple):
    grads: Tensor
    inputs: Tensor
    spans: Tensor | None
    var: Tensor | None  # Or else the outer product of `rows` and `columns`.
    rows: Tensor | None
    columns: Tensor | None
    may_round: bool


class GrossVariance(NamedTuple):
    grads: Tensor
    inputs: Tensor
    spans: Tensor | None
    var: Tensor | None
    rows: Tensor | None
    columns: Tensor | None
    is_needed: Tensor | None


class Epilogue(NamedTuple):
    """What follows a rounded product of [S, rows, width]: product·flips + shares·loadings + addend.

    `flips` is [S, width], `shares` [S, rows, 8] and `loadings` [S, 8, width]. The result has the dtype of the
    addend, if there is one.
    """

    addend: Tensor | None = None
    flips: Tensor | None = None
    shares: Tensor | None = None
    loadings: Tensor | None = None


class GradientCovariance(NamedTuple):
    grads: Tensor
    inputs: Tensor
    weight_var: Tensor
    spans: Tensor | None


class GradientSquares(NamedTuple):
    grads: Tensor
    inputs: Tensor
    spans: Tensor | None


class Gram(NamedTuple):
    x: Tensor
    weights: Tensor
    spans: Tensor | None


class RoundedProducts(Protocol):
    """A backend's products of rounded operands: int8.py for the CPU's, and bfloat16.py for a GPU's."""

    def format_name(self) -> str: ...
    def packed(self, matrix: Tensor, is_variance: bool) -> Any: ...
    def product(
        self, x: Tensor, weight: Any, unrounded: Callable[[], Tensor], epilogue: Epilogue, compares_rows: bool
    ) -> Tensor: ...

    # Only the CPU has these.
    def backward_product(self, a: BackwardProduct, weight: Any) -> Tensor: ...
    def streamed_product(self, grads: Tensor, matrix: Tensor, is_live: Tensor | None) -> Tensor: ...
    def mix_channels(
        self, images: Tensor, weight: Any, unrounded: Callable[[], Tensor], out: Tensor
    ) -> None: ...
    def packed_variances(self, var: Tensor) -> Tensor: ...
    def covariance(
        self, a: GradientCovariance, tiles: Tensor | None, gross: tuple[Tensor, Tensor, Tensor] | None
    ) -> Tensor | None: ...
    def square_sums(self, x: Tensor, weights: Tensor) -> Tensor: ...


class AdjointKernels(Protocol):
    def covariance_forward(self, a: GradientCovariance, covariance: Tensor) -> None: ...
    def squares_forward(self, a: GradientSquares, squares: Tensor) -> None: ...
    def gram_forward(self, a: Gram, gram: Tensor) -> None: ...
    @only_on("cpu")
    def checksum(self, x: Tensor) -> bytes: ...

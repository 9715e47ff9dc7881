"""The kernels that a backend provides, and the operands of each op.

An op's `torch.library` schema is made from its operands here. Exported programs hold the schemas, so no field
may change its name, its type or its place. Tensors come first.
"""

import math
from collections.abc import Callable, Sequence
from typing import Annotated, Any, NamedTuple, Protocol

import torch
from torch import Tensor

Size = Annotated[int, "may vary in a compiled program"]
# A gradient to write for each of some operands, or None where it is not needed.
Wanted = Sequence[Tensor | None]
# The diagnostics' sums by example and by unit.
Diagnosed = tuple[Tensor, Tensor] | None


class Activation(NamedTuple):
    mean: Tensor
    var: Tensor
    var_scale: Tensor | None
    activation: str
    parameter: float = 0.0


class Norm(NamedTuple):
    mean: Tensor
    var: Tensor
    weight: Tensor | None
    bias: Tensor | None
    weight_var: Tensor | None
    bias_var: Tensor | None
    var_scale: Tensor | None
    eps: float
    centered: bool


class Grads(NamedTuple):
    """The gradients of the two outputs, which are given, and of the two inputs, which are written."""

    out_mean: Tensor
    out_var: Tensor
    mean: Tensor
    var: Tensor


class Reparam(NamedTuple):
    mean: Tensor  # Kernels get this and log_var as matrices with strided rows.
    log_var: Tensor
    seed: Tensor | None
    samples: Size
    prior_mean: float
    prior_var: float
    low: float  # the bounds on log_var
    high: float
    band_low: float
    band_high: float
    diagnose: bool

    def strides(self) -> tuple[int, int]:
        return self.mean.stride(0), self.log_var.stride(0)

    def prior(self) -> tuple[float, ...]:
        return self.prior_mean, math.log(self.prior_var), 1 / self.prior_var


class ReparamGrads(NamedTuple):
    z: Tensor
    kl: Tensor
    mean: Tensor
    log_var: Tensor


class Noise(NamedTuple):
    var: Tensor
    seed: int
    stream: int
    first_sample: Size
    samples: Size


class Linear(NamedTuple):
    mean: Tensor  # Kernels get every tensor as a matrix, with any strides.
    var: Tensor | None
    weight: Tensor
    bias: Tensor | None
    weight_var: Tensor | None
    bias_var: Tensor | None
    activation: str | None
    mean_dtype: torch.dtype
    var_dtype: torch.dtype


class Attention(NamedTuple):
    q: Tensor  # Each is [batch, heads, rows, columns], with any strides.
    q_var: Tensor | None
    k: Tensor  # Keys and values may have fewer heads than queries.
    k_var: Tensor | None
    v: Tensor
    v_var: Tensor | None
    mask: Tensor | None  # It may have size 1 in any dimension.
    is_causal: bool
    scale: float | None
    mean_dtype: torch.dtype
    var_dtype: torch.dtype


class ActivationJvp(NamedTuple):
    x: Tensor
    x_dot: Tensor
    bias_dot: Tensor | None
    activation: str
    parameter: float = 0.0


class NormJvp(NamedTuple):
    x: Tensor
    x_dot: Tensor
    weight: Tensor | None
    bias: Tensor | None
    weight_dot: Tensor | None
    bias_dot: Tensor | None
    eps: float
    centered: bool


class SoftmaxJvp(NamedTuple):
    x: Tensor
    x_dot: Tensor


class SoftmaxSums(NamedTuple):
    log_q: Tensor  # [rows, classes]
    draws: Tensor  # [S, rows or 1, classes]. Kernels get it with dense rows.
    sd: Tensor | None
    scale: float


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


class AttentionJvp(NamedTuple):
    q: Tensor  # As torch's attention takes them.
    k: Tensor
    v: Tensor
    q_dot: Tensor | None
    k_dot: Tensor | None
    v_dot: Tensor | None
    mask: Tensor | None
    is_causal: bool
    scale: float | None
    enable_gqa: bool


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


class SquareSums(NamedTuple):
    weight: Tensor


class PooledSums(NamedTuple):
    mean: Tensor
    var: Tensor
    shares: Tensor  # ops/moments/pooled.py explains this, `sums` and `gains`.


class PooledActivation(NamedTuple):
    mean: Tensor
    var: Tensor | None
    sums: Tensor
    gains: Tensor
    shares: Tensor | None
    var_scale: Tensor | None
    activation: str
    parameter: float


class PooledNorm(NamedTuple):
    mean: Tensor
    var: Tensor | None
    sums: Tensor
    gains: Tensor
    shares: Tensor | None
    weight: Tensor | None
    bias: Tensor | None
    weight_var: Tensor | None
    bias_var: Tensor | None
    var_scale: Tensor | None
    eps: float
    centered: bool


class Backend(Protocol):
    """A module of kernels. Each fills outputs that its op has allocated. Tensors are dense, unless noted."""

    DEVICE_TYPES: tuple[str, ...]

    def activation_forward(self, a: Activation, out_mean: Tensor, out_var: Tensor) -> None: ...
    def activation_backward(self, a: Activation, grads: Grads, grad_scale: Tensor | None) -> None: ...
    def norm_forward(self, a: Norm, out_mean: Tensor, out_var: Tensor) -> None: ...
    def norm_backward(self, a: Norm, grads: Grads, others: Wanted) -> None: ...
    def reparam_forward(self, a: Reparam, z: Tensor, kl: Tensor, sums: Diagnosed) -> None: ...
    def reparam_backward(self, a: Reparam, grads: ReparamGrads) -> None: ...
    def noise_forward(self, a: Noise, out: Tensor) -> None: ...
    def attention_forward(self, a: Attention, mean: Tensor, var: Tensor) -> None: ...
    def attention_backward(
        self, a: Attention, grad_mean: Tensor, grad_var: Tensor, grads: Wanted
    ) -> None: ...
    def activation_jvp(self, a: ActivationJvp, y: Tensor, y_dot: Tensor) -> None: ...
    def norm_jvp(self, a: NormJvp, y: Tensor, y_dot: Tensor) -> None: ...
    def softmax_jvp(self, a: SoftmaxJvp, y: Tensor, y_dot: Tensor) -> None: ...
    def softmax_sums(self, a: SoftmaxSums, probs: Tensor, squares: Tensor, totals: Tensor) -> None: ...
    def covariance_forward(self, a: GradientCovariance, covariance: Tensor) -> None: ...
    def squares_forward(self, a: GradientSquares, squares: Tensor) -> None: ...
    def gram_forward(self, a: Gram, gram: Tensor) -> None: ...
    def square_sums(self, a: SquareSums, by_row: Tensor, by_column: Tensor) -> None: ...
    def pooled_sums(self, a: PooledSums, out_sums: Tensor) -> None: ...
    def pooled_activation(
        self, a: PooledActivation, out_mean: Tensor, out_var: Tensor, out_sums: Tensor
    ) -> None: ...
    def pooled_norm(self, a: PooledNorm, out_mean: Tensor, out_var: Tensor, out_sums: Tensor) -> None: ...
    # The CPU has none, as it uses torch's products.
    def linear_forward(self, a: Linear, mean: Tensor, var: Tensor) -> None: ...

    # Only the CPU has these. The first takes float32 [S or 1, batch, heads, rows, columns] with any strides,
    # and its mask is a bias.
    def attention_jvp(self, a: AttentionJvp, y: Tensor, y_dot: Tensor) -> None: ...
    def dense_jvp(self, x_dot: Tensor | None, layers: Sequence[DenseLayer], y_dot: Tensor) -> None: ...
    def checksum(self, x: Tensor) -> bytes: ...


class RoundedProducts(Protocol):
    """A backend's products of rounded operands: int8.py for the CPU's, and bfloat16.py for a GPU's."""

    def format_name(self) -> str: ...
    def packed(self, matrix: Tensor, is_variance: bool) -> Any: ...
    def product(
        self, x: Tensor, weight: Any, unrounded: Callable[[], Tensor], epilogue: Epilogue, compares_rows: bool
    ) -> Tensor: ...

    # Only the CPU has these.
    def mix_channels(self, images: Tensor, matrix: Tensor, out: Tensor) -> None: ...
    def covariance(self, a: GradientCovariance) -> Tensor | None: ...
    def square_sums(self, x: Tensor, weights: Tensor) -> Tensor: ...

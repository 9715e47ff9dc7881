"""Gaussian moments of layers, and draws of latents."""

import math
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from uqkernels.backends.interface.types import Size, Wanted

# The diagnostics' sums by example and by unit.
Diagnosed = tuple[Tensor, Tensor] | None
# A tensor that goes with a mean, and one that goes with its variance. Each is None where it is not needed.
Pair = tuple[Tensor | None, Tensor | None]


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

    def strides(self, learned: Pair) -> tuple[int, ...]:
        """Between the rows of the posterior's two matrices, and of the learned prior's."""
        return tuple([0 if x is None else x.stride(0) for x in (self.mean, self.log_var, *learned)])

    def prior(self) -> tuple[float, ...]:
        return self.prior_mean, math.log(self.prior_var), 1 / self.prior_var


class LearnedReparam(NamedTuple):
    mean: Tensor  # The first four have one shape.
    log_var: Tensor
    prior_mean: Tensor
    prior_log_var: Tensor
    seed: Tensor | None
    samples: Size
    low: float
    high: float
    band_low: float
    band_high: float
    diagnose: bool

    def split(self) -> tuple[Reparam, Pair]:
        """As the kernels take them. A learned prior replaces the fixed one."""
        fixed = Reparam(self.mean, self.log_var, self.seed, self.samples, 0.0, 1.0, *self[6:])
        return fixed, (self.prior_mean, self.prior_log_var)


class ReparamGrads(NamedTuple):
    z: Tensor
    kl: Tensor
    mean: Tensor
    log_var: Tensor
    prior_mean: Tensor | None
    prior_log_var: Tensor | None


class Noise(NamedTuple):
    var: Tensor
    seed: int
    stream: int
    first_sample: Size
    samples: Size


class Linear(NamedTuple):
    mean: Tensor  # Kernels get the biases as vectors and the rest as matrices, with any strides.
    var: Tensor | None
    weight: Tensor
    bias: Tensor | None
    weight_var: Tensor | None
    bias_var: Tensor | None
    activation: str | None
    mean_dtype: torch.dtype
    var_dtype: torch.dtype


class VarianceFactors(NamedTuple):
    mean: Tensor  # Each variance has its mean's shape.
    var: Tensor | None
    weight: Tensor
    weight_var: Tensor | None
    dtype: torch.dtype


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


class MomentKernels(Protocol):
    def activation_forward(self, a: Activation, out_mean: Tensor, out_var: Tensor) -> None: ...
    def activation_backward(self, a: Activation, grads: Grads, grad_scale: Tensor | None) -> None: ...
    def norm_forward(self, a: Norm, out_mean: Tensor, out_var: Tensor) -> None: ...
    def norm_backward(self, a: Norm, grads: Grads, others: Wanted) -> None: ...
    def reparam_forward(self, a: Reparam, learned: Pair, z: Tensor, kl: Tensor, sums: Diagnosed) -> None: ...
    def reparam_backward(self, a: Reparam, learned: Pair, grads: ReparamGrads) -> None: ...
    def noise_forward(self, a: Noise, out: Tensor) -> None: ...
    def attention_forward(self, a: Attention, mean: Tensor, var: Tensor) -> None: ...
    def attention_backward(
        self, a: Attention, grad_mean: Tensor, grad_var: Tensor, grads: Wanted
    ) -> None: ...
    def square_sums(self, a: SquareSums, by_row: Tensor, by_column: Tensor) -> None: ...
    def pooled_sums(self, a: PooledSums, out_sums: Tensor) -> None: ...
    def pooled_activation(
        self, a: PooledActivation, out_mean: Tensor, out_var: Tensor, out_sums: Tensor
    ) -> None: ...
    def pooled_norm(self, a: PooledNorm, out_mean: Tensor, out_var: Tensor, out_sums: Tensor) -> None: ...
    def linear_forward(self, a: Linear, mean: Tensor, var: Tensor) -> None: ...
    # Without an activation. `grads` are float32 matrices, for mean, var, weight and weight_var.
    def linear_backward(self, a: Linear, grad_mean: Tensor, grad_var: Tensor, grads: Wanted) -> None: ...
    # `out` gets the mean's square, with `adds_var` plus the variance, and the variance. All have one layout.
    def factors_forward(self, mean: Tensor, var: Tensor | None, adds_var: bool, out: Pair) -> None: ...
    def factors_backward(self, mean: Tensor, adds_var: bool, given: Pair, grads: Pair) -> None: ...

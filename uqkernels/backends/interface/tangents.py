"""Jacobian-vector products of single layers."""

from typing import NamedTuple, Protocol

from torch import Tensor

from uqkernels.backends.interface.types import Wanted, only_on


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


class NormVjp(NamedTuple):
    x: Tensor
    grads: Tensor  # K gradients of the norm's result, [K, *x.shape]
    weight: Tensor | None
    eps: float
    centered: bool


class SoftmaxJvp(NamedTuple):
    x: Tensor
    x_dot: Tensor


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


class JvpGrads(NamedTuple):
    """The gradients of the outputs, which are given, and those of the input, which a kernel writes."""

    y: Tensor
    y_dot: Tensor
    x: Tensor
    x_dot: Tensor | None


class SkinnyJvp(NamedTuple):
    x: Tensor  # [..., in]
    x_dot: Tensor
    matrix: Tensor  # [in, out]
    left: Tensor | None  # The matrix's tangents are rightᵀ·left, from [S, rank, in] and [S, rank, out].
    right: Tensor | None


class TangentKernels(Protocol):
    def activation_jvp(self, a: ActivationJvp, y: Tensor, y_dot: Tensor) -> None: ...
    def norm_jvp(self, a: NormJvp, y: Tensor, y_dot: Tensor) -> None: ...
    def softmax_jvp(self, a: SoftmaxJvp, y: Tensor, y_dot: Tensor) -> None: ...
    # x is not empty. `others` are the gradients of the operands that follow `x_dot`.
    def activation_jvp_backward(self, a: ActivationJvp, grads: JvpGrads, others: Wanted) -> None: ...
    def norm_jvp_backward(self, a: NormJvp, grads: JvpGrads, others: Wanted) -> None: ...
    def softmax_jvp_backward(self, a: SoftmaxJvp, grads: JvpGrads, others: Wanted) -> None: ...
    # A CPU takes gradients through a norm in a chain.
    @only_on("triton", "cuda")
    def norm_vjp(self, a: NormVjp, out: Tensor) -> None: ...
    # These take any strides, and no size is zero.
    def attention_jvp(self, a: AttentionJvp, y: Tensor, y_dot: Tensor) -> None: ...
    # `grads` are for q, k, v and their tangents: float32 zeros, with the leading dimensions of the results.
    def attention_jvp_backward(
        self, a: AttentionJvp, grad_y: Tensor, grad_y_dot: Tensor | None, grads: Wanted
    ) -> None: ...
    # It takes float32 that is not empty, and a matrix with a stride of 1.
    @only_on("cpu")
    def skinny_jvp(self, a: SkinnyJvp, y: Tensor, y_dot: Tensor) -> None: ...

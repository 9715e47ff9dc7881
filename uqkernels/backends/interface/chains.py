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


# As in csrc/cpu/chains/backward.cpp.
STEP_KINDS = (
    "load", "store", "sum", "move", "transpose", "scale", "mask", "gain", "norm", "linear", "convolution",
    "attention", "activation",
)  # fmt: skip
# How a step's factors lie beside its gradients, [rows, columns]: alike, transposed, or as one row for all.
ALIKE, TRANSPOSED, ONE_ROW = range(3)


class ChainStep(NamedTuple):
    """One step of a backward chain. A value is K gradients for each of B examples, each a dense run.

    Values are numbered in the order in which the steps make them. A tensor is given by its place among the
    chain's tensors, or is absent as -1. Those with B in their shape hold the examples one after another.

    Each kind is listed as kind(tensors; sizes), with ? after a tensor that may be absent. It reads g.

    load(x; size): the value x, [K, B, size]. It reads none.
    store(; size): makes g an output of the chain.
    sum(; size): the sum of two values.
    move(; size, new size, start, shape, from, to): zeros, but for `number` times g's elements. The last
        three have four dimensions each: `from` are the strides in g, and `to` those after the `start`.
    transpose(; rows, columns): gᵀ.
    scale(factors; rows, columns, layout): g·factors.
    mask(y; rows, columns, layout): g, but 0 where a ReLU's result y is 0.
    gelu(x; rows, columns, layout): g times the slope at x, and so for each name in the table of
        activations. `number` is the activation's parameter.
    gain(factors?, S; rows, columns, layout): no value. G is g·factors, summed over the rows.
    norm(x, weight?; rows, columns, is centered): the gradient of x. `number` is the epsilon.
    linear(W?, x?, S?; tokens, outputs, inputs): g·W, if W is given. G is gᵀx.
    convolution(W?, x?, S?; outputs, inputs, whether x has its channels last, an `Axis` down, one across):
        the same on patches. Its values, W and S have their channels last.
    attention(q, k, v, bias?; heads, queries, keys, features, width, is causal): the gradients of q, k
        and v. `number` is the scale.

    A step that is given variances S adds Σ S·Gₖ·Gₗ to the chain's covariance.
    """

    kind: str
    reads: tuple[int, ...]
    tensors: tuple[int, ...]
    sizes: tuple[int, ...]
    number: float = 0.0


class Axis(NamedTuple):
    """One dimension of a convolution's pixels."""

    size: int
    results: int
    window: int
    stride: int
    padding: int
    dilation: int


class ChainCovariance(NamedTuple):
    tensors: Sequence[Tensor | None]
    steps: str  # The `ChainStep`s as text, in which a size may be a place in `sizes`.
    sizes: Sequence[Size]  # K and B come first.


class AttentionVjp(NamedTuple):
    grads: Tensor  # [K, B, heads, queries, width]
    q: Tensor
    k: Tensor  # Several heads of the queries may share one of the keys and values.
    v: Tensor
    bias: Tensor | None  # It is broadcast to the scores.
    is_causal: bool
    scale: float


class ChainKernels(Protocol):
    @only_on("cpu")
    def dense_jvp(self, x_dot: Tensor | None, layers: Sequence[DenseLayer], y_dot: Tensor) -> None: ...
    @only_on("cpu")
    def chain_covariance(
        self,
        steps: Sequence[ChainStep],
        tensors: Sequence[Tensor],
        covariance: Tensor,
        stored: Sequence[Tensor],
    ) -> None: ...
    @only_on("cpu")
    def attention_vjp(self, a: AttentionVjp, results: Sequence[Tensor]) -> None: ...

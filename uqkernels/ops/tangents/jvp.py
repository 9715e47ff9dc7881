"""A function's value y at x, and its Jacobian applied to S tangents at once.

Each op returns (y, y_dot). A tangent has its tensor's shape behind a leading dimension of S. Both results
have gradients in every tensor.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from torch import Tensor

from uqkernels._core import checks
from uqkernels.backends.buffers import all_dense, dense
from uqkernels.backends.interface import Backend
from uqkernels.backends.interface.tangents import ActivationJvp, JvpGrads, NormJvp, NormVjp, SoftmaxJvp
from uqkernels.backends.interface.types import Wanted
from uqkernels.backends.reference import jvp as reference
from uqkernels.ops.fused import FusedOp, Outputs, fused_op
from uqkernels.ops.moments.activations import checked_slope, gelu_form, kernel_of

A = TypeVar("A", ActivationJvp, NormJvp, SoftmaxJvp)
Pair = tuple[Tensor, Tensor]


def relu_jvp(x: Tensor, x_dot: Tensor, *, bias_dot: Tensor | None = None) -> Pair:
    """`F.relu`. `bias_dot`, [S, x.shape[-1]], is added to the tangents first."""
    return _activation("relu", x, x_dot, bias_dot)


def leaky_relu_jvp(
    x: Tensor, x_dot: Tensor, negative_slope: float = 0.01, *, bias_dot: Tensor | None = None
) -> Pair:
    """`F.leaky_relu`. `bias_dot`, [S, x.shape[-1]], is added to the tangents first."""
    return _activation("leaky_relu", x, x_dot, bias_dot, checked_slope(negative_slope))


def gelu_jvp(x: Tensor, x_dot: Tensor, approximate: str = "none", *, bias_dot: Tensor | None = None) -> Pair:
    """`F.gelu`. `bias_dot`, [S, x.shape[-1]], is added to the tangents first."""
    return _activation(gelu_form(approximate), x, x_dot, bias_dot)


def tanh_jvp(x: Tensor, x_dot: Tensor, *, bias_dot: Tensor | None = None) -> Pair:
    """`torch.tanh`. `bias_dot`, [S, x.shape[-1]], is added to the tangents first."""
    return _activation("tanh", x, x_dot, bias_dot)


def sigmoid_jvp(x: Tensor, x_dot: Tensor, *, bias_dot: Tensor | None = None) -> Pair:
    """`torch.sigmoid`. `bias_dot`, [S, x.shape[-1]], is added to the tangents first."""
    return _activation("sigmoid", x, x_dot, bias_dot)


def silu_jvp(x: Tensor, x_dot: Tensor, *, bias_dot: Tensor | None = None) -> Pair:
    """`F.silu`. `bias_dot`, [S, x.shape[-1]], is added to the tangents first."""
    return _activation("silu", x, x_dot, bias_dot)


def softplus_jvp(
    x: Tensor, x_dot: Tensor, beta: float = 1.0, threshold: float = 20.0, *, bias_dot: Tensor | None = None
) -> Pair:
    """`F.softplus`. `bias_dot`, [S, x.shape[-1]], is added to the tangents first."""
    name, parameter = kernel_of("softplus", beta=beta, threshold=threshold)
    return _activation(name, x, x_dot, bias_dot, parameter)


def elu_jvp(x: Tensor, x_dot: Tensor, alpha: float = 1.0, *, bias_dot: Tensor | None = None) -> Pair:
    """`F.elu`. `bias_dot`, [S, x.shape[-1]], is added to the tangents first."""
    name, parameter = kernel_of("elu", alpha=alpha)
    return _activation(name, x, x_dot, bias_dot, parameter)


def layer_norm_jvp(
    x: Tensor,
    x_dot: Tensor,
    normalized_shape: Sequence[int] | int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    weight_dot: Tensor | None = None,
    bias_dot: Tensor | None = None,
) -> Pair:
    """`F.layer_norm`, with optional tangents of its parameters."""
    return _norm(x, x_dot, normalized_shape, (weight, bias, weight_dot, bias_dot), eps, centered=True)


def rms_norm_jvp(
    x: Tensor,
    x_dot: Tensor,
    normalized_shape: Sequence[int] | int,
    weight: Tensor | None = None,
    eps: float | None = None,
    *,
    weight_dot: Tensor | None = None,
) -> Pair:
    """`F.rms_norm`, with an optional tangent of its weight."""
    return _norm(x, x_dot, normalized_shape, (weight, None, weight_dot, None), eps, centered=False)


def softmax_jvp(x: Tensor, x_dot: Tensor, dim: int = -1) -> Pair:
    """`torch.softmax` along dimension `dim` of x."""
    x_dot = _tangent(x, x_dot)
    if not isinstance(dim, int) or not -x.dim() <= dim < x.dim():
        raise ValueError(f"dim must be one of the {x.dim()} dimensions of x, not {dim!r}")
    dim = dim % x.dim() - x.dim()
    if dim == -1:
        return _SOFTMAX(x, x_dot)
    y, y_dot = _SOFTMAX(x.transpose(dim, -1), x_dot.transpose(dim, -1))
    return y.transpose(dim, -1), y_dot.transpose(dim, -1)


def norm_vjp(x: Tensor, grads: Tensor, weight: Tensor | None, eps: float, centered: bool) -> Tensor:
    """Takes K gradients, [K, *x.shape], back through a norm over the last dimension of x."""
    weight = checks.parameter("weight", weight, x.shape[-1:], x, "x")
    return _NORM_VJP(x, _tangent(x, grads), weight, eps, centered)[0]


def _tangent(x: Tensor, x_dot: Tensor) -> Tensor:
    checks.floating("x", x)
    return checks.tangent("x_dot", x_dot, "x", x)


def _activation(
    activation: str, x: Tensor, x_dot: Tensor, bias_dot: Tensor | None, *parameter: float
) -> Pair:
    x_dot = _tangent(x, x_dot)
    bias_dot = checks.parameter("bias_dot", bias_dot, (x_dot.shape[0], *x.shape[-1:]), x, "x")
    return _ACTIVATIONS[len(parameter)](x, x_dot, bias_dot, activation, *parameter)


def _norm(
    x: Tensor,
    x_dot: Tensor,
    normalized_shape: Sequence[int] | int,
    parameters: tuple[Tensor | None, ...],
    eps: float | None,
    centered: bool,
) -> Pair:
    x_dot = _tangent(x, x_dot)
    shape = checks.normalized_shape(normalized_shape, x, "x")
    dot_shape = x_dot.shape[0], *shape
    shapes = {"weight": shape, "bias": shape, "weight_dot": dot_shape, "bias_dot": dot_shape}
    checked = (checks.parameter(n, p, shapes[n], x, "x") for n, p in zip(shapes, parameters, strict=True))
    tensors = [t if t is None else t.flatten(-len(shape)) for t in (x, x_dot, *checked)]
    y, y_dot = _NORM(*tensors, checks.eps(eps, x, optional=not centered), centered)
    return (y, y_dot) if len(shape) == 1 else (y.view(x.shape), y_dot.view(x_dot.shape))


def _forward(kernel: Callable[[A, Tensor, Tensor], None], a: A) -> Outputs:
    y, y_dot = a.x.new_empty(a.x.shape), a.x_dot.new_empty(a.x_dot.shape)
    kernel(all_dense(a), y, y_dot)
    return y, y_dot


def _backward(
    kernel: Callable[[A, JvpGrads, Wanted], None], a: A, given: Sequence[Any], needed: list[bool]
) -> Outputs:
    tensors: Sequence[Any] = a[1 : len(needed)]
    x = a.x.new_empty(a.x.shape)
    x_dot, *others = (
        t.new_empty(t.shape) if need else None for t, need in zip(tensors, needed[1:], strict=True)
    )
    if a.x.numel() == 0:
        return x, x_dot, *(grad if grad is None else grad.zero_() for grad in others)
    grad_y, grad_y_dot = given
    if grad_y_dot is None:  # The kernel then runs for no tangents.
        grad_y_dot = a.x_dot[:0]
        a = a._replace(x_dot=grad_y_dot)
    kernel(all_dense(a), JvpGrads(dense(grad_y), dense(grad_y_dot), x, x_dot), others)
    return x, x_dot, *others


def _norm_vjp(backend: Backend, a: NormVjp) -> Outputs:
    if not hasattr(backend, "norm_vjp"):
        return reference.norm_vjp(a)
    out = a.grads.new_empty(a.grads.shape)
    backend.norm_vjp(all_dense(a), out)
    return (out,)


def _op(name: str, kernel: str, operands: type[A], omitted: tuple = ()) -> FusedOp:
    """The op of the backends' `kernel` and `<kernel>_backward`, and of the reference of that name."""

    def forward(backend: Backend, a: A) -> Outputs:
        return _forward(getattr(backend, kernel), a)

    def backward(backend: Backend, a: A, given: Sequence[Tensor], needed: list[bool]) -> Outputs:
        return _backward(getattr(backend, f"{kernel}_backward"), a, given, needed)

    tangents = "x_dot", "weight_dot", "bias_dot"
    return fused_op(
        name, "jvp", operands, 2, getattr(reference, kernel), forward, backward, omitted, tangents
    )


# Indexed by the activation's number of parameters. Older exported programs hold the schema that has none.
_ACTIVATIONS = (
    _op("activation_jvp", "activation_jvp", ActivationJvp, omitted=(0.0,)),
    _op("parametric_activation_jvp", "activation_jvp", ActivationJvp),
)
_NORM = _op("norm_jvp", "norm_jvp", NormJvp)
_NORM_VJP = fused_op("norm_vjp", "jvp", NormVjp, 1, reference.norm_vjp, _norm_vjp)
_SOFTMAX = _op("softmax_jvp", "softmax_jvp", SoftmaxJvp)

"""What each family of kernels must reproduce before it is trusted: the reference, over several real tiles."""

import functools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from uqkernels._core.trees import find
from uqkernels.backends import trust
from uqkernels.backends.interface import DenseLayer
from uqkernels.backends.selection import use_backend
from uqkernels.moments import Moments
from uqkernels.ops import adjoint, noise
from uqkernels.ops.covariance import outer_covariance
from uqkernels.ops.moments import activations, norms, pooled
from uqkernels.ops.moments.attention import attention_moments
from uqkernels.ops.moments.linear import linear_moments
from uqkernels.ops.product import Weight
from uqkernels.ops.reparam import reparam_kl
from uqkernels.ops.rounded import Rounding
from uqkernels.ops.softmax import softmax_sums
from uqkernels.ops.tangents import jvp
from uqkernels.ops.tangents.attention_jvp import attention_jvp
from uqkernels.ops.tangents.dense_jvp import dense_jvp

# Gives Gaussian numbers of a shape, the same ones for every backend.
Draw = Callable[..., Tensor]
ROWS, WIDTH = 200, 768


def _with_gradients(op: Callable[..., Sequence[Tensor]], *operands: Tensor) -> list[Tensor]:
    outputs = op(*(x.requires_grad_() for x in operands))
    return [*outputs, *torch.autograd.grad(outputs, operands, [x.detach().cos() for x in outputs])]


def _moments(draw: Draw, *shape: int) -> Moments:
    return Moments(draw(*shape), draw(*shape).square())


def _activations(draw: Draw) -> object:
    return _with_gradients(activations.gelu_moments, *_moments(draw, ROWS, WIDTH))


def _norms(draw: Draw) -> object:
    def op(mean: Tensor, var: Tensor, weight: Tensor) -> Moments:
        return norms.layer_norm_moments(mean, var, WIDTH, weight)

    return _with_gradients(op, *_moments(draw, ROWS, WIDTH), draw(WIDTH))


def _noise(draw: Draw) -> object:
    def op(mean: Tensor, log_var: Tensor) -> Sequence[Tensor]:
        return reparam_kl(mean, log_var, generator=torch.Generator().manual_seed(0))

    drawn = noise.gaussian_noise(draw(ROWS, WIDTH).square(), 1, 2, 3, 2)
    return drawn, _with_gradients(op, draw(ROWS, WIDTH), draw(ROWS, WIDTH))


def _jvp(draw: Draw) -> object:
    x, x_dot = draw(ROWS, WIDTH), draw(2, ROWS, WIDTH)
    return jvp.gelu_jvp(x, x_dot), jvp.layer_norm_jvp(x, x_dot, WIDTH), jvp.softmax_jvp(x, x_dot)


def _fused_jvp(draw: Draw) -> object:
    x = draw(ROWS, 100)
    layer = DenseLayer(draw(100, 100) / 10, draw(2, 100, 100), draw(2, 100), x, slope=draw(ROWS, 100))
    operands = [draw(2, ROWS, 64) for _ in range(3)] + [draw(2, 2, ROWS, 64) for _ in range(3)]
    return attention_jvp(*operands), dense_jvp(x, 2, None, [layer, layer])


def _attention(draw: Draw) -> object:
    q, k, v = (_moments(draw, 1, 2, ROWS, 64) for _ in range(3))
    return attention_moments(q, k, v, is_causal=True), attention_moments(q.mean, k.mean, v)


def _linear(draw: Draw) -> object:
    weight, weight_var = _moments(draw, 192, WIDTH)
    return linear_moments(*_moments(draw, ROWS, WIDTH), weight, weight_var=weight_var)


def _adjoint(draw: Draw) -> object:
    grads, inputs, var = draw(3, 2, ROWS, 192), draw(2, ROWS, WIDTH), draw(192, WIDTH).square()
    covariances = [adjoint.gradient_covariance(some, inputs, var) for some in (grads[:1], grads)]
    return covariances, adjoint.gradient_squares(grads, inputs), adjoint.weighted_gram(inputs, var[0])


def _pooled(draw: Draw) -> object:
    (mean, var), shares = _moments(draw, ROWS, WIDTH), draw(2, WIDTH).square()
    outer = pooled.OuterVariance(var, draw(ROWS, 2).square(), draw(3, WIDTH).square())
    activated = pooled.pooled_activation(mean, outer, shares, None, "gelu")
    normalized = pooled.pooled_norm(mean, outer, shares, mean[0], None, None, None, None, 1e-5, True)
    return pooled.square_sums(mean), activated, normalized


def _softmax(draw: Draw) -> object:
    return softmax_sums(draw(4, 5000).log_softmax(1), draw(8, 4, 5000))


def _rounded(draw: Draw) -> object:
    x, weight = draw(2, ROWS, WIDTH), Weight(draw(192, WIDTH), rounding=Rounding([]))
    y = weight.times(x, low_rank=(draw(2, ROWS, 8), draw(2, 8, 192)))
    return y, outer_covariance(draw(1, 2, ROWS, 192), x, None, weight.mean.square(), may_round=True)


def _compare(case: Callable[[Draw], object], tolerance: float, backend: str, device: torch.device) -> None:
    def results(name: str) -> list[Tensor]:
        generator = torch.Generator().manual_seed(0)

        def draw(*shape: int) -> Tensor:
            return torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu").to(device)

        with use_backend(name):
            found = case(draw)
        return [x.detach() for x in find(Tensor, [found]) if x.numel()]

    # The reference multiplies in TensorFloat-32 if the user lets torch do so.
    is_coarse = device.type == "cuda" and torch.backends.cuda.matmul.fp32_precision == "tf32"
    for got, expected in zip(results(backend), results("reference"), strict=True):
        error = float((got - expected).abs().max() / expected.abs().max())
        if not error <= (max(tolerance, 1e-2) if is_coarse else tolerance):
            raise ArithmeticError(f"a result is off by {error:.1e} of its largest element")


# The largest error of each, over the largest element. An activation's gradient has that of the contract.
_TOLERANCES = {_activations: 2e-3, _rounded: 0.05}
_TOLERANCES |= dict.fromkeys(
    [_norms, _noise, _jvp, _fused_jvp, _attention, _linear, _adjoint, _pooled, _softmax], 2e-4
)
trust.SELF_TESTS |= {
    case.__name__[1:]: functools.partial(_compare, case, x) for case, x in _TOLERANCES.items()
}

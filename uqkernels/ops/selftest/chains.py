"""The self-tests of the kernels in backends/interface/chains.py."""

from uqkernels.backends.interface.chains import (
    ALIKE,
    ONE_ROW,
    TRANSPOSED,
    AttentionVjp,
    Axis,
    ChainStep,
    DenseLayer,
)
from uqkernels.ops.chains.attention import attention_vjp
from uqkernels.ops.chains.covariance import chain_covariance
from uqkernels.ops.selftest.compare import ROWS, Draw, self_test
from uqkernels.ops.tangents.dense_jvp import dense_jvp


@self_test()
def _chains(draw: Draw) -> object:
    x = draw(ROWS, 100)
    layer = DenseLayer(draw(100, 100) / 10, draw(2, 100, 100), draw(2, 100), x, slope=draw(ROWS, 100))
    q, k, v = (draw(2, heads, 70, 40) for heads in (4, 2, 2))
    attention = attention_vjp(AttentionVjp(draw(2, 2, 4, 70, 40), q, k, v, draw(70), False, 0.1))
    return dense_jvp(x, 2, None, [layer, layer]), _backward(draw, 1), _backward(draw, 3), attention


def _backward(draw: Draw, count: int) -> object:
    """Every kind of step, on 5 examples of 36 tokens or pixels with 40 channels."""
    size, axis = 36 * 40, Axis(6, 6, 3, 1, 1, 1)
    x, heads, weight, window = draw(5, size), draw(5, 2, 36, 20), draw(40, 40) / 6, draw(40, 9, 40) / 20
    matrices = weight, weight.square(), window, window.square(), draw(40).square()
    steps = [
        ChainStep("load", (), (0,), (size,)),
        ChainStep("linear", (0,), (3, 1, 4), (36, 40, 40)),
        ChainStep("norm", (1,), (1, 7), (36, 40, True), 1e-5),
        ChainStep("attention", (2,), (2, 2, 2, -1), (2, 36, 36, 20, 20, True), 0.1),
        ChainStep("sum", (3, 4), (), (size,)),
        ChainStep("gelu", (6,), (1,), (1, size, ALIKE)),
        ChainStep("convolution", (7,), (5, 1, 6), (40, 40, False, *axis, *axis)),
        ChainStep("mask", (8,), (1,), (36, 40, TRANSPOSED)),
        ChainStep("gain", (9,), (1, 7), (36, 40, ALIKE)),
        ChainStep("scale", (9,), (7,), (36, 40, ONE_ROW)),
        ChainStep("transpose", (10,), (), (36, 40)),
        ChainStep("move", (11,), (), (size, 40, 0, 1, 1, 1, 40, 0, 0, 0, 36, 0, 0, 0, 1), 0.5),
        ChainStep("linear", (12,), (3, 8, 4), (1, 40, 40)),
        ChainStep("store", (5,), (), (size,)),
        ChainStep("store", (13,), (), (40,)),
    ]
    return chain_covariance(steps, [draw(count, 5, size), x, heads, *matrices, draw(5, 40)], count, 5)

"""The self-tests of the kernels in backends/interface/tangents.py."""

from uqkernels.ops.selftest.compare import ROWS, WIDTH, Draw, self_test, with_gradients
from uqkernels.ops.tangents import jvp
from uqkernels.ops.tangents.attention_jvp import attention_jvp
from uqkernels.ops.tangents.skinny import skinny_jvp


@self_test()
def _jvp(draw: Draw) -> object:
    x, x_dot, weight = draw(ROWS, WIDTH), draw(2, ROWS, WIDTH), draw(WIDTH)
    return (
        with_gradients(jvp.gelu_jvp, x, x_dot),
        with_gradients(
            lambda x, x_dot, weight: jvp.layer_norm_jvp(x, x_dot, WIDTH, weight), x, x_dot, weight
        ),
        jvp.norm_vjp(x, x_dot, weight, 1e-5, centered=True),
        with_gradients(jvp.softmax_jvp, 4 * draw(ROWS, WIDTH), x_dot),
    )


@self_test()
def _fused_jvp(draw: Draw) -> object:
    operands = [draw(2, ROWS, 64) for _ in range(3)] + [draw(2, 2, ROWS, 64) for _ in range(3)]
    x, x_dot, matrix, factor = draw(1, ROWS), draw(16, 1, ROWS), draw(ROWS, ROWS), draw(16, 8, ROWS)
    skinny = skinny_jvp(x, x_dot, matrix), skinny_jvp(x, x_dot, matrix.T, factor, factor)
    return with_gradients(attention_jvp, *operands), skinny

"""The self-tests of the kernels in backends/interface/tangents.py."""

from uqkernels.ops.selftest.compare import ROWS, WIDTH, Draw, self_test
from uqkernels.ops.tangents import jvp
from uqkernels.ops.tangents.attention_jvp import attention_jvp


@self_test()
def _jvp(draw: Draw) -> object:
    x, x_dot = draw(ROWS, WIDTH), draw(2, ROWS, WIDTH)
    return jvp.gelu_jvp(x, x_dot), jvp.layer_norm_jvp(x, x_dot, WIDTH), jvp.softmax_jvp(x, x_dot)


@self_test()
def _fused_jvp(draw: Draw) -> object:
    operands = [draw(2, ROWS, 64) for _ in range(3)] + [draw(2, 2, ROWS, 64) for _ in range(3)]
    return attention_jvp(*operands)

"""The self-tests of the kernels in backends/interface/chains.py."""

from uqkernels.backends.interface.chains import DenseLayer
from uqkernels.ops.selftest.compare import ROWS, Draw, self_test
from uqkernels.ops.tangents.dense_jvp import dense_jvp


@self_test()
def _chains(draw: Draw) -> object:
    x = draw(ROWS, 100)
    layer = DenseLayer(draw(100, 100) / 10, draw(2, 100, 100), draw(2, 100), x, slope=draw(ROWS, 100))
    return dense_jvp(x, 2, None, [layer, layer])

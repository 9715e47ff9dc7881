"""The self-tests of the kernels in backends/interface/softmax.py."""

from uqkernels.ops.selftest.compare import Draw, self_test
from uqkernels.ops.softmax import softmax_sums


@self_test()
def _softmax(draw: Draw) -> object:
    return softmax_sums(draw(4, 5000).log_softmax(1), draw(8, 4, 5000))

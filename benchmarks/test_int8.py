"""The 8-bit product beside torch's float32 one. Our time always includes rounding the rows."""

import pytest

from benchmarks.harness import DEVICE, cases, randn
from uqkernels.backends.int8 import kernels
from uqkernels.ops import rounded
from uqkernels.ops.kept import Kept

pytestmark = pytest.mark.skipif(
    DEVICE != "cpu" or not kernels(), reason="It needs a CPU's products of bytes."
)


@cases(rows=[16, 128, 1024])
def test_product(compare, rows):
    """A call checks each weight once, at its first product. So "ours" is any later one."""
    x, matrix, kept = randn(rows, 768), randn(768, 3072), Kept()

    def times(kept):
        with rounded.allowed(kept):
            return rounded.times(x, matrix)

    checked = kept.for_call([matrix])
    others = {"float32": lambda: x @ matrix, "with the check": lambda: times(kept.for_call([matrix]))}
    compare("8-bit product", f"{rows} x 768 x 3072", lambda: times(checked), others)

"""The 8-bit product beside torch's float32 one. Our time always includes rounding the rows."""

import pytest

from benchmarks.harness import DEVICE, cases, randn
from uqkernels.backends.int8 import kernels
from uqkernels.ops import rounded
from uqkernels.ops.cache import weight_cache

pytestmark = pytest.mark.skipif(
    DEVICE != "cpu" or not kernels(), reason="It needs a CPU's products of bytes."
)


@cases(rows=[16, 128, 1024])
def test_product(compare, rows):
    """A Predictor checks the weight in each product, and a frozen one does not. "ours" is the second."""
    x, matrix = randn(rows, 768), randn(768, 3072)
    constant = matrix.clone()
    weight_cache.declare_constant([constant])
    others = {"float32": lambda: x @ matrix, "with the check": lambda: rounded.try_product(x, matrix, True)}
    compare("8-bit product", f"{rows} x 768 x 3072", lambda: rounded.try_product(x, constant, True), others)

"""The 8-bit product beside torch's float32 one. Our time includes rounding both operands."""

import pytest

from benchmarks.harness import DEVICE, cases, randn
from uqkernels.backends.int8 import kernels
from uqkernels.ops import int8

pytestmark = pytest.mark.skipif(
    DEVICE != "cpu" or not kernels(), reason="It needs a CPU's products of bytes."
)


@cases(rows=[16, 128, 1024])
def test_product(compare, rows, monkeypatch):
    monkeypatch.setattr(int8, "_FEWEST_ROWS", 1)  # To show why that limit is there.
    x, matrix = randn(rows, 768), randn(768, 3072)
    with int8.allowed(True):
        compare(
            "8-bit product",
            f"{rows} x 768 x 3072",
            lambda: int8.times(x, matrix),
            {"float32": lambda: x @ matrix},
        )

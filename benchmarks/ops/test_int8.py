"""The 8-bit product beside torch's float32 one. Our time always includes rounding the rows."""

import pytest
import torch

from benchmarks.harness import DEVICE, cases, rand, randn
from uqkernels.backends.int8 import kernels
from uqkernels.ops import rounded
from uqkernels.ops.backward import backward_product
from uqkernels.ops.cache import weight_cache
from uqkernels.ops.covariance import outer_covariance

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


@cases(rows=[1, 16, 31, 32, 128], dtype=["float32", "bfloat16"])
def test_backward_product(compare, rows, dtype):
    """Below 32 rows the weight is streamed. From there on it is checked, and multiplied in 8 bits."""
    grads, matrix = (x.to(getattr(torch, dtype)) for x in (randn(1, rows, 3072), randn(3072, 768)))
    arguments = grads, matrix, None, (1, rows), rounded.Rounding([matrix])
    others = {"torch": lambda: grads @ matrix}
    compare("backward product", f"{rows} x 3072 x 768, {dtype}", lambda: backward_product(*arguments), others)


@cases(tokens=[1, 4, 16, 128])
def test_covariance(compare, tokens):
    operands = randn(1, 1, tokens, 3072), randn(1, tokens, 768), None, (var := rand(3072, 768))
    weight_cache.declare_constant([var])
    others = {"float32": lambda: outer_covariance(*operands, False)}
    compare("8-bit covariance", f"{tokens} x 3072 x 768", lambda: outer_covariance(*operands, True), others)

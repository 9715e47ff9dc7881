"""Attention at the lengths of real models, and the fused linear kernel against torch's products."""

import functools

import pytest
import torch
import torch.nn.functional as F

import uqkernels as uq
from benchmarks.harness import DEVICE, cases, compiled, eager, rand, randn

ON_GPU = DEVICE == "cuda"
DTYPES = {"float32": torch.float32} | ({"bfloat16": torch.bfloat16} if ON_GPU else {})
# Batch, heads, length and features; and whether it is causal.
ATTENTION = {
    "small": ((1, 2, 16, 16), False),
    "encoder": ((64 if ON_GPU else 8, 12, 128, 64), False),
    "decoder": ((4, 12, 2048, 64) if ON_GPU else (1, 12, 1024, 64), True),
}
# Rows, inputs and outputs.
LAYERS = {"small": (8, 64, 64), "medium": (1024, 768, 3072), "large": (16384, 768, 3072)}


@cases(size=ATTENTION, dtype=DTYPES, uncertain=["values", "scores and values"])
def test_attention(compare, size, dtype, uncertain):
    shape, causal = ATTENTION[size]
    operands = [uq.Moments(randn(*shape).to(DTYPES[dtype]), 0.01 * rand(*shape)) for _ in range(3)]

    def op(*operands):
        return uq.attention_moments(*operands, is_causal=causal, score_variance=uncertain != "values")

    versions = {"ours": op, "eager": eager(op), "compiled": compiled(eager(op))}
    calls = {name: functools.partial(version, *operands) for name, version in versions.items()}
    means = [x.mean for x in operands]
    calls["torch's own"] = lambda: F.scaled_dot_product_attention(*means, is_causal=causal)
    compare("attention", f"{size} {dtype}, uncertain {uncertain}", calls.pop("ours"), calls)


@pytest.mark.skipif(not ON_GPU, reason="the fused kernel is for GPUs")
@cases(size=LAYERS, dtype=DTYPES)
def test_fused_linear(compare, size, dtype):
    """The kernel should become the automatic choice where "unfused / ours" is above 1."""
    rows, features, width = LAYERS[size]
    mean, weight, bias = (
        randn(*x).to(DTYPES[dtype]) for x in ((rows, features), (width, features), (width,))
    )
    arguments, weight_var = (mean, rand(rows, features), weight, bias), 0.01 * rand(width, features)

    def unfused(*arguments):
        return uq.gelu_moments(*uq.linear_moments(*arguments, weight_var=weight_var))

    def fused():
        with uq.use_backend("triton"):
            return uq.linear_moments(*arguments, weight_var=weight_var, activation="gelu")

    others = {
        "unfused": functools.partial(unfused, *arguments),
        "compiled": functools.partial(compiled(eager(unfused)), *arguments),
        "torch's own": lambda: F.gelu(F.linear(mean, weight, bias)),
    }
    compare("fused linear", f"linear and GELU {size} {dtype}", fused, others)

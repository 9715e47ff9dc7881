"""The batched JVP ops at S = 16, with an eighth of a size's rows, and the adjoint's kernel."""

import torch
import torch.nn.functional as F

import uqkernels as uq
from benchmarks.harness import SIZES, cases, copy_of, eager, rand, randn, references, step
from uqkernels.ops.adjoint import gradient_covariance

S = 16


def _activation(op, function):
    return lambda x, b, x_dot, b_dot: op(x, x_dot, bias_dot=b_dot), lambda x, b: function(x + b)


# Ours, of (x, bias, their tangents), and torch's function of (x, bias).
OPS = {
    "relu": _activation(uq.relu_jvp, F.relu),
    "gelu": _activation(uq.gelu_jvp, F.gelu),
    "gelu, no bias": (lambda x, b, x_dot, b_dot: uq.gelu_jvp(x, x_dot), lambda x, b: F.gelu(x)),
    "sigmoid": _activation(uq.sigmoid_jvp, torch.sigmoid),
    "tanh": _activation(uq.tanh_jvp, torch.tanh),
    "silu": _activation(uq.silu_jvp, F.silu),
    "layer_norm": (
        lambda x, b, x_dot, b_dot: uq.layer_norm_jvp(x, x_dot, b.shape, b.exp(), b, bias_dot=b_dot),
        lambda x, b: F.layer_norm(x, b.shape, b.detach().exp(), b),
    ),
    "rms_norm": (
        lambda x, b, x_dot, b_dot: uq.rms_norm_jvp(x, x_dot, b.shape),
        lambda x, b: F.rms_norm(x, b.shape),
    ),
    "softmax": (lambda x, b, x_dot, b_dot: uq.softmax_jvp(x, x_dot), lambda x, b: x.softmax(-1)),
}


def by_torch_func(function):
    def run(*arguments):
        primals, tangents = arguments[: len(arguments) // 2], arguments[len(arguments) // 2 :]
        return torch.func.vmap(lambda *t: torch.func.jvp(function, primals, t), out_dims=(None, 0))(*tangents)

    return run


@cases(size=SIZES, name=OPS)
def test_jvp(compare, size, name):
    rows, width = max(SIZES[size][0] * 2 // S, 1), SIZES[size][1]
    ours, function = OPS[name]
    arguments = [randn(rows, width), 0 * randn(width), randn(S, rows, width), randn(S, width)]
    others = references(ours, arguments, size != "small")
    others |= {
        "vmap(jvp)": step(by_torch_func(function), arguments),
        "copy": copy_of(2 * (S + 1) * rows * width),
    }
    compare("jvp", f"{name} {size}", step(ours, arguments), others)


@cases(size=SIZES)
def test_attention_jvp(compare, size):
    shape = max(SIZES[size][0] // 512, 1), 12, min(SIZES[size][0], 128), 64
    arguments = [*(randn(*shape) for _ in range(3)), *(randn(S, *shape) for _ in range(3))]
    others = references(uq.attention_jvp, arguments, size != "small")
    others["vmap(jvp)"] = step(by_torch_func(lambda q, k, v: (q @ k.mT / 8).softmax(-1) @ v), arguments)
    compare("jvp", f"attention {size}", step(uq.attention_jvp, arguments), others)


@cases(outputs=[1, 10], tokens=[32, 128])
def test_gradient_covariance(compare, outputs, tokens):
    batch = 1024 // tokens
    arguments = randn(outputs, batch, tokens, 3072), randn(batch, tokens, 768), rand(3072, 768)
    others = {
        "eager": step(eager(gradient_covariance), arguments),
        # As many multiplications as forming G takes, in one ordinary product.
        "products": step(torch.mm, [arguments[0].view(-1, 3072), arguments[2]]),
    }
    compare(
        "adjoint kernel",
        f"K = {outputs}, {batch} x {tokens} tokens",
        step(gradient_covariance, arguments),
        others,
    )

"""The moment ops."""

import functools
import importlib.util

import torch
import torch.nn.functional as F
from torch import nn

import uqkernels as uq
from benchmarks.formula import compiled_formula
from benchmarks.harness import DEVICE, SIZES, cases, copy_of, rand, randn, references, step
from uqkernels.backends.reference.moments.activations import WITHOUT_PARAMETER

ACTIVATIONS = {
    "relu": (uq.relu_moments, F.relu),
    "gelu": (uq.gelu_moments, F.gelu),
    "gelu_tanh": tuple(functools.partial(f, approximate="tanh") for f in (uq.gelu_moments, F.gelu)),
    "sigmoid": (uq.sigmoid_moments, torch.sigmoid),
    "tanh": (uq.tanh_moments, torch.tanh),
    "silu": (uq.silu_moments, F.silu),
    "leaky_relu": (uq.leaky_relu_moments, F.leaky_relu),
}
NORMS = {
    "layer_norm": lambda mean, var, weight, bias: uq.layer_norm_moments(
        mean, var, weight.shape, weight, bias
    ),
    "rms_norm": lambda mean, var, weight: uq.rms_norm_moments(mean, var, weight.shape, weight),
}
PASSES = ("forward", "both")
TENSORS_MOVED = {"forward": 4, "both": 10}


@cases(size=SIZES, passes=PASSES, name=ACTIVATIONS)
def test_activation(compare, is_whole, size, passes, name):
    (op, ordinary), grad = ACTIVATIONS[name], passes == "both"
    arguments = randn(*SIZES[size], grad=grad), rand(*SIZES[size], grad=grad)
    # The longer formulas' backward passes take a minute each to compile.
    compiles = size != "small" and (is_whole or not grad or name in ("relu", "gelu"))
    others = references(op, arguments, compiles)
    if importlib.util.find_spec("triton") and name in WITHOUT_PARAMETER and compiles:
        forward, backward = compiled_formula(name)
        inputs, grads = [x.detach() for x in arguments], [randn(*SIZES[size]) for _ in range(2)]
        torch.testing.assert_close(forward(*inputs), tuple(op(*inputs)))
        others["formula"] = lambda: (forward(*inputs), backward(*inputs, *grads) if grad else None)
    others["copy"] = copy_of(TENSORS_MOVED[passes] * arguments[0].numel())
    others["torch's own"] = step(lambda x: (ordinary(x),), arguments[:1])
    compare("moments", f"{name} {passes} {size}", step(op, arguments), others)


@cases(size=SIZES, passes=PASSES, name=NORMS)
def test_norm(compare, size, passes, name):
    grad, (rows, width) = passes == "both", SIZES[size]
    parameters = [randn(width, grad=grad) for _ in range(2 if name == "layer_norm" else 1)]
    arguments = [randn(rows, width, grad=grad), rand(rows, width, grad=grad), *parameters]
    others = references(NORMS[name], arguments, size != "small") | {
        "copy": copy_of(TENSORS_MOVED[passes] * rows * width)
    }
    compare("moments", f"{name} {passes} {size}", step(NORMS[name], arguments), others)


@cases(size=SIZES)
@torch.no_grad()
def test_one_product(compare, size):
    """Two feed-forward blocks of a Transformer, at rank one."""
    rows, width = min(SIZES[size][0], 1024), SIZES[size][1] // 4

    def block():
        return nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width), nn.LayerNorm(width)

    model = nn.Sequential(*block(), *block(), nn.Linear(width, 2)).to(DEVICE).eval()
    posterior = uq.DiagonalPosterior.relative(model, 0.1).compress()
    fast, full = (uq.Predictor(model, posterior, "moments", precision=x) for x in ("fast", "full"))
    x = uq.Moments(randn(rows, width), rand(rows, width))
    others = {"full": lambda: full(x), "one pass": lambda: model(x.mean)}
    compare("products", f"moments in one product, {rows} x {width}", lambda: fast(x), others)


def _linear(mean, var, weight, weight_var):
    return uq.linear_moments(mean, var, weight, weight_var=weight_var)


def _conv2d(mean, var, weight, weight_var):
    return uq.conv2d_moments(mean, var, weight, weight_var=weight_var)


def _attention(*moments):
    return uq.attention_moments(*(uq.Moments(*moments[i : i + 2]) for i in (0, 2, 4)))


# Each op, torch's own for certain values, and the shapes of its operands at a size.
PRODUCTS = {
    "linear": (_linear, F.linear, lambda rows, width: [(rows, width), (width // 4, width)]),
    "conv2d": (
        _conv2d,
        F.conv2d,
        lambda rows, width: [(max(rows // 64, 1), width // 48, 32, 32), (64, width // 48, 3, 3)],
    ),
    "attention": (
        _attention,
        F.scaled_dot_product_attention,
        lambda rows, width: [(max(rows // 128, 1), max(width // 256, 1), min(rows, 128), 64)] * 3,
    ),
}


@cases(size=SIZES, passes=PASSES, name=PRODUCTS)
def test_product(compare, size, passes, name):
    op, ordinary, shapes = PRODUCTS[name]
    arguments = [
        draw(*shape, grad=passes == "both") for shape in shapes(*SIZES[size]) for draw in (randn, rand)
    ]
    inputs, outputs = (sum(x.numel() for x in group) for group in (arguments, op(*arguments)))
    others = references(op, arguments, size != "small") | {
        "copy": copy_of(inputs + outputs if passes == "forward" else 3 * inputs + 2 * outputs),
        "torch's own": step(lambda *means: (ordinary(*means),), arguments[::2]),
    }
    compare("products", f"{name} {passes} {size}", step(op, arguments), others)

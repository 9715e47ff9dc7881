"""The moment ops."""

import functools
import importlib.util
import math

import torch
import torch.nn.functional as F
from torch import nn

import uqkernels as uq
from benchmarks.formula import compiled_formula
from benchmarks.harness import (
    DEVICE,
    SIZES,
    baselines,
    cases,
    compiled,
    copy_of,
    eager,
    rand,
    randn,
    references,
    step,
    training_step,
)
from uqkernels.backends.reference.moments.activations import WITHOUT_PARAMETER

ACTIVATIONS = {
    "relu": (uq.relu_moments, F.relu),
    "gelu": (uq.gelu_moments, F.gelu),
    "gelu_tanh": tuple(functools.partial(f, approximate="tanh") for f in (uq.gelu_moments, F.gelu)),
    "sigmoid": (uq.sigmoid_moments, torch.sigmoid),
    "tanh": (uq.tanh_moments, torch.tanh),
    "silu": (uq.silu_moments, F.silu),
    "leaky_relu": (uq.leaky_relu_moments, F.leaky_relu),
    "softplus": (uq.softplus_moments, F.softplus),
    "elu": (uq.elu_moments, F.elu),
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


# Rows, inputs and outputs.
LAYERS = {"small": (4, 16, 32), "512 x 768 x 3072": (512, 768, 3072)}


def plain_linear(mean, var, weight, weight_var):
    """As a user would write it. The variances keep their dtype."""
    squared, second = mean.to(var.dtype).square(), weight.to(var.dtype).square() + weight_var
    return F.linear(mean, weight), F.linear(var, second) + F.linear(squared, weight_var)


def layer_operands(size, passes, dtype):
    rows, inputs, outputs = LAYERS[size]
    means = randn(rows, inputs).to(dtype), (randn(outputs, inputs) / inputs**0.5).to(dtype)
    operands = means[0], rand(rows, inputs), means[1], rand(outputs, inputs) / (100 * inputs)
    return [x.requires_grad_(passes == "both") for x in operands]


@cases(size=LAYERS, passes=PASSES)
def test_linear_with_gelu(compare, size, passes):
    def ours(mean, var, weight, weight_var):
        return uq.linear_moments(mean, var, weight, weight_var=weight_var, activation="gelu")

    def unfused(*operands):
        return uq.gelu_moments(*plain_linear(*operands))

    arguments = layer_operands(size, passes, torch.float32)
    others = baselines(eager(unfused), arguments) | {"eager, our GELU": step(unfused, arguments)}
    compare("training moments", f"linear and GELU {passes} {size}", step(ours, arguments), others)


@cases(size=LAYERS, passes=PASSES)
def test_linear_beside_bfloat16(compare, size, passes):
    arguments = layer_operands(size, passes, torch.bfloat16)
    others = baselines(plain_linear, arguments)
    others["torch's own"] = step(lambda *means: (F.linear(*means),), arguments[::2])
    compare("training moments", f"linear, bfloat16 mean, {passes} {size}", step(_linear, arguments), others)


def plain_relu(mean, var):
    sigma = var.sqrt()
    t = mean / sigma
    above, density = torch.special.ndtr(t), sigma * (-0.5 * t * t).exp() / math.sqrt(2 * math.pi)
    out = mean * above + density
    return out, ((mean * mean + var) * above + mean * density - out * out).clamp_min(0)


@cases(width=[64, 400])
def test_moment_network_step(compare, width):
    """A whole step of a ReLU MLP with three hidden layers, on 256 rows, beside its forward pass by hand."""
    hidden = (x for _ in range(2) for x in (nn.Linear(width, width), nn.ReLU()))
    model = nn.Sequential(nn.Linear(16, width), nn.ReLU(), *hidden, nn.Linear(width, 1)).to(DEVICE)
    network, x, y = uq.nn.MomentNetwork(model), uq.Moments(randn(256, 16), rand(256, 16)), randn(256, 1)

    def by_hand(x):
        mean, var = x
        for layer in model:
            if isinstance(layer, nn.Linear):
                mean, var = layer(mean), F.linear(var, layer.weight.square())
            else:
                mean, var = plain_relu(mean, var)
        return mean, var

    def loss_of(forward):
        def loss(x):
            mean, var = forward(x)
            return ((y - mean).square() / (var + 0.1) + (var + 0.1).log()).mean()

        return loss

    torch.testing.assert_close(tuple(network(x)), by_hand(x), rtol=1e-3, atol=1e-5)
    losses = {"eager": loss_of(by_hand), "compiled": compiled(loss_of(by_hand))}
    others = {name: training_step(model, loss, x) for name, loss in losses.items()}
    ours = training_step(model, loss_of(network), x)
    compare("training moments", f"a step, MomentNetwork of width {width}", ours, others)

"""The activations' JVP ops, beside torch's functions."""

import functools

import uqkernels as uq

ACTIVATIONS = {
    "relu": uq.relu_jvp,
    "gelu": uq.gelu_jvp,
    "gelu_tanh": functools.partial(uq.gelu_jvp, approximate="tanh"),
    "sigmoid": uq.sigmoid_jvp,
    "tanh": uq.tanh_jvp,
    "silu": uq.silu_jvp,
    "steep_leaky_relu": functools.partial(uq.leaky_relu_jvp, negative_slope=-1.5),
    "sharp_softplus": functools.partial(uq.softplus_jvp, beta=2),
    "kinked_elu": functools.partial(uq.elu_jvp, alpha=1.67),
}

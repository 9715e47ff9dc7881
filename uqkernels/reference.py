"""Every op, with the same signature and checks, in plain PyTorch."""

import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar

from uqkernels.backends.selection import use_backend
from uqkernels.ops import reparam
from uqkernels.ops.moments import activations, attention, convolution, linear, norms
from uqkernels.ops.tangents import drop_in, jvp
from uqkernels.ops.tangents.attention_jvp import attention_jvp as _attention_jvp

_P = ParamSpec("_P")
_R = TypeVar("_R")


def _plain(op: Callable[_P, _R]) -> Callable[_P, _R]:
    @functools.wraps(op, assigned=("__name__", "__qualname__", "__doc__"))
    def call(*args: _P.args, **kwargs: _P.kwargs) -> _R:
        with use_backend("reference"):
            return op(*args, **kwargs)

    # torch.compile counts recompilations per code object, so each op gets its own.
    call.__code__ = call.__code__.replace(co_name=op.__name__)  # type: ignore[attr-defined]
    return call


relu_moments = _plain(activations.relu_moments)
leaky_relu_moments = _plain(activations.leaky_relu_moments)
gelu_moments = _plain(activations.gelu_moments)
tanh_moments = _plain(activations.tanh_moments)
sigmoid_moments = _plain(activations.sigmoid_moments)
silu_moments = _plain(activations.silu_moments)
softplus_moments = _plain(activations.softplus_moments)
elu_moments = _plain(activations.elu_moments)
layer_norm_moments = _plain(norms.layer_norm_moments)
rms_norm_moments = _plain(norms.rms_norm_moments)
linear_moments = _plain(linear.linear_moments)
conv2d_moments = _plain(convolution.conv2d_moments)
attention_moments = _plain(attention.attention_moments)
reparam_kl = _plain(reparam.reparam_kl)
relu_jvp = _plain(jvp.relu_jvp)
leaky_relu_jvp = _plain(jvp.leaky_relu_jvp)
gelu_jvp = _plain(jvp.gelu_jvp)
tanh_jvp = _plain(jvp.tanh_jvp)
sigmoid_jvp = _plain(jvp.sigmoid_jvp)
silu_jvp = _plain(jvp.silu_jvp)
softplus_jvp = _plain(jvp.softplus_jvp)
elu_jvp = _plain(jvp.elu_jvp)
layer_norm_jvp = _plain(jvp.layer_norm_jvp)
rms_norm_jvp = _plain(jvp.rms_norm_jvp)
softmax_jvp = _plain(jvp.softmax_jvp)
attention_jvp = _plain(_attention_jvp)
scaled_dot_product_attention = _plain(drop_in.scaled_dot_product_attention)

"""Every fused op as a function of two tensors of one shape, for the tests that all of them share."""

import functools

import pytest
import torch

import uqkernels as uq


def _ramp(x):
    return (
        torch.arange(1, x.shape[-1] + 1, device=x.device, dtype=torch.promote_types(x.dtype, torch.float32))
        / 8
    )


def layer_norm(mean, var):
    ramp = _ramp(mean)
    return uq.layer_norm_moments(
        mean, var, mean.shape[-1], ramp, -ramp, weight_var=ramp / 9, bias_var=ramp / 7
    )


def rms_norm(mean, var):
    return uq.rms_norm_moments(mean, var, mean.shape[-1], _ramp(mean), var_scale=0.7)


def reparam(mean, log_var):
    return uq.reparam_kl(mean, log_var, prior_var=0.5, log_var_bounds=(-3, 0.9))


ROW_BY_ROW = {
    "relu": uq.relu_moments,
    "gelu": functools.partial(uq.gelu_moments, var_scale=1.3),
    "gelu_tanh": functools.partial(uq.gelu_moments, approximate="tanh"),
    "sigmoid": uq.sigmoid_moments,
    "tanh": uq.tanh_moments,
    "silu": uq.silu_moments,
    "leaky_relu": functools.partial(uq.leaky_relu_moments, negative_slope=0.2),
    "softplus": functools.partial(uq.softplus_moments, beta=-1.5),
    "elu": functools.partial(uq.elu_moments, alpha=0.7),
    "layer_norm": layer_norm,
    "rms_norm": rms_norm,
}
CASES = {**ROW_BY_ROW, "reparam": reparam}
every_row_by_row_op = pytest.mark.parametrize("op", ROW_BY_ROW.values(), ids=ROW_BY_ROW)
every_op = pytest.mark.parametrize("op", CASES.values(), ids=CASES)  # These need the `fixed_noise` fixture.
# One of each family, for tests of machinery that is slow and does not depend on the formula.
every_family = pytest.mark.parametrize(
    "op", [CASES["gelu"], layer_norm, reparam], ids=["gelu", "layer_norm", "reparam"]
)

LAYOUTS = {
    "transposed": lambda x: x.mT.contiguous().mT,
    "channels_last": lambda x: x.contiguous(memory_format=torch.channels_last),
    "sliced_rows": lambda x: torch.cat([x, x], -1)[..., : x.shape[-1]],
    "every_other": lambda x: x.repeat_interleave(2, -1)[..., ::2],
    "unaligned": lambda x: torch.cat([x.flatten()[:1], x.flatten()])[1:].view(x.shape),
    "lazily_negated": lambda x: torch._neg_view(-x),
}


def inputs(*shape, device="cpu", dtype=torch.float32, requires_grad=False):
    pair = torch.randn(shape), torch.rand(shape) + 0.05
    return tuple(x.to(device, dtype).requires_grad_(requires_grad) for x in pair)


def loss(op, *arguments):
    first, second = op(*arguments)
    return first.sin().sum() + second.cos().sum()


def with_gradients(op, *arguments):
    """The outputs, then the gradients of `loss`. The arguments keep their strides."""
    arguments = [x.detach().requires_grad_() for x in arguments]
    return *op(*arguments), *torch.autograd.grad(loss(op, *arguments), arguments)

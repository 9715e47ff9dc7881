"""Offsets beyond 2³¹ elements. These need up to 32 GiB, so they run only with `pytest -m huge`."""

import pytest
import torch
from torch.testing import assert_close

import uqkernels as uq
from tests.support.ops import inputs
from uqkernels.ops.adjoint import gradient_covariance, weighted_gram

pytestmark = pytest.mark.huge
ROWS, WIDTH = 2**21 + 2, 1024


def ramp(like, rows):
    return torch.linspace(0, 1, rows * WIDTH).view(rows, WIDTH).to(like)


OPS = {
    "gelu": uq.gelu_moments,
    "layer_norm": lambda mean, var: uq.layer_norm_moments(mean, var, WIDTH),
    # With a variance of e⁻⁹⁹ the noise, which depends on the position, rounds away.
    "reparam": lambda mean, var: uq.reparam_kl(mean, var, log_var_bounds=(-99, -99)),
    "gelu_jvp": lambda x, x_dot: uq.gelu_jvp(x, x_dot[None]),
    "layer_norm_jvp": lambda x, x_dot: uq.layer_norm_jvp(x, x_dot[None], WIDTH),
    "softmax_jvp": lambda x, x_dot: uq.softmax_jvp(x, x_dot[None]),
    "attention": lambda x, _: uq.attention_moments(x, (ramp(x, 2) / 8, ramp(x, 2)), ramp(x, 2)),
    "linear": lambda mean, var: uq.linear_moments(mean, var, ramp(mean, WIDTH), activation="relu"),
    "covariance": lambda x, _: [gradient_covariance(x[None, :, None, :1], x[:, None], ramp(x, 1))],
    "gram": lambda x, _: [weighted_gram(x[:, None], ramp(x, 1)[0])],
}
WITH_BACKWARD = "gelu", "layer_norm", "reparam", "attention"


@pytest.mark.parametrize("name", OPS)
def test_the_last_rows_are_right(kernel, name):
    if kernel.interpreted:
        pytest.skip("too slow for the interpreter")
    if name == "linear" and kernel.backend == "cpu":
        pytest.skip("these are torch's products")

    def last_rows(x):
        # One tensor serves as both arguments, and the outputs as their own gradients, to save memory.
        x.requires_grad_(name in WITH_BACKWARD)
        out = OPS[name](x, x)
        grads = torch.autograd.grad(out, x, out) if x.requires_grad and kernel.device == "cuda" else ()
        return [y.detach().squeeze(0)[-2:].clone() for y in (*out, *grads)]

    tail = inputs(2, WIDTH, device=kernel.device, dtype=torch.bfloat16)[1]
    whole = tail.new_ones(ROWS, WIDTH)
    whole[-2:] = tail
    assert_close(last_rows(whole), last_rows(tail))

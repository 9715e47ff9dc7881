"""Gradients through the JVP ops, against autograd through `vmap(jvp)` in float64.

The norms are written out, as torch's gradient through the JVP of its own `layer_norm` is wrong.
"""

import pytest
import torch
from torch.testing import assert_close

import uqkernels as uq
from tests.support.jvp_ops import ACTIVATIONS
from tests.support.ops import LAYOUTS
from tests.support.truths.jvp_gradients import by_torch, gradients
from tests.support.truths.quadrature import FUNCTIONS


def rms_norm(x, weight):
    return x * (x.square().mean(-1, keepdim=True) + 1e-5).rsqrt() * weight


def activation(name):
    def ours(x, b, x_dot, b_dot):
        return ACTIVATIONS[name](x + b, x_dot, bias_dot=b_dot)

    return ours, lambda x, b: FUNCTIONS[name](x + b), 1


# Ours, of the primals and then the tangents; the function; and its number of parameters.
OPS = {name: activation(name) for name in ACTIVATIONS} | {
    "no bias": (uq.gelu_jvp, FUNCTIONS["gelu"], 0),
    "layer_norm": (
        lambda x, w, b, x_dot, w_dot, b_dot: uq.layer_norm_jvp(
            x, x_dot, w.shape, w, b, weight_dot=w_dot, bias_dot=b_dot
        ),
        lambda x, w, b: rms_norm(x - x.mean(-1, keepdim=True), w) + b,
        2,
    ),
    "rms_norm": (
        lambda x, w, x_dot, w_dot: uq.rms_norm_jvp(x, x_dot, w.shape, w, 1e-5, weight_dot=w_dot),
        rms_norm,
        1,
    ),
    "softmax": (uq.softmax_jvp, lambda x: x.softmax(-1), 0),
}
FAMILIES = ["gelu", "layer_norm", "softmax"]


def operands(name, shape, device, samples=3):
    primals = [2 * torch.randn(shape), *(torch.randn(shape[-1]) for _ in range(OPS[name][2]))]
    return [x.to(device) for x in (*primals, *(torch.randn(samples, *x.shape) for x in primals))]


def assert_gradients(ours, function, arguments, cotangents, wanted=None, tolerance=1e-5):
    expected = gradients(by_torch(function), [x.double().cpu() for x in arguments], cotangents, wanted)
    for got, truth in zip(gradients(ours, arguments, cotangents, wanted), expected, strict=True):
        assert_close(got.double().cpu(), truth, rtol=tolerance, atol=tolerance * float(truth.abs().max()))


@pytest.mark.parametrize("name", OPS)
@pytest.mark.every_kernel
def test_every_gradient(target, name):
    for shape in [(90, 45), (2, 4100)] if name in FAMILIES else [(9, 45)]:
        cotangents = torch.randn(shape), torch.randn(3, *shape)
        assert_gradients(*OPS[name][:2], operands(name, shape, target.device), cotangents)


@pytest.mark.parametrize("name", FAMILIES)
def test_one_output_or_one_operand_alone(kernel, launches, name):
    arguments, g, h = operands(name, (5, 33), kernel.device), torch.randn(5, 33), torch.randn(3, 5, 33)
    cases = [((g, None), None), ((None, h), None), ((g, h), [0]), ((g, h), [len(arguments) - 1])]
    for cotangents, wanted in cases:
        assert_gradients(*OPS[name][:2], arguments, cotangents, wanted)
    assert launches == ["jvp", "backward"] * len(cases)


def test_an_offset_of_a_norm_s_row_costs_no_digits(kernel):
    x, *others = operands("layer_norm", (4, 100), kernel.device)
    assert_gradients(
        *OPS["layer_norm"][:2], [x + 1e5, *others], (torch.randn(4, 100), torch.randn(3, 4, 100))
    )


@pytest.mark.parametrize("name", FAMILIES)
def test_strides_and_half_types(kernel, name):
    ours, shape = OPS[name][0], (3, 40)
    x, *others = (x.bfloat16().float() for x in operands(name, shape, kernel.device))
    cotangents = torch.randn(shape).bfloat16().float(), torch.tensor(0.5).expand(3, *shape)
    if name == "gelu":
        others[0].zero_()  # The bias is added outside the kernel, in the half type.
    expected = gradients(ours, [x, *others], cotangents)
    strided = [LAYOUTS["every_other"](t) for t in (x, *others)]
    assert_close(gradients(ours, strided, [LAYOUTS["lazily_negated"](g) for g in cotangents]), expected)
    for dtype in torch.bfloat16, torch.float16:
        got = gradients(ours, [t.to(dtype) for t in (x, *others)], cotangents)
        assert_close(got[0], expected[0].to(dtype))
        assert_close(got[-1], expected[-1].to(dtype))


@pytest.mark.parametrize("name", FAMILIES)
def test_empty_operands_and_nan(kernel, name):
    ours = OPS[name][0]
    for shape, samples in ((0, 4), 2), ((3, 4), 0):
        arguments = operands(name, shape, kernel.device, samples)
        cotangents = torch.randn(shape), torch.randn(samples, *shape)
        with uq.use_backend("reference"):
            expected = gradients(ours, arguments, cotangents)
        assert_close(gradients(ours, arguments, cotangents), expected)
    arguments = operands(name, (3, 4), kernel.device)
    arguments[0][1, 2] = torch.nan
    by_x = gradients(ours, arguments, (torch.ones(3, 4), torch.ones(3, 3, 4)))[0]
    assert by_x.isnan().any(1).tolist() == [False, True, False]

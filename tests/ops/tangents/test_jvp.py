"""The batched JVP ops against `vmap(jvp)` of torch's own functions, in float64."""

import functools
import math

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.testing import assert_close

import uqkernels as uq
from tests.support.jvp_ops import ACTIVATIONS
from tests.support.truths.quadrature import FUNCTIONS
from uqkernels.ops.tangents.jvp import norm_vjp

SHAPES = [(5,), (300, 7), (2, 3, 768), (2, 17_001)]


def assert_jvp(result, function, primals, tangents):
    primals, tangents = (tuple(x.double().cpu() for x in group) for group in (primals, tangents))
    expected = torch.func.vmap(lambda *t: torch.func.jvp(function, primals, t), out_dims=(None, 0))(*tangents)
    assert_close(result, expected, rtol=1e-5, atol=3e-6, check_dtype=False, check_device=False)


def draw(device, *shapes):
    return [torch.randn(shape, device=device) for shape in shapes]


@pytest.mark.parametrize("name", ACTIVATIONS)
@pytest.mark.parametrize("shape", SHAPES, ids=str)
@pytest.mark.every_kernel
def test_activations(target, name, shape):
    x, x_dot, bias_dot = draw(target.device, shape, (3, *shape), (3, shape[-1]))
    x = x * 3
    x.view(-1)[:5] = torch.tensor([0, 1e-6, -300, 1e10, -1e10])
    assert_jvp(ACTIVATIONS[name](x, x_dot), FUNCTIONS[name], [x], [x_dot])
    result = ACTIVATIONS[name](x, x_dot, bias_dot=bias_dot)
    assert_jvp(result, lambda x, b: FUNCTIONS[name](x + b), [x, torch.zeros(shape[-1])], [x_dot, bias_dot])


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_nan_propagates(target, name):
    x = torch.tensor([math.nan, 1], device=target.device)
    y, y_dot = ACTIVATIONS[name](x, x.flip(0)[None])
    assert y.isnan().tolist() == [True, False]
    assert y_dot.isnan().tolist() == [["relu" not in name, True]]  # As in torch, ReLUs have a slope at NaN.


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_norms(target, shape):
    width = shape[-1:]
    x, x_dot, w, b, w_dot, b_dot = draw(
        target.device, shape, (3, *shape), width, width, (3, *width), (3, *width)
    )
    x = x + 1e3
    result = uq.layer_norm_jvp(x, x_dot, width, w, b, weight_dot=w_dot, bias_dot=b_dot)
    assert_jvp(result, lambda x, w, b: F.layer_norm(x, width, w, b), [x, w, b], [x_dot, w_dot, b_dot])
    x = x - 1e3
    result = uq.rms_norm_jvp(x, x_dot, width, w, 0.1, weight_dot=w_dot)
    assert_jvp(result, lambda x, w: F.rms_norm(x, width, w, 0.1), [x, w], [x_dot, w_dot])


@pytest.mark.parametrize("centered", [True, False])
@pytest.mark.parametrize("width", [3, 70, 4100])
def test_gradients_go_back_through_a_norm(gpu_kernel, width, centered):
    x, grads, weight = draw(gpu_kernel.device, (5, width), (3, 5, width), (width,))
    norm = F.layer_norm if centered else F.rms_norm
    _, pull = torch.func.vjp(lambda x: norm(x, (width,), weight.double(), eps=1e-3), x.double())
    (expected,) = torch.vmap(pull)(grads.double())
    assert_close(norm_vjp(x, grads, weight, 1e-3, centered), expected.float(), rtol=1e-4, atol=1e-5)


def test_norm_over_two_dimensions_without_parameters(target):
    x, x_dot = draw(target.device, (2, 3, 4), (5, 2, 3, 4))
    assert_jvp(uq.layer_norm_jvp(x, x_dot, (3, 4)), lambda x: F.layer_norm(x, (3, 4)), [x], [x_dot])


@pytest.mark.parametrize(
    ("shape", "dim"), [*((shape, -1) for shape in SHAPES), ((4, 5, 6), 0), ((4, 5, 6), 1)], ids=str
)
def test_softmax(target, shape, dim):
    x, x_dot = draw(target.device, shape, (3, *shape))
    x = 4 * x - 500
    x.view(-1)[1] = -math.inf
    y, y_dot = uq.softmax_jvp(x, x_dot, dim)
    # In units of each weight, so that small weights count as much as large ones.
    unit = x.double().softmax(dim).clamp(min=1e-30).cpu()
    assert_jvp((y.cpu() / unit, y_dot.cpu() / unit), lambda x: x.softmax(dim) / unit, [x], [x_dot])


def test_softmax_of_a_fully_masked_row_is_torchs(target):
    x = torch.tensor([[-math.inf], [torch.finfo().min], [math.nan]], device=target.device).repeat(1, 3)
    assert_close(uq.softmax_jvp(x, torch.ones_like(x)[None])[0], x.softmax(-1), equal_nan=True)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_types_add_one_rounding(target, dtype):
    x, x_dot = (t.to(dtype) for t in draw(target.device, (9, 40), (3, 9, 40)))
    for op in uq.gelu_jvp, uq.softmax_jvp, functools.partial(uq.layer_norm_jvp, normalized_shape=40):
        y, y_dot = op(x.float(), x_dot.float())
        assert_close(op(x, x_dot), (y.to(dtype), y_dot.to(dtype)))
        assert_close(op(x, x_dot.float()), (y.to(dtype), y_dot))


@pytest.mark.parametrize("moving", ["qkv", "q", "k", "v"])
@pytest.mark.parametrize("kind", ["plain", "causal", "bool", "float", "grouped", "shared"])
def test_attention(kernel, moving, kind):
    heads = {"grouped": (2, 2), "shared": ()}.get(kind, (2, 4))
    primals = draw(kernel.device, (2, 4, 5, 8), (*heads, 7, 8), (*heads, 7, 3))
    tangents = [
        torch.randn(3, *x.shape).to(x) * (name in moving) for name, x in zip("qkv", primals, strict=True)
    ]
    mask = {"bool": torch.rand(2, 1, 5, 7) < 0.6, "float": torch.randn(5, 7)}.get(kind)
    if kind == "bool":
        mask[0, 0, 2] = False
    options = {
        "is_causal": kind == "causal",
        "enable_gqa": kind == "grouped",
        "scale": 0.7 if mask is None else None,
    }
    given = [t if name in moving else None for name, t in zip("qkv", tangents, strict=True)]
    result = uq.attention_jvp(*primals, *given, mask if mask is None else mask.to(kernel.device), **options)
    with sdpa_kernel(SDPBackend.MATH):
        wide_mask = mask.double() if kind == "float" else mask
        assert_jvp(
            result, lambda *qkv: F.scaled_dot_product_attention(*qkv, wide_mask, **options), primals, tangents
        )


@pytest.mark.parametrize(
    ("call", "error", "name"),
    [
        (lambda x: uq.gelu_jvp(x, x), ValueError, "x_dot"),
        (lambda x: uq.gelu_jvp(x, x[None].double()), TypeError, "x_dot"),
        (lambda x: uq.gelu_jvp(x.long(), x[None]), TypeError, "x"),
        (lambda x: uq.relu_jvp(x, x[None], bias_dot=x), ValueError, "bias_dot"),
        (lambda x: uq.softmax_jvp(x, x[None], 2), ValueError, "dim"),
        (lambda x: uq.layer_norm_jvp(x, x[None], 4, weight_dot=x[0]), ValueError, "weight_dot"),
        (lambda x: uq.attention_jvp(x, x, x, None, None, None), ValueError, "query_dot,"),
        (lambda x: uq.attention_jvp(x, x, x, x[None], x.expand(2, 3, 4), None), ValueError, "query_dot,"),
        (lambda x: uq.attention_jvp(x, x, x, None, None, x), ValueError, "value_dot"),
    ],
)
def test_bad_arguments_are_named(call, error, name):
    with pytest.raises(error, match=f"^{name} "):
        call(torch.ones(3, 4))

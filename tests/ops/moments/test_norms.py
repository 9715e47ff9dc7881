"""The norms against dense algebra."""

import pytest
import torch
import torch.nn.functional as F

import uqkernels as uq
from tests.support.truths.norms import arguments, assert_matches_truth, norm, truth

both_norms = pytest.mark.parametrize("centered", [True, False], ids=["layer_norm", "rms_norm"])


@both_norms
@pytest.mark.parametrize(
    ("rows", "width"), [(3, 2), (700, 7), (70, 33), (67, 768), (3, 4099), (17, 9001), (2, 70_001)]
)
def test_values_and_gradients(target, centered, rows, width):
    assert_matches_truth(target.device, centered, arguments(centered, rows, width))


@pytest.mark.parametrize(
    "names", [(), ("weight",), ("bias",), ("weight_var",), ("bias_var",), ("var_scale",)], ids=str
)
def test_each_optional_argument_alone(target, names):
    assert_matches_truth(target.device, True, arguments(True, 5, 40, names))


def test_one_feature_leaves_the_bias(target):
    inputs = {name: x.to(target.device) for name, x in arguments(True, 4, 1).items()}
    out = norm(True, **inputs)
    assert torch.equal(out.mean, inputs["bias"].expand(4, 1))
    assert torch.equal(out.var, inputs["bias_var"].expand(4, 1))


@pytest.mark.parametrize("offset", [1e3, -1e5])
def test_a_common_offset_far_above_the_spread(target, offset):
    inputs = arguments(True, 9, 777)
    inputs["mean"] = torch.randn(9, 777) + offset
    assert_matches_truth(target.device, True, inputs)


def test_a_row_whose_first_elements_are_far_from_its_mean(target):
    """The CPU kernel sums about the mean of a row's first vector, and must notice when that is no guide."""
    inputs = arguments(True, 3, 40_000)
    inputs["mean"][:, :32] += 3e3
    assert_matches_truth(target.device, True, inputs)


@both_norms
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_certain_inputs_give_the_ordinary_norm(target, centered, dtype):
    x = (torch.randn(4, 5, 6, 7) * 1e-3).to(
        target.device, dtype
    )  # Small enough for the default eps to matter.
    weight = torch.randn(6, 7).to(x)
    ours, theirs = (uq.layer_norm_moments, F.layer_norm) if centered else (uq.rms_norm_moments, F.rms_norm)
    out = ours(x, None, (6, 7), weight)
    torch.testing.assert_close(out.mean, theirs(x.float(), (6, 7), weight.float()).to(dtype))
    assert out.var.dtype == torch.float32
    assert (out.var == 0).all()


@both_norms
def test_agrees_with_sampling_on_wide_rows(centered):
    inputs = arguments(centered, 1, 512, ("weight", "weight_var"))
    x = inputs["mean"] + inputs["var"].sqrt() * torch.randn(20_000, 512)
    weight = inputs["weight"] + inputs["weight_var"].sqrt() * torch.randn(20_000, 512)
    y = (F.layer_norm if centered else F.rms_norm)(x, (512,)) * weight
    out = norm(centered, **inputs)
    assert ((y.mean(0) - out.mean).abs() < 0.05 * out.var.sqrt()).all()
    torch.testing.assert_close(y.var(0), out.var[0], rtol=0.08, atol=0)


@both_norms
def test_a_negative_variance_spoils_its_own_row_or_column(target, centered):
    inputs = {name: x.to(target.device) for name, x in arguments(centered, 3, 21).items()}
    inputs["var"][1, 20] = -1e-6
    inputs["weight_var"][4] = -1e-6
    out = norm(centered, **inputs)
    spoiled = torch.zeros(3, 21, dtype=torch.bool)
    spoiled[1] = True
    assert torch.equal(out.mean.isnan().cpu(), spoiled)
    spoiled[:, 4] = True
    assert torch.equal(out.var.isnan().cpu(), spoiled)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_inputs_with_float32_parameters(target, dtype):
    inputs = {name: x.to(target.device) for name, x in arguments(True, 300, 50).items()}
    inputs["mean"], inputs["bias"] = inputs["mean"].to(dtype), inputs["bias"].to(dtype)
    exact = {name: x.double().cpu().requires_grad_() for name, x in inputs.items()}
    out = norm(True, **{name: x.requires_grad_() for name, x in inputs.items()})
    expected = truth(True, **exact)
    (out.mean.sum() + out.var.sum()).backward()
    (expected[0].sum() + expected[1].sum()).backward()
    assert (out.mean.dtype, out.var.dtype) == (dtype, torch.float32)
    torch.testing.assert_close(out.mean.double().cpu(), expected[0], rtol=torch.finfo(dtype).eps, atol=1e-5)
    for name, x in inputs.items():
        rtol = max(torch.finfo(x.dtype).eps, 1e-4)
        torch.testing.assert_close(x.grad.double().cpu(), exact[name].grad, rtol=rtol, atol=1e-4)


@pytest.mark.parametrize(
    ("changes", "error", "name"),
    [
        ({"normalized_shape": (5,)}, ValueError, "normalized_shape"),
        ({"normalized_shape": ()}, ValueError, "normalized_shape"),
        ({"normalized_shape": (2, 3, 4)}, ValueError, "normalized_shape"),
        ({"weight": torch.ones(1, 4)}, ValueError, "weight"),
        ({"bias": torch.ones(3)}, ValueError, "bias"),
        ({"weight_var": torch.ones(4, dtype=torch.float64)}, TypeError, "weight_var"),
        ({"bias_var": torch.ones(4, device="meta")}, ValueError, "bias_var"),
        ({"eps": -1.0}, ValueError, "eps"),
        ({"eps": None}, TypeError, "eps"),
    ],
)
def test_bad_arguments_are_named(changes, error, name):
    with pytest.raises(error, match=f"^{name} "):
        uq.layer_norm_moments(torch.ones(3, 4), torch.ones(3, 4), **{"normalized_shape": 4, **changes})

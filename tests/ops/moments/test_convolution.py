"""conv2d_moments against Monte Carlo, and against a linear layer on the patches."""

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from uqkernels.ops.moments.convolution import conv2d_moments
from uqkernels.ops.moments.linear import linear_moments


def operands(dtype=torch.float32):
    shapes = {"mean": (2, 4, 5, 6), "weight": (6, 4, 3, 2), "bias": (6,)}
    means = {name: torch.randn(shape, dtype=dtype) for name, shape in shapes.items()}
    names = ("var", "weight_var", "bias_var")
    return means | {name: torch.rand_like(x) for name, x in zip(names, means.values(), strict=True)}


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize(
    "options",
    [{"stride": (2, 1), "padding": 1}, {"padding": "same", "groups": 2}, {"dilation": 2, "padding": "valid"}],
)
def test_agrees_with_monte_carlo(options):
    given, n = operands(), 4000
    for name in ("weight", "weight_var"):
        given[name] = given[name][:, : 4 // options.get("groups", 1)]
    means, variances = list(given.values())[:3], list(given.values())[3:]
    samples = (m + v.sqrt() * torch.randn(n, *m.shape) for m, v in zip(means, variances, strict=True))
    draws = torch.stack([F.conv2d(*x, **options) for x in zip(*samples, strict=True)])
    got = conv2d_moments(**given, **options)
    assert ((got.mean - draws.mean(0)).abs() < 5 * draws.std(0) / n**0.5).all()
    assert ((got.var - draws.var(0)).abs() < 5 * (draws - draws.mean(0)).square().std(0) / n**0.5).all()


@pytest.mark.parametrize(
    "certain", [(), ("var",), ("weight_var",), ("var", "weight_var"), ("var", "weight_var", "bias_var")]
)
def test_equals_a_linear_layer_on_the_patches(certain):
    given = operands(torch.float64) | dict.fromkeys(certain)
    flat = {
        name: x if x is None or x.dim() == 1 else x.flatten(1) if "weight" in name else F.unfold(x, (3, 2)).mT
        for name, x in given.items()
    }
    expected = (x.mT.unflatten(2, (3, 5)) for x in linear_moments(**flat))
    assert_close(tuple(conv2d_moments(**given)), tuple(expected))


def test_variances_broadcast_and_the_batch_is_optional():
    given = operands()
    small = {name: torch.tensor(0.5) for name in ("var", "weight_var", "bias_var")}
    expected = conv2d_moments(**given | {name: x.expand_as(given[name]) for name, x in small.items()})
    got = conv2d_moments(**given | small | {"mean": given["mean"][1]})
    assert_close(tuple(got), (expected.mean[1], expected.var[1]))


@pytest.mark.parametrize("certain", [(), ("var",), ("weight_var",)])
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
def test_the_kernels_agree_with_float64_and_keep_the_layout(kernel, certain, layout):
    given = {name: x.to(kernel.device) for name, x in operands().items() if name not in certain}
    given["mean"] = given["mean"].contiguous(memory_format=layout)
    inputs, results = [x.requires_grad_() for x in given.values()], []
    for dtype in torch.float32, torch.float64:
        out = conv2d_moments(**{"var": None} | {name: x.to(dtype) for name, x in given.items()}, padding=1)
        assert all(x.is_contiguous(memory_format=layout) for x in out) or dtype == torch.float64
        weights = torch.arange(out.mean.numel(), device=kernel.device).sin().view(out.mean.shape)
        results.append([*out, *torch.autograd.grad(((out.mean + out.var) * weights).sum(), inputs)])
    assert_close(*results, rtol=1e-4, atol=1e-4, check_dtype=False)


def test_gradients():
    given = {name: x.requires_grad_() for name, x in operands(torch.float64).items()}
    assert torch.autograd.gradcheck(
        lambda *x: conv2d_moments(**dict(zip(given, x, strict=True))), tuple(given.values()), fast_mode=True
    )


@pytest.mark.parametrize("name", ["var", "weight_var", "bias_var"])
def test_a_negative_variance_gives_nan_where_it_enters(name):
    given = operands()
    given[name].view(-1)[0] = -1e-9
    expected = torch.zeros(2, 6, 3, 5, dtype=torch.bool)
    expected[(0, slice(None), 0, 0) if name == "var" else (slice(None), 0)] = True
    assert torch.equal(conv2d_moments(**given).var.isnan(), expected)


@pytest.mark.parametrize("autocast", [False, True])
def test_tiny_variances_survive_half_precision(autocast):
    given = {name: x * 1e-12 if "var" in name else x for name, x in operands().items()}
    expected = conv2d_moments(**given)
    with torch.autocast("cpu", torch.float16, enabled=autocast):
        got = conv2d_moments(
            **{name: x if autocast or "var" in name else x.half() for name, x in given.items()}
        )
    assert got.mean.dtype == torch.float16
    assert_close(got.var, expected.var, rtol=0.01, atol=0)


@pytest.mark.parametrize(
    ("name", "bad", "error"),
    [
        ("mean", torch.ones(2, 3, 5, 6), ValueError),
        ("mean", torch.ones(2, 4, 2, 6), ValueError),
        ("var", torch.ones(7), ValueError),
        ("weight", torch.ones(6, 4, 3), ValueError),
        ("weight", torch.ones(6, 4, 3, 2, dtype=torch.float64), TypeError),
        ("bias", torch.ones(5), ValueError),
        ("weight_var", torch.ones(7), ValueError),
        ("stride", 0, ValueError),
        ("padding", "full", ValueError),
        ("dilation", (1, 1, 1), ValueError),
        ("groups", 4, ValueError),
    ],
)
def test_bad_arguments_are_named(name, bad, error):
    with pytest.raises(error, match=name):
        conv2d_moments(**operands() | {"var": None, name: bad})

"""Convolution, padding and pooling in the moments engine."""

import functools

import mpmath
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

from tests.support.truths.sampled_functions import Function
from tests.support.truths.sampled_models import assert_agrees_with_monte_carlo, everywhere
from tests.support.truths.variational import assert_moments
from uqkernels.moments import Moments
from uqkernels.predictor import Predictor
from uqkernels.tracing.errors import UnsupportedOpError


def image(dtype=torch.float32):
    return Moments(torch.randn(1, 2, 5, 7, dtype=dtype), torch.rand(1, 2, 5, 7, dtype=dtype) + 0.1)


LINEAR = {
    "average": nn.AvgPool2d(2),
    "padded average": nn.AvgPool2d(3, 2, 1),
    "ragged average": nn.AvgPool2d((2, 3), 2, (0, 1), ceil_mode=True, count_include_pad=False),
    "own divisor": nn.AvgPool2d(2, 1, divisor_override=3),
    "global": nn.AdaptiveAvgPool2d(1),
    "adaptive": nn.AdaptiveAvgPool2d((3, 4)),
    "adaptive rows": nn.AdaptiveAvgPool2d((None, 9)),
    "padding": nn.ConstantPad2d((1, 0, -1, 2), 3.0),
    "convolution": nn.Conv2d(2, 4, 3, 2, 1, groups=2),
    "one dimension": nn.Sequential(nn.Flatten(2), nn.Conv1d(2, 3, 4)),
    "batch norm": nn.BatchNorm2d(2),
    "signal average": nn.Sequential(nn.Flatten(2), nn.AvgPool1d(4, 3, 1, True, False)),
    "unbatched signal average": nn.Sequential(nn.Flatten(0, 2), nn.AvgPool1d(2)),
    "signal adaptive": nn.Sequential(nn.Flatten(2), nn.AdaptiveAvgPool1d(4)),
    "volume average": nn.AvgPool3d((2, 3, 2), 2, (1, 1, 0), ceil_mode=True),
    "volume adaptive": nn.AdaptiveAvgPool3d((1, 3, None)),
    "transposed": nn.ConvTranspose2d(2, 4, 3, 2, 1, 1, groups=2),
    "nearest": nn.Upsample(scale_factor=1.5),
    "nearest exact": nn.Upsample((3, 9), mode="nearest-exact"),
    "area": nn.Upsample((3, 4), mode="area"),
    "linear": nn.Sequential(nn.Flatten(2), nn.Upsample(scale_factor=0.7, mode="linear")),
    "bilinear": nn.Upsample((8, 3), mode="bilinear", align_corners=True),
    "bicubic": nn.Upsample((11, 4), mode="bicubic"),
    "trilinear": nn.Sequential(nn.Unflatten(0, (1, 1)), nn.Upsample((3, 4, 9), mode="trilinear")),
    "pixel shuffle": nn.Sequential(nn.ZeroPad2d((0, 1, 0, 1)), nn.PixelUnshuffle(2)),
}


@pytest.mark.parametrize("layer", LINEAR.values(), ids=LINEAR)
def test_linear_layers_follow_their_jacobian(layer):
    layer, x = layer.double().eval(), image(torch.float64)
    jacobian = torch.autograd.functional.jacobian(layer, x.mean)
    got = Predictor(layer, method="moments")(x)
    assert_close((got.mean, got.var), (layer(x.mean), (jacobian**2 * x.var).flatten(-4).sum(-1)))


def test_one_hidden_convolution_agrees_with_monte_carlo():
    model = nn.Sequential(nn.Conv2d(2, 3, 2), nn.ReLU(), nn.Conv2d(3, 2, 1))
    assert_agrees_with_monte_carlo(model, everywhere(model, 0.3), torch.randn(1, 2, 3, 3))


def test_uncertain_transposed_convolution_agrees_with_monte_carlo():
    model = nn.ConvTranspose1d(2, 3, 3, 2)
    assert_agrees_with_monte_carlo(model, everywhere(model, 0.3), torch.randn(1, 2, 3))


@pytest.mark.parametrize(
    ("mean", "var"),
    [((0, 0), (1, 1)), ((0.3, -1), (0.01, 4)), ((1e3, 1e3 - 0.125), (0.02, 0.01)), ((-5, 5), (1, 1e-8))],
)
@pytest.mark.sampled(2)
def test_the_larger_of_two_against_quadrature(mean, var):
    a, b = ((mpmath.mpf(m), mpmath.sqrt(v)) for m, v in zip(mean, var, strict=True))
    points = sorted(m + k * s for m, s in (a, b) for k in (-12, -3, 0, 3, 12))

    def expect(f):
        return mpmath.quad(
            lambda t: (
                f(t) * (mpmath.npdf(t, *a) * mpmath.ncdf(t, *b) + mpmath.npdf(t, *b) * mpmath.ncdf(t, *a))
            ),
            points,
        )

    centre = expect(lambda t: t)
    got = Predictor(nn.MaxPool2d((1, 2)), method="moments")(
        Moments(*(torch.tensor([[x]], dtype=torch.float32) for x in (mean, var)))
    )
    assert got.mean.item() == pytest.approx(float(centre), rel=1e-5)
    assert got.var.item() == pytest.approx(float(expect(lambda t: (t - centre) ** 2)), rel=1e-4)


MAXIMA = [
    nn.MaxPool2d(2),
    nn.MaxPool2d(3, 2, 1),
    nn.MaxPool2d((2, 3), (2, 1), dilation=(1, 2), ceil_mode=True),
]


@pytest.mark.parametrize("layer", MAXIMA)
def test_max_pooling_is_clarks_recursion(layer):
    """Each partial maximum is taken as Gaussian, which it is not. Only the mean stays near the truth."""
    mean, var = image(torch.float64)
    got = Predictor(layer, method="moments")(Moments(mean, var))
    draws = layer(mean + var.sqrt() * torch.randn(40_000, 2, 5, 7))
    assert_close(got.mean[0], draws.mean(0), rtol=0, atol=0.03)

    def larger(a, b):
        spread = (a.var + b.var).sqrt()
        z = (a.mean - b.mean) / spread
        p, density = torch.special.ndtr(z), (-(z**2) / 2).exp() / (2 * torch.pi) ** 0.5
        first = a.mean * p + b.mean * (1 - p) + spread * density
        second = (
            (a.mean**2 + a.var) * p + (b.mean**2 + b.var) * (1 - p) + (a.mean + b.mean) * spread * density
        )
        return Moments(first, second - first**2)

    # Pooling each one-hot image shows which pixels a window holds.
    windows = layer(torch.eye(35).view(35, 5, 7)).flatten(1).T.reshape(-1, 5, 7).bool()
    for i, window in enumerate(windows):
        columns = [
            functools.reduce(
                larger, (Moments(mean[..., y, x], var[..., y, x]) for y in range(5) if window[y, x])
            )
            for x in range(7)
            if window[:, x].any()
        ]
        expected = functools.reduce(larger, columns)
        assert_close((got.mean.flatten(2)[..., i], got.var.flatten(2)[..., i]), tuple(expected))


OTHER_MAXIMA = [
    nn.Sequential(nn.Flatten(2), nn.MaxPool1d(2, 3, 1, 2, ceil_mode=True)),
    nn.Sequential(nn.Flatten(2), Function(lambda x: F.adaptive_max_pool1d(x[..., 1:], 17))),
    nn.MaxPool3d((2, 1, 1)),
    nn.AdaptiveMaxPool3d((1, None, 7)),
]


@pytest.mark.parametrize("layer", OTHER_MAXIMA)
def test_maxima_of_two_are_exact_in_any_dimension(layer):
    x = image(torch.float64)
    got = Predictor(layer, method="moments")(x)
    assert_moments(layer(x.mean + x.var.sqrt() * torch.randn(40_000, 2, 5, 7)), got.mean[0], got.var[0])


@pytest.mark.parametrize("layer", MAXIMA + OTHER_MAXIMA)
def test_max_pooling_is_exact_without_noise(layer):
    mean, var = image()
    mean, zero = (mean - 10).requires_grad_(), torch.zeros_like(var, requires_grad=True)
    certain = Predictor(layer, method="moments")(Moments(mean, zero))
    assert torch.equal(certain.mean, layer(mean))
    assert not certain.var.any()
    assert all(
        x.isfinite().all() for x in torch.autograd.grad((certain.mean + certain.var).sum(), (mean, zero))
    )


@pytest.mark.parametrize(
    "func",
    [
        lambda x: F.pad(x, (1, 1, 1, 1), "reflect"),
        lambda x: F.pad(x, (0, 1))[..., :-1] + x,
        lambda x: F.conv2d(x, x),
        lambda x: F.adaptive_max_pool2d(x, 2),
        lambda x: F.interpolate(x, scale_factor=2.0).sum(-1),
        lambda x: F.interpolate(x, (2, 2), mode="bilinear", antialias=True),
        lambda x: F.max_pool2d(x, 2, return_indices=True)[0],
    ],
)
def test_what_has_no_exact_rule_raises(func):
    with pytest.raises(UnsupportedOpError):
        Predictor(Function(func), method="moments")(image())

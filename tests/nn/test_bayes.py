import pytest
import torch
from torch import nn
from torch.testing import assert_close
from transformers.pytorch_utils import Conv1D

import uqkernels as uq
from tests.support.truths.variational import assert_moments, gradients, weight_kl
from uqkernels import Moments
from uqkernels.nn import BayesConv2d, BayesLinear, collect, set_mode
from uqkernels.nn.gpt2 import BayesGPT2Linear


def convolution(name, shape, **options):
    return getattr(uq.nn, f"Bayes{name}"), getattr(nn, name), (2, 4, 2), options, shape


CASES = {
    "linear": (BayesLinear, nn.Linear, (3, 4), {}, (2, 3)),
    "linear-no-bias": (BayesLinear, nn.Linear, (3, 4), {"bias": False}, (2, 3)),
    "conv": (BayesConv2d, nn.Conv2d, (2, 4, 3), {"stride": 2, "padding": 1, "groups": 2}, (1, 2, 4, 4)),
    "conv1d": convolution("Conv1d", (2, 5), dilation=2, padding="same"),
    "conv3d": convolution("Conv3d", (1, 2, 2, 3, 2), bias=False),
    "transposed1d": convolution("ConvTranspose1d", (2, 2, 2), stride=3, output_padding=1, groups=2),
    "transposed2d": convolution("ConvTranspose2d", (2, 3, 2), padding=(1, 0), dilation=(2, 1), bias=False),
    "transposed3d": convolution("ConvTranspose3d", (1, 2, 1, 2, 1)),
    "gpt2": (BayesGPT2Linear, Conv1D, (3, 4), {}, (2, 1, 4)),
    "conv-reflect": (
        BayesConv2d,
        nn.Conv2d,
        (2, 2, 3),
        {"padding": 1, "padding_mode": "reflect"},
        (1, 2, 3, 3),
    ),
}


def build(case, **options):
    """A layer with unequal variances, the ordinary layer of its means, and an input."""
    bayesian, ordinary, sizes, shared, shape = CASES[case]
    layer, plain = bayesian(*sizes, **shared, **options), ordinary(*sizes, **shared)
    for _, log_var in layer.gaussians():
        nn.init.uniform_(log_var, -3, 0)
    assert not layer.load_state_dict(plain.state_dict(), strict=False).unexpected_keys
    return layer, plain, torch.randn(shape)


def sampled(layer, plain, inputs, **options):
    """The ordinary layer on each input, with weights drawn by torch."""
    weights = {
        name: torch.distributions.Normal(mean, (getattr(layer, f"{name}_log_var") / 2).exp()).sample(
            [len(inputs)]
        )
        for name, mean in plain.named_parameters()
    }
    return torch.vmap(lambda w, x: torch.func.functional_call(plain, w, x, options))(weights, inputs)


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("local_reparam", [False, True])
@torch.no_grad()
@pytest.mark.sampled(2)
def test_every_mode_describes_the_posterior(case, local_reparam):
    layer, plain, x = build(case, local_reparam=local_reparam)
    assert_close(set_mode(layer, "mean")(x), plain(x))
    moments = set_mode(layer, "moments")(x)
    assert_moments(sampled(layer, plain, x.expand(5000, *x.shape)), *moments)
    set_mode(layer, "sample")
    assert_moments(torch.stack([layer(x) for _ in range(1000)]), *moments)


@pytest.mark.parametrize("case", [case for case in CASES if case != "conv-reflect"])
def test_moments_of_an_uncertain_input(case):
    layer, plain, x = build(case)
    var = torch.rand_like(x)
    draws = sampled(layer, plain, x + var.sqrt() * torch.randn(10_000, *x.shape))
    assert_moments(draws, *set_mode(layer, "moments")(Moments(x, var)))
    reached = plain(torch.full_like(x, torch.nan)).isnan()  # A stride can leave outputs that no input enters.
    assert torch.equal(layer(Moments(x, torch.tensor(-1e-3))).var.isnan(), reached)


@pytest.mark.parametrize("local_reparam", [False, True])
def test_a_transposed_convolution_takes_an_output_size(local_reparam):
    layer, plain, x = build("transposed1d", local_reparam=local_reparam)
    expected = plain(x, output_size=[7])
    assert layer(x, output_size=[7]).shape == expected.shape != plain(x).shape
    assert_close(set_mode(layer, "mean")(x, output_size=[7]), expected)
    draws = sampled(layer, plain, x.expand(5000, *x.shape), output_size=[7])
    assert_moments(draws, *set_mode(layer, "moments")(x, output_size=[7]))


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("method", ["adjoint", "moments"])
def test_a_predictor_agrees_with_the_layer(case, method):
    layer, _, x = build(case)
    prediction = uq.Predictor(layer.eval(), uq.DiagonalPosterior.from_bayes(layer), method)(x)
    assert_close((prediction.mean, prediction.var), tuple(set_mode(layer, "moments")(x)))


def test_repeated_pixels_are_not_taken_for_independent():
    layer, _, x = build("conv-reflect")
    with pytest.raises(ValueError, match="padding_mode"):
        set_mode(layer, "moments")(Moments(x, x.square()))


@pytest.mark.parametrize("local_reparam", [False, True])
def test_only_local_reparameterisation_gives_examples_their_own_noise(local_reparam):
    first, second = BayesLinear(3, 4, initial_var=1.0, local_reparam=local_reparam)(torch.ones(2, 3))
    assert torch.allclose(first, second) != local_reparam


@pytest.mark.parametrize("case", CASES)
def test_kl_and_its_gradients(case):
    layer, _, x = build(case, prior_var=0.3)
    with collect(layer) as collected:
        layer(x)
    kl, expected = collected.mean_kl(dataset_size=10), weight_kl(layer) / 10
    assert_close(kl, expected)
    assert_close(gradients(kl, layer), gradients(expected, layer))


@pytest.mark.parametrize("local_reparam", [False, True])
@pytest.mark.release
def test_training_finds_the_exact_posterior_of_linear_regression(local_reparam):
    """With orthogonal features the posterior is diagonal."""
    x = torch.linalg.qr(torch.randn(20, 2)).Q * torch.tensor([1.0, 4.0])
    y = x @ torch.tensor([2.0, -1.0]) + torch.randn(20)
    var = 1 / (x.square().sum(0) + 1 / 0.5)
    layer = BayesLinear(2, 1, bias=False, prior_var=0.5, initial_var=0.01, local_reparam=local_reparam)
    optimizer = torch.optim.Adam(layer.parameters())
    for rate in torch.logspace(-1, -2.5, 1000).tolist():
        optimizer.param_groups[0]["lr"] = rate
        with collect(layer) as collected:
            nll = (layer(x)[:, 0] - y).square().mean() / 2
        optimizer.zero_grad()
        (nll + collected.mean_kl(dataset_size=20)).backward()
        optimizer.step()
    assert_close(layer.weight[0], var * (y @ x), rtol=0, atol=0.1)
    assert_close(layer.weight_log_var[0].exp(), var, rtol=0.2, atol=0)


def test_a_zero_input_has_finite_gradients():
    layer = BayesLinear(3, 4, bias=False, local_reparam=True)
    x = torch.zeros(2, 3, requires_grad=True)
    layer(x).sum().backward()
    assert all(tensor.grad.isfinite().all() for tensor in (x, *layer.parameters()))


@pytest.mark.parametrize("case", ["linear", "conv", "conv1d", "transposed1d", "gpt2"])
@pytest.mark.parametrize("local_reparam", [False, True])
def test_autocast(case, local_reparam):
    layer, _, x = build(case, local_reparam=local_reparam)
    torch.manual_seed(1)
    expected = layer(x)
    torch.manual_seed(1)
    with torch.autocast("cpu", torch.bfloat16):
        assert_close(layer(x), expected.bfloat16(), rtol=0.03, atol=0.03)
        assert set_mode(layer, "moments")(x).var.dtype == torch.float32


def test_reset_parameters_after_the_meta_device():
    layer = BayesLinear(3, 4, initial_var=0.2, device="meta").to_empty(device="cpu")
    layer.reset_parameters()
    assert layer.weight.isfinite().all()
    assert_close(layer.bias_log_var.exp(), torch.full((4,), 0.2))

import math

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from tests.support.truths.variational import assert_moments, gradients, noisy_eve, posterior, row_kl
from uqkernels import Moments
from uqkernels.nn import EVE, EVEFeedForward, collect, set_mode, to_bayes

DRAWS = 40_000


@pytest.mark.parametrize("bounds", [None, (-0.5, 0.5)])
def test_every_mode_describes_the_posterior(bounds):
    layer = noisy_eve(3, 5, initial_var=1.0, prior_var=2.0, log_var_bounds=bounds).eval()
    h = torch.randn(2, 3)
    q = posterior(layer, h)
    assert_moments(layer(h.expand(DRAWS, 2, 3)), q.mean, q.variance)
    assert_close(set_mode(layer, "mean")(h), q.mean)
    assert_close(set_mode(layer, "moments")(h), Moments(q.mean, q.variance))
    for mode in ("sample", "mean", "moments"):
        with collect(set_mode(layer, mode)) as collected:
            layer(h)
        expected = row_kl(layer, h).mean()
        assert_close(collected.mean_kl(), expected)
        assert_close(gradients(collected.mean_kl(), layer), gradients(expected, layer))


def test_gradients_match_autograd_on_the_same_noise():
    layer, h = noisy_eve(3, 5), torch.randn(4, 3)
    z, q = layer(h), posterior(layer, h)
    expected = q.mean + q.stddev * ((z - q.mean) / q.stddev).detach()
    assert_close(gradients(z.sin().sum(), layer), gradients(expected.sin().sum(), layer))


@pytest.mark.parametrize("mode", ["sample", "mean"])
def test_the_output_may_be_changed_in_place(mode):
    layer, h, results = set_mode(noisy_eve(3, 5), mode), torch.randn(1, 3), []
    for relu in (torch.relu, torch.relu_):
        torch.manual_seed(1)
        with collect(layer) as collected:
            out = relu(layer(h))
        results.append(gradients(out.sum() + collected.mean_kl(), layer))
    assert_close(*results)


def test_a_new_layer_has_its_initial_variance():
    assert_close(posterior(EVE(3, 5, initial_var=0.3), torch.randn(4, 3)).variance, torch.full((4, 5), 0.3))


@pytest.mark.parametrize("mode", ["mean", "moments"])
def test_only_sampling_consumes_randomness(mode):
    layer, h = set_mode(EVE(3, 5), mode), torch.randn(4, 3)
    state = torch.get_rng_state()
    with collect(layer):
        layer(h)
    assert torch.equal(torch.get_rng_state(), state)


def test_moments_and_kl_of_an_uncertain_input():
    layer, h = noisy_eve(3, 5, prior_var=2.0), Moments(torch.randn(2, 3), torch.rand(2, 3))
    inputs = h.mean + h.var.sqrt() * torch.randn(DRAWS, 2, 3)
    draws = layer(inputs)
    with collect(set_mode(layer, "moments")) as collected:
        assert_moments(draws, *layer(h))
    assert_close(collected.activation_kl()[""][0], row_kl(layer, inputs).mean(0), rtol=0.015, atol=0)


class Gate(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.tensor(2.0))

    def forward(self, z, h):
        return self.scale * z * h

    def moments(self, z, h):
        return Moments(self(z.mean, h), z.var * (self.scale * h).square())


def test_g_shapes_the_output_and_is_trained():
    layer, h = noisy_eve(3, 3, Gate()), torch.randn(2, 3)
    assert "g.scale" in layer.state_dict()
    assert_moments(layer(h.expand(DRAWS, 2, 3)), *set_mode(layer, "moments")(h))
    assert_close(set_mode(layer, "mean")(h), 2 * posterior(layer, h).mean * h)


@pytest.mark.parametrize("activation", ["relu", "gelu", "gelu_tanh", "silu", "tanh", "sigmoid"])
@pytest.mark.parametrize("dropout", [0.0, 0.3])
def test_feed_forward_moments_match_its_samples(activation, dropout):
    block, x = EVEFeedForward(3, 8, activation, dropout, initial_var=0.7), torch.randn(2, 3)
    assert_moments(block(x.expand(DRAWS, 2, 3)), *set_mode(block, "moments")(x))


def test_feed_forward_moments_include_bayesian_weights():
    block = to_bayes(EVEFeedForward(3, 8, initial_var=0.7), initial_var=0.1, local_reparam=True)
    x = torch.randn(2, 3)
    assert_moments(block(x.expand(DRAWS, 2, 3)), *set_mode(block, "moments")(x))


@pytest.mark.parametrize("mode", ["sample", "mean", "moments"])
def test_diagnostics(mode):
    layer, h = set_mode(noisy_eve(3, 5), mode), torch.randn(2, 4, 3)
    with collect(layer, diagnostics=True, band=(-0.2, 0.6)) as collected:
        layer(h)
    (found,) = collected.diagnostics()[""]
    q = posterior(layer, h)
    kl = torch.distributions.kl_divergence(q, torch.distributions.Normal(0.0, 1.0))
    expected = kl, q.variance, q.mean.square(), ((q.mean >= -0.2) & (q.mean <= 0.6)).float()
    assert_close(tuple(found.per_example), tuple(x.mean(-1) for x in expected))
    assert_close(tuple(found.per_unit), tuple(x.mean((0, 1)) for x in expected))


@pytest.mark.parametrize("mode", ["sample", "mean", "moments"])
def test_autocast_keeps_the_kl_in_float32(mode):
    block, x = set_mode(EVEFeedForward(8, 16), mode), torch.randn(4, 8)
    with torch.autocast("cpu", torch.bfloat16), collect(block) as collected:
        out = block(x)
    assert out[0].dtype == torch.bfloat16
    assert_close(collected.mean_kl(), row_kl(block.eve, x).mean(), rtol=0.02, atol=0)
    assert all(g.isfinite().all() for g in gradients(out[0].sum() + collected.mean_kl(), block))


UNCERTAIN = Moments(torch.ones(2), torch.ones(2))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: EVE(0, 2), ValueError, "in_features"),
        (lambda: EVE(2, 2, "relu"), TypeError, "g must"),
        (lambda: EVE(2, 2, prior_var=0), ValueError, "prior_var"),
        (lambda: EVE(2, 2, prior_var=torch.ones(2)), TypeError, "prior_var"),
        (lambda: EVE(2, 2, initial_var=math.nan), ValueError, "initial_var"),
        (lambda: EVE(2, 2, log_var_bounds=(-2, 2)), ValueError, "log_var_bounds"),
        (lambda: EVEFeedForward(2, 2, "elu"), ValueError, "activation"),
        (lambda: set_mode(EVE(2, 2), "eval"), ValueError, "mode"),
        (lambda: set_mode(nn.Linear(2, 2), "mean"), ValueError, "no variational layers"),
        (lambda: EVE(2, 2)(UNCERTAIN), TypeError, "set_mode"),
        (lambda: set_mode(EVE(2, 2, torch.add), "moments")(UNCERTAIN), TypeError, "g needs"),
        (
            lambda: set_mode(EVE(2, 2, log_var_bounds=(-9, 2)), "moments")(UNCERTAIN),
            ValueError,
            "log_var_bounds",
        ),
    ],
)
def test_errors_name_their_cause(call, error, message):
    with pytest.raises(error, match=message):
        call()

"""EVE layers inside a Predictor."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from tests.support.models.bert import MASK, TOKENS, bert
from tests.support.truths.variational import assert_moments
from uqkernels.moments import Moments
from uqkernels.nn import EVE, EVEFeedForward, set_mode, to_eve
from uqkernels.predictor import Predictor
from uqkernels.tracing.errors import UnsupportedOpError


@pytest.mark.parametrize("bounds", [None, (-1.0, -0.5)])
def test_moments_carry_the_noise_of_a_block(bounds):
    block, x = EVEFeedForward(3, 8, initial_var=0.5, log_var_bounds=bounds).eval(), torch.randn(2, 3)
    nn.init.normal_(block.eve.weight, std=0.5)
    got = Predictor(block, method="moments")(x)
    assert_moments(block(x.expand(40_000, 2, 3)), got.mean, got.var)


def test_moments_carry_the_noise_of_an_uncertain_input():
    layer, x = EVE(3, 2, initial_var=0.5).eval(), Moments(torch.randn(2, 3), torch.rand(2, 3))
    nn.init.normal_(layer.weight, std=0.3)
    got = Predictor(layer, method="moments")(x)
    assert_moments(layer(x.mean + x.var.sqrt() * torch.randn(40_000, 2, 3)), got.mean, got.var)
    with pytest.raises(UnsupportedOpError, match="log_var_bounds"):
        Predictor(EVE(3, 2, log_var_bounds=(-9, 0)), method="moments")(x)


def test_a_converted_transformer_has_moments():
    model = to_eve(bert(initializer_range=0.1)[0].eval(), initial_var=1e-3)
    got = Predictor(model, method="moments")(TOKENS, attention_mask=MASK)
    with torch.no_grad():
        draws = model(TOKENS.repeat(500, 1), attention_mask=MASK.repeat(500, 1)).logits.unflatten(0, (500, 2))
    assert ((got.mean - draws.mean(0)).abs() < 0.3 * draws.std(0) + 1e-6).all()
    # Correlations between units are dropped.
    assert 0.5 < got.var.sum() / draws.var(0).sum() < 2


@pytest.mark.parametrize("method", ["adjoint", "tangents"])
def test_the_linearized_methods_refuse_the_noise(method):
    with pytest.raises(UnsupportedOpError, match=r"in 0 \(EVE\).*draws noise.*set_mode"):
        Predictor(nn.Sequential(EVE(3, 2)), None, method)(torch.ones(1, 3))


def test_the_mean_mode_is_a_linear_layer_also_with_gradients():
    layer = set_mode(EVE(3, 2), "mean")
    x = Moments(torch.randn(4, 3, requires_grad=True), torch.rand(4, 3))
    got = Predictor(layer, method="moments")(x)
    assert_close((got.mean, got.var), (layer(x.mean), x.var @ layer.weight[:2].T ** 2))

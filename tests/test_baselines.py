"""Each baseline against its definition."""

import copy

import pytest
import scipy.optimize
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import uqkernels as uq
from uqkernels.baselines import DeepEnsemble, MCDropout, MeanNetwork, Streamlining, TemperatureScaling


@pytest.fixture
def x():
    torch.manual_seed(0)
    return torch.randn(200, 6)


def mlp():
    return nn.Sequential(
        nn.Linear(6, 8), nn.GELU(), nn.LayerNorm(8), nn.Dropout(0.25), nn.Linear(8, 3)
    ).eval()


def test_the_mean_network_is_the_model(x):
    model = mlp()
    prediction = MeanNetwork(model, likelihood="classification")(x)
    assert_close(prediction.probs(), model(x).softmax(-1))
    assert not prediction.var.any()
    with pytest.raises(TypeError, match="variance of an input"):
        MeanNetwork(model)(uq.Moments(x, x.abs()))
    with pytest.raises(uq.UnsupportedOpError, match="dropout is active"):
        MeanNetwork(model.train())(x)


def test_temperature_scaling_minimises_cross_entropy(x):
    model = mlp()
    logits = model(x).detach()
    y = torch.multinomial((3 * logits).softmax(-1), 1)[:, 0]
    best = scipy.optimize.minimize_scalar(
        lambda t: float(F.cross_entropy(logits.double() / t, y)), bounds=(0.05, 20)
    )
    predictor = TemperatureScaling(model, likelihood="classification").calibrate([(x, y)])
    assert predictor.calibration.temperature == pytest.approx(best.x, rel=0.01)
    assert_close(predictor(x).probs(), (logits / predictor.calibration.temperature).softmax(-1))


@pytest.mark.parametrize(
    "layer",
    [nn.ReLU(), nn.LeakyReLU(0.2), nn.GELU(), nn.GELU("tanh"), nn.SiLU(), nn.Tanh(), nn.Sigmoid()],
    ids=repr,
)
def test_streamlining_linearizes_an_activation(layer, x):
    var = x.abs()
    y, slope = torch.func.jvp(layer, (x,), (torch.ones_like(x),))
    prediction = Streamlining(layer)(uq.Moments(x, var))
    assert_close((prediction.mean, prediction.var), (y, slope.square() * var))


@pytest.mark.parametrize("centred", [True, False])
def test_streamlining_holds_a_norms_denominator_at_the_mean(centred, x):
    norm, var = (nn.LayerNorm if centred else nn.RMSNorm)(6, eps=1e-5), x.abs() * 100
    nn.init.normal_(norm.weight)
    centring = torch.eye(6) - centred / 6
    rho2 = 1 / ((x @ centring).square().mean(-1, keepdim=True) + 1e-5)
    prediction = Streamlining(norm)(uq.Moments(x, var))
    assert_close(prediction.mean, norm(x))
    assert_close(prediction.var, var @ centring.square() * rho2 * norm.weight.square())


def test_streamlining_with_every_switch_is_cvp_and_without_fits_one_scale(x):
    model, batch = mlp(), (x, torch.randint(3, (200,)))
    given = {
        "model": model,
        "posterior": uq.DiagonalPosterior.relative(model, 0.3),
        "likelihood": "classification",
    }
    cvp = uq.Predictor(**given, method="moments").calibrate([batch], max_steps=3)
    full = Streamlining(**given, exact_activations=True, expected_norms=True, per_layer_scales=True)
    assert_close(full.calibrate([batch], max_steps=3)(x).var, cvp(x).var)
    assert not Streamlining(**given).calibrate([batch]).calibration.layer_scales
    scales = (
        Streamlining(**given, per_layer_scales=True).calibrate([batch], max_steps=3).calibration.layer_scales
    )
    assert list(scales) == ["1", "2"]
    assert 1 not in scales.values()


def test_mc_dropout_has_the_variance_of_dropout_and_leaves_the_model(x):
    model = nn.Sequential(nn.BatchNorm1d(6), nn.Dropout(0.25)).eval()
    state = copy.deepcopy(model.state_dict())
    prediction = MCDropout(model, num_samples=400)(x)
    assert float((prediction.var / model(x).detach().square()).mean()) == pytest.approx(1 / 3, rel=0.02)
    assert not any(module.training for module in model.modules())
    assert_close(model.state_dict(), state)
    with pytest.raises(ValueError, match="no dropout"):
        MCDropout(nn.Linear(6, 3))


class Functional(nn.Module):
    def __init__(self, drop):
        super().__init__()
        self.drop = drop
        self.register_buffer("centre", torch.zeros(6))

    def forward(self, x):
        return self.drop(self, F.batch_norm(x, self.centre, torch.ones(6), training=self.training))


@pytest.mark.parametrize(
    "drop",
    [
        lambda self, x: F.dropout(x, 0.25, self.training) + 9 * self.training,
        lambda self, x: torch.dropout(x, 0.25, self.training),
        lambda self, x: F.dropout1d(x[..., None], 0.25, training=self.training)[..., 0],
        lambda self, x: F.dropout(x, 0.25) if self.training else x,
    ],
)
def test_mc_dropout_turns_on_dropout_that_is_a_function(drop, x):
    model, x = nn.Sequential(Functional(drop)).eval(), x.abs() + 1
    predictor = MCDropout(model, num_samples=100)
    prediction = predictor(x)
    assert float((prediction.var / x.square()).mean()) == pytest.approx(1 / 3, rel=0.02)
    assert float((prediction.mean / x).mean()) == pytest.approx(1, abs=0.01)
    assert uq.audit(predictor, [x]).sd_ratio == pytest.approx(1, abs=0.05)
    assert not model[0].training
    assert not model[0].centre.any()


def test_mc_dropout_refuses_a_model_that_runs_no_dropout(x):
    with pytest.raises(ValueError, match="no dropout"):
        MCDropout(Functional(lambda self, x: F.dropout(x, 0.0, self.training)).eval())(x)


def test_mc_dropout_reaches_the_dropout_inside_attention(x):
    layer = nn.MultiheadAttention(6, 2, dropout=0.5).eval()
    assert MCDropout(layer, output=lambda out: out[0], num_samples=3)(x, x, x).var.min() > 0


def test_an_ensemble_is_the_mixture_of_its_members(x):
    models = [mlp() for _ in range(3)]
    logits = torch.stack([model(x) for model in models]).detach()
    prediction = DeepEnsemble(models, likelihood="classification")(x)
    assert_close((prediction.mean, prediction.var), (logits.mean(0), logits.var(0, correction=0)))
    assert_close(prediction.probs(), logits.softmax(-1).mean(0))
    with pytest.raises(ValueError, match="two or more"):
        DeepEnsemble(models[0])


@pytest.mark.parametrize("kind", [MeanNetwork, TemperatureScaling, Streamlining, MCDropout, DeepEnsemble])
def test_a_calibrated_baseline_saves_and_loads(kind, x, tmp_path):
    model = [mlp(), mlp()] if kind is DeepEnsemble else mlp()
    extra = (
        {"posterior": uq.DiagonalPosterior.relative(model, 0.3), "expected_norms": True}
        if kind is Streamlining
        else {}
    )
    predictor = kind(model, likelihood="classification", **extra).calibrate([(x, torch.randint(3, (200,)))])
    predictor.save(tmp_path / "saved")
    assert torch.equal(kind.load(tmp_path / "saved", model)(x).probs(), predictor(x).probs())
    with pytest.raises(ValueError, match=f"holds a {kind.__name__}"):
        uq.Predictor.load(tmp_path / "saved", model)

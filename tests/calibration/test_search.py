"""The prior, the scale and the temperature together."""

import math

import pytest
import scipy.optimize
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import uqkernels as uq
from tests.support.models.classifiers import CLASSES, fit, labelled, sharp
from uqkernels.baselines import TemperatureScaling
from uqkernels.calibration.search import Search


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize(("count", "classes"), [(300, 3), (256, 20_000)])
@pytest.mark.parametrize("truth", [0.4, 3.0])
@pytest.mark.sampled(2)
def test_one_temperature_is_the_best_and_takes_few_evaluations(count, classes, truth, monkeypatch):
    model, calls, nlls = sharp(classes), [], Search._nlls
    x, y = labelled(model, count, truth)
    monkeypatch.setattr(Search, "_nlls", lambda *args: calls.append(1) or nlls(*args))
    found = TemperatureScaling(model, **CLASSES).calibrate([(x, y)]).calibration
    logits = model(x).detach()
    best = scipy.optimize.minimize_scalar(
        lambda t: float(F.cross_entropy(logits / t, y)), bounds=(0.1, 10), options={"xatol": 1e-3}
    )
    assert 0 < len(calls) <= 40
    assert found.nll == pytest.approx(best.fun, abs=2e-3)
    assert found.temperature == pytest.approx(best.x, rel=0.03)
    assert found.plain_nll == pytest.approx(float(F.cross_entropy(logits, y)), rel=1e-4)


@pytest.mark.parametrize("truth", [0.4, 3.0], ids=["under-confident", "over-confident"])
@pytest.mark.parametrize("solver", ["direct", "kronecker", "cg"])
@pytest.mark.sampled(2)
def test_it_contains_temperature_scaling_and_keeps_the_error_bars(truth, solver):
    model = sharp(3)
    train, held_out, (x, y) = (labelled(model, count, truth) for count in (300, 1500, 3000))
    posterior = fit(model, [train], solver=solver, **CLASSES)
    raw, ours = uq.Predictor(model, posterior), uq.Predictor(model, posterior).calibrate([held_out])
    scaled = TemperatureScaling(model, **CLASSES).calibrate([held_out])
    assert uq.metrics.nll(ours(x).probs(), y) < uq.metrics.nll(scaled(x).probs(), y) + 0.003
    assert ours(x).mutual_information().mean() > 0.25 * min(truth**-2, 1) * raw(x).mutual_information().mean()
    assert torch.equal(ours(x).mean, raw(x).mean)
    found, text = ours.calibration, repr(ours.calibration)
    assert found.temperature_nll == pytest.approx(scaled.calibration.nll, abs=1e-4)
    for name, nll in (
        ("calibrated", found.nll),
        ("one temperature", found.temperature_nll),
        ("plain model", found.plain_nll),
    ):
        assert any(name in line and f"{nll:.4f}" in line for line in text.splitlines())


@pytest.mark.parametrize(
    ("outputs", "rows", "subset"),
    [(1, 60, "last_layer"), (1, 10, "last_layer"), (2, 60, "last_layer"), (1, 60, "all"), (1, 10, "all")],
    ids=["dense", "span", "kronecker", "whole dense", "kernel"],
)
@pytest.mark.sampled(2)
def test_it_finds_the_prior_from_which_the_weights_came(outputs, rows, subset):
    """The training data leave half of the inputs at zero, so there the posterior is the prior."""
    model = nn.Linear(16, outputs).double()
    train, x = torch.randn(rows, 16).double(), torch.randn(3000, 16).double()
    train[:, 8:] = 0
    x[::2, 8:] = 0

    def posterior(precision):
        options = {"likelihood": "regression", "noise_var": 0.5, "subset": subset}
        return fit(model, [(train, model(train).detach())], prior_precision=precision, **options)

    sd = (uq.Predictor(model, posterior(0.3))(x).var + 0.5).sqrt()
    predictor = uq.Predictor(model, posterior(30.0))
    found = predictor.calibrate([(x, model(x).detach() + sd * torch.randn_like(sd))]).calibration
    assert found.prior_precision < 3.1
    assert_close(predictor(x).var, found.scale * uq.Predictor(model, posterior(found.prior_precision))(x).var)
    assert ((predictor(x).var + found.noise_var).sqrt() / sd).log().abs().mean() < 0.1


def test_a_scale_that_the_data_leave_open_stays_near_one():
    model, x = nn.Linear(4, 1).eval(), torch.randn(500, 4)
    posterior = fit(model, [(x, model(x).detach() + torch.randn(500, 1))], likelihood="regression")
    for _ in range(20):
        x = torch.randn(50, 4)
        predictor = uq.Predictor(model, posterior).calibrate([(x, model(x).detach() + torch.randn(50, 1))])
        assert abs(math.log(predictor.calibration.scale)) < 0.3


@pytest.mark.parametrize("method", ["auto", "tangents", "mc"])
def test_the_model_sees_the_data_at_most_twice_as_often_as_in_a_prediction(method):
    model, rows = nn.Sequential(nn.Linear(8, 8), sharp(3)).eval(), []
    loader = [labelled(model[1], 50) for _ in range(4)]
    predictor = uq.Predictor(model, fit(model, loader, **CLASSES), method)
    model[0].register_forward_hook(lambda *args: rows.append(len(args[2])))
    for batch in loader:
        predictor(batch)
    once = sum(rows)
    predictor.calibrate(loader)
    assert 0 < sum(rows) - once <= 2 * once

"""Soft labels, unsigned labels and missing real targets, in calibration, predictions and metrics."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import uqkernels as uq
from tests.support.models.classifiers import CLASSES, labelled, sharp
from uqkernels import metrics

relative = uq.DiagonalPosterior.relative


def test_soft_labels_give_the_temperature_and_the_coverage_of_their_distribution():
    model, x = sharp(4), torch.randn(3000, 8)
    shares = (model(x).detach() / 2).softmax(1)
    predictor = uq.baselines.TemperatureScaling(model, **CLASSES).calibrate([(x, shares)])
    assert predictor.calibration.temperature == pytest.approx(2, rel=0.1)
    assert float((predictor(x).prediction_set(0.9) * shares).sum(1).mean()) == pytest.approx(0.9, abs=0.02)


@pytest.mark.parametrize(("classes", "method"), [(2, "auto"), (5, "mc"), (40, "auto")])
def test_a_soft_label_scores_as_the_mean_over_its_classes(classes, method):
    model, shares = sharp(classes), torch.randn(6, classes).softmax(1)
    prediction = uq.Predictor(model, relative(model, 0.1), method, **CLASSES)(torch.randn(6, 8))
    probs, labels = prediction.probs(), [torch.full((6,), n) for n in range(classes)]
    for score in prediction.log_likelihood, prediction.loss:
        assert_close(score(shares), (torch.stack([*map(score, labels)], 1) * shares).sum(1))
    assert metrics.nll(probs, shares) == pytest.approx(float(F.cross_entropy(probs.log(), shares)), rel=1e-5)
    assert metrics.accuracy(probs, shares) == pytest.approx(
        1 - float(prediction.loss(shares).mean()), abs=1e-6
    )


def test_unsigned_labels_are_class_numbers():
    model = sharp(3)
    x, y = labelled(model, 50)
    a, b = (uq.baselines.MeanNetwork(model, **CLASSES).calibrate([(x, t)]) for t in (y, y.to(torch.uint16)))
    assert a.calibration.nll == b.calibration.nll
    assert_close(a(x).loss(y), b(x).loss(y.to(torch.uint8)))


@pytest.mark.parametrize("method", ["adjoint", "mc", "moments"])
@pytest.mark.parametrize("likelihood", ["regression", "heteroscedastic"])
def test_gaps_in_real_targets_count_for_nothing(likelihood, method):
    model = nn.Sequential(nn.Linear(3, 1 if likelihood == "regression" else 2), nn.Tanh()).eval()
    x, y = torch.randn(90, 3), torch.randn(90, 1)
    y[60:] = torch.nan
    predictor = uq.Predictor(model, relative(model, 0.1), method, likelihood=likelihood)
    a, b = (predictor.calibrate([z], max_steps=2).calibration for z in [(x[:60], y[:60]), (x, y)])
    assert (a.scale, a.nll, a.plain_nll) == pytest.approx((b.scale, b.nll, b.plain_nll), rel=1e-3)
    prediction = predictor(x)
    assert prediction.log_likelihood(y)[60:].count_nonzero() == 0
    assert prediction.loss(y).isnan().equal(y.isnan())


def test_an_output_without_any_target_is_named():
    x, y = torch.randn(2, 20, 3)
    y[:, 1] = torch.nan
    with pytest.raises(ValueError, match="output 1 is NaN"):
        uq.baselines.MeanNetwork(nn.Identity(), likelihood="regression").calibrate([(x, y)])


def test_metrics_leave_gaps_out():
    mean, y = torch.randn(2, 30, 2)
    var, has_target = torch.rand(30, 2) + 0.1, torch.rand(30, 2) < 0.7
    for score, args in (
        (metrics.rmse, [mean]),
        (metrics.gaussian_nll, [mean, var]),
        (metrics.crps, [mean, var]),
        (metrics.interval_coverage, [mean - 1, mean + 1]),
    ):
        expected = score(*(x[has_target] for x in args), y[has_target])
        assert score(*args, y.where(has_target, torch.nan)) == pytest.approx(expected)


@pytest.mark.parametrize("method", ["adjoint", "mc"])
def test_the_own_noise_of_an_overfitted_model_is_refused_until_calibrate(method):
    model, x, y = nn.Linear(3, 2).eval(), torch.randn(40, 3), torch.randn(40)
    posterior = relative(model, 0.1)
    posterior.is_overfitted = True
    predictor = uq.Predictor(model, posterior, method, likelihood="heteroscedastic")
    before, after = predictor(x), predictor.calibrate([(x, y)])(x)
    assert_close(before.confidence(), -before.epistemic())
    assert before.interval(noise=False)[0].isfinite().all()
    for name, *args in (
        ["interval"],
        ["aleatoric"],
        ["entropy"],
        ["mutual_information"],
        ["log_likelihood", y],
    ):
        with pytest.raises(ValueError, match=r"overfits.*calibrate"):
            getattr(before, name)(*args)
        assert getattr(after, name)(*args)[0].isfinite().all()

"""Calibration recovers what generated the data, and agrees with an independent optimizer."""

import copy
import math

import pytest
import scipy.optimize
import scipy.stats
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import uqkernels as uq
from tests.support.processes import on_two_ranks
from uqkernels.estimators.moments import MomentPropagation

METHODS = ["moments", "margin", "adjoint", "tangents", "mc"]


def network(outputs, dtype=torch.float32):
    torch.manual_seed(0)
    layers = (
        nn.Linear(4, 16),
        nn.GELU(),
        nn.LayerNorm(16),
        nn.Linear(16, 16),
        nn.Tanh(),
        nn.Linear(16, outputs),
    )
    return nn.Sequential(*layers).to(dtype).eval()


def overconfident(count=240, classes=3):
    """A classifier, and labels from a softer version of it."""
    model = network(classes)
    with torch.no_grad():
        model[-1].weight *= 12
        x = torch.randn(count, 4)
        return model, x, torch.multinomial((model(x) / 2.5).softmax(-1), 1)[:, 0]


def classifier(model, method="moments"):
    return uq.Predictor(model, uq.DiagonalPosterior.relative(model, 0.1), method, likelihood="classification")


def in_batches(x, y, size):
    return list(zip(x.split(size), y.split(size), strict=True))


def test_regression_finds_the_maximum_likelihood_scale_and_noise():
    torch.manual_seed(0)
    model, x = nn.Linear(2, 1).double(), torch.randn(4000, 2).double() * torch.rand(4000, 1) * 3
    var = x.square().sum(1) * 0.01
    residual = torch.randn(4000).double() * (7 * var + 0.05).sqrt()
    posterior = uq.DiagonalPosterior({"weight": torch.full((1, 2), 0.01).double()})
    predictor = uq.Predictor(model, posterior, likelihood="regression")
    found = predictor.calibrate(in_batches(x, model(x)[:, 0].detach() + residual, 1500)).calibration

    def nll(logs):
        sd = (math.exp(logs[0]) * var + math.exp(logs[1])).sqrt()
        return -scipy.stats.norm.logpdf(residual, scale=sd).mean()

    best = scipy.optimize.minimize(nll, [0.0, 0.0], method="Nelder-Mead")
    assert found.scale == pytest.approx(math.exp(best.x[0]), rel=0.01)
    assert found.scale == pytest.approx(7, rel=0.15)
    assert float(found.noise_var) == pytest.approx(math.exp(best.x[1]), rel=0.01)
    assert found.nll == pytest.approx(best.fun, abs=1e-5)
    assert_close(predictor(x).var[:, 0], found.scale * var)


def test_each_output_gets_its_own_noise():
    model, x = network(2), torch.randn(3000, 4)
    y = model(x).detach() + torch.randn(3000, 2) * torch.tensor([0.1, 30.0])
    predictor = uq.baselines.MeanNetwork(model, likelihood="regression").calibrate([(x, y)])
    assert_close(predictor(x).noise_var, (model(x) - y).square().mean(0).detach(), rtol=0.01, atol=0)


@pytest.mark.parametrize("method", METHODS)
def test_calibration_lowers_the_loss_that_it_reports(method):
    model, x, y = overconfident()
    predictor = classifier(model, method)
    before = -predictor(x).probs().log()[range(len(y)), y].mean()
    found = predictor.calibrate(in_batches(x, y, 100), max_steps=6).calibration
    after = -predictor(x).probs().log()[range(len(y)), y].mean()
    assert after < before - 0.05
    assert found.nll == pytest.approx(float(after), abs=1e-4)
    assert list(found.layer_scales) == (["1", "2", "4"] if method == "moments" else [])


def test_a_layer_scale_is_the_var_scale_of_its_op():
    model, x, y = overconfident()
    predictor = classifier(model).calibrate([(x, y)], max_steps=1)
    scales, s = {"1": 3.0, "2": 0.5, "4": 7.0}, predictor.posterior.variances
    changed = {f"calibration.moments.layer_scales.{site}": torch.tensor(x) for site, x in scales.items()}
    predictor.load_state_dict(predictor.state_dict() | changed)

    def linear(moments, i):
        return uq.linear_moments(*moments, model[i].weight, model[i].bias, weight_var=s[f"{i}.weight"])

    h = uq.gelu_moments(*linear((x, None), 0), var_scale=scales["1"])
    h = uq.layer_norm_moments(*h, 16, model[2].weight, model[2].bias, var_scale=scales["2"])
    mean, var = linear(uq.tanh_moments(*linear(h, 3), var_scale=scales["4"]), 5)
    assert_close((predictor(x).mean, predictor(x).var), (mean, var * predictor.calibration.scale))


def test_layer_scales_find_what_one_scale_cannot():
    """Noise enters before a ReLU, 25 times as large as the posterior says, so it moves the mean."""
    torch.manual_seed(0)
    model, x = nn.Sequential(nn.Linear(1, 1), nn.ReLU()), torch.randn(6000, 1)  # The layers see half.
    with torch.no_grad():
        model[0].weight.fill_(1), model[0].bias.zero_()
    y = (x + torch.randn_like(x)).relu() + 0.1 * torch.randn_like(x)
    posterior = uq.DiagonalPosterior({"0.bias": torch.tensor([0.04])})
    predictor = uq.Predictor(model, posterior, "moments", likelihood="regression")
    one = predictor.calibrate([(x, y)], max_steps=0).calibration
    many = predictor.calibrate([(x, y)], max_steps=40).calibration
    assert many.nll < one.nll - 0.02
    assert many.layer_scales["1"] == pytest.approx(25, rel=0.2)


def test_it_stops_early_and_at_its_limit():
    model, x, y = overconfident(60)
    passes = []
    model.register_forward_hook(lambda *_: passes.append(None))
    classifier(model).calibrate([(x, y)], max_steps=2)
    assert len(passes) <= 4  # The plain model, the first estimate, and two steps.
    classifier(model).calibrate([(x, y)], max_steps=1000)
    assert len(passes) < 100


def test_a_module_that_is_used_twice_has_two_sites():
    relu = nn.ReLU()
    model = nn.Sequential(nn.Linear(4, 8), relu, nn.Linear(8, 8), relu, nn.Linear(8, 3))
    _, x, y = overconfident(20)
    assert list(classifier(model).calibrate([(x, y)], max_steps=1).calibration.layer_scales) == ["1", "1#2"]


def test_the_form_and_order_of_batches_do_not_matter():
    model, x, y = overconfident()
    model, x = model.double(), x.double()
    expected = classifier(model).calibrate([(x, y)], max_steps=4)(x)
    for loader in [
        DataLoader(TensorDataset(x, y[:, None]), 70, shuffle=True),
        ({"input": a, "labels": b} for a, b in in_batches(x, y, 239)),
    ]:
        assert_close(
            classifier(model).calibrate(loader, max_steps=4)(x).probs(), expected.probs(), rtol=1e-5, atol=0
        )


def test_the_model_is_frozen_also_under_inference_mode():
    model, x, y = overconfident(60)
    before = copy.deepcopy(model.state_dict())
    expected = classifier(model).calibrate([(x, y)], max_steps=3).calibration
    with torch.inference_mode():
        found = classifier(model).calibrate([(x.clone(), y.clone())], max_steps=3).calibration
    assert found.layer_scales == pytest.approx(expected.layer_scales)
    assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert all(p.grad is None and p.requires_grad for p in model.parameters())


def test_abstention_meets_its_risk_on_new_data():
    model, x, y = overconfident(8000, classes=2)
    prediction = classifier(model, "adjoint").calibrate([(x[:4000], y[:4000])])(x[4000:])
    wrong, kept = prediction.probs().argmax(-1) != y[4000:], ~prediction.abstain(0.2)
    assert wrong.float().mean() > 0.25
    assert kept.float().mean() > 0.1
    assert float(wrong[kept].float().mean()) == pytest.approx(0.2, abs=0.03)


@pytest.mark.parametrize(("likelihood", "outputs"), [("multilabel", 3), ("heteroscedastic", 6)])
def test_the_other_likelihoods(likelihood, outputs):
    model, x = network(outputs), torch.randn(100, 4)
    y = (torch.rand(100, 3) < 0.5) if likelihood == "multilabel" else 3 * torch.randn(100, 3)
    predictor = uq.Predictor(
        model, uq.DiagonalPosterior.relative(model, 0.1), "moments", likelihood=likelihood
    )
    before = predictor(x).log_likelihood(y).mean()
    assert predictor.calibrate([(x, y)], max_steps=3)(x).log_likelihood(y).mean() > before + 0.01


def test_ignored_targets_do_not_count():
    model, x, y = overconfident()
    masked = y.clone()
    masked[100:] = -100
    a, b = (
        classifier(model, "adjoint").calibrate([z]).calibration for z in [(x, masked), (x[:100], y[:100])]
    )
    assert (a.scale, a.nll) == pytest.approx((b.scale, b.nll), rel=1e-2)


def test_a_calibration_follows_the_predictor():
    model, x, y = overconfident(60)
    predictor = classifier(model).calibrate([(x, y)], max_steps=3)
    expected = predictor(x)
    fresh = classifier(copy.deepcopy(model))
    fresh.load_state_dict(predictor.state_dict())
    for other in (fresh, copy.deepcopy(predictor), copy.deepcopy(predictor).double().float()):
        assert_close(other(x).probs(), expected.probs())
        assert torch.equal(other(x).abstain(0.2), expected.abstain(0.2))
    assert copy.deepcopy(predictor).half().calibration.layer_scales == predictor.calibration.layer_scales
    with pytest.raises(ValueError, match='calibrated for method="moments"'):
        classifier(model, "adjoint").load_state_dict(predictor.state_dict())


def test_a_state_without_a_calibration_does_not_inherit_one():
    model, x, y = overconfident(20)
    predictor = classifier(model, "adjoint")
    before = predictor.state_dict()
    with pytest.raises(RuntimeError, match=r"Missing key.*calibration\.adjoint"):
        predictor.calibrate([(x, y)]).load_state_dict(before)


@pytest.mark.parametrize("method", ["temperature", *METHODS])
@pytest.mark.sampled(3)
def test_classes_masked_with_minus_infinity_change_nothing(method):
    model, x, y = overconfident(30)

    def fitted(fill):
        # So many outputs that the tangents keep their samples.
        def output(logits):
            return torch.cat([logits, logits.new_full((len(logits), 130), fill)], 1)

        options = {"likelihood": "classification", "output": output}
        if method == "temperature":
            predictor = uq.baselines.TemperatureScaling(model, **options)
        else:
            predictor = uq.Predictor(model, uq.DiagonalPosterior.relative(model, 0.1), method, **options)
        prediction = predictor.calibrate([(x, y)], max_steps=0)(x)
        return prediction.mean[:, :3], prediction.var, prediction.probs()

    assert_close(fitted(-math.inf), fitted(-1e4), rtol=1e-3, atol=1e-4)


def test_a_gradient_that_is_not_finite_is_not_passed_over(monkeypatch):
    model, x, y = overconfident(20)

    predictor = classifier(model)
    estimate = MomentPropagation.estimate

    def poisoned(*args):
        found = estimate(*args)
        if found.var.requires_grad:
            found.var.register_hook(lambda grad: grad * math.nan)
        return found

    monkeypatch.setattr(MomentPropagation, "estimate", poisoned)
    with pytest.warns(UserWarning, match="stopped short"):
        predictor.calibrate([(x, y)], max_steps=2)


def test_top_k_calibrates_classes_alone():
    model, x, y = overconfident(60)
    posterior = uq.DiagonalPosterior.relative(model, 0.1)
    predictor = uq.Predictor(model, posterior, likelihood="classification", top_k=2)
    before = -predictor(x).log_likelihood(y).mean()
    after = -predictor.calibrate([(x, y)])(x).log_likelihood(y).mean()
    assert predictor.calibration.nll == pytest.approx(float(after), rel=1e-5)
    assert after < before
    for likelihood in ("regression", "multilabel"):
        with pytest.raises(ValueError, match="top_k leaves outputs without a variance"):
            uq.Predictor(model, posterior, likelihood=likelihood, top_k=2).calibrate([(x, model(x) > 0)])


def test_refusals_leave_the_earlier_calibration():
    model, x, y = overconfident(20)
    with pytest.raises(ValueError, match="needs a likelihood"):
        uq.Predictor(model).calibrate([(x, y)])
    predictor = classifier(model).calibrate([(x, y)], max_steps=0)
    earlier = predictor.calibration
    for batch, message in [
        ((x, y + 3), "from 0 to 2"),
        ((x, torch.full_like(y, -100)), "no targets"),
        ((x * torch.nan, y), "not finite"),
    ]:
        with pytest.raises(ValueError, match=message):
            predictor.calibrate([batch])
    assert predictor.calibration is earlier


@pytest.mark.release
def test_two_ranks_give_the_result_of_one(tmp_path):
    model, x, y = overconfident(61)
    model, x = model.double(), x.double()
    dataset = TensorDataset(x, y)

    def work(rank):
        torch.manual_seed(rank or 0)
        sampler = None if rank is None else DistributedSampler(dataset)
        regressor = uq.Predictor(model, uq.DiagonalPosterior.relative(model, 0.1), likelihood="regression")
        predictors = [
            classifier(model).calibrate(DataLoader(dataset, 16, shuffle=True), max_steps=3),
            classifier(model).calibrate(DataLoader(dataset, 16, sampler=sampler), max_steps=3),
            regressor.calibrate([(x, x[:, :3])]),
        ]
        return [(p(x).var, p(x).abstain(0.3, tolerance=1 if p is regressor else None)) for p in predictors]

    results = on_two_ranks(work, tmp_path)
    assert_close(results[0], results[1], rtol=0, atol=0)
    assert_close(results[0], work(None), rtol=1e-5, atol=0)

"""A summary of a softmax's draws gives what the draws themselves would."""

import math
import pickle
from dataclasses import replace

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import uqkernels as uq
from uqkernels.estimators import sample_moments
from uqkernels.prediction import summary
from uqkernels.prediction.covariances import Independent
from uqkernels.prediction.estimate import Estimate
from uqkernels.prediction.summary import SoftmaxSummary


def statistics(logits):
    probs = logits.double().softmax(-1).flatten(1, -2)
    mean = probs.mean(0)
    entropy, expected = torch.special.entr(mean).sum(-1), torch.special.entr(probs).sum(-1).mean(0)
    return {
        "probs": mean,
        "probs_var": probs.var(0, correction=0),
        "max_prob": mean.amax(-1),
        "entropy": entropy,
        "expected_entropy": expected,
        "mutual_information": entropy - expected,
    }


def summarized(mean, deviations, *options):
    result = SoftmaxSummary(mean, *options)
    for some in deviations.split(3):
        result.add(some)
    return result


@pytest.mark.parametrize(("scale", "temperature"), [(1, 1), (4, 1), (1, 0.5), (0.3, 2), (0, 1)])
@pytest.mark.parametrize("piece", [1, 1 << 17])
def test_every_statistic(scale, temperature, piece, monkeypatch):
    monkeypatch.setattr(summary, "_PIECE", piece)
    mean, deviations = 3 * torch.randn(2, 3, 7).double(), torch.randn(8, 2, 3, 7).double()
    mean[0, 0, 0] = -math.inf
    got = summarized(mean, deviations, scale, temperature)
    for name, want in statistics((mean + scale**0.5 * deviations) / temperature).items():
        assert_close(got.statistic(name), want, msg=name)


@pytest.mark.parametrize("sd", [1e-3, 1e-2, 1, 100])
@pytest.mark.parametrize("classes", [40, 50_000])
def test_float32_keeps_the_digits_of_small_and_large_doubt(sd, classes):
    mean, deviations = 10 + 3 * torch.randn(4, classes), sd * torch.randn(16, 4, classes)
    got, want = summarized(mean, deviations), statistics(mean.double() + deviations.double())
    assert_close(got.statistic("mutual_information").double(), want["mutual_information"], rtol=0.01, atol=0)
    assert_close(got.statistic("probs_var").sum(1).double(), want["probs_var"].sum(1), rtol=0.01, atol=0)


@pytest.mark.parametrize("method", ["tangents", "mc"])
@pytest.mark.parametrize(("scale", "temperature"), [(1.0, 1.0), (1.0, 2.0), (3.0, 0.5)])
@pytest.mark.parametrize("class_dim", [-1, 1])
def test_a_prediction_reads_it_as_it_would_read_the_draws(method, scale, temperature, class_dim, monkeypatch):
    layer = (lambda *sizes: nn.Conv1d(*sizes, 1)) if class_dim == 1 else nn.Linear
    model = nn.Sequential(layer(5, 6), nn.Tanh(), layer(6, 40)).double().eval()
    x, y = torch.randn(2, 5, 5).double(), torch.randint(40, (2, 5)).index_fill(1, torch.tensor(0), -100)
    predictor = uq.Predictor(
        model, uq.DiagonalPosterior.relative(model, 0.5), method, likelihood="classification"
    )
    calibration = uq.Calibration(scale=scale, temperature=temperature)
    predictor.pipeline = replace(predictor.pipeline, calibration=calibration)
    kept = predictor(x)
    monkeypatch.setattr(sample_moments, "_MOST_HELD", 0)
    got = predictor(x)
    assert kept.samples is not None
    assert got.samples is None
    want = statistics(kept.samples.movedim(2 if class_dim == 1 else -1, -1) / temperature)
    assert_close(got.mutual_information().flatten(), want["mutual_information"])
    for name in "probs", "probs_var", "entropy", "aleatoric", "decision", "confidence":
        assert_close(getattr(got, name)(), getattr(kept, name)(), msg=name)
    assert_close(got.log_likelihood(y), kept.log_likelihood(y))
    assert_close(got.loss(y), kept.loss(y), equal_nan=True)
    assert_close((got.mean, got.var), (kept.mean, kept.var))


def test_a_vocabulary_s_variances_are_held_once_when_scaled():
    var = torch.rand(2, 3, 7)
    estimate = Estimate(torch.randn(2, 3, 7), var, factors=Independent(var.view(6, 7))).scaled(3).tempered(2)
    assert_close(estimate.var, 0.75 * var)
    assert estimate.var.data_ptr() == estimate.factors.table.data_ptr()


def with_many_classes(kind):
    mean, root = 2 * torch.randn(3, 40).double(), torch.randn(3, 40, 40).double() / 9
    mean[0, 3] = -math.inf
    cov = root @ root.mT
    given = {
        "cov": {"cov": cov},
        "var": {},
        "samples": {"samples": mean + torch.randn(9, 3, 40).double() / 2},
    }[kind]
    return uq.Prediction(
        mean, cov.diagonal(0, 1, 2).clone(), **given, likelihood="classification", temperature=1.5
    )


METHODS = "probs", "probs_var", "max_prob", "entropy", "mutual_information", "aleatoric", "decision"


@pytest.mark.parametrize("kind", ["cov", "var", "samples"])
def test_one_sweep_serves_every_method_as_the_differentiable_draws_would(kind, monkeypatch):
    prediction, sweeps, op = with_many_classes(kind), [], summary.softmax_sums
    monkeypatch.setattr(summary, "softmax_sums", lambda *a, **k: sweeps.append(1) or op(*a, **k))
    drawn = replace(prediction, var=prediction.var.clone().requires_grad_())
    for name in METHODS:
        assert_close(getattr(prediction, name)(), getattr(drawn, name)(), msg=name)
    for targets in torch.tensor([1, -100, 5]), torch.tensor([3, 0, 0]):
        assert_close(prediction.log_likelihood(targets), drawn.log_likelihood(targets))
    assert len(sweeps) == 1


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_the_shared_sweep_follows_writes(mode):
    with mode():
        prediction = with_many_classes("var")
        prediction.probs().zero_()
        assert_close(prediction.probs().sum(1), torch.ones(3).double())
        prediction.var.zero_()
        assert prediction.mutual_information().max() < 1e-12


def test_the_sweep_is_no_part_of_a_copy():
    prediction = with_many_classes("var")
    size, probs = len(pickle.dumps(prediction)), prediction.probs()
    assert len(pickle.dumps(prediction)) == size
    assert_close(pickle.loads(pickle.dumps(prediction)).probs(), probs)
    assert_close(uq.Prediction(**vars(prediction)).probs(), probs)


def test_saturated_mutual_information_says_so(recwarn):
    mean, draws = torch.zeros(1, 500), torch.randn(16, 1, 500)
    uq.Prediction(mean, mean + 1, samples=draws, likelihood="classification").mutual_information()
    assert not recwarn
    with pytest.warns(UserWarning, match="near 2.77 nats, the most that 16 draws can show"):
        uq.Prediction(mean, mean + 1e4, samples=100 * draws, likelihood="classification").mutual_information()


@pytest.mark.parametrize("method", ["margin", "adjoint", "moments", "tangents", "mc"])
def test_the_remedy_for_saturated_mutual_information_works(method):
    """Each draw is sure of another of the 2,100 classes, so the truth is near log 2100 = 7.6 nats."""
    model, x = torch.nn.Linear(1, 2100).eval(), torch.ones(1, 1)
    posterior = uq.DiagonalPosterior({"bias": torch.full((2100,), 1e4)})

    def information(method, **options):
        return uq.Predictor(model, posterior, method, likelihood="classification", **options)(
            x
        ).mutual_information()

    is_sampled = method in ("tangents", "mc")
    with pytest.warns(UserWarning, match="Raise num_samples" if is_sampled else 'pass method="tangents"'):
        assert information(method) < 4.2
    with pytest.warns(UserWarning, match="that 512 draws can show"):
        assert information(method if is_sampled else "tangents", num_samples=512) > 5.5

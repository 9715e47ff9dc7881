"""The promises of `abstain`, `interval` and `prediction_set`, after the whole of `calibrate`."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import uqkernels as uq
from tests.calibration.test_search import CLASSES, fit, labelled, sharp
from uqkernels.baselines import MeanNetwork


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def test_tokens_that_err_together_count_as_one_example():
    """Counting 30 x 40 tokens as independent would pass a risk of 0.1 in two trials of five."""
    model, passed = nn.Identity(), 0
    x = torch.tensor([2.0, 0]).expand(30, 40, 2)
    for _ in range(40):
        labels = (torch.rand(30, 1) < 0.105).long().expand(30, 40)
        predictor = MeanNetwork(model, class_dim=-1, **CLASSES).calibrate([(x, labels)])
        passed += not predictor(x).abstain(0.1).all()
    assert passed <= 6
    assert not predictor.calibrate([(x, 0 * labels)])(x).abstain(0.1).any()


def test_the_search_does_not_spoil_the_bound():
    truth, model, x = sharp(3), sharp(3), torch.randn(4000, 8)
    model.weight.data = 2 * truth.weight.data + torch.randn(3, 8) / 2
    posterior, found = fit(model, [labelled(truth, 100)], **CLASSES), []
    for _ in range(30):
        prediction = uq.Predictor(model, posterior).calibrate([labelled(truth, 150)])(x[:600])
        wrong = 1 - truth(x[:600]).softmax(1).gather(1, prediction.decision()[:, None])[:, 0]
        is_kept = ~prediction.abstain(0.2)
        found.append([wrong[is_kept].mean() > 0.2, is_kept.float().mean()])
    exceeded, answered = torch.tensor(found).mean(0)
    assert exceeded <= 0.1
    assert answered > 0.25


def test_intervals_cover_heavy_tails_and_follow_the_sd():
    model, noise = nn.Linear(4, 1).eval(), torch.distributions.StudentT(2.5)

    def sample(count):
        x = torch.randn(count, 4)
        return x, model(x).detach() + noise.sample((count, 1))

    posterior, (x, y), coverages = fit(model, [sample(12)], likelihood="regression"), sample(3000), []
    for _ in range(30):
        prediction = uq.Predictor(model, posterior).calibrate([sample(49)])(x)
        coverages.append(uq.metrics.interval_coverage(*(ends := prediction.interval(0.8)), y))
    assert np.mean(coverages) == pytest.approx(0.8, abs=0.025)
    ratios = (ends[1] - ends[0]) / (prediction.epistemic() + prediction.aleatoric()).sqrt()
    assert_close(ratios, ratios.mean().expand_as(ratios))
    with pytest.warns(UserWarning, match="at least 99 held-out"):
        assert prediction.interval(0.99)[1].isinf().all()
    with pytest.raises(ValueError, match="use interval"):
        prediction.prediction_set()


@pytest.mark.parametrize("likelihood", ["classification", "multilabel"])
def test_sets_hold_the_truth_at_their_level(likelihood):
    model = sharp(5)

    def sample(count):
        x, y = labelled(model, count, 2)
        return x, y if likelihood == "classification" else (torch.rand(count, 5) < (model(x) / 2).sigmoid())

    predictor, (x, y) = uq.Predictor(model, fit(model, [sample(100)], likelihood=likelihood)), sample(3000)
    with pytest.raises(ValueError, match="calibrate"):
        predictor(x).prediction_set()
    sets = predictor.calibrate([sample(1500)])(x).prediction_set(0.9)
    held = sets.gather(1, y[:, None]) if likelihood == "classification" else sets[y]
    assert sets.shape == (3000, 5)
    assert held.float().mean().item() == pytest.approx(0.9, abs=0.025)


def as_estimator(predictor):
    """The calibrated predictor, as scikit-learn sees a model."""
    from sklearn.base import BaseEstimator

    class Fitted(BaseEstimator):
        fitted_, classes_, n_features_in_ = True, np.arange(5), 8

        def __sklearn_is_fitted__(self):
            return True

        def fit(self, x, y):
            return self

        def predict(self, x):
            return predictor(torch.tensor(x).float()).decision().flatten().numpy()

        def predict_proba(self, x):
            return predictor(torch.tensor(x).float()).probs().double().numpy()

    return Fitted()


@pytest.mark.parametrize("has_posterior", [False, True])
def test_sets_agree_with_mapie(has_posterior):
    mapie, model = pytest.importorskip("mapie.classification"), sharp(5)
    (x, y), new = labelled(model, 999, 2), torch.randn(1000, 8)
    predictor = MeanNetwork(model, **CLASSES)
    if has_posterior:
        predictor = uq.Predictor(model, fit(model, [labelled(model, 100)], **CLASSES))
    predictor.calibrate([(x, y)])
    theirs = mapie.SplitConformalClassifier(as_estimator(predictor), 0.9, "lac", prefit=True)
    expected = theirs.conformalize(x.numpy(), y.numpy()).predict_set(new.numpy())[1][..., 0]
    # MAPIE rounds its rank up once more, and our scores allow for the search.
    assert (predictor(new).prediction_set(0.9).numpy() != expected).mean() < 0.004


def test_intervals_agree_with_mapie():
    mapie, scores = pytest.importorskip("mapie.regression"), pytest.importorskip("mapie.conformity_scores")
    model, (train, x, new) = nn.Linear(8, 1).eval(), torch.randn(1119, 8).split([20, 999, 100])
    y, targets = (
        model(z).detach() + z.square().mean(1, keepdim=True) * torch.randn(len(z), 1) for z in (x, train)
    )
    predictor = uq.Predictor(model, fit(model, [(train, targets)], likelihood="regression")).calibrate(
        [(x, y)]
    )

    def sd(x):
        return (-predictor(torch.tensor(x).float()).confidence()).sqrt().numpy()

    class Normalized(scores.BaseRegressionScore):
        def get_signed_conformity_scores(self, y, y_pred, X, **_):
            return (y - y_pred) / sd(np.asarray(X))[:, 0]

        def get_estimation_distribution(self, y_pred, conformity_scores, X, **_):
            return y_pred + conformity_scores * sd(np.asarray(X))

    score = Normalized(sym=True, consistency_check=False)
    theirs = mapie.SplitConformalRegressor(as_estimator(predictor), 0.9, score, prefit=True)
    expected = theirs.conformalize(x.numpy(), y[:, 0].numpy()).predict_interval(new.numpy())[1][..., 0]
    assert torch.cat(predictor(new).interval(0.9), 1).numpy() == pytest.approx(expected, rel=0.01, abs=0.01)

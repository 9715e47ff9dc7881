"""The promises of `abstain`, `interval` and `prediction_set`, after the whole of `calibrate`."""

import copy
import dataclasses
from types import SimpleNamespace

import numpy as np
import pytest
import scipy.stats
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence
from torch.testing import assert_close

import uqkernels as uq
from tests.support.models.classifiers import CLASSES, fit, labelled, sharp
from uqkernels.baselines import DeepEnsemble, MeanNetwork

relative = uq.DiagonalPosterior.relative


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


def two_inputs(count):
    return torch.eye(2)[torch.randint(2, (count,))]


@pytest.mark.parametrize("method", ["baseline", "auto", "moments"])
def test_an_interval_keeps_a_tie_whole(method):
    """A fifth of the ratings lie at each end of the interval, so one that stops short loses them all."""
    model = nn.Sequential(nn.Linear(2, 1, bias=False), nn.LeakyReLU()).eval()
    model[0].weight.data = torch.tensor([[3.06, 3.03]])
    ratings, shares = torch.arange(1.0, 6), torch.tensor([0.01, 0.2, 0.58, 0.2, 0.01])
    predictor = MeanNetwork(model, likelihood="regression")
    if method != "baseline":
        predictor = uq.Predictor(model, relative(model, 0.05), method, likelihood="regression")
    for _ in range(4):
        predictor.calibrate([(two_inputs(600), ratings[shares.multinomial(600, True)])], max_steps=1)
        low, high = predictor(torch.eye(2)).interval(0.94)
        assert (((low <= ratings) & (ratings <= high)) * shares).sum(1).tolist() == pytest.approx([0.98] * 2)


@pytest.mark.parametrize("likelihood", ["classification", "multilabel", "regression"])
def test_tied_confidences_with_few_errors_are_all_answered(likelihood):
    model, x = nn.Linear(2, 2, bias=False).eval(), two_inputs(600)
    model.weight.data = torch.tensor([[0.0, 0], [3, 3.01]])
    is_wrong = torch.rand(600, 1) < 0.04
    y = (model(x).detach() > 1).float()
    y = torch.where(is_wrong, 1 - y, y) if likelihood != "regression" else model(x).detach() + 2 * is_wrong
    predictor = uq.Predictor(model, relative(model, 0.1), likelihood=likelihood).calibrate([(x, y)])
    prediction = predictor(torch.eye(2))
    assert not prediction.abstain(0.1, tolerance=1 if likelihood == "regression" else None).any()
    if likelihood == "classification":
        assert prediction.prediction_set(0.9).tolist() == [[False, True]] * 2


def test_equal_examples_fall_on_both_sides_of_the_split_for_layer_scales():
    model, x = nn.Sequential(nn.Linear(2, 2), nn.Tanh()).eval(), torch.ones(400, 2)
    predictor = uq.Predictor(model, relative(model, 0.1), "moments", **CLASSES)
    found = predictor.calibrate([(x, torch.zeros(400))], max_steps=1).calibration
    assert float(found.risks.counts[-1]) == pytest.approx(200, abs=30)


class Tokens(nn.Module):
    def __init__(self, select):
        super().__init__()
        self.layer, self.select = sharp(3), select

    def forward(self, x, mask):
        return self.select(self.layer(x), mask)


def packed(x, mask):
    return pack_padded_sequence(x, mask.sum(1), batch_first=True, enforce_sorted=False)


SELECTIONS = {
    "flattened": lambda x, mask: x.flatten(0, 1),
    "time first": lambda x, mask: x.transpose(0, 1).flatten(0, 1),
    "masked": lambda x, mask: x[mask],
    "masked, time first": lambda x, mask: x.transpose(0, 1)[mask.T],
    "packed": lambda x, mask: packed(x, mask).data,
}


def sequences():
    mask = torch.arange(6) < torch.randint(1, 7, (20, 1))
    return torch.randn(20, 6, 8), mask, torch.randint(3, (20, 6))


def assert_same_bounds(flat, whole):
    for name in "risks", "quantiles":
        assert_close(*(vars(getattr(x.calibration, name)) for x in (flat, whole)), rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("name", SELECTIONS)
@pytest.mark.parametrize("kind", ["posterior", "ensemble"])
def test_flattened_tokens_give_the_bounds_of_their_sequences(name, kind):
    select, batches = SELECTIONS[name], [sequences() for _ in range(2)]
    flat, whole = Tokens(select).eval(), Tokens(lambda x, _: x).eval()
    whole.layer = flat.layer
    if "masked" not in name and name != "packed":
        batches = [(x, torch.ones_like(mask), y) for x, mask, y in batches]

    def predictor(model):
        if kind == "ensemble":
            return DeepEnsemble([model, copy.deepcopy(model)], class_dim=-1, **CLASSES)
        return uq.Predictor(model, relative(model, 0.1), "adjoint", class_dim=-1, **CLASSES)

    assert_same_bounds(
        predictor(flat).calibrate([((x, mask), select(y, mask)) for x, mask, y in batches]),
        predictor(whole).calibrate([((x, mask), y.masked_fill(~mask, -100)) for x, mask, y in batches]),
    )


@pytest.mark.parametrize("form", ["offsets", "PackedSequence"])
def test_inputs_that_come_packed_give_the_bounds_of_their_sequences(form):
    (x, mask, y), layer = sequences(), sharp(3)
    model = Tokens(lambda x, _: x)
    model.forward = lambda x, *_: layer(x.data)
    batch = (x[mask], nn.functional.pad(mask.sum(1).cumsum(0), (1, 0))), y[mask]
    if form == "PackedSequence":
        batch = (packed(x, mask),), packed(y, mask).data
    assert_same_bounds(
        MeanNetwork(model.eval(), **CLASSES).calibrate([batch]),
        MeanNetwork(layer, class_dim=-1, **CLASSES).calibrate([(x, y.masked_fill(~mask, -100))]),
    )


@pytest.mark.parametrize(
    ("select", "examples"),
    [
        (lambda x, mask: x.flatten(0, 1).roll(7, 0), 3),  # An unknown order: each batch is one example.
        (lambda x, mask: x.mean(0), 3 * 6),  # The examples are in the second dimension.
        (lambda x, mask: x.view(4, -1, 3).mean(1), 3 * 4),  # Pooled, as the nodes of four graphs are.
    ],
)
def test_rows_that_single_examples_do_not_explain(select, examples):
    batches = [
        ((x, mask), select(x[..., :3], mask).argmax(1)) for x, mask, _ in (sequences() for _ in range(3))
    ]
    found = MeanNetwork(Tokens(select).eval(), **CLASSES).calibrate(batches).calibration
    assert found.risks.counts[-1] == examples


def test_a_noise_for_each_output_does_not_spoil_the_bound():
    """All outputs miss just too often, and the luckiest of them looks the most confident."""
    tolerance, x, passed = scipy.stats.norm.isf(0.1001 / 2), torch.zeros(1000, 4), 0
    found = MeanNetwork(nn.Identity(), likelihood="regression").calibrate([(x, torch.randn(1000, 4))])
    for _ in range(600):  # As `calibrate` would, but without its search for what is known in closed form.
        squares, output = torch.randn(1000, 4).square(), torch.randint(4, (1000,))
        curve = uq.RiskCurve.fit(-squares.mean(0)[output], squares[range(1000), output], is_real=True)
        curve = dataclasses.replace(curve, chance_factor=found.calibration.risks.chance_factor)
        passed += curve.threshold(0.1, tolerance=tolerance) < torch.inf
    assert passed <= 60


@pytest.mark.parametrize("method", ["tangents", "mc", "moments"])
def test_flattened_tokens_of_an_object_with_sampled_or_layered_methods(method, monkeypatch):
    monkeypatch.setattr(
        "uqkernels.estimators.sample_moments._MOST_HELD", 0
    )  # The draws are summed as they come.
    model = nn.Sequential(sharp(8), nn.Tanh(), sharp(40), nn.Flatten(0, 1)).eval()
    model.register_forward_pre_hook(lambda _, args: args[0].x)
    predictor = uq.Predictor(model, relative(model, 0.1), method, **CLASSES)
    batch = SimpleNamespace(x=torch.randn(30, 5, 8)), torch.randint(40, (150,))
    count = float(predictor.calibrate([batch], max_steps=1).calibration.risks.counts[-1])
    assert count == (pytest.approx(15, abs=9) if method == "moments" else 30)


def test_a_mask_that_happens_to_select_as_many_tokens_as_there_are_examples():
    x, mask = torch.randn(20, 5, 8), torch.arange(20)[:, None].expand(20, 5) < 4
    predictor = MeanNetwork(Tokens(SELECTIONS["masked"]).eval(), **CLASSES)
    assert predictor.calibrate([((x, mask), torch.zeros(20))]).calibration.risks.counts[-1] == 4

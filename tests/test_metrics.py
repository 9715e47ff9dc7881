"""Each score against scikit-learn, SciPy, quadrature or a count by hand."""

import numpy as np
import pytest
import torch
from scipy import integrate, stats
from sklearn import calibration
from sklearn import metrics as sk

import uqkernels as uq
from uqkernels import metrics

CLASS_SCORES = [metrics.accuracy, metrics.nll, metrics.brier, metrics.ece]


@pytest.fixture
def classes():
    logits = 2 * torch.randn(300, 4, dtype=torch.float64)
    return logits.softmax(-1).numpy(), torch.distributions.Categorical(logits=logits / 2).sample().numpy()


def test_class_scores(classes):
    probs, labels = classes
    assert metrics.accuracy(probs, labels) == pytest.approx(sk.accuracy_score(labels, probs.argmax(1)))
    assert metrics.nll(probs, labels) == pytest.approx(sk.log_loss(labels, probs))
    assert metrics.brier(probs, labels) == pytest.approx(sk.brier_score_loss(labels, probs))
    right, confidence = calibration.calibration_curve(probs.argmax(1) == labels, probs.max(1), n_bins=15)
    counts = np.histogram(probs.max(1), 15, (0, 1))[0]
    assert metrics.ece(probs, labels) == pytest.approx(
        np.average(abs(right - confidence), weights=counts[counts > 0])
    )


def test_label_scores():
    probs, labels = torch.rand(50, 3).double(), torch.randint(2, (50, 3))
    flat = labels.flatten().numpy(), probs.flatten().numpy()
    assert metrics.nll(probs, labels, multilabel=True) == pytest.approx(sk.log_loss(*flat))
    assert metrics.brier(probs, labels, multilabel=True) == pytest.approx(sk.brier_score_loss(*flat))
    assert metrics.accuracy(probs, labels, multilabel=True) == pytest.approx(
        1 - sk.hamming_loss(labels, probs > 0.5)
    )


@pytest.mark.parametrize("score", CLASS_SCORES)
def test_forms_of_one_input_agree(score, classes):
    probs, labels = classes
    padded = np.concatenate([labels, np.full(300, -100)]).reshape(2, 300)
    forms = [
        (torch.tensor(probs, requires_grad=True), torch.tensor(labels)[:, None]),
        (probs[::-1], labels[::-1]),
        (probs.tolist(), np.eye(4)[labels]),
        (np.stack([probs, probs[::-1]]), padded),
    ]
    assert [score(*form) for form in forms] == pytest.approx([score(probs, labels)] * 4)
    assert score(torch.tensor(probs).bfloat16(), labels) == pytest.approx(score(probs, labels), abs=0.02)


@pytest.mark.parametrize("score", CLASS_SCORES)
@pytest.mark.parametrize("logits", [[[2.0, -1.0]], [[0.1, 0.3]], [[-0.1, -2.35]]])
def test_logits_are_refused(score, logits):
    with pytest.raises(ValueError, match="logits"):
        score(logits, [0])


@pytest.mark.parametrize("score", CLASS_SCORES)
@pytest.mark.parametrize("shape", [(2, 3, 4, 5), (2, 4, 4, 4), (3, 3, 3), (2, 4, 1, 4), (2, 1, 3)], ids=str)
# At the smaller spread, every dimension of that size sums to 1 within a hundredth.
@pytest.mark.parametrize("spread", [2, 1e-3])
def test_classes_are_found_in_any_dimension(score, shape, spread):
    for dim in (dim for dim in range(1, len(shape)) if shape[dim] > 1):
        probs = (spread * torch.randn(shape)).softmax(dim)
        rows = probs.movedim(dim, -1).flatten(0, -2)
        labels = torch.randint(shape[dim], probs.sum(dim).shape)
        one_hot = torch.zeros(shape).scatter(dim, labels.unsqueeze(dim), 1.0)
        for targets in labels, labels.unsqueeze(dim), labels.tolist(), one_hot:
            assert score(probs, targets) == pytest.approx(score(rows, labels.flatten()), rel=1e-12)
        labels[0] = -100
        probs[0] = 0
        assert score(probs, labels) == pytest.approx(score(rows, labels.flatten()), rel=1e-12)


def test_a_segmenter_s_prediction_is_scored_as_it_comes():
    model, x, y = torch.nn.Conv2d(3, 4, 1).eval(), torch.randn(2, 3, 4, 4), torch.randint(4, (2, 4, 4))
    posterior = uq.DiagonalPosterior.relative(model, 1e-4)
    probs = uq.Predictor(model, posterior, likelihood="classification")(x).probs()
    expected = torch.nn.functional.cross_entropy(model(x), y).item()
    assert metrics.nll(probs, y) == pytest.approx(expected, rel=1e-4)
    assert metrics.nll(probs.bfloat16(), y) == pytest.approx(expected, rel=1e-2)


@pytest.mark.parametrize("score", CLASS_SCORES)
def test_an_ambiguous_layout_is_refused_unless_it_makes_no_difference(score):
    probs, labels = torch.tensor([[[0.7, 0.2, 0.1], [0.1, 0.7, 0.2], [0.2, 0.1, 0.7]]]), [[1, 1, 0]]
    with pytest.raises(ValueError, match=r"dimensions \[1, 2\].*class_dim"):
        score(probs, labels)
    assert score(probs, labels, class_dim=-1) == score(probs[0], labels[0])
    assert score(probs, labels, class_dim=1) == score(probs[0].T, labels[0])
    uniform = torch.full_like(probs, 1 / 3)
    assert score(uniform, labels) == score(uniform[0], labels[0])


def test_targets_or_a_class_dim_that_contradict_the_sums_are_refused():
    probs = torch.randn(2, 3, 5).softmax(1)
    with pytest.raises(ValueError, match=r"sum to 1.*dimension 2"):
        metrics.nll(probs, torch.zeros(2, 3))
    with pytest.raises(ValueError, match="shape"):
        metrics.nll(probs, torch.zeros(2, 5), class_dim=-1)
    for dim in 0, 3, -3, "1":
        with pytest.raises(ValueError, match="class_dim must"):
            metrics.nll(probs, torch.zeros(2, 5), class_dim=dim)


def test_varroc_does_not_guess_the_classes():
    inside, outside = torch.rand(4, 3, 5) / 8, torch.rand(2, 3, 5) / 6
    with pytest.raises(ValueError, match="class_dim"):
        metrics.varroc(inside, outside)
    assert metrics.varroc(inside, outside, class_dim=1) == metrics.auroc(inside.sum(1), outside.sum(1))
    assert metrics.varroc(inside[..., :1], outside[..., :1]) == metrics.varroc(
        inside[..., 0], outside[..., 0]
    )


@pytest.mark.parametrize("draws", [1, 3])
def test_gaussian_scores_match_their_definitions(draws):
    mean, var, y = (
        torch.randn(draws, 2).double(),
        torch.rand(draws, 2).double() + 0.1,
        torch.randn(2).double(),
    )
    nll, crps = [], []
    for m, v, target in zip(mean.T.numpy(), var.T.numpy(), y.numpy(), strict=True):
        parts = stats.norm(m, np.sqrt(v))
        nll.append(-np.log(parts.pdf(target).mean()))
        below = integrate.quad(lambda t, parts=parts: parts.cdf(t).mean() ** 2, -20, target)[0]
        above = integrate.quad(lambda t, parts=parts: parts.sf(t).mean() ** 2, target, 20)[0]
        crps.append(below + above)
    arguments = mean.squeeze(0), var.squeeze(0), y[:, None]
    assert metrics.gaussian_nll(*arguments, mixture=draws > 1) == pytest.approx(np.mean(nll))
    assert metrics.crps(*arguments, mixture=draws > 1) == pytest.approx(np.mean(crps))


def test_point_and_interval_scores():
    mean, y = torch.randn(9).double().numpy(), torch.randn(9).double().numpy()
    assert metrics.rmse(mean[:, None], y) == pytest.approx(sk.root_mean_squared_error(y, mean))
    assert metrics.crps(mean, 0, y) == pytest.approx(sk.mean_absolute_error(y, mean))
    assert metrics.interval_coverage([0, 0, 0, 0], [1, 1, 1, np.inf], [[1], [2], [-1], [9]]) == 0.5


def test_selective_scores_do_not_depend_on_the_order_of_ties():
    confidence = [0.9, 0.8, 0.8, 0.6, 0.5]
    for loss in [0, 0, 1, 0, 1], [0, 1, 0, 0, 1]:
        assert metrics.aurc(confidence, loss) == pytest.approx((0 + 1 / 3 + 1 / 3 + 1 / 4 + 2 / 5) / 5)
        assert [metrics.coverage_at_risk(confidence, loss, r) for r in (0, 0.25, 0.4)] == [0.2, 0.8, 1]
    assert metrics.coverage_at_risk([1, 0], [1, 0], 0.1) == 0


def test_the_risk_is_one_minus_the_precision():
    confidence, loss = torch.randint(20, (200,)), torch.randint(2, (200,))
    precision = sk.precision_recall_curve(1 - loss, confidence)[0]
    np.testing.assert_allclose(metrics.risk_coverage(confidence, loss)[0], 1 - precision[-2::-1], atol=1e-12)


def test_out_of_distribution_scores():
    inside, outside = torch.randint(4, (40, 3)) / 32, torch.randint(6, (25, 3)) / 32
    is_outside, both = np.arange(65) >= 40, torch.cat([inside, outside])
    assert metrics.auroc(inside[:, 0], outside[:, 0]) == pytest.approx(
        sk.roc_auc_score(is_outside, both[:, 0])
    )
    assert metrics.varroc(inside, outside) == pytest.approx(sk.roc_auc_score(is_outside, both.sum(1)))


@pytest.mark.parametrize(
    ("score", "arguments", "message"),
    [
        (metrics.nll, ([[0.5, 0.5]], [-100]), "nothing to score"),
        (metrics.ece, ([[np.nan, 0.5]], [0]), "NaN"),
        (metrics.rmse, ([[1, 2], [3, 4]], [1, 2]), "shape"),
        (metrics.crps, ([1, 2], [[1], [1]], [1, 2]), "shape"),
        (metrics.crps, ([1], [-1], [1]), "negative"),
        (metrics.gaussian_nll, ([1], [0], [1]), "noise"),
        (metrics.interval_coverage, ([1], [0], [1]), "exceed"),
        (metrics.auroc, ([], [1]), "empty"),
        (metrics.varroc, ([[3.0, 2.0]], [[0.1, 0.1]]), "probs_var"),
    ],
)
def test_refusals(score, arguments, message):
    with pytest.raises(ValueError, match=message):
        score(*arguments)

from dataclasses import replace

import pytest
import scipy.stats
import torch
from torch import nn

from tests.support.models.zoo import Net
from uqkernels.audit import audit, rank_correlation
from uqkernels.calibration.result import Calibration
from uqkernels.estimators.adjoint import Adjoint
from uqkernels.moments import Moments
from uqkernels.posteriors.diagonal import DiagonalPosterior
from uqkernels.predictor import Predictor


def varied():
    return [(torch.randn(16, 3) * torch.randn(16, 1).exp(), torch.zeros(16)) for _ in range(3)]


def linear(method="adjoint", **options):
    model = nn.Linear(3, 4)
    return Predictor(model, DiagonalPosterior.relative(model, 0.1), method, **options)


@pytest.mark.parametrize("options", [{}, {"top_k": 1}, {"method": "auto"}, {"method": "tangents"}])
def test_an_exact_method_is_faithful(options):
    predictor, loader, state = linear(**options), varied(), torch.get_rng_state()
    got = audit(predictor, loader)
    assert got.verdict == "faithful"
    assert got.method == predictor.method != "auto"
    assert got.rank_correlation > 0.95
    assert 0.85 < got.sd_ratio < 1.15
    assert got.cost > 0
    assert f'"{got.method}" is faithful' in str(got)
    assert torch.equal(torch.get_rng_state(), state)


def test_dropped_correlations_give_the_wrong_size():
    # Nine copies of one weight add up to nine times its sd. Taken as independent, they make three.
    model = Net(lambda m, x: (x[:, :1] * m.w).expand(-1, 9).sum(1), w=(1,))
    got = audit(Predictor(model, DiagonalPosterior({"w": torch.ones(1)}), "moments"), varied())
    assert got.verdict == "miscalibrated"
    assert got.sd_ratio == pytest.approx(1 / 3, rel=0.2)


def test_dropped_correlations_give_the_wrong_order():
    # The truth is (1 − x)², and the diagonal says 1 + x².
    model = Net(lambda m, x: (torch.stack([torch.ones_like(x), -x], 1) * m.w).sum(1), w=(1,))
    posterior, loader = DiagonalPosterior({"w": torch.ones(1)}), [torch.rand(32)]
    got = audit(Predictor(model, posterior, "moments"), loader)
    assert (got.verdict, got.rank_correlation) == ("unfaithful", pytest.approx(-1))
    assert audit(Predictor(model, posterior, "adjoint"), loader).verdict == "faithful"


@pytest.mark.parametrize(("spread", "verdict"), [(0.0, "inconclusive"), (0.25, "faithful")])
def test_monte_carlos_own_noise_is_not_held_against_a_method(spread, verdict):
    x = Moments(torch.zeros(2000), (2 * spread * torch.randn(2000)).exp())
    got = audit(Predictor(nn.Identity()), [x], num_samples=16)
    assert got.verdict == verdict
    assert got.rank_correlation < 0.85
    if spread:
        assert got.rank_correlation == pytest.approx(got.rank_ceiling, abs=0.06)


def test_monte_carlo_is_not_compared_with_its_own_draws():
    assert audit(linear("mc", num_samples=4), varied(), num_samples=8).rank_correlation < 0.99


def test_every_form_of_batch_gives_one_result():
    predictor, pairs = linear(), varied()
    loaders = (
        [[x, y] for x, y in pairs],
        [x for x, _ in pairs],
        [((x,), y) for x, y in pairs],
        [{"input": x, "labels": y} for x, y in pairs],
        iter([({"input": x}, y) for x, y in pairs]),
    )
    assert len({audit(predictor, loader, num_samples=4).sd_ratio for loader in (pairs, *loaders)}) == 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"loader": []}, "no batches"),
        ({"loader": [(1, 2, 3)]}, "pairs"),
        ({"loader": [torch.full((2, 3), torch.nan)]}, "not finite"),
        ({"predictor": Predictor(nn.Identity())}, "nothing is uncertain"),
        ({"num_samples": 3}, "num_samples"),
    ],
)
def test_what_cannot_be_judged_raises(options, message):
    with pytest.raises(ValueError, match=message):
        audit(**{"predictor": linear(), "loader": varied(), "num_samples": 4} | options)


def test_rank_correlation_is_spearmans():
    a, b = torch.randint(5, (2, 50)).double()
    assert rank_correlation(a, a + b) == pytest.approx(scipy.stats.spearmanr(a, a + b).statistic)


def classifier(likelihood="classification", scale=0.2, **options):
    model = nn.Sequential(nn.Linear(3, 32), nn.GELU(), nn.Linear(32, 6)).eval()
    return Predictor(model, DiagonalPosterior.relative(model, scale), likelihood=likelihood, **options)


@pytest.mark.parametrize(
    "options",
    [{}, {"method": "adjoint"}, {"likelihood": "multilabel"}, {"likelihood": "multilabel", "top_k": 2}],
)
def test_classes_and_labels_are_judged_by_what_the_user_reads(options):
    got = audit(classifier(**options), varied())
    assert got.verdict == "faithful"
    assert got.mutual_information.rank_correlation > 0.95
    assert got.mutual_information.low < 1 < got.mutual_information.high
    assert 0.7 < got.probs_error / got.probs_noise < 1.5
    assert "mutual information" in str(got)
    assert audit(classifier("regression"), varied(), num_samples=4).mutual_information is None


def test_right_variances_with_the_wrong_information_are_not_faithful():
    # Nearly all of the noise moves the logits together, which "moments" takes for doubt.
    model = Net(lambda m, x: (x[:, :1] * m.shared).expand(-1, 3) + m.own, shared=(1,), own=(3,))
    posterior = DiagonalPosterior({"shared": torch.full((1,), 0.01), "own": torch.full((3,), 1e-4)})
    judged = {
        x: audit(Predictor(model, posterior, "moments", likelihood=x), varied())
        for x in (None, "classification")
    }
    assert judged[None].verdict == "faithful"
    assert judged["classification"].verdict in ("miscalibrated", "unfaithful")
    assert judged["classification"].mutual_information.ratio > 5


def test_a_mean_that_linearizing_misses_shows_in_the_probabilities():
    # The squares of many small weights add up to a shift of one logit, with hardly any variance.
    model = Net(lambda m, x: x[:, :2] * m.w + m.many.square().sum() * torch.eye(2)[0], w=(2,), many=(5000,))
    nn.init.zeros_(model.many)
    posterior = DiagonalPosterior({"w": torch.full((2,), 0.01), "many": torch.full((5000,), 6e-5)})
    got = audit(Predictor(model, posterior, likelihood="classification"), varied())
    assert 0.7 < got.mutual_information.ratio < 1.4
    assert (got.verdict, got.probs_error > 0.03) == ("miscalibrated", True)


def test_monte_carlo_takes_a_calibration_s_temperature_but_not_its_scale():
    predictor, loader = classifier(method="adjoint"), varied()
    predictor.pipeline = replace(predictor.pipeline, calibration=Calibration(temperature=3.0))
    assert audit(predictor, loader).verdict == "faithful"
    predictor.pipeline = replace(predictor.pipeline, calibration=Calibration(4.0))
    assert audit(predictor, loader).mutual_information.ratio == pytest.approx(4, rel=0.2)


def test_it_shows_what_compression_changed():
    # A diagonal matrix of variances is spread over each row, and only the first input is not zero.
    model, loader = nn.Linear(4, 4, bias=False), [torch.randn(32, 1) * torch.eye(4)[0]]
    whole = DiagonalPosterior({"weight": torch.eye(4) + 1 / 3})
    predictor = Predictor(model, whole.compress())
    assert "pass uncompressed=" in str(alone := audit(predictor, loader))
    assert (alone.verdict, alone.compression, alone.precision) == ("faithful", None, None)
    got = audit(predictor, loader, uncompressed=whole)
    assert (got.compression.low, got.compression.high) == pytest.approx(((7 / 16) ** 0.5, (7 / 4) ** 0.5))
    assert got.sd_ratio == pytest.approx((7 / 4) ** 0.5, rel=0.15)
    with pytest.raises(ValueError, match="uncompressed"):
        audit(Predictor(model, whole), loader, uncompressed=whole)


def test_it_shows_what_a_shortcut_changed():
    class Rough(Adjoint):
        def estimate(self, request):
            return super().estimate(request).scaled(1.21 if self.is_fast else 1)

    got = audit(linear(Rough(), precision="fast"), varied())
    assert got.precision == pytest.approx((1, 1, 1.1, 1.1, 1.1))
    assert '"fast" to "full"' in str(got)

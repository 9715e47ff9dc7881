import pytest
import scipy.stats
import torch
from torch.testing import assert_close

from uqkernels.prediction.prediction import Prediction
from uqkernels.prediction.risks import RiskCurve


def exceeded(trials, risk, curve, true_risk):
    """The share of held-out sets whose threshold is unsafe, and the mean of the thresholds."""
    thresholds = torch.tensor([curve().threshold(risk) for _ in range(trials)]).clamp_max(1)
    return float((true_risk(thresholds) > risk)[thresholds < 1].sum()) / trials, float(thresholds.mean())


@pytest.mark.filterwarnings("ignore:a risk of")
@pytest.mark.parametrize("risk", [0.01, 0.05, 0.1])
@pytest.mark.parametrize("count", [50, 400, 2000])
@pytest.mark.parametrize("is_flat", [False, True], ids=["rising", "just too high everywhere"])
def test_the_risk_is_exceeded_in_at_most_a_tenth_of_the_trials(risk, count, is_flat):
    """A decision of confidence c errs with the chance 4·risk·(1 − c), so the best threshold is ½."""

    def curve():
        confidence = torch.rand(count)
        return RiskCurve.fit(
            confidence, torch.rand(count) < risk * (1.001 if is_flat else 4 * (1 - confidence))
        )

    share, threshold = exceeded(150, risk, curve, lambda x: 0 * x + 1 if is_flat else 2 * risk * (1 - x))
    assert share <= 0.1 + 2 * (0.09 / 150) ** 0.5
    assert is_flat or count * risk < 200 or threshold < 0.6


def test_the_share_of_misses_is_bounded_despite_rare_outliers():
    """An answer of confidence c misses by more than 1 with the chance 0.4·(1 − c), and some by 1000."""

    def threshold():
        confidence, lot = torch.rand(2, 2000)
        error = torch.rand(2000) + (lot < 0.4 * (1 - confidence)) + 1000 * (lot < 0.002 * (1 - confidence))
        return RiskCurve.fit(confidence, error.square(), is_real=True).threshold(0.1, tolerance=1)

    thresholds = torch.tensor([threshold() for _ in range(200)])
    assert (thresholds < 0.5).float().mean() <= 0.1 + 2 * (0.09 / 200) ** 0.5
    assert thresholds.median() < 0.7  # There the risk is 0.06, three standard errors below the bound.


@pytest.mark.parametrize("tolerance", [0, 0.99, 1, 2.5, 3, torch.inf])
def test_one_curve_serves_every_tolerance(tolerance):
    errors = torch.tensor([0.0, 1, 3]).repeat_interleave(torch.tensor([70, 25, 5]))
    curve = RiskCurve.fit(torch.ones(100), errors.square(), is_real=True)
    for risk in 0.03, 0.1, 0.4:
        is_safe = scipy.stats.binom.cdf(int((errors > tolerance).sum()), 100, risk) <= 0.1
        assert curve.threshold(risk, tolerance=tolerance) == (1 if is_safe else torch.inf)


def test_a_curve_does_not_tell_which_error_is_whose():
    confidence, errors = torch.arange(64.0), torch.rand(64)
    shuffled = errors.view(8, 8)[:, torch.randperm(8)].flatten()
    a, b = (RiskCurve.fit(confidence, x.square(), is_real=True) for x in (errors, shuffled))
    assert_close(vars(a), vars(b))
    assert len(a.thresholds) == 8
    assert torch.isin(a.residuals.float(), errors).sum() == 0


@pytest.mark.parametrize("confidence", [0.5, 0.9, 0.99])
def test_one_threshold_passes_as_the_binomial_test_says(confidence):
    for errors in range(12):
        curve = RiskCurve.fit(torch.ones(60), torch.arange(60) < errors)
        is_safe = scipy.stats.binom.cdf(errors, 60, 0.12) <= 1 - confidence
        assert curve.threshold(0.12, confidence) == (1 if is_safe else torch.inf)


def test_too_few_examples_withhold_everything_and_say_how_many_are_needed():
    def prediction(count):
        risks = RiskCurve.fit(torch.ones(count), torch.zeros(count))
        return Prediction(torch.tensor([50.0, -50]), torch.zeros(2), likelihood="multilabel", risks=risks)

    with pytest.warns(UserWarning, match="at least 230 independent held-out examples.* had 229"):
        assert prediction(229).abstain(0.01).all()
    assert not prediction(230).abstain(0.01).any()
    assert_close(prediction(1).loss([0, -100]), torch.tensor([1, torch.nan]), equal_nan=True)


def test_refusals():
    with pytest.raises(ValueError, match="calibrate"):
        Prediction(torch.zeros(2), torch.zeros(2), likelihood="multilabel").abstain(0.1)
    real = RiskCurve.fit(torch.ones(50), torch.ones(50), is_real=True)
    prediction = Prediction(torch.zeros(2), torch.ones(2), likelihood="regression", risks=real)
    for tolerance, message in (None, "needs a tolerance"), (-1, "at least 0"), (torch.nan, "at least 0"):
        with pytest.raises(ValueError, match=message):
            prediction.abstain(0.1, tolerance=tolerance)
    with pytest.raises(ValueError, match="for real targets"):
        RiskCurve.fit(torch.ones(1), torch.ones(1)).threshold(0.1, tolerance=1)
    with pytest.raises(ValueError, match="one shape"):
        RiskCurve.fit(torch.ones(3), torch.ones(3, 1))
    with pytest.raises(ValueError, match="no target"):
        RiskCurve.fit(torch.ones(1), torch.tensor([torch.nan]))
    with pytest.raises(ValueError, match="at least 0"):
        RiskCurve.fit(torch.ones(1), torch.ones(1)).threshold(-0.1)
    with pytest.raises(ValueError, match="between 0 and 1"):
        RiskCurve.fit(torch.ones(1), torch.ones(1)).threshold(0.1, 90)

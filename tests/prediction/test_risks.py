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


def test_squared_errors_are_bounded_too():
    def curve():
        confidence = torch.rand(300)
        return RiskCurve.fit(confidence, torch.randn(300).square() * 4 * (1 - confidence), is_real=True)

    share, threshold = exceeded(200, 1.0, curve, lambda x: 2 * (1 - x))
    assert share <= 0.1
    assert threshold < 0.8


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
    with pytest.raises(ValueError, match="one shape"):
        RiskCurve.fit(torch.ones(3), torch.ones(3, 1))
    with pytest.raises(ValueError, match="no target"):
        RiskCurve.fit(torch.ones(1), torch.tensor([torch.nan]))
    with pytest.raises(ValueError, match="at least 0"):
        RiskCurve.fit(torch.ones(1), torch.ones(1)).threshold(-0.1)
    with pytest.raises(ValueError, match="between 0 and 1"):
        RiskCurve.fit(torch.ones(1), torch.ones(1)).threshold(0.1, 90)

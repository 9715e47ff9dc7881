import pytest
import torch
from torch.testing import assert_close

from uqkernels.prediction.prediction import Prediction
from uqkernels.prediction.risks import RiskCurve


@pytest.mark.parametrize("risk", [0.0, 0.1, 0.25, 0.4, 1.0])
def test_the_threshold_keeps_the_most_that_the_risk_allows(risk):
    confidence = torch.randint(12, (60,)) / 12
    loss = (torch.rand(60) > confidence).double()
    allowed = [t for t in confidence.tolist() if loss[confidence >= t].mean() <= risk]
    assert RiskCurve.fit(confidence, loss).threshold(risk) == min(allowed, default=torch.inf)


def test_abstention_meets_its_risk_on_new_data():
    logits = 3 * torch.randn(2, 4000, 1, 4)
    labels = torch.distributions.Categorical(logits=logits).sample()

    def predict(half, risks=None):
        x = logits[half]
        return Prediction(x, 0 * x, likelihood="classification", samples=x[None], risks=risks)

    new = predict(1, RiskCurve.fit(predict(0).confidence(), predict(0).loss(labels[0])))
    assert new.loss(labels[1])[~new.abstain(0.1)].mean().item() == pytest.approx(0.1, abs=0.025)
    assert torch.equal(new.abstain(0.9), new.confidence() < predict(0).confidence().min())


def test_a_risk_out_of_reach_abstains_on_everything():
    risks = RiskCurve.fit(torch.ones(4), torch.tensor([0, 0, 0, 1]))
    prediction = Prediction(torch.tensor([50.0, -50]), torch.zeros(2), likelihood="multilabel", risks=risks)
    assert prediction.abstain(0.2).all()
    assert not prediction.abstain(0.25).any()
    assert_close(prediction.loss([0, -100]), torch.tensor([1, torch.nan]), equal_nan=True)


def test_refusals():
    with pytest.raises(ValueError, match="calibrate"):
        Prediction(torch.zeros(2), torch.zeros(2), likelihood="multilabel").abstain(0.1)
    with pytest.raises(ValueError, match="one shape"):
        RiskCurve.fit(torch.ones(3), torch.ones(3, 1))
    with pytest.raises(ValueError, match="no target"):
        RiskCurve.fit(torch.ones(1), torch.tensor([torch.nan]))
    with pytest.raises(ValueError, match="at least 0"):
        RiskCurve.fit(torch.ones(1), torch.ones(1)).threshold(-0.1)

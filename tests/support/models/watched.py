"""A calibrated network, and ways to change it."""

import torch
from torch import nn

X = torch.randn(60, 4, generator=torch.Generator().manual_seed(1))


def network():
    layers = nn.Linear(4, 200), nn.BatchNorm1d(200), nn.LeakyReLU(), nn.Linear(200, 100), nn.Linear(100, 2)
    return nn.Sequential(*layers).eval()


def holds(predictor, x=X):
    """Whether it answers with a guarantee. All that has one must agree."""
    prediction, answers = predictor(x), set()
    assert prediction.var.isfinite().all()
    assert prediction.entropy().isfinite().all()
    assert prediction.interval(0.8, noise=False)[0].isfinite().all()
    is_real = prediction.likelihood == "regression"
    for ask in (
        lambda: prediction.abstain(0.5, tolerance=1 if is_real else None),
        lambda: prediction.interval(0.8) if is_real else prediction.prediction_set(0.8),
    ):
        try:
            answers.add(ask() is not None)
        except ValueError as error:
            answers.add(False if "were calibrated. Call predictor.calibrate" in str(error) else error)
    (answer,) = answers
    assert isinstance(answer, bool), answer
    return answer


def train(model):
    model(X.to(model[0].weight.dtype)).square().sum().backward()
    torch.optim.Adam(model.parameters(), 1e-3, fused=True).step()

"""A small classifier's calibrated call through `mutual_information()`, and the statistics alone."""

import pytest
import torch
from torch import nn

import uqkernels as uq
from benchmarks.harness import DEVICE, cases, randn


@cases(subset=["last layer", "whole network"], batch=[1, 1024])
@torch.no_grad()
def test_small_classifier(compare, subset, batch):
    layers = nn.Linear(16, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 10)
    model = nn.Sequential(*layers).to(DEVICE).eval().requires_grad_(False)
    data = [(randn(256, 16), torch.arange(256, device=DEVICE) % 10)]
    if subset == "last layer":
        posterior = uq.LinearizedPosterior.fit(model, data, likelihood="classification", subset="last_layer")
    else:
        posterior = uq.DiagonalPosterior.relative(model, 0.1)
    predictor, x = uq.Predictor(model, posterior, likelihood="classification"), randn(batch, 16)
    predictor.calibrate(data, max_steps=0)
    others = {"one pass": lambda: model(x), "without the statistics": lambda: predictor(x)}
    compare("statistics", f"MLP, {subset}, batch {batch}", lambda: predictor(x).mutual_information(), others)


# The three variances take the few draws, all draws in one sweep, and all draws in two.
@pytest.mark.parametrize(("classes", "variance"), [(2, 1), (10, 0.01), (10, 1), (10, 400), (32, 1)])
@cases(rows=[1, 1024])
@torch.no_grad()
def test_statistics(compare, classes, variance, rows):
    mean, root = 3 * randn(rows, classes), randn(rows, classes, classes)
    cov = root @ root.mT * (variance / classes)
    var = cov.diagonal(0, 1, 2).clone()

    def fused():
        return uq.Prediction(mean, var, cov, likelihood="classification").mutual_information()

    def plain():
        with uq.use_backend("reference"):
            return fused()

    compare("statistics", f"{rows} x {classes} logits, variance {variance}", fused, {"reference": plain})

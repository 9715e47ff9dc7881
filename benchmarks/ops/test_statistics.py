"""The statistics of a softmax of Gaussian logits, beside their plain PyTorch."""

import pytest
import torch

import uqkernels as uq
from benchmarks.harness import cases, randn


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

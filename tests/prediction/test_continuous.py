"""Real targets, against SciPy and plain Monte Carlo."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy import stats
from torch.testing import assert_close

from uqkernels.prediction.prediction import Prediction


@pytest.mark.parametrize("shape", [(4,), (4, 1), (4, 3)])
def test_gaussian_regression(shape):
    mean, var, targets = torch.randn(shape), torch.rand(shape), torch.randn(shape)
    noise = torch.rand(shape[1:]) + 0.1
    prediction = Prediction(mean, var, likelihood="regression", noise_var=noise)
    truth = stats.norm(mean, (var + noise).sqrt())
    np.testing.assert_allclose(
        prediction.log_likelihood(targets.squeeze(-1)), truth.logpdf(targets), atol=1e-5
    )
    np.testing.assert_allclose(prediction.interval(0.9), truth.interval(0.9), atol=1e-5)
    np.testing.assert_allclose(prediction.confidence(), -truth.var(), atol=1e-5)
    np.testing.assert_allclose(prediction.entropy(), truth.entropy(), atol=1e-5)
    information = truth.entropy() - stats.norm(mean, noise.sqrt()).entropy()
    np.testing.assert_allclose(prediction.mutual_information(), information, atol=1e-5)
    assert_close(prediction.loss(targets), (mean - targets) ** 2)
    for each in prediction, Prediction(mean, var):
        bare = stats.norm(mean, var.sqrt()).interval(0.5)
        np.testing.assert_allclose(each.interval(0.5, noise=False), bare, atol=1e-5)


def test_samples_make_a_mixture():
    samples, targets = torch.randn(3, 5, 2), torch.randn(5)
    prediction = Prediction(samples.mean(0), samples.var(0), likelihood="heteroscedastic", samples=samples)
    parts = stats.norm(samples[..., 0], (samples[..., 1] / 2).exp())
    np.testing.assert_allclose(
        prediction.log_likelihood(targets)[:, 0].exp(), parts.pdf(targets).mean(0), 1e-4
    )
    np.testing.assert_allclose(prediction.aleatoric()[:, 0], parts.var().mean(0), 1e-5)
    for end, share in zip(prediction.interval(0.8), (0.1, 0.9), strict=True):
        np.testing.assert_allclose(parts.cdf(end[:, 0]).mean(0), share, atol=1e-5)


def test_an_uncertain_log_variance_is_integrated_with_its_correlation():
    mean, root = torch.tensor([[1.0, -2, 0.5, -1]]), torch.randn(4, 4) / 2
    cov = root @ root.T
    prediction = Prediction(mean, cov.diag()[None], cov[None], likelihood="heteroscedastic")
    draws = np.random.default_rng(0).multivariate_normal(mean[0].numpy(), cov.numpy(), 200_000)
    parts, targets = stats.norm(draws[:, :2], np.exp(draws[:, 2:] / 2)), torch.tensor([[2.0, -3]])
    np.testing.assert_allclose(prediction.log_likelihood(targets)[0].exp(), parts.pdf(targets).mean(0), 0.015)
    np.testing.assert_allclose(prediction.aleatoric()[0], parts.var().mean(0), 0.02)
    np.testing.assert_allclose(prediction.epistemic()[0], draws[:, :2].var(0), 0.02)
    for end, share in zip(prediction.interval(0.9), (0.05, 0.95), strict=True):
        np.testing.assert_allclose(parts.cdf(end).mean(0), share, atol=2e-3)


@pytest.mark.parametrize("likelihood", ["regression", "heteroscedastic"])
@pytest.mark.parametrize("size", [0.0, 1.0, 400.0])
def test_gradients_are_finite(likelihood, size):
    mean, noise = torch.randn(3, 2, requires_grad=True), torch.tensor(0.5, requires_grad=True)
    cov = torch.full((3, 2, 2), size, requires_grad=True)
    prediction = Prediction(mean, cov.diagonal(0, 1, 2), cov, likelihood=likelihood, noise_var=noise)
    prediction.log_likelihood(torch.zeros_like(prediction.decision())).sum().backward()
    for tensor in (mean, cov, noise) if likelihood == "regression" else (mean, cov):
        assert tensor.grad.isfinite().all()
        assert tensor.grad.any()


def test_refusals():
    prediction = Prediction(torch.zeros(3, 1), torch.ones(3, 1), likelihood="regression")
    with pytest.raises(ValueError, match="observation noise"):
        prediction.interval(0.95)
    with pytest.raises(ValueError, match="between 0 and 1"):
        prediction.interval(95)
    with pytest.raises(ValueError, match="noise_var"):
        replace(prediction, noise_var=torch.ones(3)).interval(0.95)

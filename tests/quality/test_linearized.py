"""The baseline sampler, and the claims that the linearized posterior's plots make."""

import pytest
import torch

import uqkernels as uq
from benchmarks.quality.linearized import limit, models, plots, sampler
from tests.curvature.truth import Truth, assert_near, batches, flat, problem


@pytest.mark.parametrize("batch", [2, 4])
def test_the_baseline_projects_its_draws_off_the_data(batch):
    model, x, y = problem("regression", 4, 1, torch.float32)
    loader = batches(x, y, batch)
    like = uq.LinearizedPosterior.fit(model, loader, likelihood="regression", subset="all", prior_precision=1)
    rate = sampler.learning_rate(model, like.names, loader)

    def draws(epochs):
        torch.manual_seed(0)
        return flat(
            sampler.as_posterior(
                sampler.sample(model, like.names, loader, count=3, epochs=epochs, rate=rate), like
            )
        )

    rows, prior = Truth(model, like.names, x, y, "regression").rows, draws(0)
    assert_near(draws(150), prior - prior @ rows.T @ rows.pinverse().T, 0.01)


@pytest.mark.parametrize("subset", plots.LABELS)
def test_the_error_bars_widen_away_from_the_data(subset):
    x, y = plots.two_clusters()
    model = models.train(models.mlp(1, [20]), x, y, steps=200, rate=5e-2, batch=50)
    predictor = uq.Predictor(
        model, uq.LinearizedPosterior.fit(model, [(x, y)], likelihood="regression", subset=subset)
    )
    assert predictor(torch.tensor([[-4.0], [4.0]])).var.min() > 4 * predictor(x).var.mean()


@pytest.mark.parametrize("widths", [[200], [300, 200]], ids=str)
def test_the_random_matrix_limit_holds_for_finite_networks(widths):
    """One network's misfit has an sd of 0.05, so the limit holds for the mean over several."""
    found = limit.curves(widths, [100, 400], 12).mean(0)
    assert abs(found[..., 0] - found[..., 1]).max() < 0.05
    assert found[1, 0, 1] - found[1, 1, 1] > 0.15

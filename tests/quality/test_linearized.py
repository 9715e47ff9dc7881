"""The baseline sampler, and the claims that the linearized posterior's plots make."""

import pytest
import torch

import uqkernels as uq
from benchmarks.quality.linearized import limit, models, plots, sampler
from tests.support.truths.curvature import Truth, assert_near, batches, flat, problem


@pytest.mark.parametrize("batch", [2, 4])
@pytest.mark.release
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
@pytest.mark.release
def test_the_random_matrix_limit_holds_for_finite_networks(widths):
    """With targets of zero, only the log-determinant counts. The misfit varies by 0.05 between networks."""
    torch.manual_seed(0)
    model, (x, y) = limit.Network(widths).double(), limit.data(300)
    last, whole = (limit.limit(x, 0 * y, widths, subset) for subset in limit.LABELS)
    assert limit.measured(model, x, 0 * y, "last_layer") == pytest.approx(last, abs=0.01)
    assert limit.measured(model, x, 0 * y, "all") == pytest.approx(whole, abs=0.05)
    assert whole - last > 0.2  # So neither limit would serve for the other model.
    found = limit.curves(widths, [100, 400], 12).mean(0)
    assert abs(found[..., 0] - found[..., 1]).max() < 0.05

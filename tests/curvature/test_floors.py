"""Where a regression's marginal likelihood would choose a prior that float32 or new data cannot bear."""

import copy
import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import uqkernels as uq
from tests.curvature.truth import Truth, fit

REGRESSION = {"likelihood": "regression"}


def years(offset):
    model, x = nn.Sequential(nn.Linear(1, 32), nn.Tanh(), nn.Linear(32, 1)).eval(), 4 * torch.rand(80, 1) - 2
    model[0].bias.data -= offset * model[0].weight.data[:, 0]
    return model, x + offset, model(x + offset).detach() + 0.1 * torch.randn(80, 1)


@pytest.mark.filterwarnings("error::uqkernels.ConvergenceWarning")
@pytest.mark.parametrize("offset", [2000, 50_000])
@pytest.mark.parametrize(
    ("options", "repeats"),
    [
        ({}, 1),
        ({}, 2),
        ({"free_energy": "exact"}, 1),
        *(({"solver": x}, 1) for x in ("kronecker", "cg", "sgd")),
    ],
    ids=str,
)
def test_an_input_far_from_zero_gives_what_float64_gives(offset, options, repeats):
    model, x, y = years(offset)
    found, double = (
        fit(model, [(x, y)] * repeats, subset="all", **options, **REGRESSION),
        copy.deepcopy(model).double(),
    )
    given = {"prior_precision": found.prior_precision, "noise_var": found.noise_var}
    exact = fit(double, [(x.double(), y.double())] * repeats, subset="all", **options, **given, **REGRESSION)
    new = x + 0.01
    got, want = uq.Predictor(model, found)(new).var, uq.Predictor(double, exact)(new.double()).var
    assert ((got / want).sqrt() - 1).abs().median() < 0.05
    assert 0.005 < found.noise_var < 0.02
    # A few parameters are still determined by the 80 targets, and not by the prior.
    assert got.mean() * 80 * repeats / found.noise_var > 1


@pytest.mark.parametrize("offset", [0, 2000])
def test_a_diagonal_does_not_take_its_many_weights_for_noise(offset):
    model, x, y = years(offset)
    model = nn.Sequential(model, nn.Linear(1, 300), nn.Linear(300, 1)).eval()
    y = model(x).detach() + 0.1 * torch.randn(80, 1)
    posterior = uq.DiagonalPosterior.fit_laplace(model, [(x, y)], **REGRESSION)
    total = uq.Predictor(model, posterior)(x).var.mean() + posterior.noise_var
    assert 1.2 < total / F.mse_loss(model(x), y) < 2


@pytest.mark.parametrize("solver", ["direct", "kronecker", "cg"])
def test_a_wide_head_that_has_not_seen_the_data_is_not_harmed(solver):
    model, x, new = nn.Linear(200, 1).eval(), torch.randn(128, 200), torch.randn(2000, 200)
    y, targets = (model(each).detach() + 0.1 * torch.randn(len(each), 1) for each in (x, new))
    prediction = uq.Predictor(model, fit(model, [(x, y)], solver=solver, **REGRESSION))(new)
    plain = -torch.distributions.Normal(model(new), F.mse_loss(model(x), y).sqrt()).log_prob(targets).mean()
    assert -prediction.log_likelihood(targets).mean() < plain + 0.05 * plain.abs()
    assert prediction.var.mean() > 0.05 * 0.01


def test_a_wide_head_that_was_fitted_to_the_data_keeps_the_least_free_energy():
    model, x = nn.Linear(100, 1, bias=False).double().eval(), torch.randn(80, 100).double()
    y = x @ torch.randn(100, 1).double() / 10 + 0.3 * torch.randn(80, 1)
    model.weight.data = torch.linalg.solve(x.T @ x + 9 * torch.eye(100), x.T @ y).T
    posterior = fit(model, [(x, y)], **REGRESSION)
    truth, prior, noise = (
        Truth(model, ["weight"], x, y, "regression"),
        posterior.prior_precision,
        posterior.noise_var,
    )
    assert truth.laplace(prior, noise) < min(
        truth.laplace(prior * math.exp(step), noise) for step in (-0.05, 0.05)
    )
    assert noise > 2 * F.mse_loss(model(x), y)

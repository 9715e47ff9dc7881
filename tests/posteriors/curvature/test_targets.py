"""Soft labels, missing real targets and squeezed outputs, against dense algebra."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import uqkernels as uq
from tests.support.truths.curvature import (
    Truth,
    assert_drawn_from,
    assert_near,
    batches,
    covariance,
    fit,
    flat,
    mlp,
    problem,
)

laplace = uq.DiagonalPosterior.fit_laplace
# The subset, and the examples that lead to each kind of direct solve.
DIRECT = [("last_layer", 30), ("last_layer", 4), ("all", 40), ("all", 5)]


def with_gaps(likelihood, size, first=0):
    model, x, y = problem(likelihood, size, 4)
    y = y.contiguous()
    y[first:].view(-1)[1::3] = torch.nan
    return model, x, y


@pytest.mark.parametrize(("subset", "size"), DIRECT)
def test_soft_labels_have_their_cross_entropy_in_the_free_energy(subset, size):
    model, x, y = problem("classification", size, 3)
    soft = 0.7 * F.one_hot(y, 3).double() + 0.1
    soft[:2] = F.one_hot(y[:2], 3)  # A batch may happen to be one-hot.
    posterior = fit(model, batches(x, soft, 2), subset=subset, likelihood="classification")
    truth, prior = Truth(model, posterior.names, x, y, "classification"), posterior.prior_precision
    assert_near(covariance(model, posterior, x), truth.covariance(x, prior))
    more = F.cross_entropy(model(x), soft, reduction="sum") - F.cross_entropy(model(x), y, reduction="sum")
    assert posterior.free_energy.value == pytest.approx(truth.laplace(prior) + more.item())


@pytest.mark.parametrize("solver", ["kronecker", "cg", "sgd", "noise_free", "diagonal"])
@pytest.mark.sampled(3)
def test_soft_and_unsigned_labels_give_the_curvature_of_plain_ones(solver):
    model, x, y = problem("classification", 12, 3)
    options = {"likelihood": "classification", "prior_precision": 2, "subset": "all"}

    def variances(labels):
        loader = batches(x, labels)
        if solver == "diagonal":
            return uq.Predictor(model, laplace(model, loader, **options))(x).var
        more = {"solver": solver, "num_samples": 4, "tolerance": 0.3, "probes": 0}
        return uq.Predictor(model, fit(model, loader, **options, **more))(x).var

    for labels in 0.7 * F.one_hot(y, 3) + 0.1, y.to(torch.uint16):
        assert_near(variances(labels), variances(y))


@pytest.mark.parametrize("likelihood", ["regression", "heteroscedastic"])
@pytest.mark.parametrize(("subset", "size"), DIRECT)
def test_gaps_add_no_curvature_and_no_loss(subset, size, likelihood):
    model, x, y = with_gaps(likelihood, size)
    posterior = fit(model, batches(x, y), subset=subset, likelihood=likelihood)
    truth = Truth(model, posterior.names, x, y, likelihood)
    chosen = posterior.prior_precision, 1 if posterior.noise_var is None else posterior.noise_var
    assert_near(covariance(model, posterior, x), truth.covariance(x, *chosen), 1e-6)
    assert posterior.free_energy.value == pytest.approx(truth.laplace(*chosen))


@pytest.mark.parametrize(("subset", "size"), DIRECT)
def test_the_exact_free_energy_is_that_of_the_targets_that_exist(subset, size):
    model, x, y = with_gaps("regression", size)
    given = {"prior_precision": 2, "noise_var": 0.3}
    posterior = fit(
        model, batches(x, y), subset=subset, likelihood="regression", free_energy="exact", **given
    )
    assert posterior.free_energy.value == pytest.approx(
        Truth(model, posterior.names, x, y, "regression").exact(2, 0.3)
    )


def test_gaps_that_begin_after_the_first_batch():
    model, x, y = with_gaps("regression", 30, first=7)
    options = {"likelihood": "regression", "prior_precision": 2, "noise_var": 0.3}
    posterior = fit(model, batches(x, y), **options)
    assert_near(
        covariance(model, posterior, x),
        Truth(model, posterior.names, x, y, "regression").covariance(x, 2, 0.3),
    )
    assert fit(model, iter(batches(x, y)), **options).solver == "kronecker"
    with pytest.raises(ValueError, match=r"list\(loader\)"):
        fit(model, iter(batches(x, y)), solver="direct", **options)


@pytest.mark.parametrize("likelihood", ["regression", "heteroscedastic"])
def test_gaps_under_the_other_solvers(likelihood):
    model, x, y = with_gaps(likelihood, 12)
    options, names = {"likelihood": likelihood, "prior_precision": 2}, ["2.weight", "2.bias"]
    options |= {"noise_var": 1} if likelihood == "regression" else {}
    truth = Truth(model, names, x, y, likelihood)
    diagonal = laplace(model, batches(x, y), subset=names, **options).variances
    assert_near(torch.cat([1 / diagonal[name].flatten() for name in names]), truth.precision(2).diagonal())
    for solver in "cg", "sgd":
        posterior = fit(model, batches(x, y), solver=solver, num_samples=800, probes=0, **options)
        assert_drawn_from(flat(posterior), truth.precision(2))
    # A Kronecker product keeps the curvature's trace.
    ((_, _, var),) = fit(model, batches(x, y), solver="kronecker", **options).form.blocks.values()
    assert float((1 / var).sum()) == pytest.approx(float(truth.precision(2).trace()))
    # Noise-free draws vanish at the targets that exist, and only there.
    posterior = fit(model, [(x[:2], y[:2])], solver="noise_free", **options)
    var, is_gap = uq.Predictor(model, posterior)(x[:2]).var[:, : y.shape[1]], y[:2].isnan()
    assert var[~is_gap].max() < 0.01 * var[is_gap].min()


@pytest.mark.parametrize("method", [fit, laplace])
def test_each_output_has_the_noise_of_its_own_targets(method):
    model, x = mlp(3), torch.randn(1500, 3).double()
    y = model(x).detach() + torch.tensor([0.1, 0.3, 1.0]) * torch.randn(1500, 3)
    y[500:, 0] = y[:, 2] = torch.nan
    noise = method(model, batches(x, y, 250), likelihood="regression").noise_var
    assert noise[:2].tolist() == pytest.approx([0.01, 0.09], rel=0.2)
    assert noise[2].isfinite()


class Squeezed(nn.Sequential):
    def forward(self, x):
        return super().forward(x).squeeze()


@pytest.mark.parametrize("likelihood", ["regression", "multilabel"])
@pytest.mark.parametrize("subset", ["last_layer", "all"])
def test_a_squeezed_output_with_a_last_batch_of_one(subset, likelihood):
    plain, x, y = problem(likelihood, 15, 1)
    got, want = (
        fit(model, batches(x, targets), subset=subset, likelihood=likelihood)
        for model, targets in ((Squeezed(*plain).eval(), y[:, 0]), (plain, y))
    )
    assert got.prior_precision == pytest.approx(want.prior_precision, rel=1e-3)
    assert_near(flat(got, 4).square().sum(), flat(want, 4).square().sum(), 1e-3)

"""Every solver against dense float64 algebra, in covariance and in free energy."""

import itertools

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, RandomSampler, TensorDataset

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
from uqkernels.posteriors.curvature.options import ConvergenceWarning
from uqkernels.posteriors.linearized import LinearizedPosterior

pytestmark = pytest.mark.filterwarnings("error::uqkernels.ConvergenceWarning")

LIKELIHOODS = ("regression", "classification", "multilabel", "heteroscedastic")


def settings(likelihood, **more):
    return {
        "likelihood": likelihood,
        "prior_precision": 0.7,
        "noise_var": 0.2 if likelihood == "regression" else None,
    } | more


@pytest.mark.parametrize("subset", ["last_layer", "all", ["0.weight", "2.bias"]], ids=str)
@pytest.mark.parametrize("size", [2, 40], ids=["data space", "parameter space"])
@pytest.mark.parametrize("likelihood", LIKELIHOODS)
def test_the_direct_solve_is_exact(likelihood, size, subset):
    model, x, y = problem(likelihood, size, 4)
    posterior = fit(model, batches(x, y), subset=subset, **settings(likelihood))
    truth, new = Truth(model, posterior.names, x, y, likelihood), torch.randn(5, 3).double()
    assert posterior.solver == "direct"
    is_product = (likelihood, subset) == ("regression", "last_layer")
    in_data_space = size == 2 and subset != "last_layer"
    assert posterior.form.name == ("kronecker" if is_product else "kernel" if in_data_space else "dense")
    assert posterior.residual is None or posterior.residual < 1e-10
    assert_near(covariance(model, posterior, new), truth.covariance(new, 0.7, 0.2), 1e-7)
    assert posterior.free_energy == pytest.approx((truth.laplace(0.7, 0.2), 0), rel=1e-7)
    assert_drawn_from(flat(posterior, 1500), truth.precision(0.7, 0.2))


@pytest.mark.parametrize("size", [6, 60])
@pytest.mark.parametrize("subset", ["last_layer", "all"])
def test_float32_keeps_a_variance_far_below_the_priors(subset, size):
    model, x, y = problem("regression", size, 1, torch.float32)
    posterior = fit(
        model, batches(x, y), likelihood="regression", subset=subset, prior_precision=1, noise_var=1e-5
    )
    expected = Truth(model, posterior.names, x, y, "regression").covariance(x, 1, 1e-5)
    assert (covariance(model, posterior, x) / expected - 1).abs().max() < 1e-3


@pytest.mark.parametrize("solver", ["cg", "sgd"])
@pytest.mark.parametrize(
    ("likelihood", "subset"),
    [*((x, "all") for x in LIKELIHOODS[:2]), *((x, "last_layer") for x in LIKELIHOODS)],
)
@pytest.mark.sampled(2)
def test_iterative_draws_have_the_posteriors_covariance_with_a_shuffling_loader(likelihood, subset, solver):
    model, x, y = problem(likelihood, 20)
    loader = DataLoader(TensorDataset(x, y), 12, shuffle=True, drop_last=True)
    options = settings(likelihood, subset=subset, solver=solver, tolerance=1e-3, probes=32)
    posterior = fit(model, loader, num_samples=900, **options)
    truth = Truth(model, posterior.names, x, y, likelihood)
    assert posterior.residual <= 1e-3
    assert_drawn_from(flat(posterior), truth.precision(0.7, 0.2))
    # With a probe for every parameter, only the quadrature errs.
    assert (
        abs(posterior.free_energy.value - truth.laplace(0.7, 0.2))
        <= posterior.free_energy.error + 1e-6
        < 0.011
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("solver", ["cg", "sgd"])
@pytest.mark.sampled(1)
def test_the_residual_bounds_the_error_of_a_few_draws(solver, dtype):
    model, x, y = problem("regression", 30, dtype=dtype)
    options = settings("regression", subset="all", num_samples=3, probes=0)
    posterior = fit(model, batches(x, y), solver=solver, **options)
    # The same seed poses the same systems in either precision.
    solved = fit(model.double(), batches(x.double(), y), solver="cg", tolerance=1e-9, **options)
    error, precision = (
        flat(posterior) - flat(solved),
        Truth(model, solved.names, x, y, "regression").precision(0.7, 0.2),
    )
    assert posterior.iterations > 1
    assert ((error @ precision) * error).mean(1).max().sqrt() <= posterior.residual <= 0.1


def test_the_stochastic_free_energy_reports_its_error():
    model, x, y = problem("regression", 30)
    truth = Truth(model, [name for name, _ in model.named_parameters()], x, y, "regression").laplace(0.7, 0.2)
    options = settings("regression", subset="all", solver="cg", num_samples=1, tolerance=1e3)
    found = torch.tensor([fit(model, [(x, y)], seed=seed, **options).free_energy for seed in range(12)])
    assert 0.3 < ((found[:, 0] - truth) / found[:, 1]).square().mean().sqrt() < 1.6
    assert found[:, 1].max() < 0.1 * truth


@pytest.mark.parametrize("form", ["laplace", "exact"])
@pytest.mark.parametrize(
    ("subset", "size", "outputs", "solver"),
    [
        ("last_layer", 30, 1, "direct"),
        ("last_layer", 30, 2, "direct"),
        ("all", 40, 1, "direct"),
        ("all", 20, 1, "direct"),
        ("all", 40, 1, "cg"),
        ("last_layer", 30, 1, "sgd"),
    ],
)
@pytest.mark.sampled(3)
def test_the_chosen_prior_and_noise_give_the_least_free_energy(subset, size, outputs, solver, form):
    model, x, y = problem("regression", size, outputs)
    for given in {}, {"prior_precision": 2.0}, {"noise_var": 0.3}:
        options = {"subset": subset, "solver": solver, "free_energy": form, "probes": 32, "num_samples": 4}
        posterior = fit(model, [(x, y)], likelihood="regression", **options, **given)
        truth = Truth(model, posterior.names, x, y, "regression")
        prior, noise, energy = posterior.prior_precision, posterior.noise_var, getattr(truth, form)
        assert all(getattr(posterior, name) == value for name, value in given.items())
        least, slack = energy(prior, noise), posterior.free_energy.error + 1e-5
        assert abs(posterior.free_energy.value - least) <= slack
        steps = [[1] if name in given else [0.9, 1, 1.1] for name in ("prior_precision", "noise_var")]
        assert all(energy(prior * a, noise * b) >= least - slack for a, b in itertools.product(*steps))
        if solver == "direct":
            assert_near(covariance(model, posterior, x), truth.covariance(x, prior, noise), 1e-6)


@pytest.mark.parametrize(("size", "subset"), [(100, "all"), (200, "all"), (300, "all"), (25, "last_layer")])
def test_rounding_does_not_pass_for_a_perfect_fit(size, subset):
    model, x = mlp(1, 50, torch.float32), torch.randn(size, 3)
    y = x.prod(1, keepdim=True).sin() + 0.3 * torch.randn(size, 1)
    loader = DataLoader(TensorDataset(x, y), 64, shuffle=True)
    posterior = fit(model, loader, likelihood="regression", subset=subset, free_energy="exact")
    truth = Truth(model, posterior.names, x, y, "regression")
    expected = truth.exact(posterior.prior_precision, float(posterior.noise_var))
    assert posterior.free_energy.value == pytest.approx(expected, abs=0.05)


def test_a_chosen_noise_scales_the_iterative_draws():
    model, x, y = problem("regression", 30, 1)
    posterior = fit(model, batches(x, y), likelihood="regression", solver="cg", num_samples=600)
    truth = Truth(model, posterior.names, x, y, "regression")
    assert_drawn_from(flat(posterior), truth.precision(posterior.prior_precision, float(posterior.noise_var)))


def test_a_classifiers_prior_gives_the_least_free_energy():
    model, x, y = problem("classification", 60, 3)
    posterior = fit(model, batches(x, y), likelihood="classification")
    truth, prior = Truth(model, posterior.names, x, y, "classification"), posterior.prior_precision
    assert posterior.noise_var is None
    assert truth.laplace(prior) < min(truth.laplace(prior * 0.98), truth.laplace(prior * 1.02))


@pytest.mark.parametrize("size", [3, 30])
@pytest.mark.parametrize("subset", ["last_layer", "all"])
def test_each_output_may_have_its_own_noise(subset, size):
    (model, x, y), noise = problem("regression", size), torch.tensor([0.125, 2.0])
    options = settings("regression", noise_var=noise, free_energy="exact")
    posterior = fit(model, batches(x, y), subset=subset, **options)
    truth = Truth(model, posterior.names, x, y, "regression")
    assert_near(covariance(model, posterior, x), truth.covariance(x, 0.7, noise))
    assert posterior.free_energy.value == pytest.approx(truth.exact(0.7, noise))


def test_the_noise_free_draws_are_the_priors_projected_off_the_data():
    model, x, y = problem("regression", 5, 1)
    loader = DataLoader(TensorDataset(x, y), 3, shuffle=True)
    options = settings("regression", subset="all", solver="noise_free", num_samples=8, max_iterations=1000)
    posterior = fit(model, loader, tolerance=1e-5, **options)
    rows = Truth(model, posterior.names, x, y, "regression").rows
    # With no gradient, the draws stay those of the prior.
    prior = flat(fit(Blind(model), loader, **options))
    assert prior.var() == pytest.approx(1 / 0.7, rel=0.3)
    assert_near(flat(posterior), prior - prior @ rows.T @ rows.pinverse().T, 1e-3)
    assert (flat(posterior) @ rows.T).norm() / (prior @ rows.T).norm() == pytest.approx(posterior.residual)
    assert posterior.free_energy is None


class Blind(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, x):
        return self.model(x) * 0


@pytest.mark.parametrize(
    ("solver", "probes", "message"),
    [
        ("cg", 0, "residual"),
        ("sgd", 0, "residual"),
        ("noise_free", 0, "first value"),
        ("cg", 4, "free energy"),
    ],
)
def test_a_solver_that_stops_short_warns(solver, probes, message):
    model, x, y = problem("regression", 30)
    options = settings(
        "regression", subset="all", solver=solver, probes=probes, num_samples=2, max_iterations=1
    )
    with pytest.warns(ConvergenceWarning) as caught:
        posterior = fit(model, batches(x, y), **options)
    assert any(message in str(x.message) for x in caught)
    assert (posterior.iterations, posterior.residual > 0.1) == (1, True)


def test_a_loader_whose_examples_change_is_refused_where_that_matters():
    model, x, y = problem("regression", 30)
    loader = DataLoader(TensorDataset(x, y), 8, sampler=RandomSampler(x, replacement=True))
    with pytest.raises(ValueError, match=r"list\(loader\)"):
        fit(model, loader, **settings("regression", subset="all", solver="cg"))
    assert fit(model, loader, **settings("regression", subset="all")).residual < 1e-10


def test_the_comparison_prefers_the_model_that_made_the_data():
    model, x = mlp(), 2 * torch.randn(150, 3).double()
    noise = 0.01 * torch.randn(150, 1).double()
    names = [name for name, _ in model.named_parameters()]
    rows = Truth(model, names, x, noise, "regression").rows
    for weights, preferred in (
        (torch.randn(26), "all"),
        (torch.cat([torch.zeros(20), torch.randn(6)]), "last_layer"),
    ):
        truth = Truth(model, names if preferred == "all" else names[2:], x, noise, "regression")
        y = truth.output + (rows @ weights.double() - truth.rows @ truth.weights)[:, None] + noise
        comparison = LinearizedPosterior.compare(model, iter(batches(x, y, 50)), likelihood="regression")
        assert comparison.preferred == preferred
        assert preferred in str(comparison)

"""A prior for each layer against dense algebra, and `update` against one fit on all the data."""

import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.data import DataLoader, TensorDataset

import uqkernels as uq
from tests.support.truths.curvature import batches, fit, jacobian, loss_and_hessian, mlp, problem

PRIORS = {"": 3.0, "2": 0.2, "2.bias": 40.0}
BY_PARAMETER = {"0.weight": 3.0, "0.bias": 3.0, "2.weight": 0.2, "2.bias": 40.0}


def fitted(kind, model, data, **options):
    subset, solver = kind
    if solver == "diagonal":
        return uq.DiagonalPosterior.fit_laplace(model, data, subset=subset, **options)
    return fit(model, data, subset=subset, solver=solver, **options)


def cov(model, posterior, x, **options):
    return uq.Predictor(model, posterior, "adjoint", **options)(x).cov


def dense_truth(model, names, x, y, likelihood):
    """The curvature, the prior's precision for each weight, and the NLL."""
    output, rows = jacobian(model, names, x)
    nll, hessian = loss_and_hessian(likelihood, output, y)
    rows = rows.flatten(0, 1)
    each = [torch.full_like(model.get_parameter(name), BY_PARAMETER[name]).flatten() for name in names]
    return rows.T @ hessian @ rows, torch.cat(each), nll


@pytest.mark.parametrize("likelihood", ["classification", "regression"])
@pytest.mark.parametrize("size", [4, 40])
@pytest.mark.parametrize("kind", [("last_layer", "direct"), ("all", "direct"), ("all", "diagonal")])
def test_a_prior_for_each_layer_is_exact(kind, size, likelihood, tmp_path):
    model, x, y = problem(likelihood, size)
    noise = {"noise_var": 1.0} if likelihood == "regression" else {}
    posterior = fitted(kind, model, batches(x, y), likelihood=likelihood, prior_precision=PRIORS, **noise)
    posterior.save(tmp_path / "file", include_data=True)
    posterior = type(posterior).load(tmp_path / "file")
    names = list(posterior.form.subspace.shapes)
    assert posterior.prior_precision == {name: BY_PARAMETER[name] for name in names}

    curvature, prior, nll = dense_truth(model, names, x, y, likelihood)
    if kind[1] == "diagonal":
        curvature = curvature.diag().diag()
    new = torch.randn(3, 3, dtype=x.dtype)
    rows = jacobian(model, names, new)[1]
    assert_close(cov(model, posterior, new), rows @ (curvature + prior.diag()).inverse() @ rows.mT)
    if kind[1] == "direct":
        theta = torch.cat([model.get_parameter(name).detach().flatten() for name in names])
        occam = (prior @ theta.square() + (curvature + prior.diag()).logdet() - prior.log().sum()) / 2
        assert posterior.free_energy.value == pytest.approx(float(nll + occam))
        tighter = posterior.form.with_prior(2.0)  # As a calibration takes it: twice each precision.
        variances = tighter.subspace.by_parameter(tighter.times(torch.eye(len(prior), dtype=x.dtype)))
        trace = torch.cat([x.flatten(1) for x in variances.values()], 1).square().sum()
        assert_close(trace, (curvature + 2 * prior.diag()).inverse().square().sum())


@pytest.mark.parametrize("solver", ["direct", "cg", "kronecker"])
def test_draws_follow_a_prior_for_each_layer(solver):
    model, x, y = problem("classification", 20)
    options = {"subset": "all", "solver": solver, "num_samples": 600, "probes": 0}
    posterior = fit(model, [(x, y)], likelihood="classification", prior_precision=PRIORS, **options)
    curvature, prior, _ = dense_truth(model, list(BY_PARAMETER), x, y, "classification")
    variances = torch.cat([draws.square().mean(0).flatten() for draws in posterior.sample().values()])
    ratios = variances / (curvature + prior.diag()).inverse().diag()
    assert ratios.log().abs().max() < (1 if solver == "kronecker" else 0.3)


def test_equal_priors_for_each_layer_are_one_prior_in_every_kind_of_layer():
    layers = nn.Embedding(7, 4), nn.Conv1d(5, 3, 2), nn.Flatten(), nn.LayerNorm(9), nn.Linear(9, 6)
    model, x = nn.Sequential(*layers).double().eval(), torch.randint(7, (30, 5))
    data = [(x, torch.randint(6, (30,)))]
    for solver in "kronecker", "direct":
        one, each = (
            fit(model, data, likelihood="classification", subset="all", solver=solver, prior_precision=prior)
            for prior in (4.0, {"": 4.0})
        )
        assert_close(cov(model, each, x), cov(model, one, x))
        assert_close(uq.Predictor(model, each)(x).var, uq.Predictor(model, one)(x).var)
        scales = [uq.Predictor(model, p).calibrate(data).calibration.nll for p in (one, each)]
        assert scales[0] == pytest.approx(scales[1])


@pytest.mark.parametrize(
    ("prior", "message"),
    [
        ({"2": 1.0}, "no value for '0.weight'"),
        ({"head": 1.0}, "names 'head'"),
        ({"": 0}, "positive"),
        ({}, "map"),
    ],
)
def test_priors_that_cannot_be_used(prior, message):
    model, x, y = problem("classification", 5)
    with pytest.raises(ValueError, match=message):
        fit(model, [(x, y)], likelihood="classification", subset="all", prior_precision=prior)


KINDS = [(subset, solver) for subset in ("last_layer", "all") for solver in ("direct", "kronecker")]


@pytest.mark.parametrize("likelihood", ["classification", "regression"])
@pytest.mark.parametrize(("old", "new", "prior"), [(2, 2, 0.7), (3, 40, PRIORS), (40, 1, 0.7)])
@pytest.mark.parametrize("kind", [*KINDS, ("all", "diagonal")])
@pytest.mark.sampled(3)
def test_an_update_is_one_fit_on_everything(kind, old, new, prior, likelihood, tmp_path):
    model, x, y = problem(likelihood, old + new, outputs=1 if old == 2 and likelihood == "regression" else 3)
    options = {"likelihood": likelihood, "prior_precision": prior}
    if likelihood == "regression" and y.shape[1] > 1:
        options["noise_var"] = torch.tensor([0.5, 1, 2])
    first = fitted(kind, model, batches(x[:old], y[:old]), **options)
    before = cov(model, first, x)
    first.save(tmp_path / "file", include_data=True)
    for start in first, type(first).load(tmp_path / "file"):
        updated = start.update(model, batches(x[old:], y[old:]))
        whole = fitted(kind, model, batches(x, y), **options | {"noise_var": first.noise_var})
        assert_close(cov(model, updated, x), cov(model, whole, x))
        assert updated.prior_precision == first.prior_precision
    assert_close(cov(model, first, x), before)


@pytest.mark.parametrize(("solver", "structure"), [("direct", "full"), ("diagonal", "diag")])
def test_both_agree_with_laplace_torch(solver, structure):
    import laplace  # Slow to import. The Makefile installs it.

    model, x, y = problem("classification", 40, 3, torch.float32)
    old, new = (DataLoader(TensorDataset(x[part], y[part]), 16) for part in (slice(30), slice(30, None)))
    ours = fitted(("all", solver), model, old, likelihood="classification", prior_precision=PRIORS)
    priors = torch.tensor(list(BY_PARAMETER.values()))
    theirs = laplace.Laplace(model, "classification", "all", structure, prior_precision=priors)
    theirs.fit(old)
    theirs.fit(new, override=False)
    expected = theirs._glm_predictive_distribution(x)[1]
    assert_close(cov(model, ours.update(model, new), x), expected, rtol=1e-3, atol=1e-5)


def test_an_update_with_missing_targets_stays_exact():
    model, x, y = problem("regression", 40, dtype=torch.float32)
    y[35, 0] = torch.nan
    options = {"likelihood": "regression", "noise_var": 0.1, "prior_precision": 2.0}
    updated = fit(model, batches(x[:20], y[:20]), **options).update(model, batches(x[20:], y[20:]))
    assert_close(cov(model, updated, x), cov(model, fit(model, batches(x, y), **options), x))


def test_an_update_checks_the_weights_the_output_and_the_kind():
    model, x, y = problem("classification", 10)
    posterior = fit(model, [(x, y)], likelihood="classification")
    moved = copy.deepcopy(model)
    moved[2].weight.data += 1
    with pytest.raises(ValueError, match="other weights"):
        posterior.update(moved, [(x, y)])
    uq.Predictor(moved, posterior.update(moved, [(x, y)], check_weights=False))
    with pytest.raises((ValueError, uq.UnsupportedOpError), match="output"):
        posterior.update(model, [(x, y)], output=lambda logits: 2 * logits)
    with pytest.raises(ValueError, match="only draws"):
        fit(model, [(x, y)], likelihood="classification", solver="cg").update(model, [(x, y)])
    with pytest.raises(ValueError, match="fit_laplace"):
        uq.DiagonalPosterior.relative(mlp(), 0.1).update(model, [(x, y)])
    diagonal = uq.DiagonalPosterior.fit_laplace(model, [(x, y)], likelihood="classification")
    with pytest.raises(ValueError, match="compress"):
        diagonal.compress().update(model, [(x, y)])

"""A LinearizedPosterior as its user meets it: predicting, calibrating, saving, and what it refuses."""

import contextlib
import copy
import io
import itertools
import pickle
import re
import warnings

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import uqkernels as uq
from tests.support.processes import on_two_ranks
from tests.support.truths.curvature import Truth, assert_near, batches, covariance, fit, flat, mlp, problem
from uqkernels.posteriors.curvature import plan
from uqkernels.posteriors.linearized import LinearizedPosterior

# Each stored form: the number of examples, and the settings.
FORMS = {
    "dense": (60, {"subset": "last_layer"}),
    "kernel": (8, {"subset": "all"}),
    "kronecker": (30, {"subset": "all", "solver": "kronecker"}),
    "draws": (30, {"subset": "all", "solver": "cg"}),
}


@pytest.fixture(params=FORMS)
def fitted(request):
    size, options = FORMS[request.param]
    model, x, y = problem("classification", size, 3, torch.float32)
    posterior = fit(model, batches(x, y, 16), likelihood="classification", prior_precision=2000, **options)
    assert posterior.form.name == request.param
    return model, posterior, 2 * torch.randn(40, 3)


def test_the_methods_agree_and_the_audit_says_so(fitted):
    model, posterior, x = fitted
    predictor = uq.Predictor(model, posterior, "adjoint" if posterior.form.has_covariance else "auto")
    assert_near(predictor(x).mean, model(x).detach(), 1e-6)
    assert predictor.likelihood == "classification"
    sampled = covariance(model, posterior, x, method="mc", num_samples=600)
    assert_near(sampled, predictor(x).cov, 0.2)
    assert uq.audit(predictor, [x], num_samples=256).verdict == "faithful"
    # By default both take the same draws, about their own mean and about the known one.
    linear, real = (uq.Predictor(model, posterior, method)(x) for method in ("tangents", "mc"))
    assert_near(real.var * 31 / 32 + (real.mean - linear.mean).square(), linear.var, 0.1)


def test_a_calibrated_predictor_survives_a_file(fitted, tmp_path):
    model, posterior, x = fitted
    predictor = uq.Predictor(model, posterior).calibrate([(x, torch.randint(3, (40,)))])
    predictor.save(tmp_path / "predictor", include_data=True)
    assert torch.equal(uq.Predictor.load(tmp_path / "predictor", model)(x).probs(), predictor(x).probs())
    posterior.save(tmp_path / "posterior", include_data=True)
    loaded = LinearizedPosterior.load(tmp_path / "posterior")
    assert repr(loaded) == repr(posterior)
    assert torch.equal(flat(loaded), flat(posterior))
    assert torch.equal(copy.deepcopy(predictor)(x).var, predictor(x).var)


def test_a_pickle_leaves_out_what_predictions_have_cached(fitted):
    model, posterior, x = fitted
    before = len(pickle.dumps(posterior))
    expected = uq.Predictor(model, posterior, num_samples=20)(x).var
    uq.Predictor(model, posterior)(x)
    assert len(pickle.dumps(posterior)) < 1.05 * before
    copied = pickle.loads(pickle.dumps(posterior))
    assert torch.equal(uq.Predictor(model, copied, num_samples=20)(x).var, expected)


def test_any_batch_precision_and_mode_is_served(fitted):
    model, posterior, x = fitted
    predictor = uq.Predictor(model, posterior)
    expected = predictor(x).var
    assert predictor(x[:0]).var.shape == (0, 3)
    assert_near(predictor(x[:1]).var, expected[:1], 1e-4)
    with torch.inference_mode():
        assert_near(predictor(x.T.contiguous().T).var, expected, 1e-4)
    with torch.autocast("cpu"):
        assert_near(predictor(x).var, expected, 0.05)
    assert_near(predictor.double()(x.double()).var, expected, 1e-4)
    assert_near(predictor.bfloat16()(x.bfloat16()).var, expected, 0.05)
    with pytest.raises(TypeError, match="not Moments"):
        predictor(uq.Moments(x, x.square()))
    with pytest.raises(ValueError, match=r"shape \("):
        uq.Predictor(mlp(3, 6), posterior)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.sampled(2)
def test_any_precision_and_mode_is_fitted(form):
    size, options = FORMS[form]
    model, x, y = problem("classification", size, 3, torch.float32)

    def variance(model, x):
        posterior = fit(model, batches(x, y, 16), likelihood="classification", prior_precision=1, **options)
        return uq.Predictor(model, posterior)(x).var

    expected = variance(model, x)
    with torch.inference_mode():
        assert_near(variance(copy.deepcopy(model).requires_grad_(False), x.clone()), expected, 1e-4)
    assert_near(variance(torch.compile(model, backend="eager"), x), expected, 1e-4)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", uq.ConvergenceWarning)  # Half precision may not reach the tolerance.
        with torch.autocast("cpu"):
            assert_near(variance(model, x), expected, 0.1)
        assert_near(variance(model.bfloat16(), x.bfloat16()), expected, 0.1)


def test_stored_draws_are_all_used_and_no_more_are_claimed():
    model, x, y = problem("regression", 20)
    posterior = fit(model, [(x, y)], likelihood="regression", solver="cg", num_samples=20)
    pushed = Truth(model, posterior.names, x, y, "regression").rows @ flat(posterior).T
    assert_near(uq.Predictor(model, posterior)(x).var.flatten(), pushed.square().mean(1))
    assert_near(
        uq.Predictor(model, posterior, num_samples=3)(x).var.flatten(), pushed[:, :3].square().mean(1)
    )
    with pytest.raises(ValueError, match="stores 20 draws"):
        uq.Predictor(model, posterior, num_samples=21)(x)


class Fragile(nn.Sequential):
    def forward(self, x):
        self.calls = getattr(self, "calls", 0) + 1
        if len(x) == 2:
            raise KeyboardInterrupt
        return super().forward(x.mul_(2))


@pytest.mark.parametrize("solver", ["direct", "kronecker", "cg", "sgd", "noise_free"])
@pytest.mark.parametrize("subset", ["last_layer", "all"])
@pytest.mark.sampled(3)
def test_nothing_of_the_users_changes(subset, solver):
    plain, x, y = problem("regression", 9)
    model, original = Fragile(*plain).eval(), x.clone()
    model[0].weight.requires_grad_(False)
    before, random = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    options = {"likelihood": "regression", "subset": subset, "solver": solver, "num_samples": 4, "probes": 0}
    posterior = fit(model, batches(x, y, 5), tolerance=0.5, **options)
    assert torch.equal(flat(posterior), flat(fit(plain, batches(2 * x, y, 5), tolerance=0.5, **options)))
    with pytest.raises(KeyboardInterrupt):
        fit(model, batches(x, y), **options)
    assert torch.equal(x, original)
    assert torch.equal(torch.get_rng_state(), random)
    assert all(torch.equal(value, before[name]) for name, value in model.state_dict().items())
    assert [(x.requires_grad, x.grad) for x in model.parameters()] == [(False, None)] + [(True, None)] * 3
    assert not hasattr(model, "calls")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"likelihood": "poisson"}, "likelihood must be"),
        ({"solver": "lbfgs"}, "solver must be"),
        ({"subset": "head"}, "subset must be"),
        ({"subset": ["head"]}, "'head'"),
        ({"subset": "all", "last_layer": "2"}, "last_layer is for"),
        ({"num_samples": 0}, "num_samples"),
        ({"probes": 1}, "probes"),
        ({"prior_precision": 0}, "prior_precision"),
        ({"noise_var": float("nan")}, "noise_var"),
        ({"noise_var": [1, 2, 3]}, "noise_var"),
        ({"likelihood": "multilabel", "noise_var": 1}, "noise_var is for"),
        ({"likelihood": "multilabel", "free_energy": "exact"}, "no other has one"),
        ({"solver": "kronecker", "free_energy": "exact"}, "needs solver"),
    ],
)
def test_a_wrong_setting_is_named(options, message):
    model, x, y = problem("regression", 9)
    with pytest.raises(ValueError, match=message):
        fit(model, [(x, y)], **{"likelihood": "regression"} | options)


@pytest.mark.parametrize("subset", ["last_layer", "all"])
def test_wrong_data_and_models_are_named(subset):
    model, x, y = problem("classification", 9)
    options = {"likelihood": "classification", "subset": subset}
    cases = {"no batches": [], "no examples": [(x[:0], y[:0])], "nothing to fit": [(x, y * 0 - 100)]}
    for message, loader in (cases | {"not finite": [(x, y), (x * torch.nan, y)]}).items():
        with pytest.raises(ValueError, match=message):
            fit(model, loader, **options)
    with pytest.raises(TypeError, match="Moments"):
        fit(model, [(uq.Moments(x, x.square()), y)], **options)
    with pytest.raises(uq.UnsupportedOpError, match="dropout is active"):
        fit(nn.Sequential(nn.Dropout(), model), [(x, y)], **options)


def test_a_fit_that_cannot_fit_is_refused_at_once_with_settings_that_do():
    model, x, seen = mlp(3, 40, torch.float32), torch.randn(400, 3), []
    model.register_forward_hook(lambda *_: seen.append(1))
    loader = batches(x, torch.randint(3, (400,)), 100)
    options = {"likelihood": "classification", "subset": "all", "memory_limit": 1.5e6, "probes": 0}
    for refused in {"solver": "direct", "num_samples": 2}, {"solver": "cg", "num_samples": 500}:
        seen.clear()
        with pytest.raises(MemoryError, match="It fits with") as caught:
            fit(model, loader, **options, **refused)
        assert len(seen) == 1
        remedies = re.findall(r'(\w+)="?(\w+)', str(caught.value).partition("It fits")[2])
        assert len(remedies) > 1
        for name, value in remedies:
            fit(
                model,
                loader,
                tolerance=1e4,
                **options,
                **refused | {name: int(value) if value.isdigit() else value},
            )
    assert fit(model, loader, num_samples=2, tolerance=1e4, **options).solver == "cg"


def test_a_short_first_batch_does_not_hide_the_memory_of_the_rest():
    def needed(lengths):
        loader = [(torch.randn(4, n, 3), torch.randn(4, 1)) for n in lengths]
        options = {
            "likelihood": "regression",
            "subset": "all",
            "output": lambda y: y.mean(1),
            "solver": "direct",
        }
        with pytest.raises(MemoryError, match="No solver fits") as caught:
            fit(model, loader, memory_limit=1, **options)
        limit = int(re.search(r"memory_limit=([\d_]+)", str(caught.value))[1])
        fit(model, loader, memory_limit=limit, **options)
        return limit

    model = nn.Sequential(nn.Linear(3, 300), nn.Linear(300, 300), nn.Tanh(), nn.Linear(300, 1)).eval()
    assert needed([1, 20, 20]) > 0.9 * needed([20, 20, 1]) > 3 * needed([1, 1, 1])


@pytest.mark.parametrize(("size", "solver"), [(5, "direct"), (20, "cg"), (40, "sgd")])
def test_the_solver_is_chosen_by_size(size, solver, monkeypatch):
    monkeypatch.setattr(plan, "_DIRECT_ORDER", 10)
    monkeypatch.setattr(plan, "_MANY_EXAMPLES", 30)
    model, x, y = problem("regression", size, 1)
    options = {"likelihood": "regression", "subset": "all", "probes": 0, "tolerance": 1e3}
    assert fit(model, DataLoader(TensorDataset(x, y), 16), **options).solver == solver


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.mark.parametrize(
    ("solver", "bar"),
    [
        ("direct", "kernel"),
        ("kronecker", "factors"),
        ("cg", "free energy"),
        ("sgd", "sgd"),
        ("noise_free", "noise-free"),
    ],
)
def test_progress_shows_on_a_terminal_alone(solver, bar, capsys):
    model, x, y = problem("regression", 5)
    options = {"likelihood": "regression", "subset": "all", "solver": solver, "tolerance": 1e3}
    fit(model, [(x, y)], **options)
    assert capsys.readouterr() == ("", "")
    with contextlib.redirect_stderr(Terminal()) as terminal:
        fit(model, [(x, y)], **options)
    assert f"{bar}:" in terminal.getvalue()


@pytest.mark.release
def test_two_ranks_give_the_single_process_result(tmp_path):
    model, x, y = problem("regression", 23)
    dataset, exact = TensorDataset(x, y), {"solver": "direct", "free_energy": "exact"}
    iterative = {"num_samples": 4, "tolerance": 1e-7, "probes": 4}
    options = [{"subset": "last_layer"}, {"subset": "all"}, {"subset": "all", "solver": "kronecker"}, exact]
    options += [{"subset": "all", "solver": "cg", **iterative}, {"solver": "sgd", **iterative}]
    # Many batches, fewer rows than parameters, and a rank with no batch.
    cases = list(itertools.product([batches(x, y, 8), batches(x[:5], y[:5], 2), [(x, y)]], options))
    noise_free = {
        "subset": "all",
        "solver": "noise_free",
        "num_samples": 2,
        "max_iterations": 900,
        "tolerance": 1e-7,
    }
    cases.append((batches(x[:3], y[:3], 1), noise_free))

    def work(rank):
        posteriors = [
            fit(model, loader, likelihood="regression", noise_var=0.1, **each) for loader, each in cases
        ]
        sampler = None if rank is None else DistributedSampler(dataset)
        own = {"distributed": "sharded", "loader": batches(x, y, 5)[rank or 0 :: 1 if rank is None else 2]}
        for each in {"loader": DataLoader(dataset, 4, sampler=sampler)}, own:
            posteriors.append(fit(model, likelihood="regression", subset="all", **each))
        return [(covariance(model, p, x), p.prior_precision, p.free_energy) for p in posteriors]

    expected = work(None)
    for results in on_two_ranks(work, tmp_path):
        for (cov, prior, energy), truth in zip(results, expected, strict=True):
            assert_near(cov, truth[0], 1e-4)
            assert (
                (prior, *energy[:1]) == pytest.approx((truth[1], *truth[2][:1]), rel=1e-4)
                if energy
                else not truth[2]
            )


@pytest.mark.parametrize("likelihood", ["regression", "classification"])
@pytest.mark.parametrize("subset", ["last_layer", "all"])
def test_it_agrees_with_laplace_torch(subset, likelihood):
    import laplace  # Slow to import. The Makefile installs it.

    model, x, y = problem(likelihood, 40, 3, torch.float32)
    loader, noise = DataLoader(TensorDataset(x, y), 16), 0.25 if likelihood == "regression" else None
    posterior = fit(model, loader, likelihood=likelihood, subset=subset, prior_precision=0.7, noise_var=noise)
    theirs = laplace.Laplace(
        model, likelihood, subset, "full", prior_precision=0.7, sigma_noise=(noise or 1) ** 0.5
    )
    theirs.fit(loader)
    assert posterior.free_energy.value == pytest.approx(-float(theirs.log_marginal_likelihood()), rel=1e-4)
    assert_near(
        covariance(model, posterior, x, method="adjoint"), theirs._glm_predictive_distribution(x)[1], 1e-3
    )

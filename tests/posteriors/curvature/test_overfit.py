"""Without calibration, an interval for a real target covers, or is refused."""

import functools

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import uqkernels as uq
from tests.support.processes import on_two_ranks
from tests.support.truths.curvature import batches, fit
from uqkernels.posteriors.curvature import overfit

FITS = {
    "last layer": fit,
    "last layer, cg": functools.partial(fit, solver="cg"),
    "all": functools.partial(fit, subset="all"),
    "all, kronecker": functools.partial(fit, subset="all", solver="kronecker"),
    "given prior": functools.partial(fit, prior_precision=3),
    "diagonal": uq.DiagonalPosterior.fit_laplace,
    "diagonal, given prior": functools.partial(uq.DiagonalPosterior.fit_laplace, prior_precision=300),
}
LIKELIHOODS = ["regression", "heteroscedastic"]


@functools.cache
def trained(likelihood, steps, outputs=1):
    """A network, its 200 training examples, and 1,000 new ones."""
    torch.manual_seed(0)
    x = torch.randn(1200, 6)
    y = x[:, :outputs].sin() + 0.3 * torch.randn(1200, outputs)
    width = outputs if likelihood == "regression" else 2 * outputs
    model = nn.Sequential(nn.Linear(6, 40), nn.ReLU(), nn.Linear(40, 40), nn.ReLU(), nn.Linear(40, width))
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    for _ in range(steps):
        out = model(x[:200])
        if likelihood == "regression":
            loss = F.mse_loss(out, y[:200])
        else:
            loss = F.gaussian_nll_loss(out[:, :outputs], y[:200], out[:, outputs:].exp())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    return model.eval(), batches(x[:200], y[:200], 100), (x[200:], y[200:])


def coverage(predictor, x, y):
    low, high = predictor(x).interval(0.95)
    return float(((low <= y) & (y <= high)).float().mean())


@pytest.mark.parametrize("likelihood", LIKELIHOODS)
@pytest.mark.parametrize("kind", FITS)
def test_a_briefly_trained_network_keeps_its_interval_and_an_overfitted_one_loses_it(kind, likelihood):
    model, train, (x, y) = trained(likelihood, 12)
    assert coverage(uq.Predictor(model, FITS[kind](model, train, likelihood=likelihood)), x, y) > 0.88
    model, train, _ = trained(likelihood, 200)
    assert FITS[kind](model, train, likelihood=likelihood).is_overfitted


@pytest.mark.parametrize("likelihood", LIKELIHOODS)
def test_all_that_rests_on_the_noise_names_calibrate_also_after_loading(likelihood, tmp_path):
    model, train, (x, y) = trained(likelihood, 200)
    uq.Predictor(model, fit(model, train, likelihood=likelihood)).save(tmp_path / "file")
    predictor = uq.Predictor.load(tmp_path / "file", model)
    out = predictor(x)
    for method in (
        out.interval,
        out.aleatoric,
        out.entropy,
        out.mutual_information,
        lambda: out.log_likelihood(y),
    ):
        with pytest.raises(ValueError, match="calibrate"):
            method()
    assert (out.epistemic() > 0).all()
    assert coverage(predictor.calibrate([(x[:500], y[:500])]), x[500:], y[500:]) > 0.9


def test_a_given_noise_stands():
    model, train, (x, _) = trained("regression", 200)
    posterior = fit(model, train, likelihood="regression", noise_var=0.09)
    assert uq.Predictor(model, posterior)(x).aleatoric().allclose(torch.tensor(0.09))


def test_freezing_the_body_or_repeating_the_data_hides_nothing(tmp_path):
    model, train, _ = trained("regression", 200, 3)

    def found(loader):
        return fit(model, loader, likelihood="regression").is_overfitted

    model[:4].requires_grad_(False)
    assert all([found(train), found(iter(train * 2)), *on_two_ranks(lambda _: found(train), tmp_path)])


def test_a_model_that_is_too_large_to_check_is_refused_unless_its_body_is_frozen(monkeypatch):
    monkeypatch.setattr(overfit, "_MOST_WEIGHTS", 100)
    model, x = nn.Sequential(nn.Linear(20, 10), nn.Tanh(), nn.Linear(10, 1)).eval(), torch.randn(200, 20)
    train = [(x, model(x).detach() + 0.1 * torch.randn(200, 1))]
    assert fit(model, train, likelihood="regression").is_overfitted
    model[0].requires_grad_(False)
    assert not fit(model, train, likelihood="regression").is_overfitted


def test_many_targets_for_each_weight_need_no_further_pass():
    model, x, calls = nn.Linear(4, 1).eval(), torch.randn(200, 4), []
    model.register_forward_hook(lambda *_: calls.append(1))
    assert not fit(model, [(x, torch.randn(200, 1))], likelihood="regression").is_overfitted
    assert len(calls) == 1


@pytest.mark.parametrize("overfits", [False, True])
def test_the_whole_sample_is_run_only_if_a_small_one_leaves_a_doubt(overfits, monkeypatch):
    orders, eigh = [], torch.linalg.eigh
    monkeypatch.setattr(torch.linalg, "eigh", lambda x: orders.append(len(x)) or eigh(x))
    monkeypatch.setattr(overfit, "_FIRST_EXAMPLES", 100)
    model, train, _ = trained("regression", 200 if overfits else 4)
    assert fit(model, train, likelihood="regression").is_overfitted == overfits
    assert orders == ([100, 200] if overfits else [100])

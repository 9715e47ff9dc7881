"""Each output of a regression gets its own noise, in its own units."""

import pytest
import torch
from torch import nn

import uqkernels as uq
from tests.support.processes import on_two_ranks
from tests.support.truths.curvature import Truth, assert_near, batches, covariance, fit, mlp
from uqkernels.posteriors.curvature import training_set

UNITS, REGRESSION = torch.tensor([1.0, 100.0]).double(), {"likelihood": "regression"}
laplace = uq.DiagonalPosterior.fit_laplace


def in_units(size):
    model, x = mlp(2), 2 * torch.randn(size, 3).double()
    model[2].weight.data *= UNITS[:, None]
    model[2].bias.data *= UNITS
    return model, x, model(x).detach() + 0.1 * UNITS * torch.randn(size, 2)


@pytest.mark.filterwarnings("ignore::uqkernels.ConvergenceWarning")
@pytest.mark.parametrize("subset", ["last_layer", "all"])
@pytest.mark.parametrize("solver", ["direct", "kronecker", "cg", "sgd", "noise_free", "diagonal"])
@pytest.mark.sampled(3)
def test_outputs_in_units_of_one_and_a_hundred(solver, subset):
    model, x, y = in_units(400)
    loader = iter(batches(x, y, 200))
    if solver == "diagonal":
        posterior = laplace(model, loader, subset=["2"] if subset == "last_layer" else subset, **REGRESSION)
    else:
        posterior = fit(model, loader, subset=subset, solver=solver, max_iterations=40, **REGRESSION)
    assert (posterior.noise_var / (0.1 * UNITS).square() - 1).abs().max() < 0.25
    if solver != "noise_free":
        # Each output has between 3 and 32 weights to itself, which 400 targets determine.
        weights = 400 * uq.Predictor(model, posterior)(x).var.mean(0) / posterior.noise_var
        assert ((weights > 3) & (weights < 32)).all()


@pytest.mark.parametrize(("subset", "size"), [("last_layer", 2), ("last_layer", 40), ("all", 8), ("all", 40)])
def test_the_posterior_is_that_of_the_noise_it_reports(subset, size):
    model, x, y = in_units(size)
    posterior = fit(model, batches(x, y), subset=subset, **REGRESSION)
    truth, chosen = (
        Truth(model, posterior.names, x, y, "regression"),
        (posterior.prior_precision, posterior.noise_var),
    )
    units = UNITS[:, None] * UNITS
    assert_near(covariance(model, posterior, x) / units, truth.covariance(x, *chosen) / units, 1e-6)
    assert posterior.free_energy.value == pytest.approx(truth.laplace(*chosen))


def test_a_diagonal_takes_a_noise_for_each_output():
    (model, x, y), noise = in_units(30), [0.5, 300.0]
    posterior = laplace(model, batches(x, y), noise_var=noise, prior_precision=2, **REGRESSION)
    expected = Truth(model, list(posterior.variances), x, y, "regression").precision(2, noise).diagonal()
    assert_near(torch.cat([1 / var.flatten() for var in posterior.variances.values()]), expected)
    assert posterior.noise_var.tolist() == noise


@pytest.mark.parametrize("method", [fit, laplace])
def test_batches_order_and_ranks_change_nothing(method, tmp_path):
    model, x, y = in_units(50)

    def result(loader):
        posterior = method(model, loader, **REGRESSION)
        return posterior.noise_var, uq.Predictor(model, posterior)(x).var

    expected = result([(x, y)])
    found = [result(reversed(batches(x, y))), *on_two_ranks(lambda _: result(iter(batches(x, y))), tmp_path)]
    found += on_two_ranks(lambda _: result([(x, y)]), tmp_path)
    torch.testing.assert_close(found, [expected] * 5, rtol=1e-4, atol=0)


def test_a_stream_is_held_only_so_far_and_all_of_it_decides_the_noise(monkeypatch):
    monkeypatch.setattr(training_set, "_LOOK_AHEAD", 100)
    (model, x, y), events = in_units(400), []
    y[200:, 0] += 0.3 * torch.randn(200)
    model.register_forward_hook(lambda *_: events.append("run"))
    loader = (events.append("read") or batch for batch in batches(x, y, 20))
    noise = laplace(model, loader, prior_precision=1e6, **REGRESSION).noise_var
    assert events.count("run") <= 22
    assert events[-20:] == ["read", "run"] * 10
    assert (noise / (model(x) - y).square().mean(0) - 1).abs().max() < 0.01


def test_an_output_without_error_does_not_spoil_the_others():
    model, x, y = in_units(200)
    y[:, 0] = model(x).detach()[:, 0]
    noise = fit(model, [(x, y)], **REGRESSION).noise_var
    assert noise[0] > 0
    assert noise[1] == pytest.approx(100, rel=0.3)


def test_positions_in_a_sequence_serve_any_length():
    model = nn.Sequential(mlp(1), nn.Flatten()).eval()
    loader = [(torch.randn(6, n, 3).double(), torch.randn(6, n)) for n in (4, 4, 7)]
    assert fit(model, loader, **REGRESSION).noise_var.shape == ()
    posterior = fit(model, loader[:2], **REGRESSION)
    assert uq.Predictor(model, posterior)(loader[2][0]).aleatoric().allclose(posterior.noise_var.mean())

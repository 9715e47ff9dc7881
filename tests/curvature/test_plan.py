"""The solver that "auto" takes for a whole network, from counted work."""

import pytest
import torch
from torch import nn

import uqkernels as uq
from benchmarks.quality.linearized.models import lenet
from tests.curvature.truth import batches, fit, problem
from uqkernels.curvature import fit as fitting
from uqkernels.curvature import plan
from uqkernels.curvature.options import Options


def chosen(model, x, y, size=50, likelihood="classification", **options):
    options = Options(likelihood, subset="all", memory_limit=1e10, **options)
    with fitting._planned(model.eval(), batches(x, y, size), options) as (solver, _, sizes):
        return solver.name, sizes


@pytest.mark.parametrize("size", [20, 50])
@pytest.mark.parametrize(("examples", "solver"), [(100, "direct"), (800, "kronecker"), (1000, "kronecker")])
def test_lenet_is_solved_exactly_only_while_that_is_quick(examples, solver, size):
    x, y = torch.randn(1, 1, 28, 28).expand(examples, -1, -1, -1), torch.arange(examples) % 10
    name, sizes = chosen(lenet(), x, y, size)
    assert name == solver
    assert {(size * 28**2, 6, 25), (size * 10**2, 16, 150), (size, 120, 400)} <= set(sizes.layers)


def test_wide_layers_on_few_examples_are_solved_exactly_as_their_factors_cost_more(monkeypatch):
    monkeypatch.setattr(plan, "_LITTLE_WORK", 0)
    model, y = nn.Sequential(nn.Linear(300, 300), nn.Tanh(), nn.Linear(300, 2)), torch.arange(3000) % 2
    assert chosen(model, torch.randn(100, 300), y[:100])[0] == "direct"
    assert chosen(model, torch.randn(3000, 300), y)[0] == "kronecker"


def test_what_needs_the_true_free_energy_never_gets_the_factors(monkeypatch):
    monkeypatch.setattr(plan, "_LITTLE_WORK", 0)
    monkeypatch.setattr(plan, "_PRICE_OF_EXACT", 0)
    model, x, y = problem("regression", 30)
    assert chosen(model, x, y, likelihood="regression")[0] == "kronecker"
    assert chosen(model, x, y, likelihood="regression", free_energy="exact")[0] == "direct"
    model, x, y = problem("classification", 30, 3)
    options = {"likelihood": "classification", "prior_precision": 1.0}
    exact = fit(model, batches(x, y), subset="all", solver="direct", **options).free_energy.value
    assert uq.LinearizedPosterior.compare(model, batches(x, y), **options).all.value == pytest.approx(exact)


def test_a_default_fit_that_does_not_converge_raises_and_one_that_was_cut_short_warns(monkeypatch):
    monkeypatch.setattr(plan, "_automatic", lambda *_: ["cg"])
    model, x, y = problem("classification", 6, 3)
    options = {"likelihood": "classification", "prior_precision": 1.0, "probes": 0, "num_samples": 1}
    with pytest.raises(RuntimeError, match="Raise max_iterations"):
        fit(model, [(x, y)], tolerance=1e-30, **options)
    with pytest.warns(uq.ConvergenceWarning):
        fit(model, [(x, y)], tolerance=1e-30, max_iterations=2, **options)

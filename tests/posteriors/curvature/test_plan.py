"""The solver that "auto" takes for a whole network, from the sizes of the fit."""

import pytest
import torch
from torch import nn

import uqkernels as uq
from benchmarks.quality.linearized.models import lenet
from tests.support.truths.curvature import batches, fit, problem
from uqkernels.posteriors.curvature import fit as fitting
from uqkernels.posteriors.curvature import plan
from uqkernels.posteriors.curvature.options import Options


def chosen(model, x, y, size=50, likelihood="classification", **options):
    options = Options(likelihood, subset="all", memory_limit=1e10, **options)
    with fitting._planned(model.eval(), batches(x, y, size), options) as (solver, _):
        return solver.name


@pytest.mark.parametrize("size", [20, 50])
@pytest.mark.parametrize(
    ("examples", "solver"), [(100, "direct"), (200, "direct"), (800, "kronecker"), (1000, "kronecker")]
)
def test_lenet_is_solved_exactly_only_while_that_is_quick(examples, solver, size):
    x, y = torch.randn(1, 1, 28, 28).expand(examples, -1, -1, -1), torch.arange(examples) % 10
    assert chosen(lenet(), x, y, size) == solver


def test_many_rows_or_many_tokens_get_the_factors_though_the_order_is_small():
    model = nn.Sequential(nn.Linear(8, 150), nn.Tanh(), nn.Linear(150, 1))  # 1,501 weights
    for rows, solver in (800, "direct"), (10_000, "direct"), (50_000, "kronecker"):
        assert chosen(model, torch.randn(rows, 8), torch.randn(rows, 1), 200, "regression") == solver
    model, y = nn.Sequential(nn.Linear(300, 300), nn.Tanh(), nn.Linear(300, 2)), torch.arange(500) % 2
    for tokens, solver in (10, "direct"), (50, "kronecker"):
        x = torch.randn(1, tokens, 300).expand(500, -1, -1)
        assert chosen(model, x, y, 10, output=lambda logits: logits.mean(1)) == solver


def test_wide_layers_on_few_examples_are_solved_exactly_as_their_factors_cost_more(monkeypatch):
    monkeypatch.setattr(plan, "_SMALL_ORDER", 0)
    model, y = nn.Sequential(nn.Linear(300, 300), nn.Tanh(), nn.Linear(300, 2)), torch.arange(3000) % 2
    assert chosen(model, torch.randn(100, 300), y[:100]) == "direct"
    assert chosen(model, torch.randn(3000, 300), y) == "kronecker"


def test_what_needs_the_true_free_energy_never_gets_the_factors(monkeypatch):
    monkeypatch.setattr(plan, "_is_small", lambda *_: False)
    model, x, y = problem("regression", 30)
    assert chosen(model, x, y, likelihood="regression") == "kronecker"
    assert chosen(model, x, y, likelihood="regression", free_energy="exact") == "direct"
    model, x, y = problem("classification", 30, 3)
    options = {"likelihood": "classification", "prior_precision": 1.0}
    exact = fit(model, batches(x, y), subset="all", solver="direct", **options).free_energy.value
    assert uq.LinearizedPosterior.compare(model, batches(x, y), **options).all.value == pytest.approx(exact)


def test_a_default_fit_that_does_not_converge_raises_and_one_that_was_cut_short_warns(monkeypatch):
    monkeypatch.setattr(plan, "_preferences", lambda *_: ["cg"])
    model, x, y = problem("classification", 6, 3)
    options = {"likelihood": "classification", "prior_precision": 1.0, "probes": 0, "num_samples": 1}
    with pytest.raises(RuntimeError, match="Raise max_iterations"):
        fit(model, [(x, y)], tolerance=1e-30, **options)
    with pytest.warns(uq.ConvergenceWarning):
        fit(model, [(x, y)], tolerance=1e-30, max_iterations=2, **options)

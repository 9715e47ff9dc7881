"""The shortcuts in the Kronecker factors: random columns, and the diagonal of many classes."""

import pytest
import torch
from torch import nn

from tests.support.truths.curvature import assert_near, batches, covariance, fit, mlp
from uqkernels.engines.jacobians.jacobian import Network
from uqkernels.posteriors.curvature import plan
from uqkernels.posteriors.curvature.solvers.factors import Factor, add_softmax

OPTIONS = {"likelihood": "classification", "subset": "all", "prior_precision": 1.0}


@pytest.fixture(autouse=True)
def factors_by_default(monkeypatch):
    torch.manual_seed(0)
    monkeypatch.setattr(plan, "_is_small", lambda *_: False)


def labelled(model, x, size=250):
    return batches(x, model(x).argmax(1), size)


def test_a_few_random_columns_give_the_factors_of_all(monkeypatch):
    model, x, counts = mlp(8, 12), 2 * torch.randn(1000, 3).double(), []
    model[2].bias.data = torch.linspace(0, -4, 8).double()  # The last class is fifty times as rare.
    exact = fit(model, labelled(model, x), solver="kronecker", **OPTIONS)
    gradients = Network.gradients
    monkeypatch.setattr(Network, "gradients", lambda self, g: counts.append(len(g)) or gradients(self, g))
    default = fit(model, labelled(model, x), **OPTIONS)
    assert counts == [1] * 5  # One sweep measures the sizes. All columns would be 7 for each of 4 batches.
    shuffled = fit(model, labelled(model, x.flip(0), 500), **OPTIONS)
    monkeypatch.undo()

    def margins(posterior):
        cov = covariance(model, posterior, x[:50])
        return cov[:, :1, 0] + cov.diagonal(dim1=1, dim2=2)[:, 1:] - 2 * cov[:, 0, 1:]

    assert (margins(default) / margins(exact)).log().abs().max() < 0.15
    assert_near(margins(shuffled), margins(default))


@pytest.mark.parametrize("flaw", ["saturated", "repeated"])
def test_all_columns_are_taken_where_few_examples_hold_the_curvature(flaw):
    model, x = mlp(8, 12), 2 * torch.randn(1000, 3).double()
    if flaw == "saturated":
        model[2].weight.data *= 1000
    else:
        x = x[:200].repeat(5, 1)
    default, exact = (
        fit(model, labelled(model, x), solver=name, **OPTIONS) for name in ("auto", "kronecker")
    )
    assert default.solver == "kronecker"
    assert_near(covariance(model, default, x[:5]), covariance(model, exact, x[:5]))


def test_a_loader_that_resamples_may_be_read_again():
    model, x = mlp(8, 12), 2 * torch.randn(100, 3).double()
    data = torch.utils.data.TensorDataset(x, torch.randint(8, (100,)))
    sampler = torch.utils.data.RandomSampler(data, replacement=True, num_samples=1000)
    assert (
        fit(model, torch.utils.data.DataLoader(data, 500, sampler=sampler), **OPTIONS).solver == "kronecker"
    )


@pytest.mark.parametrize("is_diagonal", [False, True])
def test_the_curvature_of_a_confident_softmax_does_not_cancel(is_diagonal):
    logits, weights = torch.tensor([[0.0, 30, 1], [2, 25, 0], [torch.nan] * 3]), torch.tensor([2.0, 3, 0])
    factor = Factor(3, is_diagonal, logits.device)
    traces = add_softmax(factor, logits, weights.double())
    p = logits[:2].double().softmax(1)
    pairs = p[:, None] * p[..., None] * (1 - torch.eye(3))
    hessians = pairs.sum(2).diag_embed() - pairs
    expected = 2 * hessians[0] + 3 * hessians[1]
    torch.testing.assert_close(factor.sum, expected.diag() if is_diagonal else expected, rtol=1e-5, atol=0)
    assert traces.tolist() == pytest.approx([*pairs.sum((1, 2)).tolist(), 0], rel=1e-5, abs=0)


def test_a_head_of_many_classes_forms_no_matrix_of_them():
    model, x = nn.Linear(4, 1100).eval(), torch.randn(20, 4)
    posterior = fit(model, labelled(model, x), likelihood="classification", prior_precision=1.0)
    assert max(tensor.numel() for tensor in posterior.form.tensors()) == posterior.form.subspace.size

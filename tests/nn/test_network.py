"""MomentNetwork against the same network written by hand with the reference ops."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import uqkernels as uq
from uqkernels import reference


def by_hand(model, x):
    h = reference.linear_moments(*x, model[0].weight, model[0].bias)
    h = reference.gelu_moments(*reference.layer_norm_moments(*h, 200, model[1].weight, model[1].bias))
    return reference.linear_moments(*h, model[3].weight, model[3].bias)


@pytest.mark.parametrize("input_wants_grad", [False, True])
def test_values_and_gradients(input_wants_grad):
    model = nn.Sequential(nn.Linear(200, 200), nn.LayerNorm(200), nn.GELU(), nn.Linear(200, 2))
    x = uq.Moments(torch.randn(5, 200), torch.rand(5, 200).requires_grad_(input_wants_grad))
    leaves = [*model.parameters(), *[x.var] * input_wants_grad]
    got, want = uq.nn.MomentNetwork(model)(x), by_hand(model, x)
    assert_close(got, want, rtol=1e-4, atol=1e-6)
    grads = (torch.autograd.grad((y.mean.square() + y.var.log()).sum(), leaves) for y in (got, want))
    assert_close(*grads, rtol=1e-3, atol=1e-4)
    with torch.no_grad():
        assert not uq.nn.MomentNetwork(model)(x).var.requires_grad


def test_it_trains_the_model_s_own_parameters():
    model, x = (
        nn.Sequential(nn.Linear(2, 16), nn.ReLU(), nn.Dropout(0.05), nn.Linear(16, 1)),
        torch.randn(64, 2),
    )
    network, y = uq.nn.MomentNetwork(model), x.sum(1, True)
    optimizer = torch.optim.Adam(network.parameters(), 0.03)
    for _ in range(60):
        optimizer.zero_grad()
        out = network(uq.Moments(x, 0.01))
        nn.functional.gaussian_nll_loss(out.mean, y, out.var + 0.1).backward()
        optimizer.step()
    assert (model.eval()(x) - y).square().mean() < 0.05


def test_dropout_masks_a_mean_and_its_variance_alike():
    network, x = (
        uq.nn.MomentNetwork(nn.Dropout(0.5, inplace=True)),
        uq.Moments(torch.ones(1000), torch.ones(1000)),
    )
    out = network(x)
    assert_close(out.var, out.mean.square())
    assert out.mean.unique().tolist() == [0, 2]
    assert_close(network.eval()(x), x)

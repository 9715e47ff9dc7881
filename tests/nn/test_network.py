"""MomentNetwork against the reference ops by hand, the plain model, and Monte Carlo."""

import copy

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


def ordinary():
    features = nn.Conv2d(2, 3, 2), nn.BatchNorm2d(3, momentum=None), nn.PReLU(3), nn.Flatten()
    head = nn.Linear(12, 6), nn.BatchNorm1d(6), nn.ELU(), nn.Linear(6, 4), nn.Softplus(2), nn.LogSoftmax(1)
    return nn.Sequential(*features, *head)


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_without_variance_it_trains_as_the_plain_model_does(layout):
    plain = ordinary()
    network = uq.nn.MomentNetwork(copy.deepcopy(plain))
    for is_training in True, True, False:
        x, labels = torch.randn(8, 2, 3, 3).contiguous(memory_format=layout), torch.randint(4, (8,))
        got, want = network.train(is_training)(uq.Moments(x, 0.0)), plain.train(is_training)(x)
        assert_close(got, (want, torch.zeros(8, 4)))
        grads = (
            torch.autograd.grad(nn.functional.nll_loss(y, labels), list(model.parameters()))
            for y, model in ((got.mean, network), (want, plain))
        )
        assert_close(*grads)
        assert_close(network.model.state_dict(), plain.state_dict())
    assert_close(copy.deepcopy(network)(uq.Moments(x, 0.0)), got)


def test_batch_norm_against_monte_carlo():
    layer, x = nn.BatchNorm1d(2, momentum=1.0), uq.Moments(torch.randn(50, 2, 4) + 3, torch.rand(50, 2, 4))
    nn.init.constant_(layer.weight, -2)
    got = uq.nn.MomentNetwork(layer)(x)
    draws = x.mean + x.var.sqrt() * torch.randn(4000, 50, 2, 4)
    spread, center = torch.var_mean(draws, (1, 3), correction=0, keepdim=True)
    var, mean = torch.var_mean(-2 * (draws - center) / spread.sqrt(), 0)
    assert_close(got.mean, mean, rtol=0.01, atol=0.1)
    assert_close(got.var, var, rtol=0.1, atol=0.05)
    statistics = draws.mean((0, 1, 3)), draws.var((1, 3)).mean(0)
    assert_close((layer.running_mean, layer.running_var), statistics, rtol=5e-3, atol=0)


def test_gradients_through_the_variance():
    network, mean, var = uq.nn.MomentNetwork(ordinary().double()), *torch.rand(2, 3, 2, 3, 3).double()
    inputs = mean.requires_grad_(), var.requires_grad_()
    assert torch.autograd.gradcheck(lambda *x: tuple(network(uq.Moments(*x))), inputs, fast_mode=True)


def test_errors_name_remedies_that_train():
    x = uq.Moments(torch.randn(5, 2, 4), 0.1)
    with pytest.raises(uq.UnsupportedOpError, match=r"Mish.*register_rule, or use the plain model on inputs"):
        uq.nn.MomentNetwork(nn.Mish())(x)
    layer = nn.TransformerEncoderLayer(4, 2, 8)
    with pytest.raises(uq.UnsupportedOpError, match=r"self_attn.*\.eval\(\) on that layer alone"):
        uq.nn.MomentNetwork(layer)(x)
    layer.self_attn.eval()
    uq.nn.MomentNetwork(layer)(x).var.sum().backward()
    assert layer.self_attn.in_proj_weight.grad.any()

"""Gradients of a prediction in its input, against finite differences of the prediction itself."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import uqkernels as uq
from tests.support.models.zoo import Net, everywhere

REALS, CLASSES = {"likelihood": "regression"}, {"likelihood": "classification"}


def mlp(outputs):
    return nn.Sequential(nn.Linear(3, 6), nn.GELU(), nn.LayerNorm(6), nn.Linear(6, outputs)).double().eval()


def assert_gradient_is_the_slope(function, x):
    x, direction = x.clone().requires_grad_(), torch.randn_like(x)
    value = function(x)
    weights = torch.randn_like(value)
    (gradient,) = torch.autograd.grad(value, x, weights)
    with torch.no_grad():
        above, below = (function(x + step * direction) for step in (1e-6, -1e-6))
    slope = ((above - below) * weights).sum() / 2e-6
    assert slope.abs() > 1e-9
    assert_close((gradient * direction).sum(), slope, rtol=1e-4, atol=0)


def fitted(kind, model):
    x = torch.randn(4 if "kernel" in kind else 80, 3, dtype=torch.float64)
    data, options = [(x, model(x).detach())], {"prior_precision": 3.0, "noise_var": 0.1, **REALS}
    if kind in ("diagonal", "rank one"):
        posterior = uq.DiagonalPosterior.fit_laplace(model, data, **options)
        return posterior.compress() if kind == "rank one" else posterior
    solver = "kronecker" if kind == "kronecker" else "direct"
    return uq.LinearizedPosterior.fit(model, data, subset="all", solver=solver, **options)


@pytest.mark.parametrize("kind", ["diagonal", "rank one", "kronecker", "dense", "kernel"])
def test_the_covariance_under_any_posterior(kind):
    model = mlp(2)
    predictor = uq.Predictor(model, fitted(kind, model))
    assert predictor.posterior.form.name == kind.replace("rank one", "diagonal")
    x = torch.randn(5, 3, dtype=torch.float64)
    assert_gradient_is_the_slope(lambda x: predictor(x).cov, x)
    assert_gradient_is_the_slope(lambda x: predictor(x).interval(0.9)[1], x)
    assert all(p.grad is None for p in model.parameters())


ARCHITECTURES = {
    "attention": lambda: Net(
        lambda m, x: m.block(x + m.places)[:, 0, :2],
        places=(4, 4),
        block=nn.TransformerEncoderLayer(4, 2, 6, 0, "gelu", batch_first=True),
    ),
    "convolutions": lambda: nn.Sequential(
        *(nn.Unflatten(1, (1, 4)), nn.Conv2d(1, 3, 3, padding=1), nn.BatchNorm2d(3), nn.ReLU(inplace=True)),
        *(nn.MaxPool2d(2), nn.Conv2d(3, 2, 2), nn.Tanh(), nn.Flatten()),
    ),
    "lstm": lambda: Net(lambda m, x: m.lstm(x)[0][:, -1], lstm=nn.LSTM(4, 3, batch_first=True)),
    "mixed examples": lambda: Net(lambda m, x: ((h := x[:, 0] @ m.w) - h.mean(0)).tanh(), w=(4, 2)),
}


@pytest.mark.parametrize("compress", [False, True])
@pytest.mark.parametrize("name", ARCHITECTURES)
def test_the_variance_through_any_layers(name, compress):
    model = ARCHITECTURES[name]().double().eval()
    posterior = everywhere(model).compress() if compress else everywhere(model)
    predictor = uq.Predictor(model, posterior)
    assert_gradient_is_the_slope(lambda x: predictor(x).var, torch.randn(3, 4, 4, dtype=torch.float64))


@pytest.mark.parametrize("calibrated", [False, True])
@pytest.mark.parametrize("classes", [2, 7, 40])
def test_the_mutual_information_of_the_default_method(classes, calibrated):
    model, x = mlp(classes), torch.randn(30, 3, dtype=torch.float64)
    predictor = uq.Predictor(model, everywhere(model, 0.01), **CLASSES)
    if calibrated:
        predictor.calibrate([(x, model(x).argmax(1))])
    assert_gradient_is_the_slope(lambda x: predictor(x).mutual_information(), x[:4])


def test_the_variance_of_an_uncertain_input_and_no_second_derivative():
    model, x = mlp(1), torch.randn(2, 3, dtype=torch.float64)
    predictor = uq.Predictor(model, everywhere(model), "adjoint")
    assert_gradient_is_the_slope(lambda x: predictor(uq.Moments(x, x.square())).var, x)
    (gradient,) = torch.autograd.grad(predictor(x.requires_grad_()).var.sum(), x, create_graph=True)
    with pytest.raises(RuntimeError, match="no second derivative"):
        gradient.sum().backward()


@pytest.mark.parametrize("options", [{"top_k": 2}, {"output": lambda y: y.tanh()}], ids=["top_k", "output"])
def test_a_last_layer_off_its_closed_form(options):
    model, x = mlp(3), torch.randn(40, 3, dtype=torch.float64)
    posterior = uq.LinearizedPosterior.fit(model, [(x, x.argmax(1))], **CLASSES)
    predictor = uq.Predictor(model, posterior, **options)
    assert_gradient_is_the_slope(lambda x: predictor(x).cov, x[:3])


def test_float32_agrees_and_a_call_is_the_same_with_gradients():
    model, x = ARCHITECTURES["attention"]().eval(), torch.randn(3, 4, 4, requires_grad=True)
    predictor = uq.Predictor(model, everywhere(model))
    assert torch.equal(predictor(x).var, predictor(x.detach()).var)
    (got,) = torch.autograd.grad(predictor(x).var.sum(), x)
    (expected,) = torch.autograd.grad(predictor.double()(x.double()).var.sum(), x)
    assert_close(got, expected, rtol=1e-3, atol=1e-5)


def test_a_change_of_the_weights_before_the_backward_pass_raises():
    model, x = mlp(1), torch.randn(2, 3, dtype=torch.float64, requires_grad=True)
    var = uq.Predictor(model, everywhere(model))(x).var
    nn.init.normal_(model[0].weight)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        var.sum().backward()

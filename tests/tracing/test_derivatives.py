"""A forward pass that takes a derivative of its own runs in Monte Carlo, and is refused by name elsewhere."""

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.testing import assert_close

from tests.support.models.zoo import Net, everywhere
from uqkernels.moments import Moments
from uqkernels.posteriors.diagonal import DiagonalPosterior
from uqkernels.posteriors.linearized import LinearizedPosterior
from uqkernels.predictor import Predictor
from uqkernels.tracing.errors import UnsupportedOpError


def by_grad(energy, x):
    x = x.clone().requires_grad_()
    return torch.autograd.grad(energy(x), x, create_graph=True)[0]


def by_backward(energy, x):
    x = x.detach()
    x.requires_grad = True
    energy(x).backward()
    return x.grad


def by_duals(energy, x):
    with forward_ad.dual_level():
        steps = torch.eye(x.numel()).view(-1, *x.shape)
        slopes = [forward_ad.unpack_dual(energy(forward_ad.make_dual(x, step))).tangent for step in steps]
        return torch.stack(slopes).view_as(x)


DERIVATIVES = {
    "grad": by_grad,
    "enabled grad": torch.enable_grad()(by_grad),
    "backward": by_backward,
    "duals": by_duals,
    "functional": torch.autograd.functional.jacobian,
    "func.grad": lambda energy, x: torch.func.grad(energy)(x),
    "func.jacfwd": lambda energy, x: torch.func.jacfwd(energy)(x),
    "func.vmap": lambda energy, x: torch.vmap(torch.func.jacrev(energy))(x),
}
EVERY_DERIVATIVE = pytest.mark.parametrize("derive", DERIVATIVES.values(), ids=DERIVATIVES)


def forces(derive):
    """The gradient of x·Wx / 2 + b·x."""
    return Net(lambda m, x: derive(lambda x: (x * (x @ m.w / 2 + m.b)).sum(), x), w=(2, 2), b=(2,))


@EVERY_DERIVATIVE
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_monte_carlo_runs_it(derive, mode):
    model, x = forces(derive), torch.randn(3, 2)
    closed = Net(lambda m, x: x @ (m.w + m.w.T) / 2 + m.b)
    closed.w, closed.b, posterior = model.w, model.b, DiagonalPosterior({"w": torch.rand(2, 2)})
    with mode():
        got, expected = (Predictor(m, posterior, "mc", num_samples=4)(x) for m in (model, closed))
    assert_close((got.mean, got.var), (expected.mean, expected.var))
    assert model.b.grad is None
    assert not got.var.requires_grad


@EVERY_DERIVATIVE
@pytest.mark.parametrize("method", ["auto", "moments", "adjoint", "tangents"])
def test_other_methods_name_it(derive, method):
    model, x = forces(derive), torch.randn(3, 2)
    with pytest.raises(UnsupportedOpError, match=r'takes a derivative.*method="mc"'):
        Predictor(model, everywhere(model), method)(x)


@EVERY_DERIVATIVE
@pytest.mark.parametrize("method", ["moments", "adjoint", "tangents"])
def test_also_in_an_uncertain_input(derive, method):
    with pytest.raises(UnsupportedOpError, match="takes a derivative"):
        Predictor(forces(derive), None, method)(Moments(torch.randn(3, 2), torch.rand(3, 2)))


@EVERY_DERIVATIVE
def test_the_fits_name_it(derive):
    model, data = forces(derive), [(torch.randn(3, 2), torch.randn(3, 2))]
    with pytest.raises(UnsupportedOpError, match="takes a derivative"):
        DiagonalPosterior.fit_laplace(model, data, likelihood="regression")
    for subset in ("all", "last_layer"):
        with pytest.raises(UnsupportedOpError, match="takes a derivative"):
            LinearizedPosterior.fit(model, data, likelihood="regression", subset=subset)


@pytest.mark.parametrize("method", ["moments", "adjoint"])
@pytest.mark.parametrize("name", ["enabled grad", "functional", "func.grad"])
def test_a_derivative_of_certain_values_is_an_ordinary_step(name, method):
    model, x = nn.Sequential(forces(DERIVATIVES[name]), nn.Linear(2, 3)), torch.randn(3, 2)
    var = torch.rand(3, 2)
    got = Predictor(model, DiagonalPosterior({"1.weight": var}), method)(x)
    assert_close((got.mean, got.var), (model(x), model[0](x) ** 2 @ var.T))

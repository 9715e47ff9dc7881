"""The float32 products on oneDNN, against torch's own in float64."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import uqkernels as uq
from uqkernels.backends import onednn_internals as onednn
from uqkernels.ops.matmul import linear, matmul, sum_of_outer_products

pytestmark = pytest.mark.skipif(not onednn.has_kernels(torch.float32), reason="oneDNN has no kernels here.")

UNCOUNTED = onednn.linear
LAYOUTS = {
    "dense": lambda x: x,
    "transposed": lambda x: x.mT.contiguous().mT,
    "every other": lambda x: x.repeat_interleave(2, -1)[..., ::2],
    "expanded": lambda x: x[..., :1, :].expand_as(x),
}


@pytest.fixture(autouse=True)
def calls(monkeypatch):
    """Takes oneDNN's route on any vendor's CPU, and counts its products."""
    made = []
    monkeypatch.setattr(onednn, "has_faster_product", onednn.has_kernels)
    monkeypatch.setattr(onednn, "linear", lambda *a: made.append(1) or UNCOUNTED(*a))
    return made


def assert_near(got, expected):
    for x, y in zip(got, expected, strict=True):
        assert_close(x.double(), y, rtol=1e-4, atol=1e-5 * float(y.detach().abs().max()))


def operands(inputs, outputs):
    return [torch.randn(x, requires_grad=True) for x in ((2, 150, inputs), (outputs, inputs), (outputs,))]


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("sizes", [(130, 200), (200, 130), (40, 400)], ids=str)
def test_values_and_gradients(layout, sizes, calls):
    lay, grad = LAYOUTS[layout], torch.randn(2, 150, sizes[1])

    def results(function, x, weight, bias):
        y = function(lay(x), lay(weight), bias).mul_(2)
        return y, *torch.autograd.grad(y, (x, weight, bias), lay(grad.to(y)))

    ours = operands(*sizes)
    assert_near(results(linear, *ours), results(F.linear, *(x.double() for x in ours)))
    assert len(calls) == (3 if min(sizes) >= 128 else 2)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_products_without_gradients(layout, calls):
    a, b, c = (LAYOUTS[layout](torch.randn(x)) for x in ((300, 130), (130, 200), (300, 140)))
    got = matmul(a, b), sum_of_outer_products(a, c), sum_of_outer_products(c, a)
    a, b, c = a.double(), b.double(), c.double()
    assert_near(got, (a @ b, a.T @ c, c.T @ a))
    assert len(calls) == 3


@pytest.mark.parametrize("method", ["adjoint", "tangents"])
def test_a_replay_has_them_too(method, calls, monkeypatch):
    model = nn.Sequential(*(x for _ in range(2) for x in (nn.Linear(520, 520), nn.Tanh())), nn.Linear(520, 2))
    posterior, x = uq.DiagonalPosterior.relative(model.eval(), 0.05), torch.randn(70, 520)
    predictor = uq.Predictor(model, posterior, method, precision="full")
    first = predictor(x).var
    assert calls
    monkeypatch.setattr(onednn, "linear", UNCOUNTED)  # Counting is a side effect, which stops replays.
    last = [predictor(x).var for _ in range(6)][-1]
    assert predictor.pipeline.derived.replays[2].refusals() == []
    assert torch.equal(first, last)


def test_second_and_batched_derivatives():
    grads = torch.randn(2, 2, 150, 200)

    def results(function, x, weight, bias):
        y = function(x, weight, bias).div(10).tanh()
        batched = torch.autograd.grad(y, (x, weight), grads.to(y), retain_graph=True, is_grads_batched=True)
        first = torch.autograd.grad(y.sum(), (x, weight, bias), create_graph=True)
        return *batched, *torch.autograd.grad(sum(g.square().sum() for g in first), (x, weight, bias))

    ours = operands(130, 200)
    assert_near(results(linear, *ours), results(F.linear, *(x.double() for x in ours)))


def test_a_step_through_batched_jvp(calls):
    model = nn.Sequential(nn.Linear(130, 130), nn.ReLU(inplace=True), nn.Linear(130, 130), nn.Tanh())
    x, x_dot = torch.randn(260, 130), torch.randn(1, 260, 130)

    def gradients(y, y_dot):
        return torch.autograd.grad(y.sum() + y_dot.square().sum(), [*model.parameters()])

    got = gradients(*uq.batched_jvp(model, {}, x, input_tangents=x_dot))
    assert len(calls) == 10
    assert_near(got, gradients(*torch.func.jvp(model.double(), (x.double(),), (x_dot[0].double(),))))

"""Layers on kept squares, with their variances stored whole and at rank one."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

from tests.conftest import TRITON
from tests.support.costs import flops, peak_bytes
from tests.support.models.zoo import Net
from uqkernels.backends.selection import use_backend
from uqkernels.moments import Moments
from uqkernels.posteriors.diagonal import DiagonalPosterior
from uqkernels.predictor import Predictor

# A layer as a function of x, W and b, and the shapes of the three.
LAYERS = {
    "linear": (F.linear, (2, 3, 6), (4, 6), 4),
    "linear of a vector": (F.linear, (6,), (4, 6), 4),
    "addmm": (lambda x, w, b: torch.addmm(b, x, w), (3, 6), (6, 4), 4),
    "transposed": (lambda x, w, b: x @ w.T + b, (2, 3, 6), (4, 6), 4),
    "transposed linear": (lambda x, w, b: F.linear(x, w.t(), b), (3, 6), (6, 4), 4),
    "sliced": (lambda x, w, b: F.linear(x, w[1:], b), (3, 6), (5, 6), 4),
    "conv1d": (lambda x, w, b: F.conv1d(x, w, b, 2, 1), (3, 7), (4, 3, 3), 4),
    "conv2d": (lambda x, w, b: F.conv2d(x, w, b, padding="same"), (2, 3, 4, 5), (4, 3, 3, 1), 4),
    "groups": (lambda x, w, b: F.conv2d(x, w, b, dilation=2, groups=2), (2, 4, 5, 5), (6, 2, 2, 2), 6),
    "conv3d": (F.conv3d, (1, 2, 3, 3, 3), (3, 2, 2, 2, 2), 3),
}
every_layer = pytest.mark.parametrize("name", LAYERS)


def predictor_of(function, weight, bias, uncertain=("w", "b"), compress=True):
    model = Net(lambda m, x: function(x, m.w, m.b))
    model.w, model.b = (nn.Parameter(torch.randn(shape, dtype=torch.float64)) for shape in (weight, bias))
    posterior = DiagonalPosterior({key: torch.rand_like(model.get_parameter(key)) for key in uncertain})
    return Predictor(model, posterior.compress() if compress else posterior, "moments")


def by_definition(function, x, predictor):
    """For independent factors, Var Σ xw = Σ (E x²·E w² − μ²w²)."""
    w, b = predictor.model.w, predictor.model.b
    w_var, b_var = (predictor.posterior.variances.get(key, 0 * p) for key, p in (("w", w), ("b", b)))
    second = function(x.mean**2 + (0 if x.var is None else x.var), w**2 + w_var, b_var)
    return function(x.mean, w, b), second - function(x.mean**2, w**2, 0 * b)


def moments(shape):
    return Moments(torch.randn(shape, dtype=torch.float64), torch.rand(shape, dtype=torch.float64))


@every_layer
@pytest.mark.parametrize("compress", [False, True])
def test_the_variance_is_the_definition(name, compress):
    function, shape, *parameters = LAYERS[name]
    for uncertain in ("w", "b"), ("w",), ("b",):
        predictor = predictor_of(function, *parameters, uncertain, compress)
        for x in moments(shape), Moments(moments(shape).mean, None):
            got = predictor(x)
            assert_close((got.mean, got.var), by_definition(function, x, predictor))


@every_layer
@pytest.mark.parametrize("frozen", [False, True])
def test_gradients_after_a_call_in_inference_mode(name, frozen):
    function, shape, *parameters = LAYERS[name]
    predictor, x = predictor_of(function, *parameters).requires_grad_(not frozen), moments(shape)
    with torch.inference_mode():
        predictor(x)
    wanted = [t.requires_grad_() for t in x] + [predictor.model.w] * (not frozen)
    got, expected = predictor(x).var, by_definition(function, x, predictor)[1]
    assert_close(*(torch.autograd.grad(var.sin().sum(), wanted) for var in (got, expected)))


@pytest.mark.parametrize("name", ["linear", "addmm", "conv2d", "groups"])
def test_rank_one_takes_two_products(name):
    function, shape, weight, bias = LAYERS[name]
    x, costs = moments(shape), {}
    for compress in False, True:
        predictor = predictor_of(function, weight, bias, compress=compress)
        costs[compress] = flops(lambda p=predictor: p(x)) / flops(lambda p=predictor: p.model(x.mean))
    # A convolution adds one output channel to each group.
    assert costs[False] <= 3
    assert costs[True] <= 2 + {"conv2d": 0.25, "groups": 0.34}.get(name, 0)


@pytest.mark.skipif(not TRITON, reason="needs Triton")
@pytest.mark.parametrize("name", ["linear", "linear of a vector", "addmm", "transposed", "sliced"])
def test_a_predictor_runs_the_linear_kernel_where_triton_is_forced(name, monkeypatch):
    from uqkernels.backends import triton

    function, shape, *parameters = LAYERS[name]
    predictor, x = predictor_of(function, *parameters, compress=False), moments(shape)
    expected, launches, kernel = by_definition(function, x, predictor), [], triton.linear_forward
    monkeypatch.setattr(triton, "linear_forward", lambda *a: launches.append(kernel(*a)))
    place = TRITON[0].device, torch.float32
    with use_backend("triton"):
        got = predictor.to(*place)(Moments(*(t.to(*place) for t in x)))
    assert len(launches) == 1
    assert_close((got.mean, got.var), expected, rtol=1e-5, atol=1e-5, check_dtype=False, check_device=False)


WIDE = {
    "linear": (F.linear, (2, 256), (256, 256)),
    "addmm": (lambda x, w, b: torch.addmm(b, x, w), (2, 256), (256, 256)),
    "tied head": (lambda x, w, b: x @ w.T, (2, 256), (256, 256)),
    "conv1d": (F.conv1d, (1, 256, 2), (256, 256, 1)),
    "embedding": (lambda x, w, b: F.embedding(torch.tensor([3, 1]), w), (1,), (256, 256)),
}


@pytest.mark.parametrize("name", WIDE)
def test_nothing_of_a_weights_size_is_made_but_its_kept_squares(name):
    function, shape, weight = WIDE[name]
    predictor, x = predictor_of(function, weight, 256), moments(shape)
    size = predictor.model.w.nbytes
    assert peak_bytes(lambda: predictor(x)) < 0.1 * size
    assert peak_bytes(lambda: (predictor.refresh(), predictor(x))) < 1.1 * size


def test_an_embedding_at_rank_one():
    table, ids = nn.Embedding(5, 3), torch.tensor([[4, 0], [1, 4]])
    posterior = DiagonalPosterior({"weight": torch.rand(5, 3)}).compress()
    assert_close(Predictor(table, posterior, "moments")(ids).var, posterior.variances["weight"][ids])

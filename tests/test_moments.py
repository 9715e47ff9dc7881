"""The arithmetic of `Moments`, and a number in place of a variance."""

import io
import operator
import pickle

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.data import DataLoader

import uqkernels as uq
from tests.support.truths.variational import assert_moments
from uqkernels import Moments

T = torch.tensor([[0.5, -2.0, 3.0], [1.5, 0.25, -1.0]])
EXPRESSIONS = [
    *("a + b", "a - b", "a * b", "-a", "+a", "sum([a, b])", "sum([a])", "sum([a, b], 1.5)"),
    *("a + a", "a - a + b", "a * a", "sum([a, a])", "operator.iadd(b * 1, a)", "operator.imul(a * 1, 3)"),
    *(f"a {op} {x}" for op in "+-*/" for x in ("2", "-0.5", "T", "np.float32(3)", "torch.tensor(2)")),
    *(f"{x} {op} a" for op in "+-*" for x in ("2", "-0.5", "T", "np.float32(3)", "torch.tensor(2)")),
    "operator.iadd(T + torch.zeros_like(a[0] if isinstance(a, tuple) else a), a)",
]


@pytest.mark.parametrize("var", [torch.tensor([0.1, 1.0, 2.0]), 0.5], ids=["tensor", "number"])
@pytest.mark.parametrize("expression", EXPRESSIONS)
def test_arithmetic_agrees_with_sampling(expression, var):
    a, b = Moments(torch.randn(1, 3), var), Moments(torch.randn(2, 3), torch.rand(2, 1))
    draws = [x.mean + x.var**0.5 * torch.randn(20_000, *x.mean.shape) for x in (a, b)]
    got, want = (
        eval(expression, {"operator": operator, "np": np, "torch": torch, "T": T, "a": x, "b": y})
        for x, y in ((a, b), draws)
    )
    assert type(got) is Moments
    assert_moments(want, got.mean, torch.as_tensor(got.var).expand_as(got.mean))


def test_a_certain_value_adds_no_variance():
    certain, a = Moments(T, None), Moments(T + 1, T.square())
    assert_close(certain + a, T + a)
    assert_close(a - certain, a - T)
    assert_close((certain * a, a * certain, a / certain), (T * a, T * a, a / T))
    for got, want in (certain + certain, 2 * T), (certain * certain, T * T), (1 / certain, 1 / T):
        assert_close(tuple(got), (want, None))


def test_what_has_no_moments_raises():
    a = Moments(T, 1.0)
    for call in (lambda: 1 / a, lambda: T / a, lambda: a / Moments(T, 2.0), lambda: a / a):
        with pytest.raises(TypeError, match="quotient by a Gaussian"):
            call()
    for call in (lambda: a + (T, T), lambda: a * [1], lambda: a + None, lambda: a - "1"):  # noqa: RUF005
        with pytest.raises(TypeError):
            call()
    assert (Moments(T, -1.0) + Moments(T, 2.0)).var.isnan().all()


def test_variances_of_half_means_stay_in_range_and_have_gradients():
    var = torch.full((3,), 1e-9, requires_grad=True)
    out = Moments(torch.ones(3).half(), var) * torch.tensor([1000.0]).half()
    assert_close(out.var, torch.full((3,), 1e-3))
    assert_close(torch.autograd.grad(out.var.sum(), var)[0], torch.full((3,), 1e6))
    assert uq.relu_moments(*out).mean.dtype == torch.float16
    assert uq.relu_moments(*(Moments(T, 0.1) + T.double())).var.dtype == torch.float64


def test_it_is_still_a_named_tuple():
    mean, var = copy = pickle.loads(pickle.dumps(Moments(T, 0.5)))
    assert (type(copy), copy._fields, len(copy), var) == (Moments, ("mean", "var"), 2, 0.5)
    assert_close(mean, T)


def test_arithmetic_compiles():
    def func(a, b):
        return sum([a, b]) * 2 - (T * a) / 3 + (T - b) + -(a + a) + (2 * b + 1) * b

    a, b = Moments(T, T.square()), Moments(-T, 0.5)
    assert_close(torch.compile(func, backend="aot_eager", fullgraph=True)(a, b), func(a, b))


def layer(module):
    return lambda x, var: uq.nn.set_mode(module, "moments")(Moments(x, var))


W = torch.arange(9.0).view(3, 3).sin()
TAKERS = {
    "gelu": uq.gelu_moments,
    "layer_norm": lambda x, v: uq.layer_norm_moments(
        x, v, 3, W[0], W[1], weight_var=wide(v), bias_var=wide(v)
    ),
    "rms_norm": lambda x, v: uq.rms_norm_moments(x, v, 3),
    "linear": lambda x, v: uq.linear_moments(x, v, W, W[0], weight_var=v, bias_var=v),
    "conv2d": lambda x, v: uq.conv2d_moments(x[None], v, W.view(9, 1, 1, 1), weight_var=v, bias_var=v),
    "attention": lambda x, v: uq.attention_moments(Moments(x, v), Moments(x, v), Moments(x, v)),
    "BayesLinear": layer(uq.nn.BayesLinear(3, 2)),
    "BayesConv1d": layer(uq.nn.BayesConv1d(2, 2, 2)),
    "EVEFeedForward": layer(uq.nn.EVEFeedForward(3, 2)),
}


def wide(var):
    """A norm's variances are not broadcast."""
    return var.expand(3) if isinstance(var, torch.Tensor) else var


@pytest.mark.parametrize("name", TAKERS)
def test_a_number_stands_for_a_variance(name):
    for number in (0.25, 2, 0, np.float32(0.5), -1.0):
        assert_close(TAKERS[name](T, number), TAKERS[name](T, torch.tensor(float(number))), equal_nan=True)
    with pytest.raises(TypeError, match="var must be a tensor"):
        TAKERS[name](T, True)


def test_an_op_is_not_compiled_again_for_each_number():
    graphs = []
    compiled = torch.compile(
        lambda x, var: uq.gelu_moments(x, var),
        backend=lambda graph, _: graphs.append(graph) or graph,
        fullgraph=True,
    )
    for var in (0.1, 0.2, 0.3, 0.4):
        assert_close(compiled(T, var), uq.gelu_moments(T, torch.tensor(var)))
    assert len(graphs) <= 2


def mlp():
    return nn.Sequential(nn.Linear(3, 4), nn.GELU(), nn.Linear(4, 3)).eval()


@pytest.mark.parametrize("method", ["auto", "moments", "margin", "adjoint", "tangents", "mc"])
def test_a_predictor_takes_a_number(method):
    predictor = uq.Predictor(mlp(), method=method)
    assert_close(*(predictor(Moments(T, var)).var for var in (0.01, torch.full_like(T, 0.01))))


@pytest.mark.integration
def test_a_compiled_or_exported_predictor_takes_a_number():
    predictor, file = uq.Predictor(mlp(), method="moments"), io.BytesIO()
    compiled = torch.compile(predictor, backend="aot_eager", fullgraph=True)
    for var in (0.01, 0.2, 0.3):
        assert_close(compiled(Moments(T, var)).var, predictor(Moments(T, torch.tensor(var))).var)
    torch.export.save(torch.export.export(predictor, (Moments(T, 0.2),)), file)
    file.seek(0)
    program = torch.export.load(file).module()
    assert_close(program(Moments(-T, 0.2)).var, predictor(Moments(-T, 0.2)).var)
    with pytest.raises((AssertionError, RuntimeError), match=r"0\.2"):
        program(Moments(T, 0.3))


@pytest.mark.parametrize("kind", [float, torch.tensor, lambda v: torch.full((3,), v)])
def test_a_loader_leaves_each_example_its_own_variance(kind):
    """With as many examples as features, a variance per example would pass for one per feature."""
    x, levels = torch.randn(3, 2, 3), [0.1, 0.2, 0.3]
    ((batch, _),) = DataLoader([(Moments(row, kind(v)), 0) for row, v in zip(x, levels, strict=True)], 3)
    assert_close(batch, Moments(x, torch.tensor(levels).view(3, 1, 1).expand(3, 2, 3)))


def test_a_loader_of_certain_examples():
    assert next(iter(DataLoader([Moments(row, None) for row in T], 2))).var is None
    (batch,) = DataLoader([Moments(T[0], None), Moments(T[1], 2)], 2)
    assert_close(batch, Moments(T, torch.tensor([[0.0], [2.0]]).expand(2, 3)))


def test_calibration_takes_a_number():
    model, x, y = mlp(), torch.randn(40, 3), torch.randn(40, 3)
    a, b = (
        uq.Predictor(model, method="adjoint", likelihood="regression").calibrate([(Moments(x, var), y)])
        for var in (0.1, torch.full_like(x, 0.1))
    )
    assert_close(a(Moments(T, 0.1)).var, b(Moments(T, 0.1)).var)

"""batched_jvp against vmap(jvp), and batched_vjp as its transpose."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from tests.support.models.zoo import EVERY_CASE, Net, assert_near, build, in_float32, jacobians
from uqkernels.engines.batched import batched_jvp, batched_vjp
from uqkernels.moments import Moments
from uqkernels.tracing.errors import UnsupportedOpError


def directions(parameters, count=3):
    return {name: torch.randn(count, *x.shape, dtype=x.dtype) for name, x in parameters.items()}


@EVERY_CASE
def test_equals_vmap_of_jvp(name):
    case = in_float32(build(name))
    tangents = directions(case.parameters)
    y, y_dot = batched_jvp(case.model, tangents, kwargs=case.kwargs, output=case.output)
    expected = torch.vmap(lambda t: torch.func.jvp(case, (case.parameters,), (t,)))(tangents)
    assert_near(y, expected[0][0], 1e-5)
    assert_near(y_dot, expected[1], 1e-4)


@EVERY_CASE
@pytest.mark.parametrize("seed", range(3))
@pytest.mark.sampled(14)
def test_vjp_is_the_transpose_for_any_subset_of_parameters(name, seed):
    case = build(name)
    torch.manual_seed(seed)
    names = list(case.parameters)
    names = [names[i] for i in torch.randperm(len(names))[: max(len(names) >> seed, 1)]]
    v = directions({name: case.parameters[name] for name in names})
    options = {"kwargs": case.kwargs, "output": case.output, "chunk_size": (None, 2, 1)[seed]}
    y, jv = batched_jvp(case.model, v, **options)
    u = torch.randn_like(jv)
    same_y, ju = batched_vjp(case.model, u, names=names, **options)
    assert list(ju) == names
    assert_close(same_y, y)
    left = (jv * u).reshape(3, -1).sum(1)
    # Llama takes its norms in float32.
    assert_close(left, sum((ju[n] * v[n]).reshape(3, -1).sum(1) for n in names), rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("name", ["mlp", "cnn", "batch first", "gpt2"])
def test_each_parameter_alone(name):
    case = build(name)
    for key, jacobian in jacobians(case).items():
        v = directions({key: case.parameters[key]}, 2)
        _, got = batched_jvp(case.model, v, kwargs=case.kwargs, output=case.output)
        assert_close(got, torch.einsum("bkp,sp->sbk", jacobian.flatten(2), v[key].flatten(1)))


def test_vjp_takes_every_parameter_by_default_and_leaves_grad_alone():
    model, x, u = nn.Linear(3, 2), torch.randn(4, 3), torch.randn(5, 4, 2)
    with torch.inference_mode():
        _, got = batched_vjp(model, u, x)
    assert_close(got, {"weight": u.mT @ x, "bias": u.sum(1)})
    assert model.weight.grad is None


class Product(nn.Module):
    def forward(self, a, b):
        return a.mul_(2) * b.sin()


@pytest.mark.parametrize("chunk_size", [None, 2])
def test_input_tangents_in_each_form(chunk_size):
    a, b, a_dot, b_dot = torch.randn(3), torch.randn(3), torch.randn(4, 3), torch.randn(4, 3)
    by_a, by_b = 2 * a_dot * b.sin(), 2 * a * b.cos() * b_dot

    def tangent(args, kwargs, given):
        return batched_jvp(Product(), {}, args, kwargs, input_tangents=given, chunk_size=chunk_size)[1]

    assert_close(tangent(a, {"b": b}, a_dot), by_a)
    assert_close(tangent((a.clone(), b), None, (None, b_dot)), by_b)
    assert_close(tangent([a], {"b": b}, {0: a_dot, "b": b_dot}), by_a + by_b)
    assert_close(tangent((b, b), None, (a_dot, b_dot)), by_a + 2 * b * b.cos() * b_dot)


def test_a_pending_bias_is_added_once_for_each_reader():
    def func(m, x):
        h = m.layer(x)
        return h.tanh() + h + h.sigmoid()

    model, x = Net(func, layer=nn.Linear(3, 3)), torch.randn(4, 3)
    v = directions(dict(model.named_parameters()))
    h, h_dot = model.layer(x), x @ v["layer.weight"].mT + v["layer.bias"][:, None]
    slope = 2 - h.tanh() ** 2 + h.sigmoid() * (1 - h.sigmoid())
    assert_close(batched_jvp(model, v, x)[1], slope * h_dot)


def test_results_are_the_callers_to_keep():
    model, v = Net(lambda m, x: m.w, w=(2,)), {"w": torch.ones(3, 2)}
    for result in batched_jvp(model, v, [None]):
        result.zero_()
    assert model.w.all()
    assert v["w"].all()


def test_a_function_without_a_forward_mode_is_named():
    model = Net(lambda m, x: torch.pdist(m.w + x), w=(2, 2))
    with pytest.raises(UnsupportedOpError, match=r"pdist.*forward mode"):
        batched_jvp(model, {"w": torch.ones(1, 2, 2)}, torch.ones(2, 2))


X, V = torch.ones(4, 3), {"bias": torch.ones(5, 2)}


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"tangents": {"wait": torch.ones(5, 2)}}, ValueError, "wait"),
        ({"tangents": {"bias": torch.ones(2)}}, ValueError, "bias"),
        ({"tangents": {"bias": torch.ones(5, 2, dtype=torch.int64)}}, TypeError, "bias"),
        ({"tangents": {}}, ValueError, "number of directions"),
        ({"tangents": [V]}, TypeError, "tangents"),
        ({"input_tangents": torch.ones(4, 4, 3)}, ValueError, "number of directions"),
        ({"input_tangents": {"mask": X}}, ValueError, "mask"),
        ({"args": [Moments(X, X)]}, TypeError, "Moments"),
        ({"chunk_size": 0}, ValueError, "chunk_size"),
        ({"output": torch.argmax}, TypeError, "floating-point"),
    ],
)
def test_bad_jvp_arguments_are_named(options, error, message):
    with pytest.raises(error, match=message):
        batched_jvp(**{"model": nn.Linear(3, 2), "tangents": V, "args": X} | options)


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"cotangents": torch.ones(4, 2)}, ValueError),
        ({"names": ["x"]}, ValueError),
        ({"names": "bias"}, TypeError),
    ],
)
def test_bad_vjp_arguments_are_named(options, error):
    with pytest.raises(error, match=next(iter(options))):
        batched_vjp(**{"model": nn.Linear(3, 2), "cotangents": torch.ones(5, 4, 2), "args": X} | options)

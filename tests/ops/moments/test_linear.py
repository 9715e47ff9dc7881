import itertools

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from tests.support.costs import flops
from uqkernels.ops.moments import factors
from uqkernels.ops.moments.linear import linear_moments

NAMES = ("mean", "var", "weight", "bias", "weight_var", "bias_var")


def arguments(dtype=torch.float64, batch=(2, 3)):
    torch.manual_seed(0)
    shapes = ((*batch, 5), (*batch, 5), (4, 5), (4,), (4, 5), (4,))
    return {
        name: (torch.rand(shape) + 0.1 if "var" in name else torch.randn(shape)).to(dtype)
        for name, shape in zip(NAMES, shapes, strict=True)
    }


def positional(*tensors):
    return tuple(linear_moments(**dict(zip(NAMES, tensors, strict=True))))


def test_agrees_with_monte_carlo():
    a, n = arguments(batch=(3,)), 100_000
    x, w, b = (
        a[mean] + a[var].sqrt() * torch.randn(n, *a[mean].shape)
        for mean, var in (("mean", "var"), ("weight", "weight_var"), ("bias", "bias_var"))
    )
    y = x @ w.mT + b[:, None]
    mean, var = linear_moments(**a)
    assert ((mean - y.mean(0)).abs() < 4 * y.std(0) / n**0.5).all()
    assert ((var - y.var(0)).abs() < 4 * (y - y.mean(0)).square().std(0) / n**0.5).all()


@pytest.mark.parametrize("given", list(itertools.product((False, True), repeat=3)))
def test_certain_terms_are_zeros_that_cost_nothing(given):
    a = arguments()
    absent = [name for name, on in zip(("var", "weight_var", "bias_var"), given, strict=True) if not on]
    out = linear_moments(**a | dict.fromkeys(absent))
    assert (
        0 < flops(lambda: linear_moments(**a | dict.fromkeys(absent))) <= (1 + sum(given[:2])) * 2 * 6 * 5 * 4
    )
    assert_close(out, linear_moments(**a | {name: torch.zeros_like(a[name]) for name in absent}))


@pytest.mark.parametrize("batch", [(), (0,), (3,), (2, 0, 3), (2, 1, 3)])
def test_any_leading_dimensions(batch):
    a = arguments(batch=batch)
    second = (a["mean"] ** 2 + a["var"])[..., None, :] * (a["weight"] ** 2 + a["weight_var"])
    var = (second - (a["mean"][..., None, :] * a["weight"]) ** 2).sum(-1) + a["bias_var"]
    assert_close(tuple(linear_moments(**a)), (F.linear(a["mean"], a["weight"], a["bias"]), var))


@pytest.mark.parametrize("name", ["mean", "var", "weight_var", "bias_var"])
def test_broadcasting_and_strides(name):
    a = {key: x.repeat_interleave(2, -1)[..., ::2] for key, x in arguments().items()}
    scalar = torch.tensor(0.3, dtype=torch.float64)
    dense = {key: x.contiguous() for key, x in (a | {name: scalar.expand_as(a[name])}).items()}
    assert_close(linear_moments(**a | {name: scalar}), linear_moments(**dense))


@pytest.mark.parametrize(
    ("name", "index", "poisoned"),
    [("var", (1, 2), (1,)), ("weight_var", (1, 2), (..., 1)), ("bias_var", 1, (..., 1))],
)
def test_negative_variance_gives_nan_where_it_enters(name, index, poisoned):
    a = arguments(batch=(3,))
    a[name][index] = -1e-9
    expected = torch.zeros(3, 4, dtype=torch.bool)
    expected[poisoned] = True
    assert torch.equal(linear_moments(**a).var.isnan(), expected)


@pytest.mark.parametrize("half", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("has_bfloat16", [False, True])
def test_tiny_variances_survive_half_precision(monkeypatch, half, autocast, has_bfloat16):
    monkeypatch.setattr(factors, "has_bfloat16_products", lambda device: has_bfloat16)
    a = {name: 1e-10 * x if "var" in name else x.to(half) for name, x in arguments(torch.float32).items()}
    wide = {name: x.float() for name, x in a.items()}
    with torch.autocast("cpu", half, enabled=autocast):
        mean, var = linear_moments(**(wide | {"mean": a["mean"]} if autocast else a))
    assert mean.dtype == half
    exact = linear_moments(**wide).var
    # Two factors, a product and a sum are each rounded to 8 bits.
    assert_close(var, exact, rtol=4 * 2**-8 if has_bfloat16 else 1e-5, atol=0)
    assert torch.equal(var, var.bfloat16().float()) == has_bfloat16


def test_float16_variance_keeps_its_dtype_except_under_autocast():
    mean, weight, weight_var = (torch.full((1, 1), x, dtype=torch.float16) for x in (1024, 1, 2**-10))
    assert_close(linear_moments(mean, None, weight, weight_var=weight_var).var, mean)
    with torch.autocast("cpu", torch.float16):
        assert_close(linear_moments(mean, None, weight, weight_var=weight_var).var, mean.float())


def test_derivatives():
    inputs = [x.requires_grad_() for x in arguments(batch=(2,)).values()]
    assert torch.autograd.gradcheck(positional, inputs, check_forward_ad=True, check_batched_grad=True)
    assert torch.autograd.gradgradcheck(positional, inputs)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("slot", range(6))
def test_vmap_over_each_argument(slot):
    inputs = list(arguments().values())

    def call(x):
        return positional(*inputs[:slot], x, *inputs[slot + 1 :])

    batch = torch.stack([inputs[slot], 2 * inputs[slot]])
    assert_close([x[1] for x in torch.vmap(call)(batch)], list(call(batch[1])))


def test_compiles_once_for_all_batch_sizes():
    compiled = torch.compile(positional, fullgraph=True, dynamic=True, backend="aot_eager")
    for batch, stance in (((2, 3), "default"), ((7, 6), "fail_on_recompile")):
        inputs = arguments(batch=batch).values()
        with torch.compiler.set_stance(stance):
            assert_close(compiled(*inputs), positional(*inputs))


def test_export_inference_mode_and_meta():
    class Layer(torch.nn.Module):
        def forward(self, *tensors):
            return positional(*tensors)

    inputs = tuple(arguments().values())
    expected = positional(*inputs)
    assert_close(torch.export.export(Layer(), inputs).module()(*inputs), expected)
    with torch.inference_mode():
        assert_close(positional(*inputs), expected)
    assert [x.shape for x in positional(*(x.to("meta") for x in inputs))] == [(2, 3, 4)] * 2


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize(
    ("spoil", "error"),
    [
        (lambda x: x[..., :3], ValueError),
        (lambda x: x.long(), TypeError),
        (lambda x: x.tolist(), TypeError),
    ],
)
def test_bad_arguments_are_named(name, spoil, error):
    a = arguments() | ({"var": None} if name == "mean" else {})
    with pytest.raises(error, match=rf"\b{name}\b"):
        linear_moments(**a | {name: spoil(a[name])})


@pytest.mark.parametrize("name", NAMES[1:])
def test_wrong_device_is_named(name):
    a = arguments()
    with pytest.raises(ValueError, match=rf"^{name} "):
        linear_moments(**a | {name: a[name].to("meta")})

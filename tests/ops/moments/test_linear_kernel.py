"""`linear_moments` with an activation, and its kernels, against dense algebra in float64."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import uqkernels as uq
from tests.conftest import TRITON
from tests.support.ops import LAYOUTS
from uqkernels.backends.cpu import native
from uqkernels.backends.reference.moments.activations import WITHOUT_PARAMETER
from uqkernels.ops.moments import factors, linear

VARIANCES = "var", "weight_var", "bias_var"


def draw(device, batch=(3,), features=5, width=4):
    shapes = {"mean": (*batch, features), "weight": (width, features), "bias": (width,)}
    means = {name: torch.randn(shape) / 2 for name, shape in shapes.items()}
    variances = {
        name: 0.1 * torch.rand(shape) for name, shape in zip(VARIANCES, shapes.values(), strict=True)
    }
    return {name: x.to(device) for name, x in (means | variances).items()}


def definition(given):
    """For independent factors, Var Σ xw = Σ (E x²·E w² − μ²w²)."""
    a = {name: 0 if x is None else x.double() for name, x in given.items()}
    x, w = (a["mean"] + 0 * a["var"])[..., None, :], a["weight"]
    second = (a["mean"] ** 2 + a["var"])[..., None, :] * (w**2 + a["weight_var"])
    return (x * w).sum(-1) + a["bias"], (second - x**2 * w**2).sum(-1) + a["bias_var"]


def assert_right(a):
    with torch.no_grad():
        (mean, var), expected = uq.linear_moments(**a), definition(a)
    assert_close(mean.double(), expected[0], rtol=1e-5, atol=1e-5)
    assert_close(var.double(), expected[1], rtol=1e-5, atol=0)
    assert_right_gradients(a, [name for name, x in a.items() if x is not None])


def assert_right_gradients(a, names, layer=None, exact=definition, tolerance=1e-5):
    a = {name: x if x is None else x.detach().requires_grad_(name in names) for name, x in a.items()}
    results = uq.linear_moments(**a) if layer is None else layer(a), exact(a)
    given = [torch.randn_like(x) for x in results[0]]
    losses = (sum((x * g).sum() for x, g in zip(out, given, strict=True)) for out in results)
    got, expected = (torch.autograd.grad(loss, [a[name] for name in names]) for loss in losses)
    for name, x, y in zip(names, got, expected, strict=True):
        size = y.abs().max().item() if y.numel() else 0
        assert_close(x, y, rtol=0, atol=tolerance * max(size, 1), msg=lambda m, name=name: f"{name}: {m}")


def test_any_term_may_be_absent(kernel):
    for count in range(5):
        for absent in itertools.combinations((*VARIANCES, "bias"), count):
            assert_right(draw(kernel.device) | dict.fromkeys(absent))


@pytest.mark.parametrize(
    "sizes",
    [((), 1, 1), ((2, 0), 5, 4), ((3,), 0, 4), ((3,), 5, 0), ((2, 70), 70, 65), ((1160,), 2, 65)],
    ids=str,
)
def test_any_size(kernel, sizes):
    assert_right(draw(kernel.device, *sizes))


@pytest.mark.parametrize("sizes", [((7,), 530, 21), ((5,), 21, 530), ((650,), 33, 50)], ids=str)
@pytest.mark.parametrize("instruction_set", native.INSTRUCTION_SETS)
def test_several_blocks_give_the_same_bits_on_any_threads(monkeypatch, instruction_set, sizes):
    monkeypatch.setattr(native, "kernels", native.INSTRUCTION_SETS[instruction_set])
    a = draw("cpu", *sizes)
    assert_right(a)
    results = []
    for threads in 1, 3:
        monkeypatch.setattr(torch, "get_num_threads", lambda threads=threads: threads)
        results.append(uq.linear_moments(**a, activation="gelu"))
    assert_close(*results, rtol=0, atol=0)
    assert_close(results[0], uq.gelu_moments(*uq.linear_moments(**a)))


def test_any_one_gradient_may_be_asked_for(kernel):
    a = draw(kernel.device)
    for name in a:
        assert_right_gradients(a, [name])


def test_a_large_layer_takes_torch_s_products_where_they_are_as_fast(monkeypatch):
    monkeypatch.setattr(linear, "_torch_lacks_avx512", lambda: False)
    monkeypatch.setattr(linear, "SMALL_LAYER", 19)
    monkeypatch.delattr("uqkernels.backends.cpu.linear_forward")
    for absent in [], ["var"], ["weight_var"]:
        assert_right(draw("cpu") | dict.fromkeys(absent))


def test_gradients_through_products_in_bfloat16(kernel, monkeypatch):
    monkeypatch.setattr(factors, "has_bfloat16_products", lambda device: True)
    a = {name: x if name in VARIANCES else x.bfloat16() for name, x in draw(kernel.device, (3,), 37).items()}
    assert_right_gradients(a, list(a), tolerance=0.03)


def test_any_strides_and_broadcasting(kernel):
    a = draw(kernel.device, (2, 2, 3))
    for name in "sliced_rows", "every_other", "unaligned", "lazily_negated":
        assert_right({key: LAYOUTS[name](x) for key, x in a.items()})
    assert_right({key: LAYOUTS["transposed"](x) if x.dim() > 1 else x for key, x in a.items()})
    assert_right(
        a | {"var": a["var"][0, 0, 0, 0], "weight_var": a["weight_var"][:, :1], "bias": a["bias"][:1]}
    )
    assert_right(a | {"mean": a["mean"][0, :, :1]})


@pytest.mark.parametrize("activation", WITHOUT_PARAMETER)
def test_the_activation_follows_the_layer(kernel, activation):
    a = draw(kernel.device)
    name, *form = activation.split("_tanh")
    with uq.use_backend("reference"):
        expected = getattr(uq, f"{name}_moments")(*definition(a), *["tanh"] * len(form))
    for op in uq.linear_moments, uq.reference.linear_moments:
        assert_close(op(**a, activation=activation), expected, rtol=1e-4, atol=1e-6, check_dtype=False)


def test_relu_of_a_gaussian_layer_agrees_with_monte_carlo(kernel):
    a, n = draw(kernel.device) | {"weight_var": None, "bias_var": None}, 50_000
    y = F.linear(
        a["mean"] + a["var"].sqrt() * torch.randn(n, 3, 5).to(kernel.device), a["weight"], a["bias"]
    ).relu()
    mean, var = uq.linear_moments(**a, activation="relu")
    assert ((mean - y.mean(0)).abs() < 5 * y.std(0) / n**0.5 + 1e-5).all()
    assert ((var - y.var(0)).abs() < 5 * (y - y.mean(0)).square().std(0) / n**0.5 + 1e-5).all()


@pytest.mark.parametrize("activation", [None, "relu"])
def test_a_negative_variance_gives_nan_where_it_enters(kernel, activation):
    for name, entered in zip(VARIANCES, (1, (..., 1), (..., 1)), strict=True):
        a, expected = draw(kernel.device), torch.zeros(3, 4, dtype=torch.bool, device=kernel.device)
        a[name][(1, 2)[: a[name].dim()]], expected[entered] = -1e-9, True
        assert torch.equal(uq.linear_moments(**a, activation=activation).var.isnan(), expected)


@pytest.mark.parametrize("half", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("autocast", [False, True])
def test_half_means_keep_tiny_variances(kernel, half, autocast):
    a = {name: 1e-10 * x if name in VARIANCES else x.to(half) for name, x in draw(kernel.device).items()}
    a["weight"] = a["weight"].float() if autocast else a["weight"]
    with torch.autocast(kernel.device, half, enabled=autocast):
        mean, var = uq.linear_moments(**a)
        assert [x.dtype for x in uq.linear_moments(**a, activation="gelu")] == [half, torch.float32]
    assert_close(mean, definition(a)[0].to(half))
    assert_close(var, definition(a)[1].float(), rtol=4 * 2**-8, atol=0)  # Its products are in bfloat16.


class Layer(torch.nn.Module):
    def forward(self, a):
        return tuple(uq.linear_moments(**a, activation="tanh"))


@pytest.mark.integration
def test_it_is_one_kernel_in_eager_compiled_and_exported_code(kernel, launches):
    a = draw(kernel.device)
    torch.compiler.reset()
    compiled = torch.compile(Layer(), fullgraph=True, dynamic=True, backend="aot_eager")

    def exactly(a):
        return tuple(uq.reference.tanh_moments(*definition(a)))

    for version in Layer(), compiled, torch.export.export(Layer(), (a,)).module():
        launches.clear()
        assert_close(version(a), exactly(a), rtol=1e-4, atol=1e-6, check_dtype=False)
        assert launches == ["forward"]
        assert_right_gradients(a, list(a), version, exactly, tolerance=1e-3)


@pytest.mark.skipif(not TRITON, reason="needs Triton")
def test_the_kernel_runs_only_where_triton_is_forced(monkeypatch):
    from uqkernels.backends import triton as backend

    a, calls = draw(TRITON[0].device), []
    monkeypatch.setattr(backend, "linear_forward", lambda a, *outputs: calls.append(a.activation))
    uq.linear_moments(**a, activation="relu")
    with uq.use_backend("triton"):
        uq.linear_moments(**a, activation="silu")
    assert calls == ["silu"]


@pytest.mark.parametrize("activation", ["swish", torch.relu, ["relu"]])
def test_an_unknown_activation_is_named(activation):
    with pytest.raises(ValueError, match=r"^activation "):
        uq.linear_moments(**draw("cpu"), activation=activation)

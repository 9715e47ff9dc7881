"""Frozen, compiled and exported predictors take the shortcuts of an eager call, and keep its bound."""

import copy
import io

import pytest
import torch
from torch import nn
from torch.export import Dim
from torch.testing import assert_close

import uqkernels as uq
from tests.support.models.hard_to_round import HARD, Step, convolutions, needs_bytes, readings
from uqkernels.backends import cpu, int8
from uqkernels.estimators import tangents

pytestmark = [pytest.mark.integration, needs_bytes]


def wide_enough():
    """Only tokens whose first feature is positive count, so the others have no gradient."""

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = nn.Sequential(nn.Linear(4, 260), nn.Tanh(), nn.Linear(260, 260), nn.Tanh())
            self.head = nn.Linear(260, 2)

        def forward(self, x):
            return self.head((self.layers(x) * (x[..., :1] > 0)).mean(1))

    return Model().eval()


def served(predictor, how, x):
    """A function that gives the variance, for any batch and length."""
    if how == "compiled":
        compiled = torch.compile(
            lambda x: predictor(x).var, backend="aot_eager", fullgraph=True, dynamic=True
        )
        return torch.no_grad()(compiled)
    module = predictor.freeze()
    if how == "exported":
        sizes = ({0: Dim.DYNAMIC, 1: Dim.DYNAMIC},)
        torch.export.save(torch.export.export(module, (x,), dynamic_shapes=(sizes,)), file := io.BytesIO())
        module = torch.export.load(file).module()
    return lambda x: module(x)["var"]


@pytest.mark.parametrize(
    ("method", "how"),
    [
        *(("adjoint", how) for how in ("frozen", "compiled", "exported")),
        *((method, "frozen") for method in ("moments", "tangents")),
    ],
)
@pytest.mark.sampled(1)
def test_a_graph_rounds_where_an_eager_call_does(rounded, method, how, monkeypatch):
    monkeypatch.setattr(tangents, "FEWEST_ROUNDED_DRAWS", 2)
    model, options = wide_enough(), {"num_samples": 2} if method == "tangents" else {}
    predictor = uq.Predictor(
        model, uq.DiagonalPosterior.relative(model, 0.05), method, precision="fast", **options
    )
    graph = served(predictor, how, torch.randn(3, 5, 4))
    seen = []
    for shape in (3, 5), (6, 64), (2, 7), (9, 40):
        x = torch.randn(*shape, 4)
        rounded.clear()
        expected, eager_kernels = predictor(x).var.detach(), set(rounded)
        rounded.clear()
        # A last bit in which the two differ can move a few bytes by one.
        assert_close(graph(x), expected, rtol=1e-3, atol=0)
        assert rounded == eager_kernels
        seen.append(eager_kernels)
    assert "product" in seen[1]
    assert method == "tangents" or not seen[0]


def test_the_default_call_of_a_classifier(rounded):
    model, x = wide_enough(), torch.randn(6, 64, 4)
    predictor = uq.Predictor(model, uq.DiagonalPosterior.relative(model, 0.05), likelihood="classification")
    got = predictor.freeze()(x)["mutual_information"]
    assert rounded == {"product", "covariance"}
    assert_close(got, predictor(x).mutual_information(), rtol=1e-3, atol=0)


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.sampled(1)
def test_the_default_call_of_a_convolutional_network(rounded, layout):
    model, x = convolutions()
    posterior = uq.DiagonalPosterior.relative(model.to(memory_format=layout), 0.05)
    fast, full = (
        uq.Predictor(model, posterior, likelihood="classification", precision=name)
        for name in ("fast", "full")
    )
    got = fast.freeze()(x)["mutual_information"]
    assert rounded
    assert_close(got, full(x).mutual_information(), rtol=0.06, atol=0)


def test_inductor_compiles_the_default_call_with_its_fallback(rounded):
    """The statistics are views at several offsets of one tensor, which a branch cannot return."""
    model, x = wide_enough(), torch.randn(6, 64, 4)
    predictor = uq.Predictor(model, uq.DiagonalPosterior.relative(model, 0.05), likelihood="classification")
    frozen = predictor.freeze()
    got = torch.compile(frozen, fullgraph=True, dynamic=False)(x)
    assert rounded == {"product", "covariance"}
    assert_close(dict(got), dict(frozen(x)), rtol=1e-2, atol=1e-7)


def test_a_frozen_predictor_skips_dead_rows_and_packs_once_without_a_checksum(monkeypatch):
    model, x, calls = wide_enough(), torch.randn(6, 64, 4), []
    frozen = uq.Predictor(
        model, uq.DiagonalPosterior.relative(model, 0.05), "adjoint", precision="fast"
    ).freeze()
    frozen(x)
    product = int8.backward_product
    monkeypatch.setattr(
        int8, "backward_product", lambda a, w: calls.append(int(a.is_live.sum())) or product(a, w)
    )
    monkeypatch.setattr(int8, "packed_variances", None)
    monkeypatch.setattr(int8, "packed", None)
    monkeypatch.setattr(cpu, "checksum", None)
    frozen(x)
    assert calls == [int((x[..., 0] > 0).sum())]


def test_a_portable_graph_rounds_nothing(rounded):
    model, x = wide_enough(), torch.randn(6, 64, 4)
    posterior = uq.DiagonalPosterior.relative(model, 0.05)
    fast, full = (uq.Predictor(model, posterior, "adjoint", precision=name) for name in ("fast", "full"))
    assert_close(fast.freeze(portable=True)(x)["var"], full(x).var, rtol=1e-4, atol=0)
    assert not rounded


@pytest.mark.parametrize(
    ("kind", "how"),
    [
        *((kind, "frozen") for kind, (_, method) in HARD.items() if method == "adjoint"),
        *(("an offset before a rounded product", how) for how in ("compiled", "exported")),
    ],
)
@pytest.mark.sampled(1)
def test_the_bound_on_hard_inputs(rounded, kind, how):
    model, x, variances = HARD[kind][0]()
    posterior = uq.DiagonalPosterior(variances)
    truth = uq.Predictor(copy.deepcopy(model).double(), posterior, "adjoint")(x.double()).var
    var = served(uq.Predictor(model, posterior, "adjoint", precision="fast"), how, x)(x)
    assert ((var / truth).sqrt() - 1).abs().max() < 0.03
    assert rounded


@pytest.mark.parametrize("portable", [False, True])
def test_gram_matrices_give_way_where_their_terms_cancel(portable):
    model, x, variances = readings(256)
    posterior, x = uq.DiagonalPosterior(variances).compress(), x[:, :32] + 3000
    truth = uq.Predictor(copy.deepcopy(model).double(), posterior, "adjoint")(x.double()).var
    var = uq.Predictor(model, posterior, "adjoint").freeze(portable=portable)(x)["var"]
    assert ((var / truth).sqrt() - 1).abs().max() < 0.03


def test_a_graph_has_the_fused_kernels_of_tangents(monkeypatch):
    def attend(x):
        return nn.functional.scaled_dot_product_attention(*[x.unflatten(2, (2, 4)).transpose(1, 2)] * 3)

    model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 8), Step(attend), nn.Linear(4, 1)).eval()
    predictor = uq.Predictor(model, uq.DiagonalPosterior.relative(model, 0.05), "tangents", num_samples=3)
    frozen, calls = predictor.freeze(), set()
    for name in "dense_jvp", "attention_jvp":
        kernel = getattr(cpu, name)
        monkeypatch.setattr(cpu, name, lambda *a, f=kernel, n=name: calls.add(n) or f(*a))
    for shape, kernels in ((2, 3), {"attention_jvp"}), ((3, 20), {"attention_jvp", "dense_jvp"}):
        x = torch.randn(*shape, 4)
        expected = predictor(x).var
        calls.clear()
        assert_close(frozen(x)["var"], expected, rtol=1e-4, atol=1e-9)
        assert calls == kernels

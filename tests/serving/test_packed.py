"""Frozen weights in oneDNN's layout: the same numbers as torch's own ops, packed once, in every runtime."""

import copy
import gc
import io
import pickle

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import uqkernels as uq
from tests.support.models.served import check
from tests.support.models.zoo import Net, everywhere
from uqkernels.backends import onednn_internals as onednn
from uqkernels.engines.adjoint.chains.sums import CovarianceSum
from uqkernels.serving import packed

pytestmark = [
    pytest.mark.integration,
    pytest.mark.skipif(not onednn.has_kernels(torch.float32), reason="needs oneDNN on x86"),
]
DTYPES = [x for x in (torch.float32, torch.bfloat16, torch.float16) if onednn.has_kernels(x)]


@pytest.fixture(autouse=True)
def calls(monkeypatch):
    """The name of each call of oneDNN. Every vendor's CPU takes them."""
    monkeypatch.setattr(onednn, "has_faster_product", onednn.has_kernels)
    found = []
    for name in "packed_linear_weight", "linear", "packed_convolution_weight", "convolution":
        call = getattr(onednn, name)
        monkeypatch.setattr(onednn, name, lambda *a, name=name, call=call: found.append(name) or call(*a))
    return found


def near(got, expected):
    """`expected` is in float64."""
    atol = 8 * torch.finfo(got.dtype).eps * float(expected.nan_to_num(0, 0, 0).abs().max())
    assert_close(got.double(), expected, rtol=0, atol=atol, equal_nan=True)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("order", ["rows", "columns", "strided"])
@pytest.mark.parametrize("room", [1 << 40, 0], ids=["packed", "no room"])
def test_a_product(dtype, order, room, calls, monkeypatch):
    monkeypatch.setattr(packed, "available_bytes", lambda _: room)
    whole = torch.randn(301, 2 * 259).to(dtype)[:, ::2]
    matrix = {"rows": whole.contiguous(), "columns": whole.T.contiguous().T, "strided": whole}[order]
    x, bias = torch.randn(301, 131).to(dtype).T, torch.randn(259).to(dtype)
    x[3, 5], x[4, 300] = torch.nan, torch.inf
    near(packed.product(x, matrix, None), x.double() @ matrix.double())
    for each in bias, torch.randn(259, 2).to(dtype)[:, 0]:
        near(packed.product(x, matrix, each), x.double() @ matrix.double() + each)
    assert packed.product(x[:0], matrix, bias).shape == (0, 259)
    assert calls == ["packed_linear_weight"] * bool(room) + ["linear"] * 2 * bool(room or order != "strided")


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("geometry", [([1, 1], [1, 0], [1, 1], 1), ([2, 3], [1, 2], [2, 1], 2)], ids=str)
def test_a_convolution(dtype, geometry, calls):
    weight, bias = torch.randn(130, 66, 3, 2).to(dtype), torch.randn(130).to(dtype)
    for batch, side in (2, 7), (1, 12), (0, 7):
        images = torch.randn(batch, 66 * geometry[3], side, 5).to(dtype)
        got = torch.ops.uqkernels.packed_convolution("auto", images, weight, bias, *geometry)[0]
        expected = torch.conv2d(images.double(), weight.double(), bias.double(), *geometry)
        assert got.shape == expected.shape
        assert got.is_contiguous(memory_format=torch.channels_last)
        if batch:
            near(got, expected)
    assert calls == ["packed_convolution_weight", "convolution", "convolution"]


def test_a_weight_that_changes_or_needs_a_gradient_is_followed():
    x, matrix = torch.randn(64, 256), torch.randn(256, 256)
    packed.product(x, matrix, None)
    matrix.numpy()[0] += 1
    near(packed.product(x, matrix, None), x.double() @ matrix.double())
    out = torch.ops.uqkernels.packed_product("auto", x.requires_grad_(), matrix, None, None)[0]
    assert_close(torch.autograd.grad(out.sum(), x)[0], matrix.sum(1).expand_as(x), rtol=1e-4, atol=1e-4)


def wide():
    model = nn.Sequential(nn.Linear(256, 320), nn.Tanh(), nn.Linear(320, 256), nn.Linear(256, 1)).eval()
    return uq.Predictor(model, everywhere(model), "adjoint", precision="full")


def saved_and_loaded(frozen):
    file, batch = io.BytesIO(), {0: torch.export.Dim("batch")}
    torch.export.save(torch.export.export(frozen, (torch.randn(3, 256),), dynamic_shapes=[(batch,)]), file)
    return torch.export.load(file).module()


WAYS = {
    "eager": lambda frozen: frozen,
    "copied": lambda frozen: pickle.loads(pickle.dumps(copy.deepcopy(frozen))),
    "compiled": lambda frozen: torch.compile(frozen, fullgraph=True, dynamic=True, backend="aot_eager"),
    "exported": saved_and_loaded,
}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.sampled(1)
def test_a_frozen_predictor_packs_each_weight_once(way, calls):
    predictor = wide()
    frozen = predictor.freeze()
    if way == "copied":
        frozen(torch.randn(64, 256))
    served = WAYS[way](frozen)
    expected = [(x, predictor(x)) for x in (torch.randn(batch, 256) for batch in (70, 2, 90))]
    calls.clear()
    for x, prediction in expected:
        check(served(x), prediction, rtol=1e-4)
    # Two products forward, one back, and two with variances. Two rows are too few.
    assert (calls.count("packed_linear_weight"), calls.count("linear")) == (5, 10)
    assert not frozen.state_dict()


def test_an_exact_backward_product_is_packed_and_skips_zero_rows(monkeypatch):
    monkeypatch.setattr(CovarianceSum, "may_chain", lambda _: False)
    layers = {"first": nn.Linear(4, 256), "wide": nn.Linear(256, 256)}
    model = Net(lambda m, x: m.wide(m.first(x).tanh())[:, 1::2, :1].sum(1), **layers).eval()
    predictor = uq.Predictor(model, everywhere(model), "adjoint", precision="full")
    rows, linear, x = [], onednn.linear, torch.randn(3, 50, 4)
    expected = predictor(x)
    monkeypatch.setattr(onednn, "linear", lambda x, *rest: rows.append(x.shape[-2]) or linear(x, *rest))
    check(predictor.freeze()(x), expected, rtol=1e-4)
    assert rows == [150, 75]


def test_packed_weights_are_freed_and_a_portable_graph_has_none(calls):
    gc.collect()
    predictor, x, before = wide(), torch.randn(70, 256), len(packed._held_bytes)
    predictor.freeze(portable=True)(x)
    assert not calls
    frozen = predictor.freeze()
    frozen(x)
    assert len(packed._held_bytes) > before
    del frozen
    gc.collect()
    assert len(packed._held_bytes) == before


def test_convolutions_are_packed_if_their_channels_are_last(calls):
    layers = nn.Conv2d(3, 96, 1), nn.ReLU(), nn.Conv2d(96, 96, 3, 2), nn.Flatten(), nn.Linear(384, 1)
    model = nn.Sequential(*layers).eval()
    predictor = uq.Predictor(model, everywhere(model), "adjoint", precision="full")
    frozen, x = predictor.freeze().to(memory_format=torch.channels_last), torch.randn(3, 3, 5, 6)
    for served in frozen, torch.compile(frozen, fullgraph=True, dynamic=False, backend="aot_eager"):
        check(served(x), predictor(x), rtol=1e-4)
    assert calls == ["packed_convolution_weight", "convolution", "convolution"]

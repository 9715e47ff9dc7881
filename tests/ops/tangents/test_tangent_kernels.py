"""The CPU's kernels for the tangents of small layers and of attention, against torch.func in float64."""

import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import uqkernels as uq
from tests.support.models.zoo import Net
from uqkernels.backends import cpu


@pytest.fixture
def chains(target, monkeypatch):
    """The number of layers in each chain that the kernel was given."""
    if target.backend != "cpu":
        pytest.skip("only the CPU has this kernel")
    lengths, kernel = [], cpu.dense_jvp
    monkeypatch.setattr(cpu, "dense_jvp", lambda *a: lengths.append(len(a[1])) or kernel(*a))
    return lengths


def check(model, x, names=None, with_input=False):
    tangents = {
        k: torch.randn(3, *w.shape) for k, w in model.named_parameters() if names is None or k in names
    }
    x_dot = torch.randn(3, *x.shape) * with_input
    wide = copy.deepcopy(model).double()
    weights = {k: w for k, w in wide.named_parameters() if k in tangents}

    def push(t, d):
        return torch.func.jvp(
            lambda w, x: torch.func.functional_call(wide, w, x * 1), (weights, x.double()), (t, d)
        )[1]

    want = torch.vmap(push)({k: t.double() for k, t in tangents.items()}, x_dot.double())
    with torch.no_grad():
        got = uq.batched_jvp(model, tangents, x.clone(), input_tangents=x_dot if with_input else None)[1]
    assert_close(got.double(), want, rtol=0, atol=2e-5 * float(want.detach().abs().max()))


@pytest.mark.parametrize("rows", [(24,), (5, 15)], ids=str)
@pytest.mark.parametrize("with_input", [False, True])
def test_a_whole_network_is_one_chain(chains, rows, with_input):
    layers = nn.Linear(8, 100), nn.Tanh(), nn.Linear(100, 37), nn.GELU(), nn.Linear(37, 1, bias=False)
    check(nn.Sequential(*layers), torch.randn(*rows, 8), with_input=with_input)
    assert chains == [3]


@pytest.mark.parametrize("names", [["0.weight"], ["0.weight", "3.bias"], ["2.weight"]], ids=str)
def test_some_parameters_are_certain(chains, names):
    layers = nn.Linear(3, 19), nn.LeakyReLU(0.2), nn.Linear(19, 256), nn.Linear(256, 35), nn.ReLU(), nn.Tanh()
    check(nn.Sequential(*layers), torch.randn(40, 3), names)
    assert len(chains) == 1


def test_a_value_with_many_readers_is_computed_at_most_twice(chains):
    def forward(m, x):
        h = m.first(x).tanh()
        return h + m.a(h) * m.b(h) + m.c(h)

    check(Net(forward, **{name: nn.Linear(9, 9) for name in ("first", "a", "b", "c")}), torch.randn(30, 9))
    assert sorted(chains) == [1, 1, 1, 2]


def test_a_later_write_to_the_input_changes_nothing(chains):
    model, x = Net(lambda m, x: (m.layer(x), x.zero_())[0], layer=nn.Linear(4, 5)), torch.randn(30, 4)
    tangent = torch.randn(2, 5, 4)
    assert_close(
        uq.batched_jvp(model.requires_grad_(False), {"layer.weight": tangent}, x.clone())[1], x @ tangent.mT
    )
    assert chains == [1]


@pytest.mark.parametrize("sizes", [(1, 50, 64, 64), (3, 7, 5, 40), (70, 45, 33, 17)], ids=str)
@pytest.mark.parametrize("given", ["qkv", "q", "k", "v"])
@pytest.mark.parametrize("mask", ["none", "causal", "boolean"])
def test_attention_s_tangents(chains, sizes, given, mask):
    queries, keys, features, width = sizes
    shapes = (2, queries, 4, features), (2, keys, 2, features), (2, keys, 2, width)
    primals = [torch.randn(shape).transpose(1, 2) for shape in shapes]
    dots = [torch.randn(2, *x.shape) * (name in given) for name, x in zip("qkv", primals, strict=True)]
    sees = torch.ones(queries, keys, dtype=torch.bool)
    sees = sees.tril() if mask == "causal" else sees
    if mask == "boolean":
        sees = (torch.rand(2, 1, queries, keys) < 0.7).index_fill(3, torch.tensor(2), True)

    def attention(q, k, v):
        scores = q @ k.repeat_interleave(2, 1).mT / features**0.5
        return scores.masked_fill(~sees, -torch.inf).softmax(-1) @ v.repeat_interleave(2, 1)

    wide = tuple(x.double() for x in primals)
    want = torch.vmap(lambda *t: torch.func.jvp(attention, wide, t), out_dims=(None, 0))(
        *(x.double() for x in dots)
    )
    own = [x if name in given else None for name, x in zip("qkv", dots, strict=True)]
    options = {"is_causal": mask == "causal", "enable_gqa": True}
    got = uq.attention_jvp(*primals, *own, sees if mask == "boolean" else None, **options)
    assert_close([x.double() for x in got], want, rtol=1e-4, atol=2e-5)

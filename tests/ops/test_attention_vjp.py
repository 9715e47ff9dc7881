"""Attention's backward kernel, against autograd through torch's own attention in float64."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import uqkernels as uq
from tests.support.models.zoo import Net, assert_near, everywhere
from uqkernels.backends import cpu
from uqkernels.backends.interface.chains import AttentionVjp
from uqkernels.ops.chains.attention import attention_vjp


@pytest.fixture
def each_cpu(target):
    if target.backend not in ("cpu", "reference"):
        pytest.skip("only the CPU has this kernel")


def operands(queries=70, keys=37, key_heads=4, dtype=torch.float32, examples=2):
    """Heads lie after the tokens in memory, and the values have no dense rows."""
    q = torch.randn(examples, queries, 4, 19).transpose(1, 2)
    k, v = torch.randn(examples, key_heads, keys, 19), torch.randn(examples, key_heads, 35, keys).mT
    tensors = (x.to(dtype) for x in (torch.randn(3, examples, 4, queries, 35), q, k, v))
    return AttentionVjp(*tensors, None, False, 0.3)


def check(a, tolerance=2e-5):
    leaves = [x.double().requires_grad_() for x in a[1:4]]
    bias = None if a.bias is None else a.bias.double()
    out = F.scaled_dot_product_attention(*leaves, bias, is_causal=a.is_causal, scale=a.scale, enable_gqa=True)
    expected = torch.autograd.grad(out, leaves, a.grads.double(), is_grads_batched=True)
    for got, each in zip(attention_vjp(a), expected, strict=True):
        assert got.dtype == a.grads.dtype
        assert_near(got, each, tolerance)


@pytest.mark.parametrize("sizes", [(70, 37, 4), (1, 3, 2), (33, 70, 1)])
def test_masks_and_shared_heads(each_cpu, sizes):
    a = operands(*sizes)
    check(a)
    check(a._replace(is_causal=sizes[0] > 1))
    bias = torch.randn(2, 1, *sizes[:2])
    bias[0, :, 0], bias[1, :, :, -1] = -torch.inf, -torch.inf
    check(a._replace(bias=bias))


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.bfloat16, 1e-2), (torch.float16, 2e-3)])
def test_half_types(each_cpu, dtype, tolerance):
    check(operands(dtype=dtype)._replace(bias=torch.randn(1, 37).to(dtype)), tolerance)


def test_queries_without_a_gradient_are_not_read():
    a = operands()._replace(is_causal=True)
    a.grads[0, :, :, :5], a.grads[1:, :, :, :9], a.grads[:, 0, :, 20:] = 0, 0, 0
    check(a)
    expected = attention_vjp(a)
    a.q[:, :, :5], a.q[0, :, 20:] = torch.nan, torch.nan
    assert_close(attention_vjp(a), expected)


def test_a_nan_stays_in_its_head(each_cpu):
    a = operands()
    a.k[0, 1, 2, 3] = torch.nan
    for grad in attention_vjp(a):
        assert grad.isnan().flatten(3).any(3).nonzero()[:, 1:].unique(dim=0).tolist() == [[0, 1]]


@pytest.mark.parametrize("sizes", [{"examples": 0}, {"queries": 0}, {"keys": 0}])
def test_empty_operands_give_zeros(sizes):
    a = operands(**sizes)
    assert_close(attention_vjp(a), tuple(torch.zeros(3, *x.shape) for x in a[1:4]))


def test_it_traces_and_refuses_other_shapes():
    a = operands(5, 3)
    torch.library.opcheck(torch.ops.uqkernels.attention_vjp.default, ("auto", *a))
    with pytest.raises(ValueError, match="disagree"):
        attention_vjp(a._replace(v=a.v[:, :, 1:]))


@pytest.mark.parametrize("key_heads", [2, 1])
def test_the_adjoint_takes_the_kernels_in_bfloat16(key_heads, monkeypatch):
    def forward(m, x):
        q, k = (F.gelu(layer(x)).unflatten(2, (-1, 8)).transpose(1, 2) for layer in (m.q, m.k))
        return F.scaled_dot_product_attention(q, k, k, enable_gqa=True)[:, 1, 0, :3]

    model = Net(forward, q=nn.Linear(4, 16), k=nn.Linear(4, 8 * key_heads)).bfloat16()
    x, posterior = torch.randn(3, 6, 4).bfloat16(), everywhere(model.float())
    predictor, calls = uq.Predictor(model.bfloat16(), posterior, "adjoint"), []
    predictor(x)
    for name in "attention_vjp", "activation_jvp":
        kernel = getattr(cpu, name)
        monkeypatch.setattr(cpu, name, lambda *a, f=kernel, n=name: calls.append(n) or f(*a))
    got = predictor(x[:2]).cov
    assert calls == ["attention_vjp", "activation_jvp", "activation_jvp"]
    assert_near(got, uq.Predictor(model.double(), posterior, "adjoint")(x[:2].double()).cov, 0.05)

"""Chains of small steps in one kernel, against the Jacobian that autograd gives in float64."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

from tests.support.models.zoo import (
    Net,
    assert_near,
    everywhere,
    in_float32,
    jacobians,
    on,
    prepared,
    true_covariance,
)
from uqkernels.backends import cpu
from uqkernels.backends.cpu import native
from uqkernels.backends.interface.chains import ChainStep
from uqkernels.backends.reference import chains as reference
from uqkernels.engines.adjoint import covariance
from uqkernels.ops.chains.covariance import chain_covariance
from uqkernels.posteriors.diagonal import DiagonalPosterior
from uqkernels.predictor import Predictor


def mlp(batch):
    layers = nn.Linear(5, 49), nn.ReLU(), nn.Linear(49, 33), nn.ELU(), nn.BatchNorm1d(33), nn.Linear(33, 6)
    return on(nn.Sequential(*layers), batch, 5)


def residual(memory_format):
    def forward(m, x):
        x = m.stem(x.contiguous(memory_format=memory_format)).relu()
        x = F.silu(m.body(x) + m.shortcut(x))
        return m.head(F.adaptive_avg_pool2d(x, 1).flatten(1))

    first = nn.Conv2d(17, 35, (3, 2), 2, (1, 0), bias=False), nn.BatchNorm2d(35), nn.ReLU()
    body = nn.Sequential(*first, nn.Conv2d(35, 9, 3, padding=2, dilation=2))
    stem, shortcut = nn.Conv2d(2, 17, 3, padding=1), nn.Conv2d(17, 9, 1, 2)
    return on(Net(forward, stem=stem, body=body, shortcut=shortcut, head=nn.Linear(9, 6)), 2, 2, 13, 10)


def signal():
    layers = nn.Conv1d(1, 3, 4, 3), nn.Tanh(), nn.Conv1d(3, 2, 2, dilation=2), nn.Flatten(), nn.Linear(8, 6)
    return on(nn.Sequential(*layers), 3, 1, 20)


def encoder(tokens, pool, mask=None, is_causal=False):
    def forward(m, x):
        x = m.first(x) * 0.5 + m.positions
        q, k, v = m.qkv(m.norm(x)).unflatten(-1, (6, -1)).transpose(1, 2).chunk(3, 1)
        bias = mask.to(q.dtype) if mask is not None and mask.is_floating_point() else mask
        mixed = F.scaled_dot_product_attention(q, k, v, bias, is_causal=is_causal)
        x = x - F.gelu(mixed.transpose(1, 2).flatten(2) @ m.mix)
        return m.head(pool(F.rms_norm(x * x.sigmoid(), [18])))

    layers = {"first": nn.Linear(3, 18), "qkv": nn.Linear(18, 54), "head": nn.Linear(18, 6)}
    return on(
        Net(forward, norm=nn.LayerNorm(18), positions=(1, tokens, 18), mix=(18, 18), **layers), 2, tokens, 3
    )


# The second query of each example sees no key.
SEEN = (torch.arange(5) < torch.tensor([4, 2]).view(2, 1, 1, 1)) & (torch.arange(5) != 1)[:, None]
CASES = {
    "one example": lambda: mlp(1),
    "several groups": lambda: mlp(37),
    "images": lambda: residual(torch.contiguous_format),
    "channels last": lambda: residual(torch.channels_last),
    "signal": signal,
    "class token": lambda: encoder(17, lambda x: x[:, 0]),
    "causal": lambda: encoder(35, lambda x: x[:, 3:33].mean(1), is_causal=True),
    "masked": lambda: encoder(5, lambda x: x.sum(1), SEEN),
    "biased": lambda: encoder(5, lambda x: x[:, -1], torch.arange(10.0).view(2, 1, 5).sin()),
}


@pytest.fixture
def launches(monkeypatch):
    """The arguments of each call of the kernel, after its self-test."""
    predict(in_float32(prepared(signal)))
    calls, kernel = [], cpu.chain_covariance
    monkeypatch.setattr(cpu, "chain_covariance", lambda *a: calls.append(a) or kernel(*a))
    return calls


def predict(case, posterior=None, outputs=6):
    posterior = posterior or everywhere(case.model)
    return Predictor(case.model, posterior, "adjoint", output=lambda y: y[:, :outputs])(**case.kwargs).cov


@pytest.mark.parametrize("name", CASES)
def test_one_kernel_gives_the_whole_covariance(name, launches, monkeypatch):
    case = prepared(CASES[name])
    posterior = everywhere(case.model)
    expected, case = true_covariance(jacobians(case), posterior), in_float32(case)
    monkeypatch.setattr(covariance, "covariance", lambda *_, **__: pytest.fail("a tensor was left over"))
    for kernels in native.INSTRUCTION_SETS.values():
        monkeypatch.setattr(native, "kernels", kernels)
        for outputs in 1, 6:
            launches.clear()
            assert_near(predict(case, posterior, outputs), expected[:, :outputs, :outputs], 1e-4)
            ((steps, tensors, *_),) = launches
    assert_near(reference.chain_covariance(steps, tensors, 6, len(expected))[0], expected, 1e-4)


@pytest.mark.parametrize("name", ["images", "class token"])
def test_each_parameter_alone(name):
    case = prepared(CASES[name])
    jacobian, variances, case = jacobians(case), everywhere(case.model).variances, in_float32(case)
    for key, var in variances.items():
        posterior = DiagonalPosterior({key: var})
        assert_near(predict(case, posterior), true_covariance(jacobian, posterior), 1e-4)


def test_the_sweep_goes_on_between_chains(launches):
    def forward(m, x):
        h = m.first(x)
        y = m.tied(m.second(h).cumsum(1) + m.tied(h))
        return m.head(y.tanh() + h)[:, 1]

    layers = {name: nn.Linear(4, 4) for name in ("first", "second", "tied")}
    case = prepared(lambda: on(Net(forward, head=nn.Linear(4, 6), **layers), 3, 3, 4))
    posterior = everywhere(case.model).compress()
    expected = true_covariance(jacobians(case), posterior)
    assert_near(predict(in_float32(case), posterior), expected, 1e-4)
    assert len(launches) > 1


@pytest.mark.parametrize("name", ["several groups", "images", "class token"])
def test_a_nan_stays_in_its_example_and_threads_change_nothing(name):
    case = in_float32(prepared(CASES[name]))
    posterior, threads = everywhere(case.model), torch.get_num_threads()
    expected = predict(case, posterior)
    case.kwargs["input"][0].view(-1)[0] = torch.nan
    got = predict(case, posterior)
    assert got[0].isnan().all()
    assert torch.equal(got[1:], expected[1:])
    try:
        torch.set_num_threads(3)
        assert_close(predict(case, posterior)[1:], expected[1:])
    finally:
        torch.set_num_threads(threads)


LINEAR = [
    ChainStep("load", (), (0,), (6,)),
    ChainStep("linear", (0,), (1, 2, 3), (2, 3, 5)),
    ChainStep("store", (1,), (), (10,)),
]


def operands(examples):
    return [torch.randn(4, examples, 2, 3), torch.randn(3, 5), torch.randn(examples, 2, 5), torch.rand(3, 5)]


@pytest.mark.parametrize("examples", [0, 7])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_the_op_takes_strided_half_and_empty_tensors(examples, dtype):
    g, weight, x, var = operands(examples)
    weight, x, var = (t.to(dtype).mT.contiguous().mT for t in (weight, x, var))
    got, to_input = chain_covariance(LINEAR, [g, weight, x, var], 4, examples)
    grads = g.mT @ x.float()
    assert_close(got, torch.einsum("kboi,oi,lboi->bkl", grads, var.float(), grads), rtol=1e-4, atol=1e-4)
    assert_close(to_input, (g @ weight.float()).flatten(2))


def test_the_op_traces():
    text = "load::0:6:0.0;linear:0:1 2 3:s2 3 5:0.0;store:1::10:0.0"
    torch.library.opcheck(
        torch.ops.uqkernels.chain_covariance.default, ("auto", operands(7), text, [4, 7, 2])
    )


@pytest.mark.parametrize("place", range(4))
def test_a_tensor_of_another_size_is_refused(place, launches):
    tensors = operands(7)
    tensors[place] = tensors[place][1:]
    with pytest.raises(ValueError, match="disagree"):
        chain_covariance(LINEAR, tensors, 4, 7)

"""An unproven kernel proves itself, and one that fails gives way to the reference."""

import gc

import pytest
import torch
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import uqkernels as uq
from uqkernels.__main__ import failures
from uqkernels.backends import cpu, int8, trust
from uqkernels.backends.cpu import native
from uqkernels.ops import fused

HOST = torch.device("cpu")


@pytest.fixture
def self_tests(monkeypatch):
    """On hardware with no recorded pass: the families that have been checked."""
    checked, prove = [], trust.self_test
    monkeypatch.setattr(trust, "_PASSED", {})
    monkeypatch.setattr(trust, "_verdicts", {})
    monkeypatch.setattr(
        trust, "self_test", lambda family, *rest: checked.append(family) or prove(family, *rest)
    )
    return checked


def test_it_is_checked_once_and_leaves_no_trace(self_tests, recwarn):
    x, state = torch.ones(3, requires_grad=True), torch.get_rng_state()
    with torch.autocast("cpu"):
        checkpoint(lambda x: uq.gelu_moments(x, x).var, x, use_reentrant=False).sum().backward()
    uq.relu_moments(x, x)
    assert self_tests == ["activations"]
    assert torch.equal(state, torch.get_rng_state())
    assert not recwarn


def test_a_recorded_pass_or_a_forced_backend_needs_no_check(self_tests, monkeypatch):
    with uq.use_backend("cpu"):
        uq.relu_moments(torch.ones(3), 1.0)
    monkeypatch.setattr(trust, "_PASSED", {"cpu": {native.instruction_set}})
    uq.relu_moments(torch.ones(3), 1.0)
    assert not self_tests


def cannot_launch(*_):
    raise RuntimeError("out of resources")


@pytest.mark.parametrize(
    "fault", [lambda a, mean, var: (mean.zero_(), var.zero_()), cannot_launch], ids=["wrong", "raises"]
)
def test_a_kernel_that_fails_gives_way_with_one_warning(self_tests, monkeypatch, fault):
    monkeypatch.setattr(cpu, "activation_forward", fault)
    x = torch.rand(5)
    with pytest.warns(UserWarning, match="activations kernels as slower(?s:.*)Please report") as caught:
        results = [uq.gelu_moments(x, x), torch.ops.uqkernels.activation_moments("auto", x, x, None, "gelu")]
    assert len(caught) == 1
    assert_close([tuple(x) for x in results], [tuple(uq.reference.gelu_moments(x, x))] * 2)


def test_a_later_failure_to_compile_falls_back_unless_the_backend_is_forced(self_tests, monkeypatch):
    x, error = torch.rand(5), type("OutOfResources", (Exception,), {"__module__": "triton.runtime.errors"})
    expected = uq.gelu_moments(x, x)

    def fail(*_):
        raise error

    monkeypatch.setattr(cpu, "activation_forward", fail)
    with uq.use_backend("cpu"), pytest.raises(error):
        uq.gelu_moments(x, x)
    with pytest.warns(UserWarning, match="OutOfResources"):
        assert_close(uq.gelu_moments(x, x), expected)


KERNELS = {
    "activations": ["activation_forward", "activation_backward"],
    "norms": ["norm_forward", "norm_backward"],
    "noise": ["noise_forward", "reparam_forward", "reparam_backward"],
    "jvp": [f"{x}_jvp{way}" for x in ("activation", "norm", "softmax") for way in ("", "_backward")],
    "fused_jvp": ["skinny_jvp", "attention_jvp", "attention_jvp_backward"],
    "chains": ["dense_jvp"],
    "attention": ["attention_forward"],
    "adjoint": ["covariance_forward", "squares_forward", "gram_forward"],
    "pooled": ["square_sums", "pooled_activation", "pooled_norm"],
    "softmax": ["softmax_sums", "softmax_statistics", "sigmoid_statistics"],
    "margin": ["margin_directions", "margin_covariance"],
    "linear": ["linear_forward", "linear_backward"],
    "factors": ["factors_forward", "factors_backward"],
    "rounded": ["product", "covariance"] * bool(int8.kernels()),
}


@pytest.mark.parametrize(
    ("family", "name"), [(family, x) for family, names in KERNELS.items() for x in names]
)
def test_each_self_test_notices_each_of_its_kernels(family, name, monkeypatch):
    """Skipped, a kernel leaves the NaN that fills fresh memory in these tests."""
    skipped = (lambda *_, **__: torch.zeros(2, 1, 1)) if family == "rounded" else lambda *_: None
    monkeypatch.setattr(int8 if family == "rounded" else cpu, name, skipped)
    with pytest.raises(ArithmeticError):
        trust.self_test(family, "cpu", HOST)


@pytest.mark.parametrize("name", native.INSTRUCTION_SETS)
def test_the_cpu_s_kernels_pass_their_self_tests(name, monkeypatch):
    monkeypatch.setattr(native, "kernels", native.INSTRUCTION_SETS[name])
    monkeypatch.setattr(native, "instruction_set", name)
    assert failures("cpu", HOST) == []


def test_every_op_names_a_self_test():
    ops = [x for x in gc.get_objects() if type(x) is fused.FusedOp]
    assert {op.family for op in ops} == trust.SELF_TESTS.keys() - {"chains", "rounded"}

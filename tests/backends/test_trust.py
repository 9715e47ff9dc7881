"""An unproven kernel proves itself, and one that fails gives way to the reference."""

import gc
import importlib
import pkgutil
import threading

import pytest
import torch
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import uqkernels as uq
from tests.backends import launches
from tests.conftest import GPU
from uqkernels.__main__ import failures
from uqkernels.backends import cpu, int8, selection, trust
from uqkernels.backends.cpu import native
from uqkernels.ops import fused
from uqkernels.ops.adjoint import gradient_covariance
from uqkernels.ops.noise import gaussian_noise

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


def cannot_launch(*_, **__):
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


@pytest.fixture
def on_triton(kernel, monkeypatch):
    """Triton is the automatic choice, and its families have passed. It gives the device."""
    if kernel.backend != "triton":
        pytest.skip("only Triton compiles at run time")
    monkeypatch.setattr(
        selection, "requested", lambda own=selection.requested: own() if is_test() else "auto"
    )
    monkeypatch.setattr(fused, "choose", lambda name, *_: "triton" if name == "auto" else name)
    monkeypatch.setattr(trust, "self_test", lambda *_: None)
    monkeypatch.setattr(trust, "_verdicts", {})
    monkeypatch.setattr(trust, "_tested_configurations", set())
    return kernel.device


def is_test():
    """Whether this is the thread of a self-test, which forces its backends."""
    return threading.current_thread().name.startswith("ThreadPoolExecutor")


@pytest.mark.parametrize("name", ["activation_fwd_kernel", "activation_bwd_kernel"])
def test_any_failure_to_launch_falls_back_with_one_warning(on_triton, monkeypatch, name):
    def gradient(op):
        x = torch.linspace(0.1, 1, 5, device=on_triton, requires_grad=True)
        return torch.autograd.grad(op(x, x).var.sum(), x)

    monkeypatch.setattr(getattr(selection.kernels("triton.moments.activations"), name), "run", cannot_launch)
    with pytest.warns(UserWarning, match=f"{name}.*out of resources") as caught:
        results = [gradient(uq.gelu_moments) for _ in range(2)]
    assert len(caught) == 1
    assert_close(results, [gradient(uq.reference.gelu_moments)] * 2, rtol=1e-3, atol=1e-5)


def test_a_forced_backend_raises_where_a_launch_fails(gpu_kernel, monkeypatch):
    monkeypatch.setattr(selection.kernels("triton.moments.noise").noise_fwd_kernel, "run", cannot_launch)
    with pytest.raises(RuntimeError, match="out of resources"):
        gaussian_noise(torch.ones(3, device=gpu_kernel.device), 0, 0, 0, 1)


def test_a_fault_in_one_configuration_is_found_even_by_a_call_on_zeros(on_triton, monkeypatch):
    backend = selection.kernels("triton")
    sound = backend.covariance_forward

    def wrong_for_two_outputs(a, covariance):
        sound(a, covariance)
        covariance.mul_(2 if len(a.grads) == 2 else 1)

    monkeypatch.setattr(backend, "covariance_forward", wrong_for_two_outputs)
    grads, inputs, var = (torch.rand(shape, device=on_triton) for shape in [(2, 1, 3, 4), (1, 3, 5), (4, 5)])
    gradient_covariance(grads[:1], inputs, var)
    assert trust.holds("adjoint", "triton", grads.device)
    with pytest.warns(UserWarning, match="adjoint kernels"):
        gradient_covariance(0 * grads, inputs, var)
    whole = torch.einsum("kbto,bti->bkoi", grads, inputs)
    assert_close(
        gradient_covariance(grads, inputs, var), torch.einsum("bkoi,bloi,oi->bkl", whole, whole, var)
    )


@pytest.mark.filterwarnings("error:uqkernels runs")
@pytest.mark.parametrize(
    # The larger cases would take hours in the interpreter.
    "cases",
    ["edges", *(pytest.param(x, marks=pytest.mark.gpu) for x in ("typical", "every") * GPU)],
)
@pytest.mark.parametrize("family", [found.name for found in pkgutil.iter_modules(launches.__path__)])
@pytest.mark.every_kernel
def test_each_configuration_that_a_launcher_picks_is_tested_and_passes(on_triton, monkeypatch, family, cases):
    launched, note = {True: set(), False: set()}, trust.note_launch

    def noted(configuration):
        if is_test() or trust._launches.untested is not None:  # Some cases call a launcher, and no op.
            launched[is_test()].add(configuration)
        note(configuration)

    monkeypatch.setattr(trust, "note_launch", noted)
    with torch.device(on_triton):
        getattr(importlib.import_module(f"{launches.__name__}.{family}"), cases, list)()
    assert launched[False] == launched[True]
    assert launched[True] or cases == "every"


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
@pytest.mark.sampled(22)
def test_each_self_test_notices_each_of_its_kernels(family, name, monkeypatch):
    """Skipped, a kernel leaves the NaN that fills fresh memory in these tests."""
    skipped = (lambda *_, **__: torch.zeros(2, 1, 1)) if family == "rounded" else lambda *_: None
    monkeypatch.setattr(int8 if family == "rounded" else cpu, name, skipped)
    with pytest.raises(ArithmeticError):
        trust.self_test(family, "cpu", HOST)


@pytest.mark.parametrize("name", native.INSTRUCTION_SETS)
@pytest.mark.sampled(2)
def test_the_cpu_s_kernels_pass_their_self_tests(name, monkeypatch):
    monkeypatch.setattr(native, "kernels", native.INSTRUCTION_SETS[name])
    monkeypatch.setattr(native, "instruction_set", name)
    assert failures("cpu", HOST) == []


def test_every_op_names_a_self_test():
    gc.unfreeze()  # Frozen objects are not listed.
    ops = [x for x in gc.get_objects() if type(x) is fused.FusedOp]
    gc.freeze()
    assert {op.family for op in ops} == trust.SELF_TESTS.keys() - {"chains", "rounded"}

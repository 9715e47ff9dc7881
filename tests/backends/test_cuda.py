"""What is particular to the CUDA kernels. tests/ops holds them to the contract."""

import contextlib
import ctypes
from types import SimpleNamespace

import pytest
import torch
from torch.testing import assert_close

import uqkernels as uq
from tests.backends import emulator
from tests.backends.building import ROOT, load
from tests.support.ops import every_family, inputs, with_gradients
from tests.support.truths import norms
from uqkernels.backends import selection

pytestmark = pytest.mark.usefixtures("fixed_noise")
emulated = pytest.mark.skipif(torch.cuda.is_available(), reason="test_gpu.py shows it on the GPU itself")


def test_it_is_never_the_automatic_choice(cuda_kernel):
    assert uq.active_backend(torch.ones(1, device=cuda_kernel.device)) == "cuda"
    assert {selection.choose("auto", device, torch.float32) for device in ("cpu", "cuda")} == {
        "cpu",
        "triton",
    }


@pytest.mark.parametrize("width", [4, 132, 1024, 4096, 4100, 8192, 8196, 1023, 1025, 2047, 2049])
def test_norms_on_both_sides_of_each_limit(cuda_kernel, width):
    """Teams of one thread, of part of a warp and of a block, and the widest rows that registers hold."""
    inputs = norms.arguments(True, 11 if width < 1000 else 3, width)
    norms.assert_matches_truth(cuda_kernel.device, True, inputs)


@every_family
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("wide_var", [False, True])
@pytest.mark.parametrize("offset", [0, 1, 4])
def test_half_types_at_every_alignment(cuda_kernel, op, dtype, wide_var, offset):
    def run(*arguments):
        arguments = [x.detach().requires_grad_() for x in arguments]
        out = op(*arguments)
        return *out, *torch.autograd.grad(out, arguments, [torch.ones_like(y) for y in out])

    mean, var = (x[offset:].view(5, 24) for x in inputs(120 + offset, device=cuda_kernel.device, dtype=dtype))
    results = run(mean, var.float() if wide_var else var)
    with uq.use_backend("reference"):
        exact = run(mean.double(), var.double())
    for got, expected in zip(results, exact, strict=True):
        assert_close(got.double(), expected, rtol=max(torch.finfo(got.dtype).eps, 1e-3), atol=1e-3)


@every_family
def test_compiled_code_calls_it(cuda_kernel, op):
    arguments = inputs(3, 8, device=cuda_kernel.device)
    compiled = torch.compile(op, fullgraph=True, backend="aot_eager")
    assert_close(with_gradients(compiled, *arguments), with_gradients(op, *arguments), rtol=0, atol=0)


def test_other_ops_go_to_triton(cuda_kernel, monkeypatch):
    x, x_dot = torch.randn(3, 8, device=cuda_kernel.device), torch.randn(2, 3, 8, device=cuda_kernel.device)
    with uq.use_backend("triton"):
        expected = uq.gelu_jvp(x, x_dot)
    assert_close(uq.gelu_jvp(x, x_dot), expected, rtol=0, atol=0)
    monkeypatch.setattr(selection, "obstacle", lambda name, device: "it is gone." * (name == "triton"))
    with pytest.raises(RuntimeError, match="leaves activation_jvp to Triton, but it is gone"):
        uq.gelu_jvp(x, x_dot)


@emulated
def test_a_launch_takes_the_tensors_device_and_its_current_stream(monkeypatch):
    cuda, native, entered = emulator.backend(), emulator.native(), []
    fake = SimpleNamespace(
        device=lambda index: contextlib.nullcontext(entered.append(index)),
        current_stream=lambda index: SimpleNamespace(cuda_stream=2**40 + index),
    )
    monkeypatch.setattr(cuda, "torch", SimpleNamespace(cuda=fake))
    x, library = torch.ones(4, 4), ctypes.CDLL(native.__file__)
    arguments = 0, 0.0, *cuda.arrays(*x, None), 4
    cuda._launch(native.activation_forward, torch.device("cuda", 1), *arguments)
    assert entered == [ctypes.c_int.in_dll(library, "last_device").value] == [1]
    assert ctypes.c_uint64.in_dll(library, "last_stream").value == 2**40 + 1
    with pytest.raises(RuntimeError, match="could not launch a CUDA kernel: invalid device"):
        cuda._launch(native.activation_forward, torch.device("cuda", 2), *arguments)


@emulated
def test_a_grid_too_large_is_refused():
    with pytest.raises(RuntimeError, match="could not launch a CUDA kernel: invalid configuration"):
        emulator.native().activation_forward(0, 0, 0, 0.0, *[(0, 0)] * 5, 2**41 + 4)


@emulated
def test_the_real_extension_loads_with_no_gpu_and_raises_at_a_launch():
    path = next(ROOT.glob("uqkernels/_CUDA.*"), None)
    if not path:
        pytest.skip("was not built")
    native = load(path)
    assert native.ACTIVATIONS == emulator.native().ACTIVATIONS
    with pytest.raises(RuntimeError, match=r"could not launch a CUDA kernel: .*(driver|device)"):
        native.activation_forward(0, 0, 0, 0.0, *[(0, 0)] * 5, 4)

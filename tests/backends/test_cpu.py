"""What is particular to the C++ kernels."""

import subprocess
import sys
import threading

import pytest
import torch

import uqkernels as uq
from uqkernels.backends import buffers
from uqkernels.backends.cpu import native


@pytest.mark.parametrize("instruction_set", native.INSTRUCTION_SETS)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_conversions_are_torchs(monkeypatch, instruction_set, dtype):
    """ReLU's tangent at a positive input is a plain copy, and a bias tangent is added in float32."""
    monkeypatch.setattr(native, "kernels", native.INSTRUCTION_SETS[instruction_set])
    every_value = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype)
    every_value = every_value[
        ~((every_value != 0) & (every_value.float().abs() < 1e-30))
    ]  # These are flushed.
    wide = every_value.float().sort().values
    ties = (wide[1:] + wide[:-1]) / 2
    unrounded = torch.cat(
        [wide, ties, ties.nextafter(wide[1:]), ties.nextafter(wide[:-1]), torch.tensor([65520, 1e5])]
    )

    ones = torch.ones_like(every_value)
    read = uq.relu_jvp(ones, torch.zeros(1, len(ones)), bias_dot=every_value[None])[1][0]
    torch.testing.assert_close(read, every_value.float(), rtol=0, atol=0, equal_nan=True)
    ones = torch.ones_like(unrounded, dtype=dtype)
    written = uq.relu_jvp(ones, 0 * ones[None], bias_dot=unrounded[None])[1][0]
    torch.testing.assert_close(written, unrounded.to(dtype), rtol=0, atol=0, equal_nan=True)


def test_other_threads_run_during_a_kernel():
    """With forced switches put off, this thread can only run while the kernel has let go of the GIL."""
    tensors, state = tuple(torch.rand(4, 2**22)), []
    arguments = (
        5,
        0.0,
        tuple(buffers.arrays(*tensors[:2])),
        tuple(buffers.arrays(*tensors[2:])),
        1.0,
        2**22,
        1,
    )

    def work():
        for _ in range(10):
            native.kernels.activation_forward(*arguments)
        state.append("finished")

    interval, worker = sys.getswitchinterval(), threading.Thread(target=work)
    sys.setswitchinterval(100)
    try:
        worker.start()
        state.append("ran meanwhile")
        worker.join()
    finally:
        sys.setswitchinterval(interval)
    assert state == ["ran meanwhile", "finished"]


@pytest.mark.skipif(sys.platform != "linux", reason="lists threads through /proc")
@pytest.mark.release
def test_kernels_start_the_very_threads_that_torch_then_uses():
    program = """
import os, torch, uqkernels as uq
torch.set_num_threads(3)
x = torch.frombuffer(bytearray(2**20), dtype=torch.float32)
for call in lambda: None, lambda: uq.relu_moments(x, x), x.sin:
    call()
    print(len(os.listdir("/proc/self/task")))
"""
    at_first, after_ours, after_torchs = map(
        int, subprocess.check_output([sys.executable, "-c", program]).split()
    )
    assert at_first + 2 == after_ours == after_torchs

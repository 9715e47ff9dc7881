"""The static check finds each fault that it looks for, in kernels written to have it."""

import subprocess

import pytest

import setup

pytest.importorskip("triton")
from tests.backends.disassembly import disassemble
from tests.backends.static_check import Kernel, review

SOURCE = """
extern "C" {
__global__ void good(const float4* x, float4* y) {
  const float4 a = x[threadIdx.x];
  y[threadIdx.x] = {a.x * a.y, __sinf(a.y), a.z, a.w};
}
__global__ void narrow(const float4* x, float* y) {
  const float4 a = x[threadIdx.x];
  y[threadIdx.x] = a.x + a.y + a.z + a.w;
}
__global__ void spilling(const float4* x, float4* y, int n) {
  float4 held[32];
  for (int i = 0; i < n; ++i) held[i] = x[i];
  y[threadIdx.x] = held[threadIdx.x];
}
}
"""


@pytest.mark.skipif(not setup.NVCC, reason="needs nvcc")
def test_faults_are_found_and_operations_counted(tmp_path, monkeypatch):
    monkeypatch.setattr("tests.backends.static_check.HAS_SOUND_ASYNC_PRODUCTS", False)
    (tmp_path / "k.cu").write_text(SOURCE)
    subprocess.run([setup.NVCC, "-arch=sm_90", "-cubin", "k.cu"], cwd=tmp_path, check=True)
    kernels = {
        name: Kernel(name, "", code)
        for name, code in disassemble((tmp_path / "k.cubin").read_bytes()).items()
    }
    assert (kernels["good"].per_16_bytes("special"), kernels["good"].code.in_flight) == (0.5, 16)
    assert kernels["narrow"].code.float32 == 3
    greedy = Kernel("greedy", "", None, shared=228 * 1024, tensor_memory=640, is_asynchronous=True)
    assert sorted(review([*kernels.values(), greedy], {"good", "forgotten"}, "sm_90")) == [
        "forgotten was not compiled",
        "greedy<> has an asynchronous product, which this Triton can miscompile",
        "greedy<> needs 233472 bytes of shared memory",
        "greedy<> needs 640 columns of tensor memory",
        "narrow<> has 0 of 4 bytes stored 128 bits at a time",
        "spilling<> spills 512 bytes",
    ]

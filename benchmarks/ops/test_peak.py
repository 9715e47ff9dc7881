"""Each product kernel on one x86 core, beside as many multiply-adds in registers."""

import ctypes
import platform
import subprocess
from pathlib import Path

import pytest
import torch
from torch import nn

import uqkernels as uq
from benchmarks.harness import DEVICE, cases, rand, randn
from uqkernels.ops import rounded
from uqkernels.ops.adjoint import gradient_covariance, gradient_squares, weighted_gram
from uqkernels.ops.cache import weight_cache
from uqkernels.ops.covariance import outer_covariance

pytestmark = pytest.mark.skipif(
    DEVICE != "cpu" or platform.machine() != "x86_64", reason="It needs the peak of an x86 core."
)
LAYER = 1024 * 768 * 3072
HEADS, DRAWS = (1, 12, 128, 64), 16
SCORES = 12 * 128 * 128 * 64


@pytest.fixture(scope="module")
def peak(tmp_path_factory):
    source, library = Path(__file__).with_name("peak.cpp"), tmp_path_factory.mktemp("peak") / "peak.so"
    subprocess.run(["c++", "-O2", "-march=native", "-shared", "-fPIC", source, "-o", library], check=True)
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield ctypes.CDLL(library)
    torch.set_num_threads(threads)


def kernels():
    """Each kernel, its arguments, and its multiply-adds."""
    x, grads, matrix = randn(8, 128, 768), randn(1, 8, 128, 3072), randn(768, 3072)
    var = rand(3072, 768)
    weight_cache.declare_constant([matrix, var])
    mlp = nn.Sequential(nn.Linear(8, 100), nn.Tanh(), nn.Linear(100, 100), nn.Tanh(), nn.Linear(100, 1))
    tangents = {name: randn(32, *w.shape) for name, w in mlp.named_parameters()}
    moments = [uq.Moments(randn(*HEADS), rand(*HEADS)) for _ in range(3)]
    primals_and_tangents = [randn(*samples, *HEADS) for samples in ((), (DRAWS,)) for _ in range(3)]
    return {
        "torch's own product": (torch.matmul, (x, matrix), LAYER),
        "product, 8 bits": (rounded.try_product, (x, matrix, True), LAYER),
        "covariance, 8 bits": (outer_covariance, (grads, x, None, var, True), LAYER),
        "covariance": (gradient_covariance, (grads, x, var), LAYER),
        "squares": (gradient_squares, (grads, x), LAYER),
        "Gram": (weighted_gram, (grads[0], rand(3072)), 8 * 128 * 129 // 2 * 3072),
        "attention moments": (uq.attention_moments, moments, 7 * SCORES),
        "attention JVP": (uq.attention_jvp, primals_and_tangents, (2 + 4 * DRAWS) * SCORES),
        "MLP JVP": (
            uq.batched_jvp,
            (mlp.requires_grad_(False), tangents, randn(1024, 8)),
            1024 * (33 * 800 + 65 * 10_100),
        ),
    }


@cases(name=kernels())
def test_share_of_peak(compare, peak, name):
    kernel, arguments, count = kernels()[name]
    floor = peak.of_bytes if name.endswith("8 bits") else peak.of_floats

    def ours():
        assert kernel(*arguments) is not None

    compare("share of one core's peak", name, ours, {"peak": lambda: floor(ctypes.c_int64(count))})

"""Each activation's second derivative, in each language, against autograd in float64."""

import ctypes
import math
import subprocess

import pytest
import torch

from tests.backends.building import QUICK, ROOT
from tests.conftest import GPU
from tests.support.truths.quadrature import FUNCTIONS, contract_points
from uqkernels.backends.reference.moments.activations import ACTIVATIONS

PARAMETERS = {"leaky_relu": (0.01,), "elu": (1.0,), "softplus": (1.0,)}
DRIVER = """
#include "cpu/lanes.h"
#include "math/activations.h"
extern "C" void curvature(int row, float parameter, float* x, int size) {
  uq::with_activation(row, parameter, [&](auto f) {
    for (int i = 0; i < size; ++i) x[i] = f.curvature(uq::generic::Lanes(x[i])).v[0][0];
  });
}
"""


@pytest.fixture(scope="module")
def in_cpp(tmp_path_factory):
    path = tmp_path_factory.mktemp("curvature") / "driver.so"
    flags = f"-std=c++17 -shared -fPIC -DUQ_ISA=generic {QUICK} -x c++ -".split()
    subprocess.run(["c++", f"-I{ROOT / 'csrc'}", *flags, "-o", path], input=DRIVER, text=True, check=True)

    def curvature(name, x, parameter=0.0):
        x, row = x.clone(), list(ACTIVATIONS).index(name)
        ctypes.CDLL(path).curvature(row, ctypes.c_float(parameter), ctypes.c_void_p(x.data_ptr()), len(x))
        return x

    return curvature


@pytest.fixture(scope="module")
def in_triton():
    triton = pytest.importorskip("triton")
    import triton.language as tl

    from uqkernels.backends.triton import formulas
    from uqkernels.backends.triton.launch import launch

    @triton.jit
    def kernel(x, parameter, CURVATURE: tl.constexpr):
        at = x + tl.program_id(0) * 1024 + tl.arange(0, 1024)
        point = tl.load(at)
        tl.store(at, CURVATURE(point) if parameter is None else CURVATURE(point, parameter))

    def curvature(name, x, parameter=None):
        x = x.to("cuda" if GPU else "cpu", copy=True)
        launch(kernel, len(x) // 1024, x.device, x, parameter, formulas.ACTIVATIONS[name][3])
        return x.cpu()

    return curvature


@pytest.fixture
def in_torch():
    return lambda name, *arguments: ACTIVATIONS[name].curvature(*arguments)


@pytest.mark.parametrize("name", ACTIVATIONS)
@pytest.mark.parametrize("language", ["in_cpp", "in_triton", "in_torch"])
def test_curvature(request, language, name):
    x = contract_points()[0][120:152].flatten().clone()
    x[:4] = torch.tensor([-math.inf, -1e30, 1e30, math.inf])
    slope = torch.func.grad(FUNCTIONS[name])
    truth = torch.vmap(torch.func.grad(slope))(x.double().clamp(-1e3, 1e3))
    actual = request.getfixturevalue(language)(name, x, *PARAMETERS.get(name, ()))
    assert ((actual - truth).abs() <= 1e-5 * truth.abs() + 1e-6).all()

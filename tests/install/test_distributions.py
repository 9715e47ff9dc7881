"""Each way to install gives a working, compiled library: `make dist-test`.

The wheel is built from the sdist with the default flags. The other two builds can then skip optimisation.
"""

import pytest

import setup
from tests.backends.building import QUICK, ROOT

pytestmark = pytest.mark.toolchain
TORCH = "torch==2.13.0"
NO_CUDA = "Install the CUDA toolkit"


def test_wheel_runs_the_demo_without_a_compiler(environment, distributions):
    (wheel,) = distributions.glob("*manylinux*.whl")
    environment.install(TORCH, f"{wheel}[demo]", PATH="")
    assert (NO_CUDA in environment.do_the_job()) == (not setup.NVCC)
    assert "withheld" in environment.python(ROOT / "examples/demo.py", PATH="")
    # A torch for ROCm or XPU brings a Triton of another name, which ours would overwrite.
    assert "triton" not in environment.python("-m", "pip", "freeze")


def test_sdist_where_nvcc_fails(environment, distributions):
    environment.install(TORCH, *distributions.glob("*.tar.gz"), NVCC="false", CXXFLAGS=QUICK)
    assert NO_CUDA in environment.do_the_job()


def test_git_url_with_no_nvcc(environment):
    """This installs the last commit, not the working tree."""
    environment.install(TORCH, f"git+{ROOT.as_uri()}", NVCC="", CXXFLAGS=QUICK)
    assert NO_CUDA in environment.do_the_job()

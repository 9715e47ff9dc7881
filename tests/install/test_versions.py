"""One wheel on the oldest supported torch and Triton, and on pip's newest: `make version-test`."""

import shutil

import pytest

from tests.backends.building import ROOT

pytestmark = pytest.mark.toolchain
VERSIONS = {"oldest": ["torch==2.11.0", "triton==3.6.0", "numpy<2.4"], "newest": ["torch"]}


@pytest.mark.parametrize("versions", VERSIONS)
def test_the_wheel(environment, distributions, versions):
    environment.install(
        *VERSIONS[versions],
        *distributions.glob("*.whl"),
        "pytest",
        "mpmath",
        "scipy",
        "pybind11",
        "transformers",
    )
    if versions == "newest":  # torch pins a Triton of its own age.
        environment.install("--upgrade", "--no-deps", "triton")
    environment.python("-c", "import triton; print('Triton', triton.__version__)")
    environment.do_the_job()

    shutil.copytree(ROOT / "tests", environment.folder / "tests")
    for name in "pyproject.toml", "setup.py":
        shutil.copy(ROOT / name, environment.folder)
    machinery = (
        "tests/_core/test_torch_internals.py",
        "tests/ops/test_fused.py",
        "tests/serving/test_bindings.py",
        "tests/serving/test_packed.py",
        "tests/serving/test_compiling.py",
        "tests/serving/test_last_layer_serving.py",
        "tests/test_released_files.py",
        "-k",
        "not triton and not reference",
    )
    environment.python("-m", "pytest", "-q", *machinery)
    environment.python(
        "-m", "pytest", "-q", "tests/ops", "-k", "triton and (agree or test_contract or test_adjoint)"
    )
    environment.python("-m", "tests.backends.static_check", "sm_90", "--only", "rows", "reparam", "attention")

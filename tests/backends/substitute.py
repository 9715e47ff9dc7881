"""Runs the op tests on another build of the kernels. This is a pytest plugin, loaded before uqkernels is."""

import os
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path
from xml.etree import ElementTree

from tests.backends.building import ROOT, load

# The file left out is about PyTorch's machinery.
KERNEL_TESTS = ["tests/ops", "tests/backends/test_cpu.py", "--ignore-glob=*/test_fused*"]
ON_CPU_KERNELS = "(cpu-cpu or half_conversions) and not inductor and not aot_eager"


def install():
    if path := os.environ.get("UQKERNELS_TEST_EXTENSION"):
        sys.modules["uqkernels._C"] = load(Path(path))
    if path := os.environ.get("UQKERNELS_TEST_EMULATOR"):
        from tests.backends import emulator

        native = load(Path(path))
        emulator.native = lambda: native
    if command := os.environ.get("UQKERNELS_TEST_SERVER"):
        from tests.backends import remote

        remote.install(shlex.split(command))


def run_tests(*arguments, **variables):
    """The names of the tests that ran. All have passed."""
    with tempfile.NamedTemporaryFile() as results:
        command = [sys.executable, "-m", "pytest", "-p", __name__, "-q", f"--junitxml={results.name}"]
        subprocess.run(
            [*command, *KERNEL_TESTS, *arguments], cwd=ROOT, env=os.environ | variables, check=True
        )
        tests = ElementTree.parse(results.name).iter("testcase")
    return [f"{test.get('classname')}.{test.get('name')}" for test in tests if test.find("skipped") is None]


install()

"""The kernels' tests with another compiler and on other processors: `make toolchain-test`."""

import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import setup
from tests.backends import remote, substitute
from tests.backends.building import built
from uqkernels.backends.cpu import native

pytestmark = pytest.mark.toolchain
SERVERS = Path(remote.__file__).parent


def program(name, package):
    return shutil.which(name) or pytest.fail(f"needs {name}: apt install {package}")


def instruction_sets_that_pass(**variables):
    passed = substitute.run_tests(f"-k={substitute.ON_CPU_KERNELS}", **variables)
    return set(re.findall(r"test_contract\[cpu-cpu-(\w+)-gelu\]", " ".join(passed)))


def test_clang():
    library = built(setup.cpu_recipe(program("clang++", "clang"), setup.host_machine()), "clang/_C.so")
    assert instruction_sets_that_pass(UQKERNELS_TEST_EXTENSION=str(library)) == set(native.INSTRUCTION_SETS)


def test_x86_without_avx():
    """The installed binary itself, where an AVX instruction that the linker let in would be illegal."""
    qemu = program("qemu-x86_64", "qemu-user")
    server = [qemu, "-cpu", "Nehalem", sys.executable, str(SERVERS / "server.py"), native.EXTENSION.__file__]
    assert instruction_sets_that_pass(UQKERNELS_TEST_SERVER=shlex.join(server)) == {"baseline"}


def test_neon():
    compiler = program("aarch64-linux-gnu-g++", "g++-aarch64-linux-gnu")
    flags = shlex.join([f"-I{setup.CSRC}", "-DUQ_ISA=neon", '-DUQ_NAME="neon"'])
    units = setup.cpu_recipe(compiler, "aarch64").units
    units = {name: x for name, x in units.items() if name.startswith(("neon", "threads"))}
    units["server"] = SERVERS / "server.cpp", setup.compile_command(compiler, flags)
    server = [
        program("qemu-aarch64", "qemu-user"),
        str(built(setup.Recipe(units, f"{compiler} -static $in"), "neon/server")),
    ]
    assert instruction_sets_that_pass(UQKERNELS_TEST_SERVER=shlex.join(server)) == {"neon"}


def test_neon_s_products_in_8_bits():
    compiler = program("aarch64-linux-gnu-g++", "g++-aarch64-linux-gnu")
    units = {name: setup.cpu_recipe(compiler, "aarch64").units[name] for name in ("int8_sdot", "threads")}
    flags = shlex.join([f"-I{setup.CSRC}", "-DUQ_ISA=int8_sdot"])
    units["check"] = SERVERS.parent / "int8_check.cpp", setup.compile_command(compiler, flags)
    check = built(setup.Recipe(units, f"{compiler} -static $in"), "sdot/check")
    printed = subprocess.check_output([program("qemu-aarch64", "qemu-user"), "-cpu", "max", check])
    product, covariance = map(float, printed.split())
    assert product < 0.01
    assert covariance < 0.002

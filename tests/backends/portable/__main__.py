"""The AVX-512 and VNNI kernels' tests on any x86 CPU, through the intrinsics beside this file."""

import re
import shlex
from pathlib import Path

import setup
from tests.backends import substitute
from tests.backends.building import QUICK, built

FILES = "rounded", "softmax", "tangent_kernels", "adjoint", "norms", "jvp", "pooled"
TESTS = " or ".join(["contract", *(f"test_{name}.py" for name in FILES)])


def recipe():
    own, units = setup.cpu_recipe(setup.CXX, "x86_64"), {}
    for name, (source, command) in own.units.items():
        if "avx512" in name or name == "int8_vnni":
            include = shlex.quote(f"-I{Path(__file__).parent}")
            units[name] = (
                source,
                f"{re.sub(r' -m(avx512|fma)[a-z]*', '', command)} {include} {QUICK} -Wno-psabi",
            )
    # Every instruction set is claimed, and those that are not built stand for these.
    names = "-Dbaseline=avx512 -Davx2=avx512 -Dint8_avx2=int8_avx512 '-D__builtin_cpu_supports(x)=1'"
    units["bindings"] = own.units["bindings"][0], f"{own.units['bindings'][1]} -O0 {names} -UUQ_AVX_VNNI"
    units["threads"] = own.units["threads"]
    return setup.Recipe(units, own.link)


def main():
    library = built(recipe(), "portable/_C.so")
    passed = substitute.run_tests(
        f"-k=(cpu-cpu-avx512 and ({TESTS})) or (half_conversions and avx512)",
        UQKERNELS_TEST_EXTENSION=str(library),
        OMP_NUM_THREADS="1",
    )
    for needed in "test_contract[cpu-cpu-avx512-gelu]", "do_not_overflow[cpu-cpu-avx512 without vnni-128]":
        assert any(name.endswith(needed) for name in passed), f"{needed} did not run"


if __name__ == "__main__":
    main()

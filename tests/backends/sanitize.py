"""The native kernels' tests under AddressSanitizer and UndefinedBehaviorSanitizer: `make sanitize`.

It covers each instruction set that this CPU has, and the CUDA kernels in their emulator.
"""

import os
import subprocess

import setup
from tests.backends import emulator, substitute
from tests.backends.building import QUICK, built
from uqkernels.backends.cpu import native

# With any optimisation, GCC takes minutes over each instruction set.
FLAGS = f"{QUICK} -g1 -fsanitize=address,undefined -fno-sanitize-recover=all"
FLAGS += " -fno-sanitize-address-use-after-scope"
ON_CUDA_KERNELS = "cuda-cpu and not (compiled or inductor or aot_eager or triton)"


def cpu_recipe():
    recipe = setup.cpu_recipe(setup.CXX, setup.host_machine())
    # The bindings name every instruction set. Those that cannot run here are not worth compiling.
    absent = setup.INSTRUCTION_SETS.get(setup.host_machine(), {}).keys() - native.INSTRUCTION_SETS.keys()
    flags = {"bindings": "-O0 " + " ".join(f"-D{name}=baseline" for name in sorted(absent))}
    units = {
        name: (source, f"{command} {flags.get(name, FLAGS)}")
        for name, (source, command) in recipe.units.items()
        if name.split("_")[0] not in absent
    }
    return setup.Recipe(units, f"{recipe.link} {FLAGS}")


def main():
    # Python is not built with the sanitizers, so their runtime must load first, and C++'s for its exceptions.
    runtimes = [
        subprocess.check_output([setup.CXX, f"-print-file-name={name}"], text=True).strip()
        for name in ("libasan.so", "libstdc++.so")
    ]
    passed = substitute.run_tests(
        "tests/backends/test_cuda.py",
        "tests/backends/sanitized.py",
        f"-k=sanitized or ({substitute.ON_CPU_KERNELS}) or ({ON_CUDA_KERNELS})",
        f"-n={os.environ.get('MAX_JOBS', 'auto')}",
        "--maxprocesses=8",
        "--capture=sys",  # A report goes to the real stderr.
        UQKERNELS_TEST_EXTENSION=str(built(cpu_recipe(), "sanitized/_C.so")),
        UQKERNELS_TEST_EMULATOR=str(built(emulator.recipe(FLAGS), "sanitized-emulator/_CUDA.so")),
        LD_PRELOAD=" ".join(runtimes),
        ASAN_OPTIONS="detect_leaks=0",
        OMP_NUM_THREADS="1",
    )
    print("Passed, to show that the sanitizers were at work:")
    print(*(f"  {name}" for name in passed if ".sanitized." in name), sep="\n")


if __name__ == "__main__":
    main()

"""Builds the two extensions with ninja. They need no torch, and the package installs without either."""

import os
import shlex
import shutil
import subprocess
import sysconfig
from pathlib import Path
from typing import NamedTuple

import pybind11
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import CompileError

CSRC = Path(__file__).resolve().parent / "csrc"
CXX = os.environ.get("CXX", "c++")
NVCC = shutil.which(os.environ.get("NVCC", "nvcc"))

# The kernels of csrc/cpu are compiled once for each of these, and csrc/bindings.cpp picks at run time.
INSTRUCTION_SETS = {
    "x86_64": {
        "avx2": "-mavx2 -mfma -mf16c",
        "avx512": "-mavx512f -mavx512dq -mavx512bw -mavx512vl -mfma",
    },
    "aarch64": {"neon": ""},
    "arm64": {"neon": ""},
}
# And csrc/cpu/int8 once for each sum of products of bytes: the instruction set that it extends, and how.
DOT_INSTRUCTIONS = {
    "x86_64": {
        "avx2": ("avx2", ""),
        "avx_vnni": ("avx2", "-DUQ_VNNI"),
        "avx512": ("avx512", ""),
        "vnni": ("avx512", "-mavx512vnni -DUQ_VNNI"),
    },
    "aarch64": {"sdot": ("neon", "-march=armv8.2-a+dotprod")},
}
FLAGS = "-std=c++17 -O3 -fPIC -fvisibility=hidden -ffp-contract=fast -fno-math-errno -Wall -Wextra"
# Machine code for these two, and PTX that the driver compiles for any later GPU.
NVCC_FLAGS = (
    "-std=c++17 -O3 -arch=compute_80 -code=sm_80,sm_90,compute_80 -Xcompiler=-fPIC,-fvisibility=hidden"
)
PYTHON_INCLUDES = shlex.join(f"-I{path}" for path in (pybind11.get_include(), sysconfig.get_path("include")))


class Recipe(NamedTuple):
    units: dict[str, tuple[Path, str]]  # by object: its source, and the command that compiles it
    link: str


def host_machine() -> str:
    machine = sysconfig.get_platform().rsplit("-", 1)[-1]
    return os.uname().machine if machine == "universal2" else machine


def compile_command(compiler: str, flags: str) -> str:
    return f"{compiler} {FLAGS} {flags} {os.environ.get('CXXFLAGS', '')}"


def assembles_avx_vnni(compiler: str) -> bool:
    """Binutils before 2.36 and Clang before 12 do not."""
    source = b'__asm__("{vex} vpdpbusd %ymm0, %ymm0, %ymm0");'
    command = f"{compiler} -x c++ -c - -o {os.devnull}"
    return subprocess.run(command, shell=True, input=source, capture_output=True, check=False).returncode == 0


def cpu_recipe(compiler: str, machine: str) -> Recipe:
    families = [path for path in sorted(CSRC.glob("cpu/*/*.cpp")) if path.parent.name != "int8"]
    units = {
        f"{name}_{source.parent.name}_{source.stem}": (
            source,
            compile_command(compiler, f"-DUQ_ISA={name} -DUQ_ISA_{name} {flags}"),
        )
        for source in [*families, CSRC / "cpu/table.cpp"]
        for name, flags in {"baseline": "", **INSTRUCTION_SETS.get(machine, {})}.items()
    }
    for name, (base, flags) in DOT_INSTRUCTIONS.get(machine, {}).items():
        flags = f"-DUQ_ISA=int8_{name} -DUQ_ISA_{base} {INSTRUCTION_SETS[machine][base]} {flags}"
        units[f"int8_{name}"] = CSRC / "cpu/int8/kernels.cpp", compile_command(compiler, flags)
    has_avx_vnni = machine == "x86_64" and assembles_avx_vnni(compiler)
    if not has_avx_vnni:
        units.pop("int8_avx_vnni", None)
    flags = PYTHON_INCLUDES + (" -DUQ_AVX_VNNI" if has_avx_vnni else "")
    units["bindings"] = CSRC / "bindings.cpp", compile_command(compiler, flags)
    units["threads"] = CSRC / "cpu/threads.cpp", compile_command(compiler, "")
    libraries = "-undefined dynamic_lookup" if sysconfig.get_platform().startswith("macosx") else "-ldl"
    return Recipe(units, f"{compiler} -shared $in {libraries} {os.environ.get('LDFLAGS', '')}")


def cuda_recipe(compiler: str, nvcc: str) -> Recipe:
    nvcc = shlex.quote(nvcc)
    units = {path.stem: (path, f"{nvcc} {NVCC_FLAGS}") for path in sorted(CSRC.glob("cuda/*.cu"))}
    units["bindings"] = CSRC / "cuda/bindings.cpp", compile_command(compiler, f"-O1 {PYTHON_INCLUDES}")
    # The CUDA runtime is linked statically and kept private, so it need not be the version that torch loads.
    return Recipe(units, f"{nvcc} -shared --no-device-link $in -Xlinker --exclude-libs,ALL")


def _path(path: Path) -> str:
    return str(path).replace("$", "$$").replace(" ", "$ ").replace(":", "$:")


def build(recipe: Recipe, target: Path, folder: Path) -> None:
    objects = " ".join(f"{name}.o" for name in recipe.units)
    lines = [
        "rule compile",
        "  command = $compiler -MD -MF $out.d -c $in -o $out",
        "  depfile = $out.d",
        "  description = compiled $out",
        "rule link",
        f"  command = {recipe.link} -o $out",
        "  description = linked $out",
        f"build {_path(target.resolve())}: link {objects}",
    ]
    for name, (source, command) in recipe.units.items():
        lines += [f"build {name}.o: compile {_path(source)}", f"  compiler = {command}"]
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "build.ninja").write_text("\n".join(lines) + "\n", "utf-8")
    if subprocess.run(["ninja", "-C", folder, "-j", os.environ.get("MAX_JOBS", "4")], check=False).returncode:
        raise CompileError(
            f"{target.name} did not build; `python -m uqkernels` will say what runs without it"
        )


RECIPES = {"uqkernels._C": cpu_recipe(CXX, host_machine())}
if NVCC:
    RECIPES["uqkernels._CUDA"] = cuda_recipe(CXX, NVCC)


class NinjaBuild(build_ext):
    def build_extension(self, ext: Extension) -> None:
        build(RECIPES[ext.name], Path(self.get_ext_fullpath(ext.name)), Path(self.build_temp, ext.name))


if __name__ == "__main__":
    setup(
        ext_modules=[Extension(name, [], optional=True) for name in RECIPES],
        cmdclass={"build_ext": NinjaBuild},
    )

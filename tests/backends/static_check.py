"""Compiles every GPU kernel without a GPU, and reads its machine code: `make static-check`."""

import argparse
import importlib.util
import os
import re
import subprocess
import sys
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import NamedTuple

import triton

import setup
from tests.backends import compile_triton, launches
from tests.backends.compile_triton import SHARED_KIB
from tests.backends.disassembly import Code, cubins, disassemble
from uqkernels.backends.triton.launch import HAS_SOUND_ASYNC_PRODUCTS

# Only these families' tiles depend on the card.
PRODUCTS = "attention", "adjoint", "linear"
CUDA_ARCHITECTURES = "sm_80", "sm_90"
# What an H100 can spend on 16 bytes of traffic before memory stops being the limit.
BUDGET = {"float32": 158, "special": 20}


class Kernel(NamedTuple):
    name: str
    variant: str
    code: Code | None  # on NVIDIA
    shared: int = 0
    tensor_memory: int = 0  # in columns. Triton compiles a kernel that needs too many to a trap.
    is_asynchronous: bool = False  # It has Hopper's or Blackwell's own products.
    streams: bool = True  # It is elementwise or a norm, and so should be bound by memory.
    wide: bool = True  # Its sizes and addresses allow 128-bit accesses.
    counted: bool = True  # It has no branch on a dtype, so the bytes in its text are those that it moves.

    def per_16_bytes(self, kind):
        return 16 * getattr(self.code, kind) / max(self.code.loaded[16] + self.code.stored[16], 1)


def triton_kernels(architecture, cases, families):
    def is_read(compiled):
        is_wanted = architecture == "sm_90" or "tt.dot" not in compiled.asm["ttir"]
        return is_wanted and cases == "typical" and architecture.startswith("sm")

    def constants(compiled):
        values = [x for x in compiled.src.constants.values() if x is not None]
        halves = {kind[1:] for kind in compiled.src.signature.values() if kind in ("*bf16", "*fp16")}
        return ", ".join(str(getattr(x, "__name__", x)) for x in [*values, *sorted(halves)])

    return [
        Kernel(
            compiled.name,
            constants(compiled),
            disassemble(compiled.kernel)[compiled.name] if is_read(compiled) else None,
            compiled.metadata.shared,
            getattr(compiled.metadata, "tmem_size", 0) or 0,
            any(x in compiled.asm["ttgir"] for x in ("warp_group_dot", "tc_gen5_mma")),
            streams=cases == "typical" and "tt.dot" not in compiled.asm["ttir"],
        )
        for compiled in compile_triton.compiled_kernels(architecture, cases, families)
    ]


def cuda_kernels(architecture):
    """Those in the extension itself, as the install built it."""
    library = importlib.util.find_spec("uqkernels._CUDA")
    kernels = []
    for cubin in cubins(library.origin, architecture) if library else ():
        codes = disassemble(cubin)
        names = subprocess.check_output(["c++filt"], input="\n".join(codes), text=True).splitlines()
        for name, code in zip(names, codes.values(), strict=True):
            name, variant = re.search(r"(\w+)<(.*)>", re.sub(r"\w+::", "", name)).groups()
            kernels.append(
                Kernel(name, variant, code, wide="Single" not in variant, counted="Plain" in variant)
            )
    return sorted(kernels, key=lambda kernel: kernel[:2])


def faults(kernel, architecture):
    if kernel.shared > SHARED_KIB[architecture] * 1024:
        yield f"needs {kernel.shared} bytes of shared memory"
    if kernel.tensor_memory > 512:
        yield f"needs {kernel.tensor_memory} columns of tensor memory"
    if kernel.is_asynchronous and not HAS_SOUND_ASYNC_PRODUCTS:
        yield "has an asynchronous product, which this Triton can miscompile"
    if not (kernel.code and kernel.streams):
        return
    if kernel.code.spilled:
        yield f"spills {kernel.code.spilled} bytes"
    for kind in ("loaded", "stored") if kernel.wide else ():
        if (kernel.name, kind) == ("softmax_normalizers_kernel", "stored"):  # One number for a whole row.
            continue
        if kernel.name == "sigmoid_statistics_kernel":  # It is bound by 64 nodes for each number it loads.
            continue
        moved = getattr(kernel.code, kind)
        if 2 * moved[16] < max(moved.total(), 1):  # Scalars and a row's sums are rightly narrow.
            yield f"has {moved[16]} of {moved.total()} bytes {kind} 128 bits at a time"


def review(kernels, expected, architecture):
    """Every fault of these kernels, which should include those named in `expected`."""
    found = [f"{k.name}<{k.variant}> {fault}" for k in kernels for fault in faults(k, architecture)]
    return found + [f"{name} was not compiled" for name in sorted(expected - {k.name for k in kernels})]


def print_table(kernels):
    print(f"  {'':<58} registers  spilled  in flight  instructions | per 16 bytes: all  float32  special")
    print(f"  {'H100 budget':<58} {'|':>45} {BUDGET['float32']:26} {BUDGET['special']:8}")
    for kernel in (k for k in kernels if k.code and k.counted):
        c, name = kernel.code, f"{kernel.name}<{kernel.variant}>"
        line = f"  {name:<58.58} {c.registers:9} {c.spilled:8} {c.in_flight:10} {c.instructions:13} |"
        if kernel.streams:
            line += " {:17.0f} {:8.0f} {:8.1f}".format(*map(kernel.per_16_bytes, ("instructions", *BUDGET)))
            line += "  over budget" * any(kernel.per_16_bytes(kind) > most for kind, most in BUDGET.items())
        print(line)


def jobs(architecture, families, is_whole):
    """Each is a target, a title, the cases to launch and their family. By default only sm_90 takes all."""
    everything = families or [*compile_triton.modules(launches), "cuda"]
    for family in everything if is_whole or families or architecture == "sm_90" else [*PRODUCTS, "cuda"]:
        if family != "cuda":
            yield architecture, "Triton", "typical", family
            if architecture == "sm_90":
                yield architecture, "Triton at the smallest sizes", "edges", family
            if is_whole:
                yield architecture, "Triton in every configuration", "every", family
        elif architecture in CUDA_ARCHITECTURES:
            yield architecture, "CUDA", None, family


def run(job):
    architecture, _, cases, family = job
    return triton_kernels(architecture, cases, [family]) if cases else cuda_kernels(architecture)


def expected(architecture, title):
    """The names that must be among a section's kernels."""
    if title == "CUDA":
        source = "".join(map(Path.read_text, setup.CSRC.glob("cuda/*.cu")))
        return set(re.findall(r"(\w+_kernel)\(const", source))
    return compile_triton.kernel_names() if (architecture, title) == ("sm_90", "Triton") else set()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("architectures", nargs="*", help=f"of {', '.join(SHARED_KIB)}; by default all")
    parser.add_argument("--only", nargs="+", help="modules of tests/backends/launches, or cuda")
    parser.add_argument("--whole", action="store_true", help="every kernel and configuration on every target")
    options, sections, failed = parser.parse_args(), defaultdict(list), False
    todo = [job for x in options.architectures or SHARED_KIB for job in jobs(x, options.only, options.whole)]
    with ProcessPoolExecutor(min(os.cpu_count(), 16), get_context("spawn")) as pool:
        for job, kernels in zip(todo, pool.map(run, todo), strict=True):
            sections[job[:2]] += kernels
            print(f"{job[0]}, {job[1]}: compiled {job[3]}", file=sys.stderr)
    print(f"Triton {triton.__version__}")
    for (architecture, title), kernels in sections.items():
        found = review(kernels, set() if options.only else expected(architecture, title), architecture)
        most = max((k.shared for k in kernels), default=0) >> 10
        print(
            f"{architecture}, {title}: {len(kernels)} kernels, up to {most} KiB shared, {len(found)} faults"
        )
        if architecture in (options.architectures or ["sm_90"]) and any(k.code for k in kernels):
            print_table(kernels)
        for fault in found:
            print(f"  FAULT: {fault}")
            failed = True
    return failed


if __name__ == "__main__":
    sys.exit(main())

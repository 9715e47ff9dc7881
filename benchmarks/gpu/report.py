"""Tests and times the kernels on this machine's GPU: `make gpu-report`, or one part of it.

It runs from a checkout, on the torch and Triton that are installed, and downloads nothing. Each part ends
within eight minutes and writes its page as it goes. The first needs no pytest.
"""

import argparse
import importlib.metadata
import importlib.util
import json
import os
import platform
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path
from xml.etree import ElementTree

import torch

from benchmarks.gpu import proofs, tiles
from benchmarks.gpu.tables import table, tables
from uqkernels.backends import selection, trust

ROOT, GPU = Path(__file__).parents[2], torch.cuda.is_available()
PART_SECONDS, GRACE_SECONDS = 440, 15
GPU_TESTS = ["tests/backends", "tests/ops", "tests/devices", "-m", "gpu and not huge", "-n", "auto"]
REHEARSED_TESTS = ["tests/backends/test_interface.py", "-k", "schemas"]
MODEL_BENCHMARKS = ["benchmarks/models/test_default_call.py", "benchmarks/models/test_language.py"]
REHEARSED_MODELS = ["benchmarks/ops/test_overhead.py", "-k", "moments"]


def run_pytest(arguments, seconds, folder):
    """Returns whether all passed, and lines that say so. At the time limit, pytest reports what it has."""
    results = folder / "results.xml"
    results.unlink(missing_ok=True)
    limit = ["timeout", "--signal=INT", f"--kill-after={GRACE_SECONDS}", str(seconds)]
    command = [*limit, sys.executable, "-m", "pytest", "-q", f"--junitxml={results}", *arguments]
    status = subprocess.run(command, cwd=ROOT, check=False).returncode
    tests = (
        [t for t in ElementTree.parse(results).iter("testcase") if t.get("name")] if results.exists() else []
    )
    failed = [(test, fault) for test in tests for fault in test if fault.tag in ("failure", "error")]
    skipped = sum(test.find("skipped") is not None for test in tests)
    passed = len(tests) - len({test for test, _ in failed}) - skipped
    ending = {0: "", 1: "", 124: f" Stopped after {seconds} s."}.get(
        status, f" pytest ended with status {status}."
    )
    lines = [f"{passed} passed, {len(failed)} failed, {skipped} skipped.{ending}"]
    details = [
        f"{t.get('classname')}.{t.get('name')}: {' '.join(f.get('message', '').split())[:300]}"
        for t, f in failed
    ]
    return status == 0, lines + ["", *(f"    {line}" for line in details)] * bool(details)


def timed(arguments, folder, page, tabulate):
    """Runs benchmarks, each of which adds a line to a file as it ends, and tabulates those that have."""
    os.environ["UQKERNELS_TIMINGS"] = str(timings := folder / "timings.jsonl")
    timings.write_text("", "utf-8")
    options = [
        "--benchmark-quiet",
        f"--benchmark-max-time={int(GPU)}",
        f"--benchmark-min-rounds={5 if GPU else 1}",
    ]
    passed, lines = run_pytest([*arguments, *options], PART_SECONDS, folder)
    page(*lines, "", *tabulate(dict(map(json.loads, timings.read_text("utf-8").splitlines()))))
    return passed


def kernels(folder, page):
    """Every kernel once against the reference, on the GPU and on each instruction set of the host."""
    families, device = list(trust.SELF_TESTS) if GPU else ["softmax"], "cuda" if GPU else "cpu"
    is_built = all(map(importlib.util.find_spec, ["uqkernels._C", *["uqkernels._CUDA"] * GPU]))
    command = ["timeout", str(PART_SECONDS // 2), sys.executable, "setup.py", "-q", "build_ext", "--inplace"]
    build = (
        None
        if is_built
        else subprocess.Popen(command, cwd=ROOT, env={"MAX_JOBS": str(os.cpu_count())} | dict(os.environ))
    )
    page(*table(["Family", "Backend", "Result"], []))

    def passes(jobs):
        results = []
        for (family, *where), verdict in proofs.verdicts(jobs):
            page(f"| {family} | {', '.join(where)} | {verdict} |")
            results.append(verdict == "ok" or (where[0] != "triton" and verdict.startswith("unavailable")))
        return all(results)

    passed = passes([(family, "triton", device) for family in families])
    if build:
        build.wait()
        importlib.invalidate_caches()
    sets = [None] if selection.obstacle("cpu", "cpu") else selection.kernels("cpu.native").INSTRUCTION_SETS
    native = [(family, "cuda", "cuda") for family in ("activations", "norms", "noise") if GPU]
    return (
        passes(native + [(family, "cpu", "cpu", name or "") for name in sets for family in families])
        and passed
    )


def speed(folder, page):
    """Each op's share of the bandwidth, beside eager PyTorch and torch.compile."""
    return timed(["benchmarks/gpu/cases.py"], folder, page, tables)


def models(folder, page):
    """Whole models. The language models are skipped unless they have been downloaded before."""

    def tabulate(seconds):
        rows = [
            [case, f"{1e3 * times['ours']:,.1f}", name, f"{times['ours'] / x:.2f}"]
            for case, times in seconds.items()
            for name, x in times.items()
            if name != "ours"
        ]
        return table(["Work", "Ours, ms", "Beside", "Ours / that"], rows)

    return timed(MODEL_BENCHMARKS if GPU else REHEARSED_MODELS, folder, page, tabulate)


def tests(folder, page):
    """All GPU tests. A second run starts with the kernels that the first has compiled."""
    passed, lines = run_pytest(GPU_TESTS if GPU else REHEARSED_TESTS, PART_SECONDS, folder)
    page(*lines)
    return passed


def tile_sizes(folder, page):
    """Other tiles for the products."""
    page(*table(["Kernel", "Tile", "µs", "Difference"], []))
    failed = False
    for row in tiles.rows():
        page(f"| {' | '.join(row)} |")
        failed |= row[2].startswith("FAILED")
    return not failed


PARTS = {part.__name__: part for part in (kernels, speed, models, tests, tile_sizes)}


def describe_machine():
    card = (
        torch.cuda.get_device_name() if torch.cuda.is_available() else "a CPU: a rehearsal, not a measurement"
    )
    commit = subprocess.getoutput(f"git -C {shlex.quote(str(ROOT))} describe --always --dirty 2>/dev/null")
    toolkit = f"ROCm {torch.version.hip}" if torch.version.hip else f"CUDA {torch.version.cuda}"
    return [
        f"# uqkernels on {card}\n",
        f"- Commit {commit or 'unknown'}, Python {platform.python_version()}, {platform.platform()}",
        f"- torch {torch.__version__}, {toolkit}, Triton {importlib.metadata.version('triton')}",
    ]


def run_part(name, output):
    """Returns whether it passed."""
    with (output / f"{name}.md").open("w", encoding="utf-8") as file, tempfile.TemporaryDirectory() as folder:

        def page(*lines):
            for each in file, sys.stdout:
                print(*lines, sep="\n", file=each, flush=True)

        page(*describe_machine(), f"\n## {PARTS[name].__doc__}\n")
        return PARTS[name](Path(folder), page)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"of {', '.join(PARTS)}; by default all, in that order")
    parser.add_argument("--output", type=Path, default=ROOT / "results/gpu", help="the folder for the pages")
    parser.add_argument("--rehearse", action="store_true", help="with no GPU, run every step at tiny sizes")
    options = parser.parse_args()
    if unknown := set(options.parts) - PARTS.keys():
        parser.error(f"there is no part {', '.join(unknown)}")
    if not (GPU or options.rehearse):
        sys.exit(
            f"gpu-report needs a GPU, and torch {torch.__version__} sees none. "
            "`make static-check` inspects the GPU kernels without one."
        )
    os.environ |= {"HF_HUB_OFFLINE": "1"} | ({} if GPU else {"TRITON_INTERPRET": "1"})
    options.output.mkdir(parents=True, exist_ok=True)
    results = [run_part(name, options.output) for name in options.parts or PARTS]
    print(f"\nWritten to {options.output}")
    return not all(results)


if __name__ == "__main__":
    sys.exit(main())

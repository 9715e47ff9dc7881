"""Times the contenders of each case in turns, and ends with a table of their ratios."""

import ctypes
import json
import os
import platform
from collections import defaultdict
from statistics import median
from timeit import timeit

import pytest
import torch

import uqkernels as uq
from benchmarks.harness import DEVICE

OURS = "ours"
# Contenders that do less than the job, and bound it from below.
FLOORS = ("copy", "products", "torch's own", "one pass", "randn", "plain cell", "model.generate", "peak")
_MOST_ROUNDS = 200
_LEAST_SECONDS = 2e-3
_WARM_SECONDS = 0.05
_TABLES = defaultdict(dict)  # the cells, by table, case and contender


def pytest_addoption(parser):
    parser.addoption(
        "--all", action="store_true", help="also the large sizes, and the slow cases and contenders"
    )


def pytest_collection_modifyitems(config, items):
    def is_slow(item):
        is_large = hasattr(item, "callspec") and item.callspec.params.get("size") == "large"
        return is_large or item.get_closest_marker("slow")

    if not config.getoption("all", True):
        items[:] = [item for item in items if not is_slow(item)]


@pytest.fixture
def is_whole(pytestconfig):
    return pytestconfig.getoption("all", True)


def pytest_configure():
    if platform.libc_ver()[0] == "glibc":
        # Page faults on fresh outputs can cost several times a kernel, and depend on what ran before. So all
        # contenders reuse their memory, as under a caching allocator: no mmap, and no trimming.
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(-4, 0)
        mallopt(-1, 2**31 - 1)


def _repeated(call, times):
    """A function that makes `call` this many times, and returns when the device has finished."""

    def run():
        for _ in range(times):
            call()
        if DEVICE == "cuda":
            torch.cuda.synchronize()

    return run


@pytest.fixture
def compare(benchmark, pytestconfig):
    """compare(table, case, ours, others), where `others` holds a call for each contender's name.

    Every round times each contender once, so that a change in the machine's speed reaches them all. The
    benchmark's own statistics are those of `ours`, and its `extra_info` has the others' median seconds.
    """

    def run(table, case, ours, others):
        for call in (contenders := [ours, *others.values()]):  # Compiling, and the first touch of memory.
            call()
        if benchmark.disabled:
            return benchmark(ours)
        once = {call: timeit(_repeated(call, 1), number=1) for call in contenders}
        # Short calls are timed in a row: one alone would measure a cold interpreter, or the wait for a GPU.
        calls = max(int(_LEAST_SECONDS / once[ours]), 1)
        repeated = {call: _repeated(call, calls) for call in once}
        first = {repeated[call]: calls * seconds for call, seconds in once.items()}
        ours, others = repeated[ours], {name: repeated[call] for name, call in others.items()}
        rounds = round(float(pytestconfig.getoption("benchmark_max_time")) / sum(first.values()))
        rounds = max(rounds, pytestconfig.getoption("benchmark_min_rounds"))
        # Long calls need no warming, so their first timing was a round like any other.
        done = int(rounds > 1 and min(first.values()) > _WARM_SECONDS)
        times = {name: [first[call]] * done for name, call in others.items()}

        def warm(call):
            # Each contender meets the caches as it left them itself. A long call does that as it goes.
            for _ in range(min(int(_WARM_SECONDS / first[call]), 3)):
                call()

        def time_the_others():
            for name, call in others.items():
                warm(call)
                times[name].append(timeit(call, number=1))
            warm(ours)

        benchmark.group = table
        benchmark.pedantic(ours, setup=time_the_others, rounds=min(rounds, _MOST_ROUNDS) - done)
        own = [first[ours]] * done + benchmark.stats["data"]
        benchmark.extra_info.update({name: median(t) for name, t in times.items()}, calls_per_round=calls)
        if path := os.environ.get("UQKERNELS_TIMINGS"):  # For the GPU report, which may stop this run early.
            seconds = {name: median(t) / calls for name, t in (times | {OURS: own}).items()}
            with open(path, "a", encoding="utf-8") as file:
                print(json.dumps([case, seconds]), file=file)
        row = _TABLES[table][case] = {OURS: f"{median(own) / calls * 1e6:,.0f}"}
        for name, theirs in times.items():
            ratio = median(a / b for a, b in zip(theirs, own, strict=True))
            ratio = 1 / ratio if name in FLOORS else ratio
            row[name] = f"{ratio:.2f}" if ratio < 10 else f"{ratio:.0f}"

    torch.manual_seed(0)
    torch.compiler.reset()
    return run


def _heading(contender):
    if contender == OURS:
        return "ours, µs"
    return f"ours / {contender}" if contender in FLOORS else f"{contender} / ours"


@pytest.hookimpl(wrapper=True)
def pytest_terminal_summary(terminalreporter):
    yield
    machine = torch.cuda.get_device_name() if DEVICE == "cuda" else f"CPU, {torch.get_num_threads()} threads"
    backend = uq.active_backend(torch.empty(0, device=DEVICE))
    for table, cases in _TABLES.items():
        terminalreporter.section(f"{table}: {machine}, {backend} backend, torch {torch.__version__}")
        contenders = list(dict.fromkeys(name for times in cases.values() for name in times))
        rows = [["", *map(_heading, contenders)]]
        rows += [[case, *(times.get(name, "") for name in contenders)] for case, times in cases.items()]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        for first, *cells in rows:
            terminalreporter.line(" | ".join([first.ljust(widths[0]), *map(str.rjust, cells, widths[1:])]))

"""The memory that a process may take, under limits that are laid out in a temporary folder."""

import os
import subprocess
import sys

import pytest
import torch

from tests.support.truths.curvature import fit, problem
from uqkernels._core import memory

CPU, PAGE = torch.device("cpu"), os.sysconf("SC_PAGE_SIZE")
MACHINE = os.sysconf("SC_PHYS_PAGES") * PAGE


@pytest.fixture
def system(tmp_path, monkeypatch):
    def lay_out(groups, files, addresses="unlimited"):
        files = files | {"self/limits": f"Max address space         {addresses}      unlimited      bytes"}
        for name, text in {"self/statm": "30 10 5 1 0 8 0", "self/cgroup": groups, **files}.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")

    monkeypatch.setattr(memory, "_PROCESS", tmp_path / "self")
    monkeypatch.setattr(memory, "_CGROUPS", tmp_path)
    return lay_out


@pytest.mark.parametrize(
    ("groups", "files", "limit"),
    [
        ("0::/", {"memory.max": 10**7}, 10**7),
        ("0::/", {"memory.max": "max"}, MACHINE),
        ("0::/job/step", {"job/memory.max": 10**7, "job/step/memory.max": 10**8}, 10**7),
        ("5:cpu:/a\n4:memory:/docker/a", {"memory/memory.limit_in_bytes": 10**7}, 10**7),
        ("4:memory:/a", {"memory/a/memory.limit_in_bytes": 2**63 - 4096}, MACHINE),
        ("", {}, MACHINE),
    ],
)
def test_the_tightest_limit_counts_less_what_is_resident(system, groups, files, limit):
    system(groups, files)
    assert memory.available_bytes(CPU) == limit - 10 * PAGE


def test_a_limit_on_addresses_counts_less_what_is_mapped(system):
    system("0::/", {"memory.max": 10**8}, addresses=10**7)
    assert memory.available_bytes(CPU) == 10**7 - 30 * PAGE


def test_a_fit_keeps_within_its_container(system):
    system("0::/", {"memory.max": 10**7})
    model, x, y = problem("classification", 50)
    with pytest.raises(MemoryError, match="memory_limit is 4"):
        fit(model, [(x, y)], likelihood="classification", subset="all", solver="direct")


def test_other_systems_agree_with_linux(monkeypatch):
    psutil = pytest.importorskip("psutil")
    monkeypatch.setattr(sys, "platform", "win32")
    assert memory.available_bytes(CPU) == pytest.approx(
        MACHINE - psutil.Process().memory_info().rss, rel=1e-3
    )


WITHOUT_UNIX = """
import os, sys, torch
sys.modules.update(dict.fromkeys(["resource", "fcntl", "pwd", "grp", "uqkernels._C", "uqkernels._CUDA"]))
for name in "sysconf register_at_fork fork chown uname getuid sched_getaffinity".split():
    delattr(os, name)
import uqkernels as uq
model, x = torch.nn.Linear(3, 2).eval(), torch.randn(40, 3)
loader = [(x, torch.randint(2, (40,)))]
predictor = uq.Predictor(model, uq.LinearizedPosterior.fit(model, loader, likelihood="classification"))
predictor.calibrate(loader).save(sys.argv[1])
assert uq.Predictor.load(sys.argv[1], model)(x).probs().equal(predictor(x).probs())
"""


@pytest.mark.release
def test_the_whole_job_needs_nothing_that_windows_lacks(tmp_path):
    done = subprocess.run(
        [sys.executable, "-c", WITHOUT_UNIX, tmp_path / "file"], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr

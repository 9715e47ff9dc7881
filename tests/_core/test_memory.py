"""The memory that a process may take, under limits that are laid out in a temporary folder."""

import os
import resource

import pytest
import torch

from tests.curvature.truth import fit, problem
from uqkernels._core import memory

CPU, PAGE = torch.device("cpu"), os.sysconf("SC_PAGE_SIZE")
MACHINE = os.sysconf("SC_PHYS_PAGES") * PAGE


@pytest.fixture
def system(tmp_path, monkeypatch):
    def lay_out(groups, files, addresses=resource.RLIM_INFINITY):
        for name, text in {"self/statm": "30 10 5 1 0 8 0", "self/cgroup": groups, **files}.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")
        monkeypatch.setattr(resource, "getrlimit", lambda _: (addresses, addresses))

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

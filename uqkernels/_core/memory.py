"""How much memory a piece of work may take."""

import functools
import mmap
import re
import sys
from collections.abc import Iterator
from pathlib import Path

import torch

# Patches and Gram matrices are formed about this many elements at a time, and at least one example's worth.
# That suits a CPU's cache.
_WORKSPACE = 1 << 22
# On a GPU each part costs launches, so the workspace is this share of its memory, in float32.
_GPU_SHARE = 1 / 32
_GPUS, _HOST = {"cuda", "xpu"}, torch.device("cpu")
_PROCESS, _CGROUPS = Path("/proc/self"), Path("/sys/fs/cgroup")


def parts(examples: int, size: int, device: torch.device = _HOST) -> Iterator[slice]:
    """Runs of examples that fit the device's workspace, where one takes `size` elements.

    The fits name no device, as their plans of memory leave no room for a large workspace.
    """
    if torch.compiler.is_compiling():  # A graph serves any number of examples.
        return iter([slice(None)])
    workspace = _gpu_workspace(device) if device.type in _GPUS else _WORKSPACE
    step = max(workspace // max(size, 1), 1)
    return (slice(first, first + step) for first in range(0, examples, step))


@functools.cache
def _gpu_workspace(device: torch.device) -> int:
    return int(_GPU_SHARE * torch.get_device_module(device).get_device_properties(device).total_memory) // 4


def available_bytes(device: torch.device) -> float:
    """How much more this process may allocate on the device. It reads some small files, so ask rarely.

    On the host that is the least of the machine's memory, its container's limit and `ulimit -v`, less what
    the process holds already. What other processes hold is not counted, as it comes and goes.
    """
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    if sys.platform != "linux":
        import psutil

        return max(psutil.virtual_memory().total - psutil.Process().memory_info().rss, 0)
    # psutil knows nothing of containers, so on Linux all limits are read from the kernel's files.
    mapped, resident = (int(x) * mmap.PAGESIZE for x in (_text(_PROCESS / "statm") or "0 0").split()[:2])
    machine = [int(x) * 1024 for x in re.findall(r"MemTotal:\s+(\d+)", _text(Path("/proc/meminfo")))]
    addresses = re.findall(r"Max address space\s+(\d+)", _text(_PROCESS / "limits"))
    rooms = [x - resident for x in (*machine, *_cgroup_limits())] + [int(x) - mapped for x in addresses]
    return max(min(rooms, default=sys.maxsize), 0)


def _cgroup_limits() -> Iterator[int]:
    """The limits of the process's group and of those above it. In a container, the top one may be its own."""
    for line in _text(_PROCESS / "cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or "memory" in controllers.split(","):
            group = Path(path.lstrip("/"))
            name = "memory.limit_in_bytes" if controllers else "memory.max"  # Versions 1 and 2 of cgroups.
            limits = (_text(_CGROUPS / controllers / x / name) for x in (group, *group.parents))
            yield from (int(x) for x in limits if x.isdecimal())


def _text(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""


def require(size: float, device: torch.device, what: str) -> None:
    """Raises at once if `size` bytes would take over half of the memory."""
    if torch.compiler.is_compiling() or size <= 1 << 28:  # Small sizes are not worth reading the limits.
        return
    available = available_bytes(device)
    if size > available / 2:
        raise MemoryError(
            f"{what} would take {size / 1e9:,.1f} GB, over half of the {available / 1e9:,.1f} GB that are "
            "available. Pass fewer examples at a time, or select the outputs that matter with output=."
        )

"""Runs each kernel test on every backend, instruction set and device that this machine has."""

import collections
import gc
import importlib.util
import math
import os
from typing import NamedTuple

import pytest
import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"

import uqkernels as uq
from tests.backends import emulator
from tests.support.sampling import covering
from uqkernels.backends.cpu import native

GPU = torch.cuda.is_available()
# Importing bitsandbytes, as peft does, would ask the Hugging Face hub for a kernel. So the hub is off.
# The workers of xdist inherit that, so the user's own setting has a variable of its own.
WAS_OFFLINE = os.environ.setdefault("USERS_HUB_OFFLINE", os.environ.get("HF_HUB_OFFLINE", "0")) != "0"
os.environ["HF_HUB_OFFLINE"] = "1"


class Target(NamedTuple):
    backend: str
    device: str = "cpu"
    instruction_set: str | None = None

    @property
    def interpreted(self):
        return self.backend == "triton" and self.device == "cpu"


def _parameters(targets):
    return [
        pytest.param(t, id="-".join(filter(None, t)), marks=[pytest.mark.gpu] * (t.device == "cuda"))
        for t in targets
    ]


TRITON = [Target("triton", "cuda" if GPU else "cpu")] if importlib.util.find_spec("triton") else []
# Without a GPU, the CUDA kernels run in tests/backends/emulator.
CUDA = (
    [Target("cuda", "cuda")] * bool(importlib.util.find_spec("uqkernels._CUDA")) if GPU else [Target("cuda")]
)
KERNELS = [*(Target("cpu", instruction_set=name) for name in native.INSTRUCTION_SETS), *TRITON, *CUDA]
REFERENCES = [Target("reference"), *([Target("reference", "cuda")] * GPU)]
# The tests of the ops that have CUDA kernels. For the others, that backend is Triton over again.
CUDA_TESTS = {"activations", "norms", "reparam", "inputs", "properties", "huge", "cuda", "gpu", "sanitized"}
# As many cases as it takes to have each value of each argument once.
EACH_VALUE = math.inf
# Triton's interpreter is slow, and a test's cases mostly differ in Python that all backends share.
INTERPRETED_CASES = 2


def _arguments(item):
    return item.callspec.params if hasattr(item, "callspec") else {}


def _target_of(item):
    return next((x for x in _arguments(item).values() if isinstance(x, Target)), None)


def _most_cases(item, target):
    """How many of a test's cases are not left to the release check. None stands for all."""
    marker = item.get_closest_marker("sampled")
    most = (marker.args or (EACH_VALUE,))[0] if marker else None
    if target is None or target.device != "cpu" or target.backend not in ("triton", "cuda"):
        return most
    if target.interpreted and item.get_closest_marker("integration"):
        return 0  # The compiler sees the same op on every backend.
    if target.interpreted and not item.get_closest_marker("every_kernel"):
        return min(most or EACH_VALUE, INTERPRETED_CASES)
    return most or EACH_VALUE


def _leave_most_cases_to_the_release_check(items):
    groups = collections.defaultdict(list)
    for item in items:
        target = _target_of(item)
        most = _most_cases(item, target)
        if most is not None and _arguments(item) and not item.get_closest_marker("release"):
            groups[item.path, item.originalname, target, most].append(item)
    for (*_, most), group in groups.items():
        places = collections.defaultdict(dict)  # By argument, and by the identity of its value.
        cases = [
            {
                (name, places[name].setdefault(id(x), len(places[name])))
                for name, x in _arguments(item).items()
            }
            for item in group
        ]
        for n in set(range(len(group))) - set(covering(cases, most)):
            group[n].add_marker("release")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    on_cuda = [x for x in items if (target := _target_of(x)) and target.backend == "cuda"]
    dropped = {x for x in on_cuda if x.path.stem.removeprefix("test_") not in CUDA_TESTS}
    config.hook.pytest_deselected(items=list(dropped))
    items[:] = [x for x in items if x not in dropped]
    _leave_most_cases_to_the_release_check(items)


@pytest.fixture(autouse=True, scope="module")
def _short_collections():
    """The garbage collector would otherwise walk all that earlier files have imported and cached."""
    gc.collect()
    gc.freeze()


def _run_on(request, monkeypatch):
    target = request.param
    if target.instruction_set:
        monkeypatch.setattr(native, "kernels", native.INSTRUCTION_SETS[target.instruction_set])
    if target == Target("cuda"):
        if request.node.get_closest_marker("huge"):
            pytest.skip("too slow for the emulator")
        emulator.install(monkeypatch)
    with uq.use_backend(target.backend):
        yield target


def _fixture(targets):
    return pytest.fixture(params=_parameters(targets))(
        lambda request, monkeypatch: (yield from _run_on(request, monkeypatch))
    )


target = _fixture(KERNELS + REFERENCES)  # everything
kernel = _fixture([Target("cpu"), *TRITON, *CUDA])  # each compiled backend once
gpu_kernel = _fixture([*TRITON, *CUDA])
cuda_kernel = _fixture(CUDA)


@pytest.fixture(autouse=True)
def _hub_for_pretrained_models(request, monkeypatch):
    if request.node.get_closest_marker("pretrained"):
        monkeypatch.setattr(pytest.importorskip("huggingface_hub").constants, "HF_HUB_OFFLINE", WAS_OFFLINE)
        monkeypatch.setenv("HF_HUB_OFFLINE", str(int(WAS_OFFLINE)))


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def _poison_fresh_memory(monkeypatch):
    """In deterministic mode torch fills empty tensors with NaN, so an element that a kernel skips shows."""
    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.use_deterministic_algorithms(True, warn_only=True)
    yield
    torch.use_deterministic_algorithms(False)


@pytest.fixture
def fixed_noise(monkeypatch):
    """Makes reparam_kl a function of its arguments."""
    monkeypatch.setattr(
        "uqkernels.ops.reparam._seed", lambda generator, device: torch.full((), 5, device=device)
    )

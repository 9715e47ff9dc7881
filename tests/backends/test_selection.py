"""Which backend runs, and what happens when one cannot."""

import os
import subprocess
import sys
import threading
from pathlib import Path

import pytest
import torch

import uqkernels as uq
from uqkernels.backends.cpu import native

WITHOUT_EXTENSION = "import sys; sys.modules['uqkernels._C'] = None\n"
CALL = "import torch, uqkernels as uq; x = torch.ones(3)\n"
CALL += "print(uq.gelu_moments(x, x).var[0].item(), uq.active_backend(x))\n"


def python(*arguments, **variables):
    environment = {
        name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"
    } | variables
    command, root = [sys.executable, "-W", "always::UserWarning", *arguments], Path(uq.__file__).parents[1]
    return subprocess.run(command, cwd=root, env=environment, capture_output=True, text=True, check=False)


def test_the_automatic_choice():
    assert uq.active_backend(torch.ones(1, dtype=torch.bfloat16)) == "cpu"
    assert uq.active_backend(torch.ones(1, dtype=torch.float64)) == "reference"
    assert native.instruction_set == next(iter(native.INSTRUCTION_SETS))
    vectorized = torch.backends.cpu.get_cpu_capability().lower()
    assert vectorized not in ("avx2", "avx512") or vectorized in native.INSTRUCTION_SETS


def test_use_backend_nests_and_belongs_to_its_thread():
    x, seen = torch.ones(1), []
    with uq.use_backend("reference"):
        with pytest.raises(KeyError), uq.use_backend("cpu"):
            {}[seen.append(uq.active_backend(x))]
        thread = threading.Thread(target=lambda: seen.append(uq.active_backend(x)))
        thread.start()
        thread.join()
        seen.append(uq.active_backend(x))
    assert [*seen, uq.active_backend(x)] == ["cpu", "cpu", "reference", "cpu"]


def test_a_forced_backend_that_cannot_run_raises():
    x = torch.ones(1, dtype=torch.float64)
    with uq.use_backend("cpu"), pytest.raises(RuntimeError, match="no float64"):
        uq.relu_moments(x, x)
    with pytest.raises(ValueError, match="name must be one of"), uq.use_backend("fast"):
        pass


@pytest.mark.release
def test_without_the_extension_it_falls_back_and_warns_once():
    result = python("-c", WITHOUT_EXTENSION + CALL * 2 + "uq.relu_moments(x.half(), x)")
    value, backend = result.stdout.split()[:2]
    assert (float(value), backend) == (
        pytest.approx(uq.gelu_moments(*torch.ones(2)).var.item(), rel=1e-4),
        "reference",
    )
    assert result.stderr.count("Install a C++17 compiler") == 1


@pytest.mark.parametrize(
    ("code", "variables", "message"),
    [
        (
            WITHOUT_EXTENSION + CALL,
            {"UQKERNELS_BACKEND": "cpu"},
            "'cpu' backend was forced, but it did not load",
        ),
        (CALL, {"UQKERNELS_BACKEND": "triton"}, "'triton' backend was forced, but it"),
        (CALL, {"UQKERNELS_BACKEND": "gpu"}, "UQKERNELS_BACKEND must be one of"),
        (CALL, {"UQKERNELS_CPU_ISA": "mmx"}, "UQKERNELS_CPU_ISA must be one of"),
    ],
    ids=["no extension", "wrong device", "unknown backend", "unknown instruction set"],
)
@pytest.mark.release
def test_environment_variables_that_cannot_be_met(code, variables, message):
    result = python("-c", code, **variables)
    assert result.returncode == 1
    assert message in result.stderr


@pytest.mark.release
def test_the_self_check_with_a_forced_instruction_set():
    result = python("-m", "uqkernels", UQKERNELS_CPU_ISA="baseline")
    assert result.returncode == 0
    assert "ok, baseline" in result.stdout
    assert "triton     unavailable" in result.stdout
    assert "cuda       unavailable" in result.stdout


def test_importing_and_calling_load_nothing_heavy():
    heavy = "{'triton', 'transformers', 'matplotlib', 'torch._dynamo'}"
    result = python(
        "-c", CALL + f"import sys; print({heavy} & set(sys.modules), torch.cuda.is_initialized())"
    )
    assert result.stdout.endswith("cpu\nset() False\n")

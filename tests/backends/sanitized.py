"""Proof that `make sanitize` tests the sanitized libraries. Only that command collects this file."""

import os
import re
from pathlib import Path

import pytest
import torch

import uqkernels as uq
from uqkernels.backends import selection
from uqkernels.backends.cpu import native


def test_no_other_build_is_loaded():
    loaded = set(re.findall(r"/.*/_(?:C|CUDA)\.[^/]*so$", Path("/proc/self/maps").read_text(), re.MULTILINE))
    ours = {os.path.realpath(os.environ[f"UQKERNELS_TEST_{name}"]) for name in ("EXTENSION", "EMULATOR")}
    assert {path for path in loaded if "/torch/" not in path} == ours


def report_of(call, tmp_path):
    """What a sanitizer prints as it ends a forked copy of this process."""
    if not (child := os.fork()):
        try:
            os.dup2(os.open(tmp_path / "report", os.O_WRONLY | os.O_CREAT), 2)
            call()
        finally:
            os._exit(0)
    assert os.waitpid(child, 0)[1] != 0
    return (tmp_path / "report").read_text()


@pytest.fixture
def backend(target):
    """The module whose `arrays` turns tensors into pointers."""
    if target.backend not in ("cpu", "cuda"):
        pytest.skip("not native")
    return native if target.backend == "cpu" else selection.kernels("cuda")


def test_a_read_past_the_end_is_caught(backend, monkeypatch, tmp_path):
    arrays, x, short = backend.arrays, torch.ones(64), torch.ones(60)
    monkeypatch.setattr(backend, "arrays", lambda first, *rest: arrays(short, *rest))
    assert "AddressSanitizer" in report_of(lambda: uq.relu_moments(x, x), tmp_path)


def test_a_misaligned_pointer_is_caught(backend, monkeypatch, tmp_path):
    """Backward reads the KL's gradient as a float."""
    arrays, x = backend.arrays, torch.ones(4, 8, requires_grad=True)
    loss = uq.reparam_kl(x, x)[1].sum()

    def with_the_kl_gradient_off_by_a_byte(*tensors):
        is_kl = [tensor is not None and tensor.numel() == len(x) for tensor in tensors]
        return [(pointer + off, kind) for off, (pointer, kind) in zip(is_kl, arrays(*tensors), strict=True)]

    monkeypatch.setattr(backend, "arrays", with_the_kl_gradient_off_by_a_byte)
    assert "runtime error: load of misaligned address" in report_of(loss.backward, tmp_path)

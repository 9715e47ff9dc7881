"""Backends are loaded by name, where mypy cannot follow. So they are held to the interface here."""

import inspect
from pathlib import Path

import torch

from uqkernels.backends import selection
from uqkernels.backends.interface import Backend

KERNELS = {name: x for name, x in vars(Backend).items() if inspect.isfunction(x) and name[0] != "_"}


def test_every_kernel_has_the_declared_signature(kernel):
    module = selection.kernels(kernel.backend)
    missing = {name for name in KERNELS if not hasattr(module, name)}
    assert missing == ({"linear_forward"} if kernel.backend == "cpu" else set())
    for name in KERNELS.keys() - missing:
        declared = inspect.signature(KERNELS[name].__get__(module))
        assert inspect.signature(getattr(module, name)) == declared, name


def test_the_schemas_that_exported_programs_hold_stay_as_they_were():
    for line in Path(__file__).with_name("schemas.txt").read_text().splitlines():
        op = getattr(torch.ops.uqkernels, line.removeprefix("uqkernels::").split("(")[0])
        assert str(op.default._schema) == line

"""Backends are loaded by name, where mypy cannot follow. So they are held to the interface here."""

import inspect
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from uqkernels.backends import selection
from uqkernels.backends.interface import Backend
from uqkernels.backends.interface.adjoint import RoundedProducts
from uqkernels.backends.interface.types import PARTIAL

KERNELS = {name: x for name, x in inspect.getmembers(Backend, inspect.isfunction) if name[0] != "_"}


def test_every_kernel_has_the_declared_signature(kernel):
    module = selection.kernels(kernel.backend)
    missing = {name for name in KERNELS if not hasattr(module, name)}
    assert missing == {name for name, backends in PARTIAL.items() if kernel.backend not in backends}
    for name in KERNELS.keys() - missing:
        declared = inspect.signature(KERNELS[name].__get__(module))
        assert inspect.signature(getattr(module, name)) == declared, name


ONLY_IN_BYTES = {
    "backward_product",
    "streamed_product",
    "mix_channels",
    "packed_variances",
    "covariance",
    "square_sums",
}


@pytest.mark.parametrize(("module", "lacks"), [("int8", set()), ("bfloat16", ONLY_IN_BYTES)])
def test_the_rounded_products_take_the_declared_arguments(module, lacks):
    module = selection.kernels(module)
    declared = {
        name: x for name, x in vars(RoundedProducts).items() if inspect.isfunction(x) and name[0] != "_"
    }
    assert {name for name in declared if not hasattr(module, name)} == lacks
    for name in declared.keys() - lacks:
        names = list(inspect.signature(declared[name]).parameters)[1:]
        assert list(inspect.signature(getattr(module, name)).parameters)[: len(names)] == names


@pytest.mark.parametrize("family", sorted(x.stem for x in Path(__file__).parent.glob("schemas/*.txt")))
def test_the_schemas_that_exported_programs_hold_stay_as_they_were(family):
    for line in (Path(__file__).parent / f"schemas/{family}.txt").read_text().splitlines():
        op = getattr(torch.ops.uqkernels, line.removeprefix("uqkernels::").split("(")[0])
        assert str(op.default._schema) == line


def test_importing_the_package_registers_every_op_that_an_exported_program_may_hold():
    lines = [x for path in Path(__file__).parent.glob("schemas/*.txt") for x in path.read_text().splitlines()]
    names = [line.removeprefix("uqkernels::").split("(")[0] for line in lines]
    script = f"import torch, uqkernels; [getattr(torch.ops.uqkernels, name) for name in {names}]"
    subprocess.run([sys.executable, "-c", script], check=True)

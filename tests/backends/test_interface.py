"""Backends are loaded by name, where mypy cannot follow. So they are held to the interface here."""

import inspect
from pathlib import Path

import pytest
import torch

from uqkernels.backends import selection
from uqkernels.backends.interface import Backend, RoundedProducts

KERNELS = {name: x for name, x in vars(Backend).items() if inspect.isfunction(x) and name[0] != "_"}


def test_every_kernel_has_the_declared_signature(kernel):
    module = selection.kernels(kernel.backend)
    missing = {name for name in KERNELS if not hasattr(module, name)}
    only_on_a_cpu = {"attention_jvp", "dense_jvp", "checksum"}
    assert missing == ({"linear_forward"} if kernel.backend == "cpu" else only_on_a_cpu)
    for name in KERNELS.keys() - missing:
        declared = inspect.signature(KERNELS[name].__get__(module))
        assert inspect.signature(getattr(module, name)) == declared, name


@pytest.mark.parametrize(
    ("module", "lacks"), [("int8", set()), ("bfloat16", {"mix_channels", "covariance", "square_sums"})]
)
def test_the_rounded_products_take_the_declared_arguments(module, lacks):
    module = selection.kernels(module)
    declared = {
        name: x for name, x in vars(RoundedProducts).items() if inspect.isfunction(x) and name[0] != "_"
    }
    assert {name for name in declared if not hasattr(module, name)} == lacks
    for name in declared.keys() - lacks:
        names = list(inspect.signature(declared[name]).parameters)[1:]
        assert list(inspect.signature(getattr(module, name)).parameters)[: len(names)] == names


def test_the_schemas_that_exported_programs_hold_stay_as_they_were():
    for line in Path(__file__).with_name("schemas.txt").read_text().splitlines():
        op = getattr(torch.ops.uqkernels, line.removeprefix("uqkernels::").split("(")[0])
        assert str(op.default._schema) == line

"""The product of a few rows with a large matrix, against float64."""

import pytest
import torch
from torch.testing import assert_close

from uqkernels.backends import cpu
from uqkernels.ops.tangents.skinny import skinny_product

LAYOUTS = {
    "dense": lambda x: x,
    "transposed": lambda x: x.T.contiguous().T,
    "some columns": lambda x: torch.cat([x, x], 1)[:, : x.shape[1]],
    "some columns, transposed": lambda x: torch.cat([x, x]).T.contiguous().T[: len(x)],
    "no dense runs": lambda x: torch.stack([x, x], 2)[..., 0],
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_size_and_layout(target, layout):
    for rows, depth, width in (17, 96, 64), (1, 1, 1), (34, 45, 77), (3, 7, 4200), (0, 5, 3), (2, 0, 3):
        x, matrix = torch.randn(depth, 1, rows).permute(2, 1, 0), torch.randn(depth, width)
        got = skinny_product(x, LAYOUTS[layout](matrix))
        assert_close(got.double(), x.double() @ matrix.double(), rtol=0, atol=2e-5)


@pytest.mark.parametrize("layout", ["dense", "transposed"])
def test_a_non_finite_element_spoils_only_its_own_row_or_column(target, layout, monkeypatch):
    calls, kernel = [], cpu.skinny_product
    monkeypatch.setattr(cpu, "skinny_product", lambda *a: calls.append(1) or kernel(*a))
    x, matrix = torch.randn(17, 45), torch.randn(45, 77)
    x[16, 44], matrix[40, 20] = torch.nan, torch.inf
    assert_close(skinny_product(x, LAYOUTS[layout](matrix)), x @ matrix, equal_nan=True)
    assert bool(calls) == (target.backend == "cpu")


def test_half_precision_and_shapes_that_do_not_fit_are_left_to_torch():
    x, matrix = torch.randn(3, 8).bfloat16(), torch.randn(8, 5).bfloat16()
    assert_close(skinny_product(x, matrix), x @ matrix)
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        skinny_product(torch.randn(3, 8), torch.randn(4, 5))


def test_it_is_an_op_that_traces():
    operands = "auto", torch.randn(17, 1, 45), torch.randn(77, 45).T
    assert set(torch.library.opcheck(torch.ops.uqkernels.skinny_product, operands).values()) == {"SUCCESS"}

"""A product and its tangents for a few tokens, against whole matrices in float64."""

import pytest
import torch
from torch.testing import assert_close

from uqkernels.backends import cpu
from uqkernels.ops.tangents.skinny import skinny_jvp

LAYOUTS = {
    "dense": lambda x: x,
    "transposed": lambda x: x.T.contiguous().T,
    "some columns": lambda x: torch.cat([x, x], 1)[:, : x.shape[1]],
    "some columns, transposed": lambda x: torch.cat([x, x]).T.contiguous().T[: len(x)],
    "no dense runs": lambda x: torch.stack([x, x], 2)[..., 0],
}
# Samples, tokens, inputs and outputs.
SIZES = [(16, 1, 96, 64), (1, 1, 1, 1), (11, 3, 45, 77), (2, 1, 7, 4200), (2, 0, 5, 3), (2, 1, 0, 3)]


def operands(samples, tokens, depth, width):
    """None but the matrix is dense."""
    shapes = (tokens, depth), (samples, tokens, depth), (samples, 3, width), (samples, 3, depth)
    x, x_dot, left, right = (torch.randn(*shape, 2)[..., 0] for shape in shapes)
    return x, x_dot, torch.randn(depth, width), left, right


def truth(*tensors):
    x, x_dot, matrix, *factors = (x.double() for x in tensors)
    noise = x @ (factors[1].mT @ factors[0]) if factors else 0
    return [x @ matrix, x_dot @ matrix + noise]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_size_and_layout(target, layout):
    for sizes in SIZES:
        x, x_dot, matrix, *factors = operands(*sizes)
        for some in factors, ():
            got = skinny_jvp(x, x_dot, LAYOUTS[layout](matrix), *some)
            assert_close([y.double() for y in got], truth(x, x_dot, matrix, *some), rtol=0, atol=1e-4)


@pytest.mark.parametrize("layout", ["dense", "transposed"])
def test_a_non_finite_element_spoils_only_its_own_row_or_column(target, layout, monkeypatch):
    calls, kernel = [], cpu.skinny_jvp
    monkeypatch.setattr(cpu, "skinny_jvp", lambda *a: calls.append(1) or kernel(*a))
    x, x_dot, matrix, *factors = operands(16, 1, 45, 77)
    x_dot[15, 0, 44], matrix[40, 20] = torch.nan, torch.inf
    got = [y.double() for y in skinny_jvp(x, x_dot, LAYOUTS[layout](matrix), *factors)]
    assert_close(got, truth(x, x_dot, matrix, *factors), rtol=0, atol=1e-4, equal_nan=True)
    assert bool(calls) == (target.backend == "cpu")


def test_half_precision_and_shapes_that_do_not_fit_are_left_to_torch():
    x, x_dot, matrix, left, right = operands(2, 3, 8, 5)
    half = x.bfloat16(), x_dot.bfloat16(), matrix.bfloat16(), left, right
    assert_close(skinny_jvp(*half), [y.bfloat16() for y in truth(*half)], rtol=0.02, atol=0.05)
    for wrong in (x, x_dot, matrix.T), (x, x_dot[:, 1:], matrix), (x, x_dot, matrix, right, left):
        with pytest.raises(RuntimeError):
            skinny_jvp(*wrong)


def test_it_is_an_op_that_traces():
    verdicts = torch.library.opcheck(torch.ops.uqkernels.skinny_jvp, ("auto", *operands(4, 1, 45, 77)))
    assert set(verdicts.values()) == {"SUCCESS"}

"""The margin's two kernels, against dense algebra and against their reference in float64."""

import math

import pytest
import torch
from torch.testing import assert_close

import uqkernels as uq
from uqkernels.ops.softmax import margin_covariance, margin_directions

LINES = -1.0, 0.9, 0.5, 1.1
# The classes, the ranked and random directions, the passes, and a calibration's lines.
CASES = [
    (2, 1, 0, 1, LINES),
    (4, 3, 0, 4, ()),
    (10, 1, 0, 1, LINES[:2]),
    (10, 1, 0, 1, (0.0, 1.0, -2.0, 1.0)),
    (10, 1, 1, 2, LINES),
    (10, 1, 1, 3, ()),
    (7, 4, 2, 7, ()),
    (10, 1, 0, 1, (-math.inf, 0.0, -math.inf, 0.0)),
    (32, 4, 0, 4, LINES),
]


def steps(logits, slopes, weight, draws, head, cov, ranked, passes, lines):
    """The cotangents, and the estimate from what a backward pass would find of the true `cov`."""
    cotangents = margin_directions(logits, slopes, weight, draws, ranked, passes)
    table = torch.einsum("kbi,bij,lbj->bkl", cotangents.double(), cov.double(), cotangents.double())
    return cotangents, *margin_covariance(logits, slopes, weight, draws, table, head, ranked, lines)


def on(target, *tensors):
    return [x if x is None else x.to(target.device) for x in tensors]


@pytest.mark.parametrize("variant", ["plain", "slopes", "no product"])
@pytest.mark.parametrize(("classes", "ranked", "random", "passes", "lines"), CASES)
@pytest.mark.every_kernel
def test_the_estimate_is_exact_along_its_directions(target, classes, ranked, random, passes, lines, variant):
    rows = 2 if target.interpreted else 67
    logits, root = 3 * torch.randn(classes, rows).T, torch.randn(rows, classes, classes + 3)
    logits[0, 1] = -math.inf
    weight, slopes, head = torch.randn(37, classes).T.bfloat16(), None, torch.rand(rows, classes) / 9
    cov = root @ root.mT + head.diag_embed()
    if variant == "slopes":
        slopes, head = 0.2 + torch.rand(rows, classes), head.diag_embed() + 0.05
        cov = (cov + 0.05) * slopes[:, :, None] * slopes[:, None]
    if variant == "no product":
        weight, head = weight[:, :0], None
    operands = logits, slopes, weight, torch.randn(random, classes) if random else None, head, cov
    cotangents, var, found = got = [x.cpu() for x in steps(*on(target, *operands), ranked, passes, lines)]

    ours, true = (torch.einsum("kbi,bij,lbj->bkl", cotangents, x, cotangents) for x in (found, cov))
    assert_close(ours, true, rtol=0, atol=2e-4 * float(true.max()))
    assert_close(var, found.diagonal(0, 1, 2))
    assert not found[0, 1].any()
    with uq.use_backend("reference"):
        expected = steps(*(x if x is None else x.double() for x in operands), ranked, passes, lines)
    for x, want in zip(got, expected, strict=True):
        assert_close(x.double(), want, rtol=0, atol=2e-4 * float(want.abs().max()))


def test_an_invalid_row_stays_alone_and_no_rows_give_none(target):
    logits, weight, draws = torch.randn(3, 6), torch.randn(6, 9), torch.randn(1, 6)
    cov = torch.eye(6).repeat(3, 1, 1)
    logits[1], cov[1], cov[2] = math.nan, math.nan, 0

    def estimate(rows):
        return steps(*on(target, logits[rows], None, weight, draws, None, cov[rows]), 1, 3, ())[2]

    found = estimate(slice(None))
    assert_close(found[:1], estimate(slice(1)))
    assert found[1].isnan().all()
    assert not found[2].any()
    assert estimate(slice(0)).shape == (0, 6, 6)

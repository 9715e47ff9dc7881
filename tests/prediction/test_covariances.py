"""Each kind of covariance against its dense matrices."""

import math

import pytest
import torch
from torch.testing import assert_close

from uqkernels._core import memory
from uqkernels.prediction.covariances import Blocks, Factors, Independent

ROWS, CLASSES = 4, 5


@pytest.fixture(params=["independent", "blocks", "singular blocks", "factors", "low rank factors"])
def case(request):
    table = torch.rand(ROWS, CLASSES, dtype=torch.float64)
    if request.param == "independent":
        return Independent(table), table.diag_embed()
    rank = CLASSES if request.param in ("blocks", "factors") else 2
    table, loadings = table[:, :rank], torch.randn(CLASSES, rank, dtype=torch.float64)
    dense = loadings @ table.diag_embed() @ loadings.T
    return Blocks(dense) if "blocks" in request.param else Factors(table, loadings), dense


def of_noise(covariance):
    root = covariance.noise(covariance.root(), torch.eye(covariance.table.shape[1], dtype=torch.float64))
    return root @ root.mT


def test_variances_noise_and_scaling(case):
    covariance, dense = case
    for factor in 1, 0.0, 3.0, torch.tensor(0.5), torch.rand(ROWS, 1):
        expected = dense * torch.as_tensor(factor).view(-1, 1, 1)
        assert_close(covariance.times(factor).variances(), expected.diagonal(dim1=1, dim2=2))
        assert_close(of_noise(covariance.times(factor)), expected)


@pytest.mark.parametrize("workspace", [1, 1 << 22])
def test_a_selection(case, workspace, monkeypatch):
    monkeypatch.setattr(memory, "_WORKSPACE", workspace)
    (covariance, dense), rows, chosen = case, torch.tensor([3, 0]), torch.tensor([[4, 0, 2], [1, 2, 3]])
    expected = torch.stack([dense[row][own][:, own] for row, own in zip(rows, chosen, strict=True)])
    assert_close(of_noise(covariance.select(rows, chosen)), expected)


def test_masking_an_output_leaves_the_noise_of_the_others(case):
    (covariance, dense), is_live = case, torch.arange(CLASSES) != torch.arange(ROWS)[:, None]
    both = is_live[:, :, None] & is_live[:, None]
    assert_close(of_noise(covariance.where(is_live))[both], dense[both])


def test_blocks_within_an_example():
    cov = torch.randn(2, 6, 6)
    expected = torch.stack([x[n : n + 2, n : n + 2] for x in cov for n in (0, 2, 4)])
    assert torch.equal(Blocks.within(cov, 2).table, expected)


def test_a_nan_stays_in_its_row_and_a_masked_one_vanishes():
    table = torch.eye(3, dtype=torch.float64).repeat(2, 1, 1)
    table[0, 0] = table[0, :, 0] = math.nan
    assert of_noise(Blocks(table)).isnan().flatten(1).any(1).tolist() == [True, False]
    assert_close(of_noise(Blocks(table).where(~table.diagonal(dim1=1, dim2=2).isnan())), table.nan_to_num(0))


@pytest.mark.parametrize("below", [0, 1e-7, 1e-5, 1e-3])
def test_a_matrix_that_rounds_to_below_singular_takes_a_jitter_of_that_order(below):
    table = torch.ones(2, 3, 3, dtype=torch.float64)
    table[1] -= below * torch.eye(3)
    error = (of_noise(Blocks(table)) - table).abs().amax((1, 2))
    assert error[0] < 1e-9
    assert error[1] < 1e-9 + 100 * below

"""An embedding's tangents are the whole table's draws, made for the rows in use alone."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from tests.support.costs import peak_bytes
from tests.support.models.zoo import everywhere
from uqkernels.predictor import Predictor


@pytest.mark.parametrize("width", [1, 2, 5, 7, 8])
@pytest.mark.parametrize("compress", [False, True])
def test_a_few_rows_get_the_draws_that_they_get_among_all(width, compress):
    torch.manual_seed(0)
    table, ids = nn.Embedding(500, width), torch.tensor([[0, 499, 1], [2, 3, 1]], dtype=torch.int32)
    posterior = everywhere(table).compress() if compress else everywhere(table)
    predictor = Predictor(table, posterior, "tangents", num_samples=18, seed=3)
    assert_close(predictor(ids).var, predictor(torch.arange(500)).var[ids])


def test_the_table_is_not_drawn():
    table = nn.Embedding(20_000, 16)
    predictor = Predictor(table, everywhere(table), "tangents")
    assert peak_bytes(lambda: predictor(torch.tensor([[4, 2]]))) < table.weight.nbytes / 10

"""The weights that a router gives its experts."""

import pytest
import torch
from torch.testing import assert_close

from tests.support.models.zoo import Net
from uqkernels.moments import Moments
from uqkernels.predictor import Predictor
from uqkernels.tracing.errors import UnsupportedOpError


@pytest.mark.parametrize("normalizes", [False, True])
def test_they_are_exact_to_first_order(normalizes):
    def route(_, scores):
        weights = scores.softmax(-1).topk(3).values
        return weights / weights.sum(-1, keepdim=True) if normalizes else weights

    x = Moments(torch.randn(5, 8), torch.rand(5, 8))
    got, expected = (Predictor(Net(route), None, method)(x) for method in ("moments", "adjoint"))
    assert_close((got.mean, got.var), (expected.mean, expected.var))


@pytest.mark.parametrize("func", [lambda x: x.topk(2)[0], lambda x: x.softmax(-1).topk(2, 0)[0]])
def test_the_largest_of_other_values_have_no_rule(func):
    with pytest.raises(UnsupportedOpError, match="topk"):
        Predictor(Net(lambda _, x: func(x)), None, "moments")(Moments(torch.randn(5, 8), torch.rand(5, 8)))

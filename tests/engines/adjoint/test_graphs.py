"""Gradients that are themselves differentiable, against torch's own double backward."""

import pytest
import torch
from torch.testing import assert_close

from tests.support.models.zoo import build
from uqkernels.engines.adjoint.engine import pull_back
from uqkernels.tracing.call import Call


@pytest.mark.parametrize("name", ["mlp", "cnn", "tied"])
def test_a_pull_back_is_differentiable_in_the_parameters_and_the_cotangents(name):
    case = build(name)
    parameters = dict(case.model.requires_grad_().named_parameters())
    out = case(parameters)
    cotangents = torch.randn(2, *out.shape, dtype=out.dtype, requires_grad=True)
    sources = [*parameters.values(), cotangents]
    each = [torch.autograd.grad(out, sources[:-1], x, create_graph=True) for x in cotangents]
    expected = out.square().sum() + sum(x.square().sum() for grads in each for x in grads)

    call = Call(case.model, (), case.kwargs, case.output)
    call.parameters = parameters
    mean, grads = pull_back(call, cotangents, 1, has_graph=True)
    got = mean.square().sum() + sum(x.square().sum() for x in grads.values())
    assert_close(torch.autograd.grad(got, sources), torch.autograd.grad(expected, sources))

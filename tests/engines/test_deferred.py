"""The tangents of a wide output are computed a few draws at a time, also through the steps after it."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from tests.support.models.zoo import Net, everywhere
from uqkernels.engines.tangents import deferred
from uqkernels.predictor import Predictor


@pytest.mark.parametrize(
    "end",
    [lambda z: z, lambda z: 3 * (z / 3).tanh(), lambda z: (z - 1).double(), lambda z: z * z + z[:, :1]],
    ids=["nothing", "a soft cap", "a cast", "two uses"],
)
def test_they_are_the_tangents_that_would_have_been_held(end, monkeypatch):
    model = Net(lambda m, x: end(m.head(m.body(x))), body=nn.Linear(3, 4), head=nn.Linear(4, 40)).eval()
    posterior, x = everywhere(model), torch.randn(5, 3)
    held = Predictor(model, posterior, "tangents", num_samples=6)(x)

    made, computed = [], deferred.DeferredDual.computed
    monkeypatch.setattr(deferred, "_LARGEST", 0)
    monkeypatch.setattr(deferred.DeferredDual, "computed", lambda *a: made.append(a) or computed(*a))
    got = Predictor(model, posterior, "tangents", num_samples=6)(x)
    assert made
    assert_close((got.mean, got.var), (held.mean, held.var))

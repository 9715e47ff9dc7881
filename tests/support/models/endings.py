"""A classifier with a given ending, and how two are compared."""

from torch import nn
from torch.testing import assert_close


class Ended(nn.Module):
    def __init__(self, body, end):
        super().__init__()
        self.body, self.end = body, end
        self.eval()

    def forward(self, x):
        return self.end(self.body(x))


def body(scale=1.0):
    model = nn.Sequential(nn.Linear(3, 6), nn.ReLU(inplace=True), nn.Linear(6, 4)).eval()
    model[2].weight.data *= scale
    return model


def same(x):
    return x


def assert_same(a, b):
    assert_close((a.mean, a.var, a.probs()), (b.mean, b.var, b.probs()), rtol=1e-4, atol=1e-6)

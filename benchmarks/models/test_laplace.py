"""The diagonal Laplace fit, beside laplace-torch with BackPACK. Both compute the exact Gauss-Newton diagonal.

`make bench` installs BackPACK.
"""

import functools

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import uqkernels as uq
from benchmarks.harness import DEVICE, cases, randn
from benchmarks.quality.linearized.models import lenet

reduce_tuple = pytest.importorskip("backpack.custom_module.reduce_tuple")
slicing = pytest.importorskip("backpack.custom_module.slicing")
laplace = pytest.importorskip("laplace")


def lstm(width, classes):
    """It reads its last output, through the modules that BackPACK needs for that."""
    last = reduce_tuple.ReduceTuple(0), slicing.Slicing((slice(None), -1))
    return nn.Sequential(nn.LSTM(28, width, batch_first=True), *last, nn.Linear(width, classes))


MODELS = {
    "LeNet, 10 classes": (lenet, (1, 28, 28), 10),
    "LSTM of 64, 28 steps, 10 classes": (functools.partial(lstm, 64, 10), (28, 28), 10),
    "LSTM of 32, 100 steps, 2 classes": (functools.partial(lstm, 32, 2), (100, 28), 2),
}


def fits(name, batch):
    """Each gives the posterior's variances, from 512 examples under a prior precision of 1."""
    build, shape, classes = MODELS[name]
    model, theirs = build().to(DEVICE).eval(), build().to(DEVICE).eval()
    theirs.load_state_dict(model.state_dict())  # BackPACK leaves its hooks on a model.
    loader = DataLoader(
        TensorDataset(randn(512, *shape), torch.randint(classes, (512,), device=DEVICE)), batch
    )

    def ours():
        posterior = uq.DiagonalPosterior.fit_laplace(
            model, loader, likelihood="classification", prior_precision=1
        )
        return torch.cat([x.flatten() for x in posterior.variances.values()])

    def by_backpack():
        posterior = laplace.DiagLaplace(theirs, "classification", backend=laplace.curvature.BackPackGGN)
        posterior.fit(loader)
        return posterior.posterior_variance

    return ours, by_backpack


@cases(name=MODELS, batch=[128])
def test_fit_laplace(compare, name, batch):
    ours, by_backpack = fits(name, batch)
    torch.testing.assert_close(ours(), by_backpack(), rtol=1e-3, atol=0)
    compare("fit_laplace", f"{name}, batches of {batch}", ours, {"BackPACK": by_backpack})

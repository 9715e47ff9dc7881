"""A small network's last layer, beside its exact covariance, and the fit of a wide one."""

import functools

import torch
from torch import nn

import uqkernels as uq
from benchmarks.harness import DEVICE, cases, randn, settled, slow
from benchmarks.quality.linearized.models import batches, train

fit = functools.partial(uq.LinearizedPosterior.fit, likelihood="classification")


def clusters(size):
    """Ten classes that overlap, so that about one example in ten is misclassified."""
    y = torch.randint(10, (size,), device=DEVICE)
    return 3 * torch.eye(10, 16, device=DEVICE)[y] + randn(size, 16), y


@functools.cache
def classifier():
    """It is trained, as the cost of the default depends on how many directions its features need."""
    torch.manual_seed(0)
    layers = nn.Linear(16, 128), nn.GELU(), nn.Linear(128, 128), nn.GELU(), nn.Linear(128, 10)
    data, held_out = clusters(2048), [clusters(512)]
    model = train(nn.Sequential(*layers).to(DEVICE), *data, steps=200, rate=3e-3, batch=128)
    posterior = fit(model.requires_grad_(False), [data])
    return model, *(uq.Predictor(model, posterior, precision=x).calibrate(held_out) for x in (None, "full"))


@cases(batch=[1, 1024])
def test_call(compare, batch):
    (model, default, exact), x = classifier(), clusters(batch)[0]
    others = {"exact": settled(lambda: exact(x).mutual_information()), "one pass": lambda: model(x)}
    case = f"MLP 16-128-128-10, batch {batch:,}"
    compare("last_layer", case, settled(lambda: default(x).mutual_information()), others)


@cases(classes=[300, 3000, slow(30_000)])
def test_fit(compare, classes):
    model = nn.Sequential(nn.Linear(768, 768), nn.Tanh(), nn.Linear(768, classes)).to(DEVICE).eval()
    model.requires_grad_(False)[2].weight *= 10
    x = randn(2048, 768)
    loader = batches(x, torch.multinomial(model(x).softmax(1), 1)[:, 0], 256)
    others = {"one pass": lambda: [model(inputs) for inputs, _ in loader]}
    compare(
        "last_layer_fit", f"768 x {classes:,} classes, 2,048 examples", lambda: fit(model, loader), others
    )

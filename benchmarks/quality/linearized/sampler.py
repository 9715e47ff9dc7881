"""The baseline: the noise-free sampler, written with torch.func and momentum SGD.

All draws share each pass through `vmap`. With one batch, the backward graph is built once for all epochs.
"""

import dataclasses

import torch
from torch.func import functional_call, jvp, vjp, vmap

from uqkernels.posteriors.forms.drawn import Drawn


def _product(model, weights, inputs):
    """Jᵀ J / N times each of some directions."""

    def output(weights):
        return functional_call(model, weights, *((), inputs) if isinstance(inputs, dict) else ((inputs,),))

    def tensor(weights):
        return getattr(result := output(weights), "logits", result)

    mean, pull = vjp(tensor, weights)
    return vmap(lambda delta: pull(jvp(tensor, (weights,), (delta,))[1] / len(mean))[0])


def _draws(model, names, count):
    weights = {name: model.get_parameter(name).detach() for name in names}
    return weights, {name: torch.randn(count, *x.shape) for name, x in weights.items()}


@torch.no_grad()
def learning_rate(model, names, loader):
    """One over the first batch's largest curvature, by power iteration. The benchmark does not time this."""
    weights, direction = _draws(model, names, 1)
    product = _product(model, weights, loader[0][0])
    for _ in range(10):
        length = sum(x.square().sum() for x in direction.values()).sqrt()
        direction = product({name: x / length for name, x in direction.items()})
    return 1 / float(length)


@torch.no_grad()
def sample(model, names, loader, *, count, epochs, rate):
    weights, deltas = _draws(model, names, count)
    optimizer = torch.optim.SGD(deltas.values(), rate, momentum=0.9)
    kept = _product(model, weights, loader[0][0]) if len(loader) == 1 else None
    for _ in range(epochs):
        for inputs, _ in loader:
            for name, grad in (kept or _product(model, weights, inputs))(deltas).items():
                deltas[name].grad = grad
            optimizer.step()
    return deltas


def as_posterior(deltas, like):
    """The draws in place of those of `like`, so that the same code calibrates and scores both."""
    subspace, count = like.form.subspace, len(next(iter(deltas.values())))
    draws = torch.zeros(count, subspace.size)
    for view, delta in zip(subspace.by_parameter(draws).values(), deltas.values(), strict=True):
        view.copy_(delta)
    posterior = dataclasses.replace(
        like, form=Drawn(subspace, draws / like.prior_precision**0.5), num_samples=count
    )
    posterior.likelihood, posterior.noise_var = like.likelihood, like.noise_var
    posterior.record = dataclasses.replace(like.record, num_samples=count)
    return posterior

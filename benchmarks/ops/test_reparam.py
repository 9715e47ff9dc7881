"""reparam_kl. Its baselines draw with torch.randn, and take the quickest KL, which cancels near zero."""

import torch
import torch.nn.functional as F
from torch import nn

import uqkernels as uq
from benchmarks.harness import (
    DEVICE,
    SIZES,
    cases,
    compiled,
    copy_of,
    eager,
    rand,
    randn,
    step,
    training_step,
)


def plain(mean, log_var):
    z = torch.addcmul(mean, (0.5 * log_var).exp(), torch.randn_like(mean))
    return z, 0.5 * torch.addcmul(log_var.expm1() - log_var, mean, mean).sum(-1)


SHAPES = SIZES | {"128 x 20": (128, 20)}  # A usual VAE's.


@cases(size=SHAPES, passes=["forward", "both"])
def test_reparam_kl(compare, size, passes):
    arguments = [randn(*SHAPES[size], grad=passes == "both") for _ in range(2)]
    others = {
        "eager": step(plain, arguments),
        "compiled": step(compiled(plain, fallback_random=True), arguments),
        # Left alone, Inductor replaces torch.randn with a generator of its own.
        "compiled, own noise": step(compiled(lambda *a: plain(*a)), arguments),
        "copy": copy_of((3 if passes == "forward" else 8) * arguments[0].numel()),
        "randn": lambda: torch.randn_like(arguments[0]),
    }
    if (size, passes) == ("medium", "forward"):
        others["formula"] = step(compiled(eager(uq.reparam_kl)), arguments)
    compare("reparam_kl", f"{passes} {size}", step(uq.reparam_kl, arguments), others)


def plain_with_prior(mean, log_var, prior_mean, prior_log_var):
    z, l = torch.addcmul(mean, (0.5 * log_var).exp(), torch.randn_like(mean)), log_var - prior_log_var
    return z, 0.5 * torch.addcmul(l.expm1() - l, (mean - prior_mean).square(), (-prior_log_var).exp()).sum(-1)


def ours_with_prior(mean, log_var, prior_mean, prior_log_var):
    return uq.reparam_kl(mean, log_var, prior_mean=prior_mean, prior_log_var=prior_log_var)


@cases(passes=["forward", "both"])
def test_learned_prior(compare, passes):
    """50 time steps of 16 sequences with 64 latents, as in a world model."""
    arguments = [randn(50, 16, 64, grad=passes == "both") for _ in range(4)]
    others = {
        "eager": step(plain_with_prior, arguments),
        "compiled": step(compiled(plain_with_prior, fallback_random=True), arguments),
        "compiled, own noise": step(compiled(lambda *a: plain_with_prior(*a)), arguments),
    }
    compare("reparam_kl", f"learned prior, {passes} 50 x 16 x 64", step(ours_with_prior, arguments), others)


@cases(prior=["fixed", "learned"])
def test_vae_step(compare, prior):
    """A whole step of a 784-400-20 VAE on 128 rows. The learned prior is conditioned on ten features."""
    encoder = nn.Sequential(nn.Linear(784, 400), nn.ReLU(), nn.Linear(400, 40))
    decoder = nn.Sequential(nn.Linear(20, 400), nn.ReLU(), nn.Linear(400, 784))
    prior_network = nn.Linear(10, 40)
    model = nn.ModuleList([encoder, decoder, prior_network]).to(DEVICE)
    batch = rand(128, 784), randn(128, 10)

    def loss_of(draw):
        def loss(x, condition):
            learned = prior_network(condition).chunk(2, -1) if prior == "learned" else ()
            z, kl = draw(*encoder(x).chunk(2, -1), *learned)
            return F.binary_cross_entropy_with_logits(decoder(z), x, reduction="sum") + kl.sum()

        return loss

    ours, theirs = (uq.reparam_kl, plain) if prior == "fixed" else (ours_with_prior, plain_with_prior)
    losses = {"eager": loss_of(theirs), "compiled": compiled(loss_of(theirs))}
    others = {name: training_step(model, loss, *batch) for name, loss in losses.items()}
    compare("reparam_kl", f"a VAE's step, {prior} prior", training_step(model, loss_of(ours), *batch), others)


@cases(block=["EVE", "EVEFeedForward"])
def test_eve_block(compare, block):
    """512 rows of width 512. The plain cell has the same products, and adds the projection's two halves."""
    x, feed_forward = randn(512, 512), uq.nn.EVEFeedForward(512, 512, device=DEVICE)
    eve = feed_forward.eve

    def plain_cell():
        z = torch.add(*F.linear(x, eve.weight, eve.bias).chunk(2, -1))
        return z if block == "EVE" else feed_forward.down(F.gelu(z))

    compare("EVE", block, step(eve if block == "EVE" else feed_forward, [x]), {"plain cell": plain_cell})

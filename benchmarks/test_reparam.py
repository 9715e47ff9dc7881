"""reparam_kl. Its baselines draw with torch.randn, and take the quickest KL, which cancels near zero."""

import torch
import torch.nn.functional as F

import uqkernels as uq
from benchmarks.harness import DEVICE, SIZES, cases, compiled, copy_of, eager, randn, step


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


@cases(block=["EVE", "EVEFeedForward"])
def test_eve_block(compare, block):
    """512 rows of width 512. The plain cell has the same products, and adds the projection's two halves."""
    x, feed_forward = randn(512, 512), uq.nn.EVEFeedForward(512, 512, device=DEVICE)
    eve = feed_forward.eve

    def plain_cell():
        z = torch.add(*F.linear(x, eve.weight, eve.bias).chunk(2, -1))
        return z if block == "EVE" else feed_forward.down(F.gelu(z))

    compare("EVE", block, step(eve if block == "EVE" else feed_forward, [x]), {"plain cell": plain_cell})

"""Replacing slow reference code for GELU moments with the fused op, and checking both against quadrature."""

import math
import timeit

import numpy as np
import torch
import torch.nn.functional as F

import uqkernels as uq


def gauss_hermite(mean, var, points):
    """What research code often has: the activation at each node of a quadrature rule."""
    nodes, weights = (torch.from_numpy(x).to(mean) for x in np.polynomial.hermite_e.hermegauss(points))
    weights = weights / math.sqrt(2 * math.pi)
    y = F.gelu(mean[..., None] + var.sqrt()[..., None] * nodes)
    out_mean = y @ weights
    return out_mean, (y - out_mean[..., None]).square() @ weights


def main():
    torch.manual_seed(0)
    mean, var = torch.randn(64, 1024), 8 * torch.rand(64, 1024)
    _, truth = gauss_hermite(mean[0].double(), var[0].double(), 300)

    contenders = {
        "20-point Gauss-Hermite": lambda: gauss_hermite(mean, var, 20),
        "uq.gelu_moments": lambda: uq.gelu_moments(mean, var),
    }
    errors = {}
    for name, call in contenders.items():
        errors[name] = float((call()[1][0] / truth - 1).abs().max())
        seconds = min(timeit.repeat(call, number=1, repeat=5))
        print(f"{name:<24}{1e3 * seconds:7.2f} ms, worst error of the variance {errors[name]:.0e}")

    # The op has gradients, so it can stand in a layer that is trained.
    uq.gelu_moments(mean, var.requires_grad_()).var.sum().backward()
    print(f"backend {uq.active_backend(mean)}; mean gradient in the variance {var.grad.mean():.3f}")

    # A whole model needs no rewritten forward: MomentNetwork finds the op for each of its layers.
    model = torch.nn.Sequential(torch.nn.Linear(1024, 64), torch.nn.GELU(), torch.nn.Linear(64, 1))
    out = uq.nn.MomentNetwork(model)(uq.Moments(mean, var.detach()))
    F.gaussian_nll_loss(out.mean, mean[:, :1], out.var).backward()
    print(f"MomentNetwork: sd {out.var.sqrt().mean():.3f}, gradient {model[0].weight.grad.norm():.3f}")
    return errors


if __name__ == "__main__":
    main()

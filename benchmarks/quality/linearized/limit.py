"""The free energy of random networks as the data outgrow the width, beside its random-matrix limit.

Layer l of a network with unit Gaussian weights is f(W h / √p), with E f = 0 and E f² = 1 for a standard
normal input. Let K_l be its Gram matrix over the width. The last layer's kernel is K_L, and the whole
network's tends to rI + Σ β^(L−l) K_l (Fan and Wang, 2020), for β = (E f′)², α = E f′² and r = Σ (αʲ − βʲ).
"""

import math

import numpy as np
import torch
from matplotlib.figure import Figure
from torch import nn

import uqkernels as uq
from benchmarks.quality import report

WIDTH, FEATURES, NOISE, SIZES = 200, 100, 0.1, (50, 100, 200, 400, 800, 1600)
LABELS = {"last_layer": "last layer", "all": "whole network"}

_NODES, _WEIGHTS = np.polynomial.hermite_e.hermegauss(100)
_WEIGHTS = _WEIGHTS / _WEIGHTS.sum()
GAIN = float(_WEIGHTS @ np.tanh(_NODES) ** 2) ** -0.5
_SLOPES = GAIN / np.cosh(_NODES) ** 2
BETA, ALPHA = float(_WEIGHTS @ _SLOPES) ** 2, float(_WEIGHTS @ _SLOPES**2)


class Network(nn.Module):
    def __init__(self, widths):
        super().__init__()
        sizes = zip([FEATURES, *widths], [*widths, 1], strict=True)
        self.layers = nn.ModuleList(nn.Linear(*size, bias=False) for size in sizes)
        for weight in self.parameters():
            nn.init.normal_(weight)

    def forward(self, x):
        for layer in self.layers[:-1]:
            x = GAIN * layer(x / layer.in_features**0.5).tanh()
        return self.layers[-1](x / x.shape[1] ** 0.5)


def data(count):
    """Inputs of norm √FEATURES, and noisy targets of a smooth function of them."""
    x = nn.functional.normalize(torch.randn(count, FEATURES, dtype=torch.float64)) * FEATURES**0.5
    return x, x[:, :1].sin() + x[:, 1:2] / 2 + NOISE**0.5 * torch.randn_like(x[:, :1])


def measured(model, x, y, subset):
    """Per example, as `LinearizedPosterior.fit` gives it under a standard normal prior."""
    weights = dict(list(model.named_parameters())[-1 if subset == "last_layer" else 0 :])
    # A fit's linear model is f + J(θ − θ₀). These targets make it Jθ, whose kernel the theory describes.
    output, (along,) = uq.batched_jvp(model, {name: w.detach()[None] for name, w in weights.items()}, x)
    options = {"subset": subset, "prior_precision": 1, "noise_var": NOISE, "free_energy": "exact"}
    fit = uq.LinearizedPosterior.fit(
        model, [(x, (y + output - along).detach())], likelihood="regression", **options
    )
    return fit.free_energy.value / len(x)


def limit(x, y, widths, subset):
    """Per example. Going down the layers, each K_l gives way to (βK_(l−1) + (1 − β)I) / (1 + δ_l)."""
    depth, (spectrum, basis) = len(widths), np.linalg.eigh((x @ x.T / FEATURES).numpy())
    shares, ridge = np.eye(depth + 1)[-1], NOISE
    if subset == "all":
        shares = BETA ** np.arange(depth, -1, -1.0)
        ridge += sum(ALPHA**j - BETA**j for j in range(1, depth + 1))
    deltas = np.zeros(depth + 1)
    for _ in range(2000):
        c, z = shares.copy(), ridge
        for l in range(depth, 0, -1):
            c[l - 1] += c[l] * BETA / (1 + deltas[l])
            z += c[l] * (1 - BETA) / (1 + deltas[l])
        inverse = 1 / (z + c[0] * spectrum)
        trace = spectrum @ inverse
        for l in range(1, depth + 1):
            trace = BETA * trace + (1 - BETA) * inverse.sum()
            deltas[l] = c[l] * trace / widths[l - 1]
            trace /= 1 + deltas[l]
    log_det = -np.log(inverse).sum() + np.dot(widths, np.log1p(deltas[1:]) - deltas[1:] / (1 + deltas[1:]))
    misfit = (basis.T @ y[:, 0].numpy()) ** 2 @ inverse
    return (log_det + misfit) / (2 * len(x)) + math.log(2 * math.pi) / 2


def curves(widths, sizes, seeds):
    """[seeds, sizes, both models, measured and limit]."""
    found = []
    for seed in range(seeds):
        torch.manual_seed(seed)
        model, (x, y) = Network(widths).double(), data(max(sizes))
        for n in sizes:
            found += [
                [measured(model, x[:n], y[:n], kind), limit(x[:n], y[:n], widths, kind)] for kind in LABELS
            ]
    return np.reshape(found, (seeds, len(sizes), 2, 2))


def main(argv=None):
    args = report.parser(__doc__, seeds=10, reads_data=False).parse_args(argv)
    figure, ratios, rows = Figure((10, 3.4), layout="constrained"), np.divide(SIZES, WIDTH), []
    for depth, axes in enumerate(figure.subplots(1, 3, sharey=True), 1):
        found = curves([WIDTH] * depth, SIZES, args.seeds).mean(0)
        for n, label in enumerate(LABELS.values()):
            axes.plot(ratios, found[:, n, 1], f"C{n}", label=f"{label}, limit")
            axes.plot(ratios, found[:, n, 0], f"C{n}o", markersize=5, label=f"{label}, measured")
        axes.set(title=f"{depth} hidden layer{'s' * (depth > 1)}", xscale="log", xlabel="examples / width")
        axes.set(xticks=ratios, xticklabels=[f"{x:g}" for x in ratios])
        axes.minorticks_off()
        rows.append([depth, *(f"{x:.3f}" for x in np.abs(found[..., 0] - found[..., 1]).max(0))])
    figure.axes[0].set_ylabel("free energy per example, nats")
    figure.axes[0].legend(fontsize="small")
    table = report.table(["Hidden layers", *(f"Largest gap, {x}" for x in LABELS.values())], rows)
    report.publish(args.out, "linearized_limit", [table], figure)


if __name__ == "__main__":
    main()

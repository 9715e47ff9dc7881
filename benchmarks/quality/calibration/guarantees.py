"""How often `abstain` exceeds its risk, and how often `interval` covers, over many held-out sets."""

import warnings

import numpy as np
import torch

import uqkernels as uq
from benchmarks.quality import report
from benchmarks.quality.data import read_uci
from benchmarks.quality.linearized import models
from benchmarks.quality.linearized.uci import WIDTHS

RISKS, EXAMPLES, ROWS = (0.01, 0.05, 0.1), (50, 200, 1000, 5000), (50, 100, 200)
POPULATION, SPLITS, STEPS = 20_000, 5, 1500


def risks(trials):
    """Labels come from known probabilities, so each threshold's true risk is known too."""
    torch.manual_seed(0)
    truth = 1.5 * torch.randn(8, 2)

    def labelled(count):
        x = torch.randn(count, 8)
        return x, torch.distributions.Categorical(logits=x @ truth).sample()

    train, x = labelled(300), labelled(POPULATION)[0]
    model = torch.nn.Sequential(torch.nn.Linear(8, 32), torch.nn.GELU(), torch.nn.Linear(32, 2))
    model = models.train(model, *train, steps=300, rate=1e-2, batch=64)
    posterior, rows = uq.LinearizedPosterior.fit(model, [train], likelihood="classification"), []
    for count in EXAMPLES:
        found = []
        for _ in range(trials):
            prediction = uq.Predictor(model, posterior).calibrate([labelled(count)])(x)
            wrong = 1 - (x @ truth).softmax(1).gather(1, prediction.decision()[:, None])[:, 0]
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # That there are too few examples shows in the table.
                kept = [~prediction.abstain(risk) for risk in RISKS]
            found.append([(wrong[k].mean() > r, k.float().mean()) for k, r in zip(kept, RISKS, strict=True)])
        rows.append([f"{count:,}", *(f"{a:.1%} ({b:.0%})" for a, b in np.array(found, float).mean(0))])
    return report.table(["Held-out examples", *(f"risk={x}" for x in RISKS)], rows)


def intervals(data, name, trials):
    """Each split trains on 60% of the rows. Each trial draws its held-out rows from the others."""
    x, y, _ = read_uci(data / f"uci_{name}.npz", 1)
    coverages, scales = {count: [] for count in ROWS}, []
    for seed in range(SPLITS):
        torch.manual_seed(seed)
        train, rest = torch.randperm(len(x)).tensor_split([int(0.6 * len(x))])
        inputs, targets, _ = models.standardized(x, y, train)
        train = inputs[train], targets[train]
        model = models.train(models.mlp(x.shape[1], WIDTHS[name]), *train, steps=STEPS, rate=1e-2, batch=128)
        posterior = uq.LinearizedPosterior.fit(model, [train], likelihood="regression")
        for count, found in coverages.items():
            for _ in range(max(trials // SPLITS, 1) if count < len(rest) - 50 else 0):
                held_out, test = rest[torch.randperm(len(rest))].tensor_split([count])
                predictor = uq.Predictor(model, posterior).calibrate([(inputs[held_out], targets[held_out])])
                found.append(
                    uq.metrics.interval_coverage(*predictor(inputs[test]).interval(0.95), targets[test])
                )
                scales += [predictor.calibration.scale] * (count == ROWS[0])
    cells = (report.spread(100 * np.array(x), 1) if x else "" for x in coverages.values())
    return [name.title(), *cells, "{:.2f} to {:.2f}".format(*np.quantile(scales, [0.05, 0.95]))]


def main(argv=None):
    args = report.parser(__doc__, seeds=300).parse_args(argv)
    header = ["95% coverage", *(f"{x} rows" for x in ROWS), f"scale at {ROWS[0]} rows"]
    print(
        report.table(header, [intervals(args.data, name, args.seeds) for name in WIDTHS]),
        end="\n\n",
        flush=True,
    )
    print(risks(max(args.seeds // 3, 1)))  # Each of these trials predicts a whole population.


if __name__ == "__main__":
    main()

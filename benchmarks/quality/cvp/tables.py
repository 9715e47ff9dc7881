"""Tables and plots. A run holds one model's test labels, Monte Carlo reference and methods' predictions."""

import numpy as np
import torch
from matplotlib.figure import Figure

from benchmarks.quality.cvp.methods import ABLATIONS, RISK
from benchmarks.quality.report import spread, table
from uqkernels import metrics, plots
from uqkernels.audit import rank_correlation

RESAMPLES = 200
DIGITS = {"Accuracy, %": 1, "NLL": 3, "ECE, %": 1, "Coverage at 0.5%": 1, "Coverage at 5%": 1, "AURC, %": 2}
RIVALS = [
    ("Mean network", "after"),
    ("Temperature scaling", "after"),
    ("Streamlining", "after"),
    ("Monte Carlo 4", "before"),
    ("Monte Carlo 4", "after"),
    ("Monte Carlo 32", "after"),
    ("Margin", "after"),
    ("Adjoint", "after"),
    *((f"CVP without {part}", "after") for part in ABLATIONS),
]
PLOTTED = ["Mean network", "Streamlining", "CVP", "Monte Carlo 4", "Margin"]


def selective(probs, labels):
    confidence, answers = probs.max(1)
    return confidence, answers != labels


def scores(probs, labels):
    """In the order of DIGITS."""
    ranked = selective(probs, labels)
    coverages = [100 * metrics.coverage_at_risk(*ranked, risk) for risk in (0.005, 0.05)]
    first = (
        100 * metrics.accuracy(probs, labels),
        metrics.nll(probs, labels),
        100 * metrics.ece(probs, labels),
    )
    return np.array([*first, *coverages, 100 * metrics.aurc(*ranked)])


def summary(runs, row, minus=None):
    """Each score of a (method, stage), or its paired difference from another's, with a standard error.

    That is over the runs, or for a single run over bootstrap resamples of its test data.
    """

    def measure(run, rows=slice(None)):
        own, *other = (
            scores(run["methods"][x[0]][x[1]]["probs"][rows], run["labels"][rows]) for x in (row, minus) if x
        )
        return own - sum(other)

    values = np.array([measure(run) for run in runs])
    if len(runs) > 1:
        errors = values.std(0, ddof=1) / len(runs) ** 0.5
    else:
        count = len(runs[0]["labels"])
        resamples = torch.randint(count, (RESAMPLES, count), generator=torch.Generator().manual_seed(0))
        errors = np.std([measure(runs[0], rows) for rows in resamples], 0, ddof=1)
    sign = "+" if minus else ""
    columns = zip(values.mean(0), errors, DIGITS.values(), strict=True)
    return [f"{value:{sign}.{digits}f} ± {error:.{digits}f}" for value, error, digits in columns]


def fidelity(run, name, stage):
    """Of the margin's variance: rank correlations with Monte Carlo and the adjoint, and the sd ratio."""
    truth, own = run["reference"], run["methods"][name][stage]["margin_var"]
    return (
        rank_correlation(own[truth["rows"]], truth["margin_var"]),
        rank_correlation(own, run["methods"]["Adjoint"]["before"]["margin_var"]),
        (own[truth["rows"]] / truth["margin_var"]).sqrt().median().item(),
    )


def quality(runs, costs):
    rows = []
    for name, first in runs[0]["methods"].items():
        ranks = [fidelity(run, name, "after")[0] for run in runs]
        rank = spread(ranks, 2) if first["after"]["margin_var"].any() else ""
        rows.append(
            [name, *summary(runs, (name, "after")), rank, f"{costs[name]:.1f}" if costs else "not timed"]
        )
    return table(["Method", *DIGITS, "Fidelity", "Passes"], rows)


def differences(runs):
    rows = [
        [name + ", uncalibrated" * (stage == "before"), *summary(runs, ("CVP", "after"), (name, stage))]
        for name, stage in RIVALS
        if name in runs[0]["methods"]
    ]
    return table(["CVP minus", *DIGITS], rows)


def calibration(runs):
    """Each cell is the mean over runs, before and after calibration."""
    rows = []
    for name, first in runs[0]["methods"].items():
        if not first["after"]["margin_var"].any():
            continue
        stages = [
            np.mean(
                [
                    [metrics.nll(x["methods"][name][stage]["probs"], x["labels"]), *fidelity(x, name, stage)]
                    for x in runs
                ],
                0,
            )
            for stage in ("before", "after")
        ]
        rows.append(
            [name, *(f"{a:.{d}f} → {b:.{d}f}" for a, b, d in zip(*stages, (3, 2, 2, 2), strict=True))]
        )
    return table(["Method", "NLL", "Fidelity", "Rank correlation with the adjoint", "Median sd ratio"], rows)


def shortcut(runs):
    """Moments in one product beside the same posterior at full precision."""
    rows = []
    for seed, run in enumerate(runs):
        pair = [run["methods"][f"CVP at rank one, {x}"] for x in ("fast", "full")]
        nlls = [metrics.nll(x["after"]["probs"], run["labels"]) for x in pair]
        fast, full = (x["before"]["margin_var"] for x in pair)
        low, high = (fast / full).sqrt().quantile(torch.tensor([0.05, 0.95]))
        rank = rank_correlation(fast, full)
        rows.append([seed, f"{nlls[0] - nlls[1]:+.4f}", f"{low:.3f} to {high:.3f}", f"{rank:.4f}"])
    return table(["Seed", "NLL, fast minus full", "sd ratio, 5% to 95%", "Rank correlation"], rows)


def notes(runs, tuning):
    tried = "; ".join(f"{name}: {nll:.3f}" for name, nll in tuning.items())
    halves = [rank_correlation(*run["reference"]["halves"].T) for run in runs]
    kept = [run["methods"]["CVP"]["kept"] for run in runs]
    wrong = [selective(run["methods"]["CVP"]["after"]["probs"], run["labels"])[1] for run in runs]
    coverage = spread([100 * x.float().mean().item() for x in kept], 1)
    risk = spread(
        [100 * (x & y).sum().item() / max(x.sum().item(), 1) for x, y in zip(kept, wrong, strict=True)], 1
    )
    return (
        f"Validation NLL of Monte Carlo, for each posterior tried. {tried}.\n"
        f"The two halves of the reference's passes have a rank correlation of {spread(halves, 2)}, "
        f"on {len(runs[0]['reference']['rows'])} examples.\n"
        f"CVP's abstain({RISK}) answers {coverage}% of the test data, at an error rate of {risk}%."
    )


def figure(run):
    result = Figure(figsize=(12, 3.6), layout="constrained")
    left, middle, right = result.subplots(1, 3)
    truth = run["reference"]
    for i, name in enumerate(PLOTTED):
        own = run["methods"][name]["after"]
        plots.reliability(own["probs"], run["labels"], bins=10, ax=left)
        plots.risk_coverage(*selective(own["probs"], run["labels"]), label=name, ax=middle)
        if name in ("CVP", "Margin"):
            sds = truth["margin_var"].sqrt(), own["margin_var"][truth["rows"]].sqrt()
            right.scatter(*sds, s=5, color=f"C{i}", alpha=0.5, linewidths=0, label=name)
    right.set(xlim=0, ylim=0, xlabel="Margin's sd: Monte Carlo", ylabel="Margin's sd: calibrated")
    right.legend(markerscale=3)
    return result

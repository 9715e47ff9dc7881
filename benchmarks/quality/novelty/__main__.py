"""Does `novelty` find unfamiliar inputs better than its peers, at its stated rate of false alarms?"""

import functools

import numpy as np
import torch
import torch.nn.functional as F
from matplotlib.figure import Figure

import uqkernels as uq
from benchmarks.quality import report
from benchmarks.quality.classes.tasks import batches
from benchmarks.quality.cvp.cache import cached
from benchmarks.quality.novelty.tasks import TASKS
from benchmarks.quality.novelty.tuning import TUNING

FALSE_ALARM, HELD_OUT, SPLITS = 0.05, (100, 200), 6
NEIGHBOURS, RIDGE = 5, 1e-3
SCORES = "`novelty`", "entropy", "MI", "energy", "neighbours", "Mahalanobis++", "`var`"


class Distances:
    """Those of the last layer's features from the training data's, all scaled to unit length."""

    def __init__(self, model, x, y):
        self.body = model[:-1]
        self.train = self.features(x)
        classes = torch.zeros(len(y), dtype=torch.int64) if y.is_floating_point() else y
        means = torch.stack([self.train[classes == c].mean(0) for c in range(int(classes.max()) + 1)])
        cov = (self.train - means[classes]).T.cov()
        cov += RIDGE * cov.diagonal().mean() * torch.eye(len(cov))
        self.whitener = torch.linalg.cholesky(cov).inverse().T
        self.means = means @ self.whitener

    def features(self, x):
        return F.normalize(self.body(x).detach().double())

    def neighbours(self, x):
        """To the fifth nearest (Sun et al., 2022)."""
        return torch.cdist(self.features(x), self.train).kthvalue(NEIGHBOURS).values

    def mahalanobis(self, x):
        """To the nearest class's mean, under one covariance for all classes (Müller and Hein, 2025)."""
        return torch.cdist(self.features(x) @ self.whitener, self.means).amin(1)


def scores(predictor, distances, x):
    prediction = predictor(x)
    found = {
        "`novelty`": prediction.novelty(),
        "entropy": prediction.entropy(),
        "MI": prediction.mutual_information(),
        "neighbours": distances.neighbours(x),
        "Mahalanobis++": distances.mahalanobis(x),
        "`var`": prediction.var.sum(1),
    }
    if predictor.likelihood == "classification":
        found["energy"] = -prediction.mean.logsumexp(1)
    return found


def flagged(predictor, x):
    return float(predictor(x).unfamiliar(FALSE_ALARM).float().mean())


def run(make, data, cache, seed):
    """For each kind of unfamiliar input, each score's AUROC and the share caught. Then the false alarms."""
    torch.manual_seed(seed)
    model, train, (x, y), unfamiliar = make(data, cache)
    likelihood = "regression" if y.is_floating_point() else "classification"
    predictor = uq.Predictor(
        model, uq.LinearizedPosterior.fit(model, batches(*train, 250), likelihood=likelihood)
    )
    false_alarms = {}
    for count in reversed(HELD_OUT):
        for _ in range(SPLITS):
            held_out, test = torch.randperm(len(x)).tensor_split([count])
            predictor.calibrate([(x[held_out], y[held_out])])
            false_alarms.setdefault(count, []).append(flagged(predictor, x[test]))

    # The last calibration is on the fewest examples.
    distances, pairs = Distances(model, *train), {}
    inside = scores(predictor, distances, x[test])
    for name, others in unfamiliar.items():
        outside = scores(predictor, distances, others)
        pairs[name] = {score: uq.metrics.auroc(inside[score], outside[score]) for score in inside}
        pairs[name]["caught"] = flagged(predictor, others)
    return pairs, false_alarms


def auroc_table(pairs):
    def row(name, found):
        best = max(round(found.get(score, 0), 3) for score in SCORES)
        cells = [f"{found[score]:.3f}" if score in found else "" for score in SCORES]
        return [*name, *(f"**{x}**" if x == f"{best:.3f}" else x for x in cells), f"{found['caught']:.0%}"]

    rows = [row(name, found) for name, found in pairs.items()]
    classifiers = [found for found in pairs.values() if "energy" in found]
    for name, some in ("classifiers", classifiers), ("all", list(pairs.values())):
        if some:
            shared = set.intersection(*map(set, some))
            means = {key: report.column(some, key).mean() for key in shared}
            rows.append(row((f"Mean, {name}", f"{len(some)} pairs"), means))
    return report.table(["Familiar", "Unfamiliar", *SCORES, "Caught"], rows)


def plot(pairs):
    figure = Figure(figsize=(10, 5.5), layout="constrained")
    axis = figure.subplots()
    for score, marker in zip(SCORES[:-1], "o1234x", strict=True):
        aurocs = [found.get(score, np.nan) for found in pairs.values()]
        axis.plot(aurocs, range(len(pairs)), marker, markersize=10, fillstyle="none", label=score.strip("`"))
    axis.set_yticks(range(len(pairs)), [": ".join(name) for name in pairs])
    axis.axvline(0.5, color="grey", linewidth=0.5)
    axis.set(xlabel="AUROC")
    axis.invert_yaxis()
    axis.grid(axis="y", alpha=0.3)
    figure.legend(loc="outside upper center", ncols=6)
    return figure


def main(arguments=None):
    parser = report.parser(__doc__, seeds=3)
    parser.add_argument("--tasks", nargs="+", choices=TASKS | TUNING, default=list(TASKS))
    options = parser.parse_args(arguments)
    cache, pairs, false_alarms = options.out / "cache" / "novelty", {}, {count: [] for count in HELD_OUT}
    for task in options.tasks:
        title, make = (TASKS | TUNING)[task]
        runs = [
            cached(cache / f"{task}-{seed}.pt", functools.partial(run, make, options.data, cache, seed))
            for seed in range(options.seeds)
        ]
        for name, first in runs[0][0].items():
            pairs[title, name] = {key: np.mean([found[name][key] for found, _ in runs]) for key in first}
        for count, rates in false_alarms.items():
            rates.extend(100 * rate for _, found in runs for rate in found[count])
    rows = [[count, report.spread(rates, 1), f"{max(rates):.1f}"] for count, rates in false_alarms.items()]
    alarms = report.table(["Held-out examples", "False alarms, %", "Worst split, %"], rows)
    report.publish(options.out, "novelty", [auroc_table(pairs), alarms], plot(pairs))


if __name__ == "__main__":
    main()

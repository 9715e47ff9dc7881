"""How close do a few backward passes come to a classifier's exact covariance?"""

from dataclasses import replace

import torch
from matplotlib.figure import Figure
from tqdm import tqdm

import uqkernels as uq
from benchmarks.quality import report
from benchmarks.quality.classes.tasks import CLASSES, TASKS
from benchmarks.quality.cvp.cache import cached
from uqkernels.audit import rank_correlation

TRUE_DRAWS, FEW_DRAWS = 4096, 32
ALL = 2**31  # As top_k, it keeps the covariance of any number of classes.
# Each table's title, and its cell from the [seeds, 5] results of `scores`.
TABLES = {
    "Rank correlation": lambda x: report.spread(x[:, 0]),
    "Median ratio": lambda x: f"{x[:, 1].mean():.2f}",
    "Error of the probabilities": lambda x: f"{x[:, 2].mean():.2f}",
    "Ratio of the sd": lambda x: "{:.2f} to {:.2f}".format(*x[:, 3:].mean(0)).replace("nan to nan", ""),
}


def drawn(logits, deviations):
    return uq.Prediction(logits, deviations.square().mean(0), samples=logits + deviations, **CLASSES)


def summary(prediction):
    return {"mi": prediction.mutual_information(), "probs": prediction.probs(), "var": prediction.var}


def joined(parts):
    return {key: torch.cat([part[key] for part in parts]) for key in parts[0]}


def from_the_exact_covariance(task, scales):
    """For each scale: the truth, and what a few draws from it would have found."""
    parts = {(name, scale): [] for name in ("truth", "32 draws") for scale in scales}
    for x in tqdm(task.test.split(task.batch), leave=False, disable=None):
        exact = uq.Predictor(task.model, task.posterior, top_k=ALL)(x)
        wide = exact.cov.double()
        jitter = 1e-6 * wide.diagonal(dim1=1, dim2=2).amax(1)[:, None, None] * torch.eye(wide.shape[1])
        root = (
            torch.linalg.cholesky(wide + jitter).float().take_along_dim(exact.indices.argsort()[..., None], 1)
        )
        many, few = (torch.randn(len(x), n, root.shape[1]) @ root.mT for n in (TRUE_DRAWS // 2, FEW_DRAWS))
        each = {"truth": torch.cat([many, -many], 1), "32 draws": few}
        for (name, scale), found in parts.items():
            found.append(summary(drawn(exact.mean, scale**0.5 * each[name].transpose(0, 1))))
            found[-1] |= {"var": scale * exact.var} if name == "truth" else {}
    return {key: joined(found) for key, found in parts.items()}


def predictors(task):
    """Each with the fitted lines of a calibration, whose scale would change the truth."""

    def made(method="auto", **options):
        return uq.Predictor(task.model, task.posterior, method, **options, **CLASSES)

    return {
        "default": (made(), None),
        "calibrated": (made(), made().calibrate(task.held_out).calibration.bulk),
        "one direction": (made(directions=1), None),
        "`top_k=2`": (made(top_k=2), None),
    }


def predict(predictor, bulk, scale, x):
    predictor.pipeline = replace(predictor.pipeline, calibration=uq.Calibration(scale, bulk=bulk))
    return joined([summary(predictor(part)) for part in x.split(20)])


def scores(found, truth, draws):
    def error(x):
        return float((x["probs"] - truth["probs"]).abs().sum(1).mean())

    low, high = (found["var"] / truth["var"]).sqrt().quantile(torch.tensor([0.05, 0.95])).tolist()
    rank, ratio = rank_correlation(found["mi"], truth["mi"]), float((found["mi"] / truth["mi"]).median())
    return rank, ratio, error(found) / error(draws), low, high


def detection(task, methods):
    """The AUROC of each measure of doubt, for unfamiliar inputs."""

    def auroc(predictor, doubt=uq.Prediction.mutual_information):
        both = (
            torch.cat([doubt(predictor(part)) for part in x.split(20)]) for x in (task.test, task.unfamiliar)
        )
        return uq.metrics.auroc(*both)

    last_layer = uq.LinearizedPosterior.fit(task.model, task.train, **CLASSES)
    return {
        "entropy": auroc(uq.baselines.MeanNetwork(task.model, **CLASSES), uq.Prediction.entropy),
        "last layer": auroc(uq.Predictor(task.model, last_layer)),
        **{name: auroc(methods[name][0]) for name in list(methods)[:2]},
    }


@torch.no_grad()
def run(task, scales, path):
    exact, methods, results = (
        cached(path, lambda: from_the_exact_covariance(task, scales)),
        predictors(task),
        {},
    )
    for scale in sorted(scales):
        found = {name: predict(*each, scale, task.test) for name, each in methods.items()}
        found |= {name: x for (name, own), x in exact.items() if own == scale}
        truth = found.pop("truth")
        results[scale] = {name: scores(x, truth, found["32 draws"]) for name, x in found.items()}
        results[scale]["median"] = float(truth["mi"].median())
    return results, task.unfamiliar is not None and detection(task, methods)


def methods_of(results):
    return [name for name in next(iter(results.values()))[0] if name != "median"]


def table(title, results):
    methods, cell = methods_of(results), TABLES[title]
    rows = [[task, *(cell(report.column(runs, x)) for x in methods)] for task, runs in results.items()]
    return report.table([title, *methods], rows)


def plot(results):
    figure = Figure((10, 3.5), layout="constrained")
    axes = figure.subplots()
    for name in methods_of(results):
        ranks = [report.column(runs, name)[:, 0].mean() for runs in results.values()]
        axes.plot(list(results), ranks, "x" if name[0].isdigit() else "o", label=name.strip("`"))
    axes.set(ylabel="Rank correlation of mutual information")
    figure.legend(loc="outside right center")
    return figure


def main(argv=None):
    parser = report.parser(__doc__, seeds=3)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS), help="those to run")
    args = parser.parse_args(argv)
    results, aurocs = {}, []
    for name in args.tasks:
        tasks, scales = TASKS[name]
        folder = args.out / "cache" / "classes" / f"{name}-of-{args.seeds}"
        each = enumerate(tasks(args.data, args.out, args.seeds))
        runs, found = zip(*(run(task, scales, folder / f"{seed}.pt") for seed, task in each), strict=True)
        results |= {name + ", narrow" * (scale < 1): [x[scale] for x in runs] for scale in scales}
        aurocs += (
            [[name, *(report.spread(report.column(found, key)) for key in found[0])]] if found[0] else []
        )
    header = ["AUROC", "entropy", "last layer", "default", "calibrated"]
    medians = [[name, f"{report.column(runs, 'median').mean():.2g}"] for name, runs in results.items()]
    tables = [*(table(title, results) for title in TABLES), report.table(header, aurocs)]
    tables.append(report.table(["Task", "Median mutual information, nats"], medians))
    report.publish(args.out, "classes", tables, plot(results))


if __name__ == "__main__":
    main()

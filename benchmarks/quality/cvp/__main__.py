"""Calibrated Variance Propagation beside its baselines and ablations, Monte Carlo and linearization."""

import functools

import torch
from tqdm import tqdm

from benchmarks.quality import report
from benchmarks.quality.cvp import methods, tables, tasks
from benchmarks.quality.cvp.cache import cached

TASKS = {"vit": tasks.images, "resnet": tasks.images, "distilbert": tasks.sentences}


def run(task, seed, folder, steps, passes):
    pairs = cached(folder / "leaders.pt", lambda: methods.leaders(task))
    results = {}
    for name, predictor in tqdm(
        dict(methods.predictors(task.model, task, seed)).items(), disable=None, leave=False
    ):
        evaluate = functools.partial(methods.evaluate, predictor, task, pairs, steps)
        results[name] = cached(folder / f"{name}.pt", evaluate)
    reference = functools.partial(methods.reference, task, pairs, passes, seed)
    return {
        "labels": torch.cat([y for _, y in task.test]),
        "methods": results,
        "reference": cached(folder / f"reference{passes}.pt", reference),
    }


def costs(task, results):
    model, arguments = task.timed
    found = {}
    for name, predictor in methods.predictors(model, task, seed=0):
        predictor.load_state_dict(results[name]["calibration"], strict=False)
        found[name] = methods.cost(predictor, arguments)
    return found


def main(arguments=None):
    parser = report.parser(__doc__, seeds=3)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS), help="the models")
    parser.add_argument("--epochs", type=report.positive, default=20, help="of training with IVON")
    parser.add_argument("--steps", type=report.positive, default=20, help="the most for per-layer scales")
    parser.add_argument("--passes", type=report.positive, default=64, help="of the Monte Carlo reference")
    parser.add_argument("--cost", action="store_true", help="time the methods: use an idle machine")
    options = parser.parse_args(arguments)
    for name in options.tasks:
        folder = options.out / "cache" / name / f"epochs{options.epochs}-steps{options.steps}"
        runs = []
        for seed in range(options.seeds if name in tasks.NETWORKS else 1):
            task = TASKS[name](name, seed, options)
            runs.append(run(task, seed, folder / f"seed{seed}", options.steps, options.passes))
        if options.cost:
            torch.save(costs(task, runs[-1]["methods"]), folder / "cost.pt")
        timed = cached(folder / "cost.pt", None) if (folder / "cost.pt").exists() else None
        parts = (
            tables.quality(runs, timed),
            tables.differences(runs),
            tables.calibration(runs),
            tables.shortcut(runs),
        )
        report.publish(
            options.out, f"cvp_{name}", [*parts, tables.notes(runs, task.tuning)], tables.figure(runs[0])
        )


if __name__ == "__main__":
    main()

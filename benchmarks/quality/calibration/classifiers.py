"""The default recipe beside the plain model and temperature scaling, with what `abstain` answers."""

import functools
from collections import defaultdict

import torch

import uqkernels as uq
from benchmarks.quality import report
from benchmarks.quality.calibration import tasks
from benchmarks.quality.linearized.models import batches
from uqkernels.baselines import MeanNetwork, TemperatureScaling

CLASSES = {"likelihood": "classification"}
# Each task with its number of splits.
TASKS = {"sentiment": 60, "garments": 5, "photographs": 3, "words": 3}
RISKS = (0.01, 0.05, 0.1)


def loader(pair):
    return batches(*pair, max(256 // pair[1][0].numel(), 1))


def scores(predictor, split):
    predictions = [(predictor(x), y) for x, y in loader(split.test)]

    def joined(read):
        return torch.cat([read(*each).flatten() for each in predictions])

    found = {"NLL": -float(joined(lambda p, y: p.log_likelihood(y)).mean())}
    if split.unfamiliar is None:
        return found
    loss = joined(lambda p, y: p.loss(y))
    found["AURC, %"] = 100 * uq.metrics.aurc(joined(lambda p, _: p.confidence()), loss)
    doubt = uq.Prediction.entropy if predictor.posterior is None else uq.Prediction.mutual_information
    found["AUROC"] = uq.metrics.auroc(joined(lambda p, _: doubt(p)), doubt(predictor(split.unfamiliar)))
    for risk in RISKS if predictor.calibration else ():
        is_kept = ~joined(lambda p, _, risk=risk: p.abstain(risk))
        found[f"answered at {risk:.0%}"] = float(is_kept.float().mean())
        found[f"above {risk:.0%}"] = float(loss[is_kept].mean() > risk)
    return found


def run(splits):
    @functools.lru_cache(1)
    def fitted(head, x, y):
        return uq.LinearizedPosterior.fit(head, loader((x, y)), **CLASSES)

    results = defaultdict(list)
    for split in splits:
        head, held_out, posterior = split.head, loader(split.held_out), fitted(split.head, *split.train)
        predictors = {
            "the plain model": MeanNetwork(head, **CLASSES),
            "last layer, uncalibrated": uq.Predictor(head, posterior),
            "temperature scaling": TemperatureScaling(head, **CLASSES).calibrate(held_out),
            "last layer": uq.Predictor(head, posterior).calibrate(held_out),
        }
        for name, predictor in predictors.items():
            results[name].append(scores(predictor, split))
        ours, theirs = results["last layer"][-1], results["temperature scaling"][-1]
        results["difference of those two"].append({key: ours[key] - theirs[key] for key in ours})
    return results


def main(argv=None):
    parser = report.parser(__doc__, seeds=max(TASKS.values()))
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS), help="those to run")
    args = parser.parse_args(argv)
    for task in args.tasks:
        results = run(getattr(tasks, task)(args.data, args.out / "cache", min(args.seeds, TASKS[task])))
        keys = list(results["last layer"][0])
        rows = [
            [name, *(report.spread(report.column(runs, key)) if key in runs[0] else "" for key in keys)]
            for name, runs in results.items()
        ]
        print(report.table([task.title(), *keys], rows), end="\n\n", flush=True)


if __name__ == "__main__":
    main()

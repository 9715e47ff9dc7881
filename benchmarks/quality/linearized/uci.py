"""Four UCI sets on their standard splits: the last layer beside the whole network, and baselines."""

import math
from collections import defaultdict

import numpy as np
import torch

import uqkernels as uq
from benchmarks.quality import report
from benchmarks.quality.data import read_uci
from benchmarks.quality.linearized import models
from benchmarks.quality.linearized.scores import nll, rows_of
from uqkernels import metrics
from uqkernels.baselines import DeepEnsemble, MCDropout, MeanNetwork

# Hidden widths, and the weight decays and dropout rates among which validation chooses.
WIDTHS = {"boston": [150], "concrete": [150], "energy": [150], "kin8nm": [100, 100]}
DECAYS, DROPOUTS, MEMBERS = (1e-5, 1e-4, 1e-3), (0.005, 0.05), 5
OPTIONS = {"likelihood": "regression"}


def predictors(name, train, validation, steps):
    """Each method's name, its Predictor, and any further figures."""
    training = {"steps": steps, "rate": 2e-2 if len(WIDTHS[name]) == 1 else 1e-2, "batch": 128}

    def network(decay, dropout=0.0):
        return models.train(
            models.mlp(train[0].shape[1], WIDTHS[name], dropout), *train, decay=decay, **training
        )

    networks = {decay: network(decay) for decay in DECAYS}
    decay = min(DECAYS, key=lambda x: metrics.rmse(networks[x](validation[0]).detach(), validation[1]))
    model, held_out = networks[decay], [validation]
    yield "the model alone", MeanNetwork(model, **OPTIONS).calibrate(held_out), {}
    for label, subset in ("last layer", "last_layer"), ("whole network", "all"):
        loader = models.batches(*train, 1024)
        posterior = uq.LinearizedPosterior.fit(model, loader, subset=subset, solver="direct", **OPTIONS)
        more = {"free energy": posterior.free_energy.value, "refused": float(posterior.is_overfitted)}
        posterior.is_overfitted = False  # To score the intervals that are refused, too.
        yield f"{label}, no validation", uq.Predictor(model, posterior), more
        yield label, uq.Predictor(model, posterior).calibrate(held_out), {}
    members = [model, *(network(decay) for _ in range(MEMBERS - 1))]
    yield f"ensemble of {MEMBERS}", DeepEnsemble(members, **OPTIONS).calibrate(held_out), {}
    further = training | {"steps": steps // 2, "rate": training["rate"] / 20}
    averaged, posterior = models.swag(model, *train, decay=decay, **further)
    yield "diagonal SWAG", uq.Predictor(averaged, posterior, "mc", **OPTIONS).calibrate(held_out), {}
    dropouts = [MCDropout(network(decay, p), **OPTIONS).calibrate(held_out) for p in DROPOUTS]
    yield "MC dropout", min(dropouts, key=lambda x: nll(x, held_out)), {}


def run(name, x, y, splits, steps):
    results = defaultdict(list)
    for seed, (rows, test_rows) in enumerate(splits):
        torch.manual_seed(seed)
        parts = *np.split(np.random.default_rng(seed).permutation(rows), [round(0.85 * len(rows))]), test_rows
        inputs, targets, scale = models.standardized(x, y, parts[0])
        train, validation, test = ((inputs[part.tolist()], targets[part.tolist()]) for part in parts)
        for method, predictor, more in predictors(name, train, validation, steps):
            prediction = predictor(test[0])
            rmse, loss = (
                metrics.rmse(prediction.mean, test[1]),
                -float(prediction.log_likelihood(test[1]).mean()),
            )
            scores = {
                "RMSE": rmse * scale,
                "NLL": loss + math.log(scale),
                "RMSE, std.": rmse,
                "NLL, std.": loss,
            }
            coverage = metrics.interval_coverage(*prediction.interval(0.95), test[1])
            results[method].append(scores | {"95% coverage": coverage} | more)
    return results


def main(argv=None):
    parser = report.parser(__doc__, seeds=5)
    parser.add_argument(
        "--steps", type=report.positive, default=1500, help="optimiser steps for each network"
    )
    parser.add_argument("--sets", nargs="+", choices=list(WIDTHS), default=list(WIDTHS))
    args = parser.parse_args(argv)
    keys = ("RMSE", "NLL", "RMSE, std.", "NLL, std.", "95% coverage", "refused", "free energy")
    for name in args.sets:
        results = run(name, *read_uci(args.data / f"uci_{name}.npz", args.seeds), args.steps)
        print(report.table([name.title(), *keys], rows_of(results, keys)), end="\n\n", flush=True)


if __name__ == "__main__":
    main()

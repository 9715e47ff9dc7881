"""Do batches of labels from `uq.acquire` teach more than random ones, and than the top ten?"""

import functools

import matplotlib.pyplot as plt
import numpy as np
import torch
import torch.nn.functional as F
from sklearn import datasets
from torch import nn

import uqkernels as uq
from benchmarks.quality import report
from benchmarks.quality.cvp.cache import cached
from benchmarks.quality.data import read_uci

FIRST, BATCH, ROUNDS, POOL, TESTED = 20, 10, 5, 500, 500
COPIES, JITTER = 10, 0.01
WIDTH, STEPS = 64, 200
TASKS = "concrete", "kin8nm", "digits"
# Each is a way to choose, and the weights that its posterior covers.
METHODS = {
    "random": ("random", None),
    "top ten, last layer": ("top", "last_layer"),
    "`acquire`, last layer": ("acquire", "last_layer"),
    "top ten, all weights": ("top", "all"),
    "`acquire`, all weights": ("acquire", "all"),
}


def examples(task, data):
    if task == "digits":
        digits = datasets.load_digits()
        return torch.tensor(digits.data).float() / 16, torch.tensor(digits.target)
    x, y, _ = read_uci(data / f"uci_{task}.npz", 1)
    return tuple(torch.tensor((z - z.mean(0)) / z.std(0)).float() for z in (x, y[:, None]))


def trained(x, y):
    outputs, loss = (1, F.mse_loss) if y.is_floating_point() else (10, F.cross_entropy)
    hidden = nn.Linear(x.shape[1], WIDTH), nn.GELU(), nn.Linear(WIDTH, WIDTH), nn.GELU()
    model = nn.Sequential(*hidden, nn.Linear(WIDTH, outputs))
    optimizer = torch.optim.Adam(model.parameters(), 0.01, weight_decay=1e-3, fused=True)
    for _ in range(STEPS):
        optimizer.zero_grad()
        loss(model(x), y).backward()
        optimizer.step()
    return model.eval()


@torch.no_grad()
def error(model, x, y):
    if y.is_floating_point():
        return uq.metrics.rmse(model(x), y)
    return 1 - uq.metrics.accuracy(model(x).softmax(1), y)


def choose(method, model, labelled, pool):
    way, subset = METHODS[method]
    if way == "random":
        return torch.randperm(len(pool))[:BATCH]
    likelihood = "regression" if labelled[1].is_floating_point() else "classification"
    posterior = uq.LinearizedPosterior.fit(model, [labelled], likelihood=likelihood, subset=subset)
    predictor = uq.Predictor(model, posterior)
    if way == "acquire":
        return uq.acquire(predictor, pool, BATCH)
    # For one real target, the epistemic variance ranks as the mutual information does.
    return predictor(pool).epistemic().flatten().topk(BATCH).indices


def errors(x, y, has_copies, method, seed):
    """The test error before the first round, and after each. All methods start from the same model."""
    torch.manual_seed(seed)
    first, rest, test = torch.randperm(len(x))[: FIRST + POOL + TESTED].split([FIRST, POOL, TESTED])
    rest = rest.repeat(COPIES) if has_copies else rest
    pool, answers = x[rest] + has_copies * JITTER * torch.randn_like(x[rest]), y[rest]
    labelled, results = (x[first], y[first]), []
    for turn in range(ROUNDS + 1):
        torch.manual_seed(1000 * seed + turn)
        model = trained(*labelled)
        results.append(error(model, x[test], y[test]))
        if turn < ROUNDS:
            is_chosen = torch.zeros(len(pool), dtype=torch.bool)
            is_chosen[choose(method, model, labelled, pool)] = True
            labelled = torch.cat([labelled[0], pool[is_chosen]]), torch.cat([labelled[1], answers[is_chosen]])
            pool, answers = pool[~is_chosen], answers[~is_chosen]
    return results


def main(arguments=None):
    parser = report.parser(__doc__, seeds=5)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=TASKS)
    options = parser.parse_args(arguments)
    figure, axes = plt.subplots(2, len(options.tasks), figsize=(12, 6), squeeze=False, layout="constrained")
    rows = []
    for task, column in zip(options.tasks, axes.T, strict=True):
        x, y = examples(task, options.data)
        for has_copies, axis in zip((False, True), column, strict=True):
            name = f"{task}, with copies" if has_copies else task
            means = []
            for number, method in enumerate(METHODS):
                curves = []
                for seed in range(options.seeds):
                    path = options.out / "cache" / "acquire" / f"{task}-{has_copies}-{number}-{seed}.pt"
                    curves.append(cached(path, functools.partial(errors, x, y, has_copies, method, seed)))
                means.append(np.array(curves)[:, 1:].mean(1))
                labels = FIRST + BATCH * np.arange(ROUNDS + 1)
                axis.plot(labels, np.mean(curves, 0), label=method.replace("`", ""))
            # All methods share a seed's split, so their differences vary less than their errors.
            random, *others = means
            rows.append([name, report.spread(random), *(report.spread(z - random) for z in others)])
            axis.set(title=name, xlabel="labels", ylabel="RMSE" if y.is_floating_point() else "error rate")
    axes[0, 0].legend()
    report.publish(options.out, "acquire", [report.table(["Pool", *METHODS], rows)], figure)


if __name__ == "__main__":
    main()

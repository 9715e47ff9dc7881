"""Active learning: ask for the labels that together say most about the weights (MacKay, 1992)."""

import torch
from toy import trained, wave

import uqkernels as uq

BATCH = 5


def crowded_pool():
    """Nine in ten unlabelled inputs lie in one narrow range, so random labels mostly repeat each other."""
    x, y = wave(4000)
    is_kept = (x[:, 0].abs() < 0.2) | (torch.rand(len(x)) < 0.012)
    return x[is_kept], y[is_kept]


def at_random(predictor, pool):
    return torch.randperm(len(pool))[:BATCH]


def each_alone(predictor, pool):
    """The inputs that are most informative by themselves are usually neighbours."""
    return predictor(pool).mutual_information()[:, 0].topk(BATCH).indices


def together(predictor, pool):
    return uq.acquire(predictor, pool, BATCH)


def learn(choose, rounds=2):
    (pool, answers), (test_x, test_y) = crowded_pool(), wave(500)
    is_labelled = torch.arange(len(pool)) < 2
    for _ in range(rounds):
        labelled = pool[is_labelled], answers[is_labelled]
        model = trained(*labelled, 1, steps=60)
        posterior = uq.LinearizedPosterior.fit(
            model, [labelled], likelihood="regression", subset="all", noise_var=0.01
        )
        (rest,) = torch.where(~is_labelled)
        is_labelled[rest[choose(uq.Predictor(model, posterior), pool[rest])]] = True
    return uq.metrics.rmse(trained(pool[is_labelled], answers[is_labelled], 1)(test_x), test_y)


def main():
    errors = {}
    for name, choose in {"random": at_random, "top five": each_alone, "acquire": together}.items():
        errors[name] = 0.0
        for seed in range(3):
            torch.manual_seed(seed)
            errors[name] += learn(choose) / 3
        print(f"12 labels by {name}: RMSE {errors[name]:.2f} over the whole range, mean of 3 seeds")
    return errors


if __name__ == "__main__":
    main()

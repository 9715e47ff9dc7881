"""The speed and memory of LinearizedPosterior, beside a torch.func sampler and beside ordinary passes."""

import ctypes
import multiprocessing
import re
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from statistics import mean, median

import torch
import transformers
from torch import nn

import uqkernels as uq
from benchmarks.quality import report
from benchmarks.quality.cvp.cache import cached
from benchmarks.quality.data import read_uci
from benchmarks.quality.linearized import models, sampler, sentiment
from benchmarks.quality.linearized.scores import nll, predict
from uqkernels.baselines import MeanNetwork

fit = uq.LinearizedPosterior.fit
SAMPLES = 10


def timed(work, repeats=1):
    """The result, and the median of its seconds."""
    seconds = []
    for _ in range(repeats):
        start, result = time.perf_counter(), work()
        seconds.append(time.perf_counter() - start)
    return result, median(seconds)


def trained(path, model, *data, **training):
    model.load_state_dict(cached(path, lambda: models.train(model, *data, **training).state_dict()))
    return model.eval()


def held_out_nll(model, posterior, halves):
    """Each half is scored after calibration on the other."""
    return mean(nll(uq.Predictor(model, posterior).calibrate(a), b) for a, b in (halves, halves[::-1]))


def sampled(model, names, loader, epochs):
    rate = sampler.learning_rate(model, names, loader)
    return timed(lambda: sampler.sample(model, names, loader, count=SAMPLES, epochs=epochs, rate=rate))


def row(work, ours, theirs):
    """From each side's pairs of seconds and NLL."""
    (own, own_nll), (other, other_nll) = (
        [f(x) for f, x in zip((median, mean), zip(*side, strict=True), strict=True)]
        for side in (ours, theirs)
    )
    return [work, f"{own:.3g}", f"{other:.3g}", f"{other / own:.1f}x", f"{own_nll:.3f}", f"{other_nll:.3f}"]


def concrete(args):
    x, y, splits = read_uci(args.data / "uci_concrete.npz", args.seeds)
    runs = {key: [] for key in ("all", "all, theirs", "last_layer", "last_layer, theirs", "features, theirs")}
    epochs = 1000 // args.shrink
    for seed, (train, test) in enumerate(splits):
        torch.manual_seed(seed)
        inputs, targets, _ = models.standardized(x, y, train)
        data, held_out = ((inputs[rows.tolist()], targets[rows.tolist()]) for rows in (train, test))
        path = args.out / f"linearized/concrete{seed}.pt"
        model = trained(path, models.mlp(8, [150]), *data, steps=1000, rate=2e-2, batch=1000)
        halves = [[half] for half in models.batches(*held_out, 52)]
        for subset in "all", "last_layer":
            options = {"likelihood": "regression", "subset": subset, "num_samples": SAMPLES}
            ours, seconds = timed(partial(fit, model, [data], **options), 5 if subset == "all" else 21)
            runs[subset].append((seconds, held_out_nll(model, ours, halves)))
            draws, seconds = sampled(model, ours.names, [data], epochs)
            runs[f"{subset}, theirs"].append(
                (seconds, held_out_nll(model, sampler.as_posterior(draws, ours), halves))
            )
        draws, seconds = sampled(model[2], ["weight", "bias"], [(model[:2](data[0]).detach(), None)], epochs)
        runs["features, theirs"].append(
            (seconds, held_out_nll(model, sampler.as_posterior(draws, ours), halves))
        )
    yield row("Concrete, whole network, direct", runs["all"], runs["all, theirs"])
    yield row("Concrete, last layer, direct", runs["last_layer"], runs["last_layer, theirs"])
    yield row("the same, with the sampler on stored features", runs["last_layer"], runs["features, theirs"])


def lenet(args):
    torch.manual_seed(0)
    train, *held_out = models.images(args.data / "mnist_test10k.npz", [1000, *[500 // args.shrink] * 2], 0)
    model = trained(args.out / "linearized/lenet.pt", models.lenet(), *train, steps=400, rate=3e-3, batch=64)
    loader, halves = models.batches(*train, 100)[:: args.shrink], [models.batches(*x, 100) for x in held_out]
    options, epochs = {"likelihood": "classification", "subset": "all", "num_samples": SAMPLES}, 10
    ours, seconds = timed(lambda: fit(model, loader, **options), 3)
    draws, other = sampled(model, ours.names, loader, epochs)
    theirs = [(other, held_out_nll(model, sampler.as_posterior(draws, ours), halves))]
    work = f"LeNet, whole network, by default {ours.solver}"
    yield row(work, [(seconds, held_out_nll(model, ours, halves))], theirs)
    for solver, most in ("cg", 2), ("noise_free", epochs):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", uq.ConvergenceWarning)
            ours, seconds = timed(
                partial(fit, model, loader, solver=solver, probes=0, max_iterations=most, **options)
            )
        work = f"LeNet, whole network, {solver} stopped at {ours.iterations} iterations"
        yield row(work, [(seconds, held_out_nll(model, ours, halves))], theirs)


@torch.no_grad()
def distilbert(args):
    name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    model = transformers.AutoModelForSequenceClassification.from_pretrained(name).eval()
    tokenizer, size = transformers.AutoTokenizer.from_pretrained(name), 512 // args.shrink
    (train,) = models.sentences(args.data / "sst2_train.tsv", tokenizer, [size], 0)
    halves = models.sentences(args.data / "sst2_validation.tsv", tokenizer, [size // 4] * 2, 0)
    test, features = halves[0] + halves[1], []
    fit(model, train[:1], likelihood="classification")
    # A pass before and a pass after, so that a drift in the machine's speed cancels.
    before = timed(lambda: [model(**x) for x, _ in train])[1]
    posterior, fitting = timed(lambda: fit(model, train, likelihood="classification", num_samples=SAMPLES))
    with model.classifier.register_forward_pre_hook(lambda _, inputs: features.append(inputs[0])):
        after = timed(lambda: [model(**x) for x, _ in train])[1]
    predictor = uq.Predictor(model, posterior)
    pairs = [[timed(partial(f, **x))[1] for f in (predictor, model)] for x, _ in test * 2]
    own, plain = map(sum, zip(*pairs, strict=True))

    draws, _ = sampled(model.classifier, ["weight", "bias"], [(torch.cat(features), None)], 1000)
    scores = [held_out_nll(model, x, halves) for x in (posterior, sampler.as_posterior(draws, posterior))]
    unaided = nll(MeanNetwork(model, likelihood="classification"), test)
    yield f"DistilBERT, last layer: fit on {size} sentences", f"{2 * fitting / (before + after):.2f} passes"
    yield "DistilBERT, last layer: predict", f"{own / plain:.2f} passes"
    yield (
        "DistilBERT: NLL of ours, the sampler, the model alone",
        ", ".join(f"{x:.3f}" for x in (*scores, unaided)),
    )


def many_classes(args):
    torch.manual_seed(0)
    model, x = (
        nn.Sequential(nn.Linear(768, 768), nn.Tanh(), nn.Linear(768, 3000)).eval(),
        torch.randn(6400, 768),
    )
    with torch.no_grad():
        model[2].weight *= 10
        data = [(x, torch.multinomial(model(x).softmax(1), 1)[:, 0]) for x in x.split(256)][:: args.shrink]
    posterior, seconds = timed(lambda: fit(model, data[1:], likelihood="classification"))
    fitted = peak()
    uq.Predictor(model, posterior)(data[0][0]).probs()
    work = f"768 × 3,000 classes, {256 * (len(data) - 1):,} random examples, {posterior.solver}"
    return work, f"{seconds:.1f} s; peak {fitted} after the fit, {peak()} after predicting 256"


def gpt2(args, subset):
    model, (train, test) = sentiment.task(args.data, 0, (256 // args.shrink, 32))
    with torch.no_grad():
        model.score.weight /= 100  # Time and memory do not depend on the head's training.
        plain = timed(lambda: [model(**x) for x, _ in test], 3)[1]
    before = peak()
    posterior, seconds = timed(lambda: fit(model, train, likelihood="multilabel", subset=subset))
    predictor = uq.Predictor(model, posterior)
    predicting = timed(lambda: [predict(predictor, x) for x, _ in test])[1]
    figures = f"fit {seconds:.1f} s; predict {predicting / plain:.1f} passes; "
    figures += f"peak {peak()} ({before} before the fit)"
    return f'DistilGPT2, {256 // args.shrink} sentences, subset="{subset}"', figures


def scaled(args, size):
    """The seconds of a last-layer fit and of an iteration of each solver, and the peak memory."""
    torch.manual_seed(0)
    model, x = models.mlp(8, [100, 100]).eval(), torch.randn(size // args.shrink, 8)
    loader = models.batches(x, torch.randn(len(x), 1), 500)
    options = {
        "likelihood": "regression",
        "prior_precision": 1,
        "noise_var": 1,
        "num_samples": SAMPLES,
        "probes": 0,
    }
    warnings.simplefilter("ignore", uq.ConvergenceWarning)

    def seconds(repeats, **more):
        return timed(lambda: fit(model, loader, **options, **more), repeats)[1]

    figures = [seconds(5)]
    for solver in "cg", "sgd":
        more = {"subset": "all", "solver": solver, "tolerance": 1e-9}
        fit(model, loader[:1], max_iterations=1, **options, **more)
        figures.append((seconds(1, max_iterations=4, **more) - seconds(1, max_iterations=1, **more)) / 3)
    return figures, peak()


def peak():
    return f"{int(re.search(r'VmHWM:(.*)kB', Path('/proc/self/status').read_text())[1]) * 1024 / 1e9:.2f} GB"


def alone(work, *arguments):
    """In a process of its own, whose peak memory includes torch and the model."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(work, *arguments).result()


def main(argv=None):
    parser = report.parser(__doc__, seeds=3)
    parser.add_argument(
        "--shrink", type=report.positive, default=1, help="divides the sizes, for a quick trial"
    )
    args = parser.parse_args(argv)
    # As in the other benchmarks, every contender reuses its memory: no mmap, and no trimming.
    for setting in (-4, 0), (-1, 2**31 - 1):
        ctypes.CDLL(None).mallopt(*setting)
    print(f"{torch.get_num_threads()} threads, torch {torch.__version__}\n")
    header = ["Work", "Ours, s", "Sampler, s", "Ratio", "Our NLL", "Its NLL"]
    print(report.table(header, [*concrete(args), *lenet(args)]), end="\n\n", flush=True)
    rows = [
        *distilbert(args),
        alone(many_classes, args),
        *(alone(gpt2, args, x) for x in ("last_layer", "all")),
    ]
    (few, small), (many, large) = (alone(scaled, args, size) for size in (2000, 20_000))
    for work, a, b in zip(("last-layer fit", "cg iteration", "sgd iteration"), few, many, strict=True):
        rows.append((f"2,000 to 20,000 examples: {work}", f"{a:.3g} s to {b:.3g} s, {b / a:.1f} times"))
    rows.append(("2,000 to 20,000 examples: peak memory", f"{small} to {large}"))
    print(report.table(["Work", "Result"], rows))


if __name__ == "__main__":
    main()

"""Every public call around a Predictor, in ordinary passes over the same data. It runs with --all."""

import functools

import pytest
import torch
from torch import nn

import uqkernels as uq
from benchmarks.harness import DEVICE, cases, randn, settled
from benchmarks.models.test_models import transformers

pytestmark = pytest.mark.slow


def table(outputs):
    layers = (
        nn.Linear(24, 96),
        nn.SiLU(),
        nn.Dropout(0.1),
        nn.Linear(96, 48),
        nn.SiLU(),
        nn.Linear(48, outputs),
    )
    return nn.Sequential(*layers), randn(3000, 24), 200


def text():
    sizes = {"hidden_size": 256, "intermediate_size": 1024, "num_attention_heads": 4, "num_hidden_layers": 4}
    model = transformers.BertForSequenceClassification(transformers.BertConfig(num_labels=7, **sizes))
    return model, torch.randint(30_000, (240, 40), device=DEVICE), 24


# Each gives a model, its inputs and the size of a batch.
JOBS = {
    "MLP, 6 classes": lambda: table(6),
    "MLP, 3 real targets": lambda: table(3),
    "BERT of width 256": text,
}


def logits(result):
    return getattr(result, "logits", result)


class Job:
    def __init__(self, name):
        torch.manual_seed(0)
        model, x, batch = JOBS[name]()
        self.model = model.to(DEVICE).eval()
        self.likelihood = "regression" if "real" in name else "classification"
        with torch.no_grad():
            y = logits(model(x))
        y = y + 0.3 * torch.randn_like(y) if "real" in name else (y - y.mean(0)).argmax(1)
        self.loader = list(zip(x.split(batch), y.split(batch), strict=True))
        self.x, self.y = self.loader[0]
        self.last_layer = self.fit(uq.LinearizedPosterior.fit)
        self.predictor = self.calibrated(self.last_layer)
        self.diagonal = uq.DiagonalPosterior.relative(model, 0.02)

    def fit(self, how, **options):
        return how(self.model, self.loader, likelihood=self.likelihood, **options)

    def calibrated(self, posterior):
        return uq.Predictor(self.model, posterior, likelihood=self.likelihood).calibrate(self.loader)

    def baseline(self, kind):
        return kind(self.model, likelihood=self.likelihood)

    @torch.no_grad()
    def passes(self):
        return [self.model(x) for x, _ in self.loader]


job_named = functools.lru_cache(1)(Job)

OVER_DATA = {
    "fit, last layer": lambda job: job.fit(uq.LinearizedPosterior.fit),
    "fit, whole network": lambda job: job.fit(uq.LinearizedPosterior.fit, subset="all"),
    "fit_laplace": lambda job: job.fit(uq.DiagonalPosterior.fit_laplace),
    "update, last layer": lambda job: job.last_layer.update(job.model, job.loader),
    "calibrate, last layer": lambda job: job.calibrated(job.last_layer),
    "calibrate, diagonal": lambda job: job.calibrated(job.diagonal),
    "calibrate, a temperature or the noise": lambda job: job.baseline(uq.baselines.MeanNetwork).calibrate(
        job.loader
    ),
    "audit, last layer": lambda job: uq.audit(job.predictor, job.loader),
    "acquire 10, last layer": lambda job: uq.acquire(job.predictor, job.loader, 10),
}


@cases(work=OVER_DATA, name=JOBS)
def test_over_data(compare, name, work):
    job = job_named(name)
    compare("features", f"{name}: {work}", lambda: OVER_DATA[work](job), {"one pass": job.passes})


ALWAYS = {"decision": (), "entropy": (), "mutual_information": (), "confidence": (), "novelty": ()}
FOR_CLASSES = {"probs": (), "probs_var": (), "abstain": (0.5,), "prediction_set": (0.9,)}
FOR_REAL_TARGETS = {"interval": (0.9,), "epistemic": (), "abstain": (0.5, 0.9, 0.5)}


@pytest.mark.parametrize(
    ("name", "method", "arguments"),
    [
        (name, *item)
        for name in JOBS
        for item in (ALWAYS | (FOR_REAL_TARGETS if "real" in name else FOR_CLASSES)).items()
    ],
)
@torch.no_grad()
def test_prediction(compare, name, method, arguments):
    job = job_named(name)
    ours = settled(lambda: getattr(job.predictor(job.x), method)(*arguments))
    compare("features", f"{name}: a call and {method}", ours, {"one pass": lambda: job.model(job.x)})


@cases(name=JOBS)
@torch.no_grad()
def test_dropout(compare, name):
    job = job_named(name)
    dropout = job.baseline(uq.baselines.MCDropout)
    others = {"one pass": lambda: job.model(job.x)}
    compare("features", f"{name}: MCDropout, 32 draws", lambda: dropout(job.x).epistemic(), others)


METRICS = {
    "nll": uq.metrics.nll,
    "brier": uq.metrics.brier,
    "ece": uq.metrics.ece,
    "aurc": lambda probs, y: uq.metrics.aurc(probs[:, 0], (y % 2).float()),
    "auroc": lambda probs, _: uq.metrics.auroc(probs[:, 0], probs[:, 1]),
    "crps": lambda probs, _: uq.metrics.crps(probs, probs, probs.flip(0)),
}


@cases(shape=[(500, 5), (200_000, 50)], name=METRICS)
def test_metric(compare, name, shape):
    """The floor is the softmax that made the probabilities."""
    x, y = randn(*shape), torch.randint(shape[1], shape[:1], device=DEVICE)
    probs = x.softmax(1)
    others = {"torch's own": lambda: x.softmax(1)}
    compare("metrics", f"{name}, {shape[0]:,} x {shape[1]}", lambda: METRICS[name](probs, y), others)

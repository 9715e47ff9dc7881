"""How each default path's time and memory grow with the length, the vocabulary, the pixels and the examples.

    python -m benchmarks.growth

Each case runs on one thread in a process of its own. Its memory is the peak resident set above that at its
start, when the model, the data and a fitted posterior are there already. This needs Linux and glibc.
"""

import argparse
import ctypes
import math
import multiprocessing
import re
import resource
import sys
import tempfile
import time
import warnings
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import torch
from torch import nn
from tqdm import tqdm
from transformers import GPT2Config, GPT2LMHeadModel

import uqkernels as uq

CLASSES = {"likelihood": "classification"}
LIMIT = 2e9


@dataclass(frozen=True)
class Text:
    """A causal language model. It is fitted and calibrated by batches, and predicts all examples at once."""

    length: int = 32
    vocabulary: int = 300
    examples: int = 2
    batch: int = 2
    width: int = 16

    def model(self):
        sizes = {"n_embd": self.width, "vocab_size": self.vocabulary, "n_positions": 1024}
        return GPT2LMHeadModel(GPT2Config(n_layer=1, n_head=2, bos_token_id=None, eos_token_id=None, **sizes))

    def data(self):
        ids = torch.randint(self.vocabulary, (self.examples, self.length))
        return ids, [{"input_ids": x, "labels": x} for x in ids.split(self.batch)]


@dataclass(frozen=True)
class Images:
    """A segmenter with five classes, used likewise."""

    height: int = 16
    width: int = 16
    examples: int = 4
    batch: int = 4

    def model(self):
        return nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), nn.ReLU(), nn.Conv2d(8, 5, 1))

    def data(self):
        x = torch.randn(self.examples, 3, self.height, self.width)
        return x, [(some, torch.randint(5, some[:, 0].shape)) for some in x.split(self.batch)]


def forward(model, x, *_):
    with torch.no_grad():
        result = model(x)
        getattr(result, "logits", result).log_softmax(-1)


def generate(model, x, _, posterior):
    uq.generate(uq.Predictor(model, posterior, **CLASSES), x, max_new_tokens=x.shape[1] // 4)


def predict(model, x, _, posterior):
    uq.Predictor(model, posterior, **CLASSES)(x).mutual_information()


def calibrate(model, _, loader, posterior):
    uq.Predictor(model, posterior, **CLASSES).calibrate(loader)


def fitting(fit, **options):
    return lambda model, _, loader, __: fit(model, loader, **CLASSES, **options)


SOURCES = "fit, last layer", "fit_laplace"
# Each path's work, and the earlier path whose posterior it takes.
PATHS = {
    "forward pass": (forward, None),
    "fit, last layer": (fitting(uq.LinearizedPosterior.fit), None),
    "fit, whole network": (fitting(uq.LinearizedPosterior.fit, subset="all"), None),
    "fit_laplace": (fitting(uq.DiagonalPosterior.fit_laplace), None),
    **{
        f"{work.__name__}, {name}": (work, source)
        for work in (calibrate, predict, generate)
        for name, source in zip(("last layer", "diagonal"), SOURCES, strict=True)
    },
}


class Cost(NamedTuple):
    """CPU seconds, the most bytes above the start, and the bytes at the start, with Python and PyTorch."""

    seconds: float
    peak: int
    start: int


def resident(field):
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def prepared(job, path, folder):
    """The path's work as a function, with all that it reads in memory."""
    torch.manual_seed(0)
    work, source = PATHS[path]
    kind = uq.DiagonalPosterior if source == "fit_laplace" else uq.LinearizedPosterior
    arguments = job.model().eval(), *job.data(), source and kind.load(folder / source)
    return lambda: work(*arguments)


def keep(result, path, folder):
    if path in SOURCES:
        result.save(folder / path, include_data=True)


def measure(job, path, folder, seconds):
    """The Cost in a forked process, or why there is none."""
    libraries = resident("VmRSS")

    def child():
        resource.setrlimit(resource.RLIMIT_CPU, (seconds, seconds))
        # A forked process maps the libraries' pages only as it reads them, so the parent's count serves.
        absent = libraries - resident("VmRSS")
        try:
            work = prepared(job, path, folder)
            ctypes.CDLL(None).malloc_trim(0)
            Path("/proc/self/clear_refs").write_text("5")
            start, before = resident("VmRSS"), time.process_time()
            result = work()
            cost = Cost(time.process_time() - before, resident("VmHWM") - start, start + absent)
            keep(result, path, folder)
        except MemoryError:
            cost = "refused"
        sender.send(cost)

    receiver, sender = multiprocessing.Pipe(False)
    process = multiprocessing.get_context("fork").Process(target=child)
    process.start()
    process.join()
    return receiver.recv() if receiver.poll() else f"over {seconds} s" if process.exitcode < 0 else "failed"


def costs(job, seconds):
    with tempfile.TemporaryDirectory() as folder:
        paths = [x for x in PATHS if isinstance(job, Text) or not x.startswith("generate")]
        return {
            x: measure(job, x, Path(folder), seconds)
            for x in tqdm(paths, str(job), leave=False, disable=None)
        }


def warm_up():
    """Imports and first calls are paid here, once for all processes."""
    with tempfile.TemporaryDirectory() as folder:
        for path in PATHS:
            keep(prepared(Text(4, 40, 2, width=4), path, Path(folder))(), path, Path(folder))


def row(*cells):
    return "| " + " | ".join(cells) + " |"


def table(jobs, seconds):
    def cell(cost):
        return f"{cost.seconds:.2f} s, {cost.peak / 1e6:.0f} MB" if isinstance(cost, Cost) else cost

    columns = [costs(job, seconds) for job in jobs.values()]
    rows = [row(path, *(cell(x.get(path, "")) for x in columns)) for path in PATHS]
    return "\n".join([row("Path", *jobs), row(*["---"] * (len(jobs) + 1)), *rows])


def tenfold(text, images):
    return {
        "Text": text,
        "10x length": replace(text, length=10 * text.length),
        "10x vocabulary": replace(text, vocabulary=10 * text.vocabulary),
        "10x sentences": replace(text, examples=10 * text.examples),
        "Images": images,
        "10x pixels": replace(images, height=2 * images.height, width=5 * images.width),
        "10x images": replace(images, examples=10 * images.examples),
    }


def large_cases(vocabulary, seconds):
    """The table of those that must stay under `LIMIT` in total, and whether they do.

    Their posteriors are fitted on one sentence, which changes nothing of what they cost.
    """
    rows, holds = [row("Case", "CPU seconds", "Peak in total"), row(*["---"] * 3)], True
    job = Text(128, vocabulary, 4, 8, 32)
    with tempfile.TemporaryDirectory() as folder:
        for source in SOURCES:
            measure(replace(job, length=16, examples=1), source, Path(folder), seconds)
        for work, own in ("predict", job), ("calibrate", replace(job, length=120, examples=8)):
            for path in (x for x in PATHS if x.startswith(work)):
                cost = measure(own, path, Path(folder), seconds)
                total = cost.start + cost.peak if isinstance(cost, Cost) else math.inf
                cells = (f"{cost.seconds:.0f}", f"{total / 1e9:.2f} GB") if total < math.inf else (cost, "")
                rows.append(
                    row(f"{path}: {own.examples} x {own.length} tokens, {vocabulary:,} words", *cells)
                )
                holds &= total < LIMIT
    return "\n".join(rows), holds


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seconds", type=int, default=300, help="the CPU time after which a case is stopped")
    seconds = parser.parse_args(argv).seconds
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    warm_up()
    text, images = Text(), Images()
    print(f"{text}, {images}\n\n{table(tenfold(text, images), seconds)}\n", flush=True)
    large, holds = large_cases(50_000, seconds)
    print(large)
    return 0 if holds else f"a prediction or a calibration did not finish within {LIMIT / 1e9:.0f} GB"


if __name__ == "__main__":
    sys.exit(main())

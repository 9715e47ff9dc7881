"""The time of `calibrate`, in passes of the same predictor over the same data."""

import time

import torch
import transformers

import uqkernels as uq
from benchmarks.quality import report
from benchmarks.quality.calibration import tasks
from benchmarks.quality.linearized import models

CLASSES = {"likelihood": "classification"}


def seconds(work, repeats):
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return min(times)


def row(title, predictor, loader, repeats):
    predictor(loader[0])
    alone = seconds(lambda: all(predictor(batch) for batch in loader), repeats)
    read = seconds(lambda: [predictor(batch).max_prob() for batch in loader], repeats)
    whole = seconds(lambda: predictor.calibrate(loader, max_steps=0), repeats)
    return [title, predictor.method, f"{whole:.1f}", f"{whole / read:.2f}", f"{whole / alone:.2f}"]


def rows(title, model, train, held_out, few, repeats):
    """The methods that cost many ordinary passes get a `few` of the batches."""
    last_layer = uq.LinearizedPosterior.fit(model, train, **CLASSES)
    yield row(f"{title}, last layer", uq.Predictor(model, last_layer), held_out, repeats)
    diagonal = uq.DiagonalPosterior.relative(model, 0.02)
    for method, samples in ("auto", None), ("moments", None), ("mc", 8):
        predictor = uq.Predictor(model, diagonal, method, num_samples=samples, **CLASSES)
        yield row(f"{title}, diagonal", predictor, held_out[:few], repeats)


def main(argv=None):
    args = report.parser(__doc__, seeds=1).parse_args(argv)
    torch.manual_seed(0)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(tasks.SENTIMENT).eval()
    tokenizer = transformers.AutoTokenizer.from_pretrained(tasks.SENTIMENT)
    sets = models.sentences(args.data / "sst2_validation.tsv", tokenizer, (436, 436), 0)
    found = list(rows("DistilBERT", model, *sets, 4, args.seeds))
    model = transformers.AutoModelForCausalLM.from_pretrained(tasks.LANGUAGE).eval()
    loader = [{"input_ids": x, "labels": x} for x in tasks.passages(args.data, 32).split(4)]
    found += rows("DistilGPT2", model, loader[:4], loader[4:], 1, args.seeds)
    print(report.table(["Model", "Method", "Seconds", "Passes with `max_prob()`", "Passes without"], found))


if __name__ == "__main__":
    main()

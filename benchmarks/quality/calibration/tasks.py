"""Classifiers for the calibration experiments, each as its head and the features that the head reads.

A last-layer posterior sees a model only through those features, so the backbone runs once for all splits.
"""

from typing import NamedTuple

import torch
import transformers
from torch import nn

from benchmarks.quality import fidelity
from benchmarks.quality.data import read_sentences, read_words
from benchmarks.quality.linearized import models

SENTIMENT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
LANGUAGE = "distilbert/distilgpt2"
SENTENCES, UNFAMILIAR, PHOTOGRAPHS, PASSAGES, TOKENS = 2000, 500, 1500, 16, 64


class Split(NamedTuple):
    """Pairs of features and labels. `unfamiliar` has features alone."""

    head: nn.Module
    train: tuple
    held_out: tuple
    test: tuple
    unfamiliar: torch.Tensor | None = None


@torch.no_grad()
def features(model, head, batches):
    found = []
    with head.register_forward_pre_hook(lambda _, args: found.append(args[0])):
        for batch in batches:
            model(**batch)
    return torch.cat(found)


def kept(path, make):
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        torch.save(make(), path)
    return torch.load(path)


def shuffled(x, y, sizes, seed):
    order = torch.randperm(len(x), generator=torch.Generator().manual_seed(seed))
    return [(x[rows], y[rows]) for rows in order[: sum(sizes)].split(sizes)]


def sentiment(data, cache, seeds):
    """The model has seen the training sentences, so the validation sentences are halved."""
    model = transformers.AutoModelForSequenceClassification.from_pretrained(SENTIMENT).eval()
    tokenizer = transformers.AutoTokenizer.from_pretrained(SENTIMENT)

    def encoded(texts):
        order = torch.tensor([len(x) for x in tokenizer(texts).input_ids]).argsort()
        options = {"padding": True, "return_tensors": "pt", "return_token_type_ids": False}
        batches = (tokenizer([texts[i] for i in part], **options) for part in order.split(32))
        return features(model, model.classifier, batches)[order.argsort()]

    def labelled(name, most):
        texts, labels = read_sentences(data / name, 2)
        rows = torch.randperm(len(texts), generator=torch.Generator().manual_seed(0))[:most]
        return encoded([texts[i] for i in rows]), torch.tensor(labels)[rows]

    def make():
        wiki = " ".join(read_words(data / "wikitext2_test.txt", 1)).replace("<eos>", ".").split(" . ")
        wiki = [f"{x} ." for x in wiki if 8 <= len(x.split()) <= 40 and not set(x) & set("<=@")]
        others = encoded(wiki[:: max(len(wiki) // UNFAMILIAR, 1)][:UNFAMILIAR])
        return labelled("sst2_train.tsv", SENTENCES), labelled("sst2_validation.tsv", None), others

    train, (x, y), others = kept(cache / "sentiment.pt", make)
    for seed in range(seeds):
        yield Split(model.classifier, train, *shuffled(x, y, [len(x) // 2] * 2, seed), others)


def garments(data, cache, seeds):
    """LeNet, trained anew for each seed."""
    for seed in range(seeds):
        torch.manual_seed(seed)
        sets = models.images(data / "fashion_mnist_test10k.npz", (4000, 1000, 5000), seed)
        model = models.train(models.lenet(), *sets[0], steps=1000, rate=5e-3, batch=64)
        yield Split(model[-1], *((model[:-1](x).detach(), y) for x, y in sets))


def photographs(data, cache, seeds):
    """ResNet-50's own 1,000 classes. The images have no such labels, so they are drawn from the model."""
    task = fidelity.images(data, PHOTOGRAPHS)
    head = task.model.classifier[-1]
    x = kept(cache / "photographs.pt", lambda: features(task.model.eval(), head, task.batches))
    for seed in range(seeds):
        torch.manual_seed(seed)
        y = torch.distributions.Categorical(logits=head(x)).sample()
        yield Split(head, *shuffled(x, y, [len(x) // 5, 2 * len(x) // 5, 2 * len(x) // 5], seed))


def passages(data, count):
    """[count, TOKENS + 1] ids from all over WikiText."""
    text = " ".join(read_words(data / "wikitext2_valid.txt", 1)).replace(" <eos> ", "\n")
    ids = torch.tensor(transformers.AutoTokenizer.from_pretrained(LANGUAGE)(text, verbose=False).input_ids)
    return ids.unfold(0, TOKENS + 1, (len(ids) - TOKENS - 1) // count)[:count]


def words(data, cache, seeds):
    model = transformers.AutoModelForCausalLM.from_pretrained(LANGUAGE).eval()
    ids = passages(data, 3 * PASSAGES * seeds)
    with torch.no_grad():
        x = torch.cat([model.transformer(part[:, :-1]).last_hidden_state for part in ids.split(8)])
    sets = shuffled(x, ids[:, 1:], [PASSAGES] * 3 * seeds, 0)
    for seed in range(seeds):
        yield Split(model.lm_head, *sets[3 * seed : 3 * seed + 3])

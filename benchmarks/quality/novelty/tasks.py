"""Trained models, each with familiar data and with several kinds of unfamiliar inputs.

A pretrained network runs once, and its features are kept on disk. The model is then its last layer alone,
which gives a last-layer posterior and every score the same numbers as the whole network would.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from sklearn import datasets
from torch import nn

from benchmarks.quality.classes.tasks import batches, grey
from benchmarks.quality.cvp.cache import cached
from benchmarks.quality.data import read_sentences, read_uci, read_words

# The familiar examples that are not trained on, and the unfamiliar ones of each kind.
LATER, UNFAMILIAR = 500, 300
PHOTOGRAPHS, DIGITS, REVIEWS, ROWS = 1000, 3000, 1200, 250
PIXELS, STEPS = 70, 400
VISION, TEXT = "facebook/dinov2-small", "distilbert/distilbert-base-uncased-finetuned-sst-2-english"


class Task(NamedTuple):
    """`train` and `later` are pairs of inputs and targets. The model's last module is its last layer."""

    model: nn.Sequential
    train: tuple
    later: tuple
    unfamiliar: dict


def split(x, y, count):
    train, later = torch.randperm(len(x))[: count + LATER].tensor_split([count])
    return (x[train], y[train]), (x[later], y[later])


def trained(train, *layers):
    model, loader = nn.Sequential(*layers), batches(*train, 100)
    loss = F.mse_loss if train[1].is_floating_point() else F.cross_entropy
    optimizer = torch.optim.Adam(model.parameters(), 3e-3, weight_decay=1e-4)
    for step in range(STEPS):
        x, y = loader[step % len(loader)]
        optimizer.zero_grad()
        loss(model(x), y).backward()
        optimizer.step()
    return model.eval()


def perceptron(train, outputs):
    hidden = nn.Linear(train[0].shape[1], 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU()
    return trained(train, *hidden, nn.Linear(64, outputs))


def cifar(data, count, size):
    from benchmarks.quality.fidelity import photographs  # It needs transformers.

    return photographs(data, count, size)


@torch.no_grad()
def image_features(data):
    import transformers

    x, y = cifar(data, 3 * (PHOTOGRAPHS + LATER + UNFAMILIAR), PIXELS)
    familiar, spare, _ = x[y < 5].tensor_split([PHOTOGRAPHS + LATER, PHOTOGRAPHS + LATER + UNFAMILIAR])
    garments = grey(data / "fashion_mnist_test10k.npz", UNFAMILIAR)[0][:UNFAMILIAR]
    images = {
        "familiar": familiar,
        "its other five classes": x[y >= 5][:UNFAMILIAR],
        "blurred": F.avg_pool2d(spare, 5, 1, 2, count_include_pad=False),
        "Fashion-MNIST": F.interpolate((garments - 0.45) / 0.225, PIXELS, mode="bicubic").expand(
            -1, 3, -1, -1
        ),
    }
    network = transformers.AutoModel.from_pretrained(VISION)
    features = {
        name: torch.cat([network(x).pooler_output for x in each.split(50)]) for name, each in images.items()
    }
    return features, y[y < 5][: len(familiar)]


def photographs(data, cache):
    features, y = cached(cache / "photographs.pt", lambda: image_features(data))
    train, later = split(features.pop("familiar"), y, PHOTOGRAPHS)
    return Task(trained(train, nn.Linear(train[0].shape[1], 5)), train, later, features)


def digits(data, cache):
    x, y = grey(data / "mnist_test10k.npz", 2 * (DIGITS + LATER))
    train, later = split(x[y < 5], y[y < 5], DIGITS)
    convolutions = nn.Conv2d(1, 8, 5, 2), nn.ReLU(), nn.Conv2d(8, 16, 5, 2), nn.ReLU(), nn.Flatten()
    model = trained(train, *convolutions, nn.Linear(256, 64), nn.ReLU(), nn.Linear(64, 5))
    unfamiliar = {
        "its other five classes": x[y >= 5][:UNFAMILIAR],
        "Fashion-MNIST": grey(data / "fashion_mnist_test10k.npz", UNFAMILIAR)[0][:UNFAMILIAR],
        "grey CIFAR-10": cifar(data, UNFAMILIAR, 28)[0].mean(1, keepdim=True) * 0.226 + 0.449,
    }
    return Task(model, train, later, unfamiliar)


@torch.no_grad()
def text_features(data):
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(TEXT)
    network = transformers.AutoModelForSequenceClassification.from_pretrained(TEXT)
    head, network.classifier = network.classifier, nn.Identity()

    def encoded(texts):
        order = torch.tensor([len(x) for x in texts]).argsort()  # Texts of one length need less padding.
        some = ([texts[n] for n in part] for part in order.split(32))
        features = [network(**tokenizer(x, padding=True, return_tensors="pt")).logits for x in some]
        return torch.cat(features)[order.argsort()]

    generator = torch.Generator().manual_seed(0)

    def shuffled(items):
        return [items[n] for n in torch.randperm(len(items), generator=generator)]

    def labelled(rows):
        return encoded([x for x, _ in rows]), torch.tensor([y for _, y in rows])

    train = shuffled(list(zip(*read_sentences(data / "sst2_train.tsv", REVIEWS), strict=True)))
    later = shuffled(
        list(zip(*read_sentences(data / "sst2_validation.tsv", LATER + UNFAMILIAR), strict=True))
    )
    # Without the marks that would give WikiText away, and about as long as a review.
    sentences = " ".join(read_words(data / "wikitext2_test.txt", UNFAMILIAR)).lower().split(" . ")
    plain = [f"{x} ." for x in sentences if not set(x) & set("<@=") and 5 <= len(x.split()) <= 35]
    unfamiliar = {
        "shuffled words": encoded([" ".join(shuffled(x.split())) for x, _ in later[LATER:][:UNFAMILIAR]]),
        "Wikipedia": encoded(shuffled(plain)[:UNFAMILIAR]),
    }
    return head.state_dict(), labelled(train[:REVIEWS]), labelled(later[:LATER]), unfamiliar


def reviews(data, cache):
    """The head is pretrained too, so a seed only changes which sentences are held out."""
    weights, train, later, unfamiliar = cached(cache / "reviews.pt", lambda: text_features(data))
    head = nn.Linear(train[0].shape[1], 2)
    head.load_state_dict(weights)
    return Task(nn.Sequential(head).eval(), train, split(*later, 0)[1], unfamiliar)


def standardized(x, like):
    return (x - like.mean(0)) / like.std(0)


def tumours(data, cache):
    x, y = map(torch.tensor, datasets.load_breast_cancer(return_X_y=True))
    train, later = split(standardized(x, x).float(), y, ROWS)
    rows = later[0]
    unfamiliar = {
        "each column shuffled": rows.gather(0, torch.rand_like(rows).argsort(0)),
        "a third of the values zero": rows.where(
            torch.rand_like(rows) > 1 / 3, standardized(0 * x[0], x).float()
        ),
    }
    return Task(perceptron(train, 2), train, later, unfamiliar)


def concrete(data, cache):
    x, y = (torch.tensor(z).float() for z in read_uci(data / "uci_concrete.npz", 1)[:2])
    is_young = x[:, -1] <= 56  # The last column is the age in days.
    x, y = standardized(x, x[is_young]), standardized(y, y[is_young])[:, None]
    train, later = split(x[is_young], y[is_young], ROWS)
    unfamiliar = {"older than 56 days": x[~is_young], "twice as far from the mean": 2 * later[0]}
    return Task(perceptron(train, 1), train, later, unfamiliar)


TASKS = {
    "photographs": ("DINOv2, CIFAR-10", photographs),
    "digits": ("CNN, MNIST", digits),
    "reviews": ("DistilBERT, SST-2", reviews),
    "tumours": ("MLP, breast cancer", tumours),
    "concrete": ("MLP, concrete", concrete),
}

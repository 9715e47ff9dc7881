"""A calibrated text classifier in ONNX Runtime, and its latency beside the plain model's.

    python examples/serve.py [a sentiment classifier's name or folder]

The default is DistilBERT, tuned on SST-2. The reviews are made from templates, and a
tenth of their labels are flipped. In production, calibrate on held-out examples of your own traffic.
"""

import itertools
import random
import statistics
import sys
import tempfile
import timeit
from pathlib import Path

import onnxruntime
import torch
import transformers

import uqkernels as uq

SUBJECTS = "film", "plot", "acting", "ending", "music", "script", "cast", "dialogue"
DEGREES = "", "rather", "really", "at times", "from start to finish"
OPINIONS = ("dull", "awful", "a mess", "weak"), ("great", "moving", "a joy", "clever")
NEW_REVIEWS = "the film is a joy", "the plot is really dull", "the train leaves at nine , or so they say"
INPUTS = "input_ids", "attention_mask"


def reviews():
    """Shuffled pairs of a text and its label."""
    chance, pairs = random.Random(0), []
    for subject, degree, label in itertools.product(SUBJECTS, DEGREES, (0, 1)):
        for opinion in OPINIONS[label]:
            given = 1 - label if chance.random() < 0.1 else label
            pairs.append((f"the {subject} is {degree} {opinion}", given))
    chance.shuffle(pairs)
    return pairs


def to_onnx_runtime(module, example, path, output_names):
    """A session for any batch and length."""
    sizes = {0: torch.export.Dim.DYNAMIC, 1: torch.export.Dim.DYNAMIC}
    shapes = torch.export.ShapesCollection()
    for x in example:
        shapes[x] = sizes
    program = torch.export.export(module, example, dynamic_shapes=shapes)
    torch.onnx.export(program, f=path, input_names=INPUTS, output_names=output_names, verbose=False)
    return onnxruntime.InferenceSession(path)


def milliseconds(session, feed):
    return 1e3 * statistics.median(timeit.repeat(lambda: session.run(None, feed), number=1, repeat=20))


def main(name="distilbert/distilbert-base-uncased-finetuned-sst-2-english"):
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(name).eval()

    def encode(texts):
        encoded = tokenizer(list(texts), padding=True, return_tensors="pt")
        return tuple(encoded[key] for key in INPUTS)

    def batches(pairs):
        parts = (zip(*pairs[first : first + 32], strict=True) for first in range(0, len(pairs), 32))
        return [(encode(texts), torch.tensor(labels)) for texts, labels in parts]

    pairs = reviews()
    train, held_out = batches(pairs[:64]), batches(pairs[64:])
    posterior = uq.DiagonalPosterior.fit_laplace(model, train, likelihood="classification").compress()
    predictor = uq.Predictor(model, posterior).calibrate(held_out)
    served = predictor.freeze(risk=0.2, level=0.8, portable=True)

    inputs = encode(NEW_REVIEWS)
    feed = {key: x.numpy() for key, x in zip(INPUTS, inputs, strict=True)}
    with tempfile.TemporaryDirectory() as folder:
        ours = to_onnx_runtime(served, train[0][0], Path(folder, "served.onnx"), served.output_names)
        plain = to_onnx_runtime(model, train[0][0], Path(folder, "plain.onnx"), ["logits"])
        answers = dict(zip(served.output_names, ours.run(None, feed), strict=True))
        with_doubt, alone = milliseconds(ours, feed), milliseconds(plain, feed)

    for n, text in enumerate(NEW_REVIEWS):
        decision = int(answers["decision"][n])
        label = "no answer" if answers["abstain"][n] else model.config.id2label[decision]
        chance, doubt = answers["probs"][n, decision], answers["mutual_information"][n]
        print(f"{text:45} {label:10} probability {chance:.2f}, mutual information {doubt:.1e}")
    print(f"ONNX Runtime: {with_doubt:.2f} ms with uncertainty, {alone:.2f} ms for the plain model")
    return answers, predictor(*inputs)


if __name__ == "__main__":
    main(*sys.argv[1:])

"""From a trained classifier to calibrated probabilities and an abstention rule, by a last-layer posterior."""

import tempfile
from pathlib import Path

import torch
from torch.utils.data import DataLoader, TensorDataset
from toy import blobs, trained

import uqkernels as uq


def main():
    torch.manual_seed(0)
    train, validation, (x, y) = blobs(150), blobs(1000), blobs(2000)
    model = trained(*train, 3, steps=400)
    train, validation = (DataLoader(TensorDataset(*data), 250) for data in (train, validation))

    posterior = uq.LinearizedPosterior.fit(model, train, likelihood="classification")
    predictor = uq.Predictor(model, posterior).calibrate(validation)

    # A server needs only the model and this file.
    with tempfile.TemporaryDirectory() as folder:
        predictor.save(Path(folder, "predictor.safetensors"))
        prediction = uq.Predictor.load(Path(folder, "predictor.safetensors"), model)(x)

    probs, kept = prediction.probs(), ~prediction.abstain(risk=0.04)
    scores = {
        "NLL of the model": uq.metrics.nll(model(x).softmax(-1), y),
        "NLL, calibrated": uq.metrics.nll(probs, y),
        "error on all": 1 - uq.metrics.accuracy(probs, y),
        "error on those answered": 1 - uq.metrics.accuracy(probs[kept], y[kept]),
        "share answered": float(kept.float().mean()),
    }
    for name, score in scores.items():
        print(f"{name:<24}{score:.3f}")
    return scores


if __name__ == "__main__":
    main()

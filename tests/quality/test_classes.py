import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import uqkernels as uq
from benchmarks.quality.classes import __main__ as classes
from benchmarks.quality.classes import tasks


@pytest.mark.release
def test_runs_and_reports(tmp_path, monkeypatch):
    sizes = {"TRAINING": 20, "HELD_OUT": 4, "GARMENTS": 5, "WORDS": 100, "VOCABULARY": 12, "CONTEXTS": 4}
    for name, size in sizes.items():
        monkeypatch.setattr(tasks, name, size)
    rng = np.random.default_rng(0)
    images = {"X": rng.integers(256, size=(30, 28, 28), dtype=np.uint8), "y": rng.integers(10, size=30)}
    for name in "fashion_mnist", "mnist":
        np.savez(tmp_path / f"{name}_test10k.npz", **images)
    (tmp_path / "wikitext2_valid.txt").write_text(" ".join(map(str, rng.integers(20, size=300))))
    options = ["--data", tmp_path, "--out", tmp_path / "out", "--seeds", 1, "--tasks", "garments", "words"]
    classes.main(list(map(str, options)))
    text = (tmp_path / "out" / "classes.md").read_text("utf-8")
    assert text.count("| default | ") == len(classes.TABLES) + 1
    assert text.count("| words, narrow | ") == len(classes.TABLES) + 1
    assert "nan" not in text


def test_the_truth_is_the_adjoint_s_prediction():
    model, x = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 9)).eval(), torch.randn(6, 4)
    posterior = uq.DiagonalPosterior.relative(model, 0.5)
    truth = classes.from_the_exact_covariance(tasks.Task(model, posterior, [], [], x, None, 4), [1])[
        "truth", 1
    ]
    real = uq.Predictor(model, posterior, "adjoint", likelihood="classification")(x)
    assert_close(truth["var"], real.var)
    assert (truth["mi"] / real.mutual_information()).tolist() == pytest.approx([1] * 6, abs=0.1)

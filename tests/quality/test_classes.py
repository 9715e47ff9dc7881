import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import uqkernels as uq
from benchmarks.quality import classes


def test_runs_and_reports(tmp_path, monkeypatch):
    sizes = {"TRAINING": 20, "GARMENTS": 5, "WORDS": 100, "VOCABULARY": 12, "CONTEXTS": 4, "PASSES": (1, 2)}
    for name, size in sizes.items():
        monkeypatch.setattr(classes, name, size)
    rng = np.random.default_rng(0)
    images = {"X": rng.integers(256, size=(25, 28, 28), dtype=np.uint8), "y": rng.integers(10, size=25)}
    np.savez(tmp_path / "fashion_mnist_test10k.npz", **images)
    (tmp_path / "wikitext2_valid.txt").write_text(" ".join(map(str, rng.integers(20, size=300))))
    options = ["--data", tmp_path, "--out", tmp_path / "out", "--seeds", 1, "--tasks", "garments", "words"]
    classes.main(list(map(str, options)))
    text = (tmp_path / "out" / "classes.md").read_text("utf-8")
    assert text.count("| top k |") == 4
    assert "nan" not in text


def test_estimates_from_the_whole_covariance_are_those_of_real_passes():
    model, x = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 9)).eval(), torch.randn(6, 4)
    posterior = uq.DiagonalPosterior.relative(model, 0.05)
    found = classes.estimates(*classes.exactly(model, posterior, x))
    real = uq.Predictor(model, posterior, likelihood="classification", top_k=2)(x)
    assert_close(found["top k against the rest", 2], real.mutual_information(), rtol=1e-3, atol=0)
    # Eight directions span all that a softmax of nine classes can see.
    for name in "top k against the rest", "leading directions":
        assert (found[name, 8] / found["truth"]).tolist() == pytest.approx([1] * 6, abs=0.1)

"""The CVP experiments from their command line to their files, on tiny data and tiny models."""

import functools

import numpy as np
import pytest
import torch
import transformers
from torch.testing import assert_close

import uqkernels as uq
from benchmarks.quality.cvp import methods, networks, tables, tasks
from benchmarks.quality.cvp.__main__ import main


def tiny_distilbert():
    sizes = {"vocab_size": 128, "dim": 8, "hidden_dim": 8, "n_layers": 3, "n_heads": 2}
    config = transformers.DistilBertConfig(**sizes, initializer_range=0.5)
    model = transformers.DistilBertForSequenceClassification(config).eval()
    return model, lambda texts: [list(text.encode()) for text in texts]


@pytest.mark.parametrize("task", ["vit", "resnet", "distilbert"])
@pytest.mark.release
def test_runs_reports_and_computes_nothing_twice(task, tmp_path, monkeypatch):
    small = {"IMAGES": (10, 4, 4), "SAMPLE_SIZES": [1000], "SENTENCES": 4, "PRIOR_PRECISIONS": [100]}
    for name, value in (small | {"pretrained": tiny_distilbert}).items():
        monkeypatch.setattr(tasks, name, value)
    monkeypatch.setitem(tasks.NETWORKS, "vit", functools.partial(networks.ViT, width=8, depth=1))
    monkeypatch.setattr(tables, "RESAMPLES", 2)
    monkeypatch.setattr(
        methods, "cost", lambda predictor, arguments: len(predictor(*arguments).probs()) + 0.5
    )
    pixels = np.random.default_rng(0).integers(256, size=(18, 28, 28), dtype=np.uint8)
    np.savez(tmp_path / "fashion_mnist_test10k.npz", X=pixels, y=np.arange(18) % 10)
    for name in "train", "validation":
        (tmp_path / f"sst2_{name}.tsv").write_text(
            "".join(f"so {'good'[:i]}{i}\t{i % 2}\n" for i in range(8))
        )
    command = ["--data", str(tmp_path), "--out", str(tmp_path), "--tasks", task]
    command += ["--seeds", "1", "--epochs", "1", "--steps", "1", "--passes", "4"]
    main(command)
    text = (tmp_path / f"cvp_{task}.md").read_text("utf-8")
    assert "| CVP without per-layer scales |" in text
    assert "nan" not in text
    assert (tmp_path / f"cvp_{task}.png").read_bytes().startswith(b"\x89PNG")
    monkeypatch.setattr(methods, "evaluate", lambda *_: pytest.fail("the predictions were not kept"))
    main([*command, "--cost"])
    assert (tmp_path / f"cvp_{task}.md").read_text("utf-8") == text.replace("not timed", "4.5")


@pytest.mark.parametrize("method", ["moments", "adjoint", "mc"])
def test_the_top_of_distilbert_predicts_as_the_whole_does(method):
    whole, _ = tiny_distilbert()
    prefixes = tuple(tasks.uncertain_modules(whole))
    variances = {
        name: 1e-3 * torch.rand_like(x) for name, x in whole.named_parameters() if name.startswith(prefixes)
    }
    posterior = uq.DiagonalPosterior(variances)
    ids, mask = torch.randint(128, (2, 5)), torch.tensor([[1, 1, 1, 1, 1], [1, 1, 1, 0, 0]])
    found = uq.Predictor(tasks.Top(whole).eval(), posterior, method)(*tasks.lower_blocks(whole, ids, mask))
    expected = uq.Predictor(whole, posterior, method)(ids, mask)
    assert_close((found.mean, found.var), (expected.mean, expected.var), rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize("method", ["adjoint", "mc"])
def test_undoing_the_scale_gives_the_uncalibrated_prediction(method):
    model, x = torch.nn.Linear(3, 4).eval(), torch.randn(500, 3)
    predictor = uq.Predictor(
        model, uq.DiagonalPosterior.relative(model, 0.5), method, likelihood="classification"
    )
    before = predictor(x)
    labels = torch.distributions.Categorical(logits=3 * model(x) / x.norm(dim=1, keepdim=True) ** 3).sample()
    scale = predictor.calibrate([(x, labels)]).calibration.scale
    assert scale != pytest.approx(1, abs=0.1)
    assert_close(methods.unscaled(predictor(x), scale).probs(), before.probs(), rtol=0, atol=1e-4)

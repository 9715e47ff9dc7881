"""Each experiment from its command line to its files, on tiny data."""

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from benchmarks.quality import language, synthetic, uci
from benchmarks.quality.acquire import __main__ as acquire
from benchmarks.quality.novelty import __main__ as novelty
from benchmarks.quality.regression import Data, score
from uqkernels.nn import set_mode, to_eve


def write_uci(folder, **changes):
    rng = np.random.default_rng(0)
    x, rows = rng.normal(size=(40, 3)), np.stack([rng.permutation(40) for _ in range(2)])
    arrays = {"X": x, "y": x.sum(1), "train_idx": rows[:, :30], "test_idx": rows[:, 30:]} | changes
    for name in uci.DATASETS:
        np.savez(folder / f"uci_{name}.npz", **{key: x for key, x in arrays.items() if x is not None})


def write_text(folder):
    for name in ("valid", "test"):
        (folder / f"wikitext2_{name}.txt").write_text("the cat <unk> on the mat\n \n" * 50)


@pytest.mark.parametrize(
    ("experiment", "options"),
    [
        (synthetic, "--seeds 1 --steps 2"),
        (uci, "--seeds 2 --steps 2"),
        (language, "--seeds 2 --epochs 1 --words 200"),
    ],
)
@pytest.mark.release
def test_runs_and_reports(experiment, options, tmp_path, monkeypatch):
    monkeypatch.setattr(synthetic, "SIZES", (50, 20, 20))
    monkeypatch.setattr(language, "VOCABULARY", 10)
    write_uci(tmp_path)
    write_text(tmp_path)
    experiment.main(["--data", str(tmp_path), "--out", str(tmp_path / "out"), *options.split()])
    table, plot = sorted((tmp_path / "out").iterdir())
    text = table.read_text(encoding="utf-8")
    assert "| EVE" in text
    assert "nan" not in text
    assert plot.read_bytes().startswith(b"\x89PNG")


@pytest.mark.release
def test_the_experiment_on_batches_of_labels(tmp_path, monkeypatch):
    for name, value in {"FIRST": 5, "POOL": 20, "TESTED": 10, "ROUNDS": 1, "STEPS": 2, "WIDTH": 4}.items():
        monkeypatch.setattr(acquire, name, value)
    write_uci(tmp_path)
    acquire.main(["--data", str(tmp_path), "--out", str(tmp_path), "--seeds", "1", "--tasks", "concrete"])
    text = (tmp_path / "acquire.md").read_text(encoding="utf-8")
    assert "| concrete, with copies |" in text
    assert "nan" not in text


@pytest.mark.release
def test_the_experiment_on_unfamiliar_inputs(tmp_path, monkeypatch):
    monkeypatch.setattr(novelty, "SPLITS", 1)
    novelty.main(["--data", str(tmp_path), "--out", str(tmp_path), "--seeds", "1", "--tasks", "wave"])
    row = next(x for x in (tmp_path / "novelty.md").read_text("utf-8").splitlines() if "out of range" in x)
    assert float(row.split("|")[3].strip(" *")) > 0.9


@pytest.mark.release
def test_uci_scores_are_in_the_original_units():
    x, y = np.random.default_rng(0).normal(size=(40, 3)), np.arange(40.0)
    train, validation, test, scale = uci.split(x, y, np.arange(30), np.arange(30, 40), seed=0)
    assert len({*train.y.tolist(), *validation.y.tolist(), *test.y.tolist()}) == 40
    assert_close(train.x.mean(0), torch.zeros(3))
    truth = synthetic.Truth()
    truth.predict = lambda _: (test.y[None] + 2 / scale, torch.full((1, 10), 9 / scale**2))
    found = uci.in_original_units(score(truth, test), scale)
    truth.predict = lambda _: (torch.full((1, 10), 2.0), torch.full((1, 10), 9.0))
    expected = score(truth, Data(test.x, torch.zeros(10)))
    assert found == pytest.approx({"RMSE": 2, "NLL": expected["NLL"], "CRPS": expected["CRPS"]}, rel=1e-4)


@pytest.mark.parametrize("convert", [lambda model: model, lambda model: set_mode(to_eve(model), "mean")])
@torch.no_grad()
@pytest.mark.release
def test_the_language_model_cannot_see_the_future(convert):
    model = convert(language.LanguageModel(0.0)).eval()
    tokens = torch.randint(10, (1, language.CONTEXT))
    changed = torch.cat([tokens[:, :5], tokens[:, 5:] + 1], 1)
    assert_close(model(tokens)[:5], model(changed)[:5])
    assert not torch.allclose(model(tokens)[5], model(changed)[5])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"y": None}, "y is not a file"),
        ({"y": np.zeros(3)}, "shapes"),
        ({"y": np.full(40, np.nan)}, "finite"),
        ({"test_idx": np.array([[1]])}, "each of 2 splits"),
        ({"test_idx": np.array([[40], [40]])}, "from 0 to 39"),
        ({"test_idx": np.tile(np.arange(40), (2, 1))}, "overlap"),
    ],
)
@pytest.mark.release
def test_malformed_arrays_are_named(changes, message, tmp_path):
    write_uci(tmp_path, **changes)
    with pytest.raises(SystemExit, match=f"uci_concrete.npz.*{message}"):
        uci.main(["--data", str(tmp_path), "--seeds", "2"])


@pytest.mark.parametrize(
    ("experiment", "name"), [(uci, "uci_concrete.npz"), (language, "wikitext2_valid.txt")]
)
@pytest.mark.parametrize("content", [None, b"", b"too short", b"PK\x03\x04\xff"])
@pytest.mark.release
def test_missing_and_broken_files_are_named(experiment, name, content, tmp_path):
    if content is not None:
        (tmp_path / name).write_bytes(content)
    with pytest.raises(SystemExit, match=f"Cannot use .*{name}"):
        experiment.main(["--data", str(tmp_path)])

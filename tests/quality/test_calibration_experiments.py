import numpy as np
import pytest
import torch
from torch import nn

from benchmarks import growth
from benchmarks.quality.calibration import classifiers, cost, guarantees, tasks


def split():
    head, x = nn.Linear(4, 3), 3 * torch.randn(3, 100, 4)
    y = torch.distributions.Categorical(logits=head(x) / 3).sample()
    return tasks.Split(head, *zip(x, y, strict=True), 30 * torch.randn(20, 4))


@pytest.mark.release
def test_calibration_mends_an_overconfident_classifier():
    nll = {name: runs[0]["NLL"] for name, runs in classifiers.run([split()]).items()}
    assert nll["last layer"] < nll["the plain model"] - 0.05
    assert nll["difference of those two"] == nll["last layer"] - nll["temperature scaling"]


@pytest.mark.release
def test_the_guarantees_are_measured(tmp_path, monkeypatch):
    sizes = {"EXAMPLES": (50,), "ROWS": (50,), "POPULATION": 100, "SPLITS": 1, "STEPS": 20}
    for name, size in sizes.items():
        monkeypatch.setattr(guarantees, name, size)
    x, rows = np.random.default_rng(0).normal(size=(400, 3)), np.arange(400)[None]
    np.savez(tmp_path / "uci_energy.npz", X=x, y=x[:, 0] ** 2, train_idx=rows[:, 9:], test_idx=rows[:, :9])
    assert 85 < float(guarantees.intervals(tmp_path, "energy", 3)[1].split()[0]) <= 100
    assert "| 50 | 0.0% (0%) |" in guarantees.risks(2)  # So few examples cannot show a risk of 1%.


@pytest.mark.release
def test_the_cost_has_a_row_for_each_method():
    found = split()
    loaders = ([{"input": x, "labels": y}] for x, y in found[1:3])
    assert [x[1] for x in cost.rows("", found.head, *loaders, 1, 1)] == ["adjoint", "margin", "moments", "mc"]


@pytest.mark.release
def test_every_path_whose_growth_is_measured_runs(tmp_path):
    job, results = growth.Text(4, 40, 2, width=4), {}
    for path in growth.PATHS:
        results[path] = growth.prepared(job, path, tmp_path)()
        growth.keep(results[path], path, tmp_path)
    assert {x.name for x in tmp_path.iterdir()} == set(growth.SOURCES)

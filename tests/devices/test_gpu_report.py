"""`make gpu-report`, as far as a CPU can take it."""

import subprocess
import sys

import pytest
import torch

from benchmarks.gpu import report, tables, targets

without_gpu = pytest.mark.skipif(torch.cuda.is_available(), reason="would run the real report")


def run(*arguments):
    command = [sys.executable, "-m", "benchmarks.gpu.report", *arguments]
    return subprocess.run(command, cwd=report.ROOT, capture_output=True, text=True, check=False)


@without_gpu
def test_it_refuses_to_run_with_no_gpu(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["report", "--output", str(tmp_path / "pages")])
    with pytest.raises(SystemExit, match="gpu-report needs a GPU"):
        report.main()
    assert not list(tmp_path.iterdir())


@without_gpu
@pytest.mark.release
def test_a_rehearsal_fills_every_row(tmp_path, monkeypatch):
    monkeypatch.delenv("PYTEST_XDIST_WORKER", raising=False)  # It would turn the benchmarks off.
    result = run("--rehearse", "--output", tmp_path)
    assert result.returncode == 0, result.stdout + result.stderr
    pages = {name: (tmp_path / f"{name}.md").read_text("utf-8") for name in report.PARTS}
    rows, models, tiles = (
        {cells[0]: cells[1:] for line in pages[name].splitlines() if (cells := line.strip("| ").split(" | "))}
        for name in ("speed", "models", "tile_sizes")
    )
    page = "".join(pages.values())
    for case in targets.OPS:
        assert "–" not in rows[case][: 4 if case.endswith("_jvp") else 6], case
    for case in targets.MODELS | targets.LINEAR:
        assert "–" not in (rows[case][0], rows[case][3]), case
    assert page.count("a rehearsal") == len(report.PARTS)
    assert "| softmax | triton, cpu | ok |" in page
    assert "| softmax | cpu, cpu, baseline | ok |" in page
    assert "DistilBERT 1 x 32, moments" in models
    assert all(float(tiles[name][-1]) < 1e-4 for name in ("covariance", "attention", "linear"))


def test_ratios_and_verdicts():
    seconds = {
        "relu": {"ours": 1e-4, "eager": 2e-3, "compiled": 1.5e-4, "copy": 8e-5, "cuda": 8e-5},
        "gelu": {"ours": 1e-4, "eager": 1e-4, "compiled": 1e-4, "copy": 8e-5},
        "attention": {"ours": 3e-3, "eager": 6e-3, "torch's own": 1e-3},
    }
    assert {
        "| relu | 100 | 20.00 | 1.50 | 80% | 100% | 1.25 | 90%: missed |",
        "| gelu | 100 | 1.00 | 1.00 | 80% | – | – | 75%: met |",
        "| tanh | not measured | – | – | – | – | – | 75% |",
        "| attention | 3,000 | 2.00 | – | 3.00 | 2: missed |",
    } <= set(tables.tables(seconds))


def test_failures_and_the_time_limit_are_reported(tmp_path):
    """The last test rings the alarm of its parent, `timeout`, so that nothing waits for a clock."""
    (tmp_path / "test_it.py").write_text(
        "import os, signal, time\n"
        "def test_good(): pass\n"
        "def test_bad(): raise ValueError('wrong\\nnumber')\n"
        "def test_slow(): os.kill(os.getppid(), signal.SIGALRM); time.sleep(60)\n"
    )
    passed, lines = report.run_pytest([tmp_path / "test_it.py"], 50, tmp_path)
    assert not passed
    assert lines[0] == "1 passed, 1 failed, 0 skipped. Stopped after 50 s."
    assert lines[-1].endswith("test_bad: ValueError: wrong number")

"""The switch for shortcuts: its defaults, and its way through files and state dicts."""

from dataclasses import replace

import pytest
import torch
from torch import nn

import uqkernels as uq

MODEL = nn.Sequential(nn.Linear(4, 8), nn.GELU(), nn.Linear(8, 3)).eval()
POSTERIOR = uq.DiagonalPosterior.relative(MODEL, 0.1)
X, Y = torch.linspace(-2, 2, 64).view(16, 4).sin(), torch.arange(16) % 3


def made(method="moments", precision=None):
    return uq.Predictor(MODEL, POSTERIOR, method, likelihood="classification", precision=precision)


def is_fast(predictor):
    return predictor.pipeline.estimator.is_fast


@pytest.mark.parametrize("precision", [None, "fast", "full"])
@pytest.mark.parametrize("method", ["auto", "margin", "tangents", "moments", "adjoint", "mc"])
def test_only_estimates_are_fast_by_default_and_a_file_keeps_the_choice(method, precision, tmp_path):
    (predictor := made(method, precision)).save(tmp_path / "file")
    for each in predictor, uq.Predictor.load(tmp_path / "file", MODEL):
        each(X)
        assert is_fast(each) == (precision == "fast" if precision else method not in ("adjoint", "mc"))


def test_the_baselines_and_a_full_twin_take_no_shortcut():
    assert not is_fast(uq.baselines.Streamlining(MODEL, POSTERIOR))
    assert not is_fast(made(replace(made().pipeline.estimator, precision="full")))


@pytest.mark.parametrize("precision", ["half", True, torch.float32, ["fast"]])
def test_another_precision_is_refused(precision):
    with pytest.raises(ValueError, match='precision must be "fast", "full" or None'):
        made(precision=precision)


@pytest.mark.parametrize(
    ("method", "precision", "other"), [("moments", "full", "fast"), ("mc", "fast", "full")]
)
def test_a_calibration_brings_its_precision(method, precision, other, tmp_path):
    state = made(method, precision).calibrate([(X, Y)], max_steps=0).state_dict()
    (predictor := made(method)).load_state_dict(state)
    predictor.save(tmp_path / "file")
    assert is_fast(predictor) == is_fast(uq.Predictor.load(tmp_path / "file", MODEL)) == (precision == "fast")
    with pytest.raises(ValueError, match=f'calibrated with precision="{precision}"'):
        made(method, other).load_state_dict(state)

import sys

import pytest

import uqkernels as uq
from uqkernels.hf.generation.passes import Passes


@pytest.fixture
def passes(monkeypatch):
    """The number of steps in each uncertain pass. Three sequences get two steps to a pass."""
    counts, predict = [], Passes.predict
    monkeypatch.setattr(sys.modules[uq.generate.__module__], "_TOKENS_PER_PASS", 6)
    monkeypatch.setattr(Passes, "predict", lambda self, ids, n: counts.append(n) or predict(self, ids, n))
    return counts

import sys

import pytest

import uqkernels as uq
from uqkernels.hf.generation.passes import Passes


@pytest.fixture
def passes(monkeypatch):
    """The number of steps in each uncertain pass. Three sequences get two steps to a pass."""
    counts, estimate = [], Passes.estimate
    monkeypatch.setattr(sys.modules[uq.generate.__module__], "_TOKENS_PER_PASS", 6)
    monkeypatch.setattr(
        Passes, "estimate", lambda self, ids, n, **kw: counts.append(n) or estimate(self, ids, n, **kw)
    )
    return counts

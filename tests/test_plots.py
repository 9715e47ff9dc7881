import io
import sys

import numpy as np
import pytest
from matplotlib import pyplot
from matplotlib.figure import Figure

from uqkernels import plots


def test_reliability_draws_each_bin():
    ax = plots.reliability([[0.6, 0.4], [0.6, 0.4], [0.1, 0.9]], [0, 1, 1])
    np.testing.assert_allclose(ax.lines[-1].get_xydata(), [[0.6, 0.5], [0.9, 1]])
    assert len(plots.reliability([[0.6, 0.4]], [0], ax=ax).lines) == 3
    pyplot.close()


@pytest.mark.parametrize("class_dim", [None, 1])
def test_reliability_takes_classes_in_the_channels(class_dim):
    probs, ax = [[[0.6, 0.6, 0.1], [0.4, 0.4, 0.9]]], Figure().subplots()
    plots.reliability(probs, [[0, 1, 1]], class_dim=class_dim, ax=ax)
    np.testing.assert_allclose(ax.lines[-1].get_xydata(), [[0.6, 0.5], [0.9, 1]])


def test_risk_coverage_draws_each_threshold_and_keeps_labels_as_text():
    ax, labels = Figure().subplots(), ["_private", r"$5 \to$ or $\nosuch$"]
    for label in (None, *labels):
        plots.risk_coverage([3, 2, 2, 1], [0, 1, 0, 1], label=label, ax=ax)
    np.testing.assert_allclose(ax.lines[0].get_xydata(), [[0, 0], [0.25, 0], [0.75, 1 / 3], [1, 0.5]])
    assert [text.get_text() for text in ax.get_legend().get_texts()] == labels
    ax.figure.savefig(io.BytesIO())


def test_a_missing_matplotlib_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    with pytest.raises(ImportError, match=r"uqkernels\[plots\]"):
        plots.risk_coverage([1], [0])

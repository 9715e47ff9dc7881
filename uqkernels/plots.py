"""Reliability and risk-coverage plots. They need matplotlib.

Each draws one curve and returns its axes. Pass those as `ax` to add another.
"""

from typing import TYPE_CHECKING, Any

from uqkernels import metrics

if TYPE_CHECKING:
    from matplotlib.axes import Axes

__all__ = ["reliability", "risk_coverage"]

_DIAGONAL = "uqkernels-diagonal"


def reliability(
    probs: Any,
    targets: Any,
    *,
    bins: int = 15,
    multilabel: bool = False,
    class_dim: int | None = None,
    label: str | None = None,
    ax: "Axes | None" = None,
) -> "Axes":
    """Accuracy against confidence, for the bins of `metrics.ece`. A dot's area grows with its bin's share."""
    table = metrics.reliability(probs, targets, bins=bins, multilabel=multilabel, class_dim=class_dim)
    ax = _axes(ax)
    if not any(line.get_gid() == _DIAGONAL for line in ax.lines):
        ax.plot([0, 1], [0, 1], ":", color="grey", gid=_DIAGONAL)
    x, y, share = (column.numpy() for column in table)
    (line,) = ax.plot(x, y, label=label)
    ax.scatter(x, y, 4 + 200 * share, color=line.get_color())
    return _labelled(ax, label, "Confidence", "Accuracy")


def risk_coverage(
    confidence: Any, loss: Any, *, label: str | None = None, ax: "Axes | None" = None
) -> "Axes":
    """The mean loss of the decisions that are kept, against their share. Its area is `metrics.aurc`."""
    risks, coverage = (column.tolist() for column in metrics.risk_coverage(confidence, loss))
    ax = _axes(ax)
    ax.step([0, *coverage], [risks[0], *risks], where="pre", label=label)
    return _labelled(ax, label, "Coverage", "Risk")


def _axes(ax: "Axes | None") -> "Axes":
    if ax is not None:
        return ax
    try:
        from matplotlib import pyplot
    except ImportError as error:
        raise ImportError("plots need matplotlib: pip install 'uqkernels[plots]'") from error
    return pyplot.subplots(layout="constrained")[1]


def _labelled(ax: "Axes", label: str | None, x: str, y: str) -> "Axes":
    ax.set(xlabel=x, ylabel=y)
    if label is not None:
        # Left to itself, matplotlib reads "$" as mathematics, and drops a label that starts with "_".
        lines = [line for line in ax.lines if not str(line.get_label()).startswith("_child")]
        legend = ax.legend(lines, ["" for _ in lines])
        for text, line in zip(legend.get_texts(), lines, strict=True):
            text.set(text=line.get_label(), parse_math=False, usetex=False)
    return ax

"""Draws tables of the docs, where each figure stands once: python -m benchmarks.plot"""

from pathlib import Path

from matplotlib.figure import Figure

DOCS = Path(__file__).parents[1] / "docs"

# A panel's title, the column that it shows, and the sections whose first table has it.
PANELS = [
    ("Time of torch.compile over ours", "compiled / ours", ["Moments", "Reparameterisation", "Batched JVPs"]),
    ("Our time, in ordinary passes", "ours / one pass", ["The default call"]),
]


def column(page, section, heading):
    """The filled cells under `heading`, by their row's name, in the first table of a section or the page."""
    text = page.split(f"\n## {section}\n")[1] if section else page
    table = text[text.index("\n|") + 1 :].split("\n\n")[0]
    head, _, *rows = ([cell.strip() for cell in line.split("|")[1:-1]] for line in table.splitlines())
    return {
        row[0].replace("`", ""): float(cell.split()[0].strip("*").replace("−", "-"))
        for row in rows
        if (cell := row[head.index(heading)])
    }


def speed():
    page = (DOCS / "benchmarks.md").read_text("utf-8")
    figure = Figure(figsize=(11, 7), layout="constrained")
    for ax, (title, heading, sections) in zip(figure.subplots(1, 2), PANELS, strict=True):
        for section in sections:
            cells = column(page, section, heading)
            first = len(ax.patches)
            bars = ax.barh(range(first, first + len(cells)), list(cells.values()), label=section)
            ax.bar_label(bars, [f"{name}: {x:g}" for name, x in cells.items()], padding=3, fontsize=8)
        ax.axvline(1, color="black", linewidth=0.8)
        ax.set(title=title, yticks=[], xlim=(0, 1.9 * ax.get_xlim()[1]))
        ax.invert_yaxis()
    figure.axes[0].legend(loc="lower right")
    figure.savefig(DOCS / "figures/benchmarks.png", dpi=80)


def fidelity():
    page, section = (DOCS / "experiments/fidelity.md").read_text("utf-8"), "Agreement with Monte Carlo"
    ranks, costs = (column(page, section, heading) for heading in ("Rank correlation", "Cost"))
    figure = Figure(figsize=(7.5, 3.3), layout="constrained")
    ax, sampled = figure.subplots(), [name for name in costs if '"mc"' in name]
    ax.plot([costs[x] for x in sampled], [ranks[x] for x in sampled], "o-", color="grey", label="Monte Carlo")
    for name in sampled:
        ax.annotate(
            f"{name.split()[-1]} passes",
            (costs[name], ranks[name]),
            (0, -15),
            textcoords="offset points",
            ha="center",
        )
    for name, marker in zip((x for x in costs if x not in sampled and ranks[x] > 0), "*sD^", strict=True):
        label = name + ": the calibrated default" * ("margin" in name)
        ax.plot(costs[name], ranks[name], marker, markersize=15 if marker == "*" else 6, label=label)
    ticks = [1, 2, 4, 8, 16, 32, 64]
    ax.set(xscale="log", xlabel="cost, in ordinary passes", ylabel="rank correlation with 128 passes")
    ax.set(
        xticks=ticks,
        xticklabels=ticks,
        ylim=(0.75, 1.02),
        title="Error bars of DistilBERT, every linear weight uncertain",
    )
    ax.minorticks_off()
    ax.legend(loc="lower right", fontsize="small")
    figure.savefig(DOCS / "figures/fidelity.png", dpi=90)


def dots(name, headings, label, level):
    """Some columns of an experiment's table, with a grey line at the `level` that means no gain."""
    page = (DOCS / f"experiments/{name}.md").read_text("utf-8")
    figure = Figure(figsize=(7.5, 2.6), layout="constrained")
    ax = figure.subplots()
    for heading, marker in zip(headings, "osD^", strict=False):
        cells = column(page, None, heading)
        ax.plot(list(cells.values()), list(cells), marker, label=heading)
    ax.axvline(level, color="grey", linewidth=0.8)
    ax.set(xlabel=label)
    ax.invert_yaxis()
    if len(headings) > 1:
        figure.legend(loc="outside upper center", ncols=len(headings), fontsize="small")
    figure.savefig(DOCS / f"figures/{name}.png", dpi=90)


if __name__ == "__main__":
    speed()
    fidelity()
    dots("calibration", ["The last less the one before"], "NLL of the last layer, less one temperature's", 0)
    tasks = ["Wrong capitals", "Wrong products", "Shuffled words", "Programs"]
    dots("language_models", tasks, "area under the ROC curve", 0.5)

"""The command line, tables and plots that the experiments share."""

import argparse
from pathlib import Path

import numpy as np


def parser(description, *, seeds, reads_data=True):
    result = argparse.ArgumentParser(
        description=description, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    folder = "the folder of data files that docs/experiments/data.md describes" if reads_data else "not read"
    result.add_argument("--data", type=Path, required=reads_data, help=folder)
    result.add_argument("--out", type=Path, default=Path("results"), help="where the table and the plot go")
    result.add_argument("--seeds", type=positive, default=seeds, help="how many runs to report")
    return result


def positive(text):
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be at least 1, not {text}")
    return int(text)


def spread(values, digits=3):
    """The mean ± its standard error."""
    mean = f"{np.mean(values):.{digits}f}"
    return f"{mean} ± {np.std(values, ddof=1) / len(values) ** 0.5:.{digits}f}" if len(values) > 1 else mean


def column(runs, key):
    return np.array([run[key] for run in runs])


def table(header, rows):
    """In Markdown."""
    return "\n".join(
        "| " + " | ".join(map(str, row)) + " |" for row in [header, ["---"] * len(header), *rows]
    )


def publish(folder, name, tables, figure):
    """Print the tables, and write them and the figure to `folder`."""
    text = "\n\n".join(tables) + "\n"
    print(text)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / f"{name}.md").write_text(text, encoding="utf-8")
    figure.savefig(folder / f"{name}.png", dpi=80)
    print(f"Wrote {folder / name}.md and .png")

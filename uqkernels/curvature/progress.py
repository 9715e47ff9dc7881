"""What a solver tells the user while it runs, and when it gives up."""

import warnings
from collections.abc import Iterable
from typing import Any

from tqdm.auto import tqdm

from uqkernels.curvature.gauss_newton import GaussNewton
from uqkernels.curvature.options import ConvergenceWarning


def progress(problem: GaussNewton, description: str, items: Iterable[Any] | None = None) -> Any:
    """A bar over `items`, or over the iterations. It shows on a terminal, on the first rank."""
    items = range(1, problem.options.max_iterations + 1) if items is None else items
    return tqdm(items, desc=description, disable=True if problem.data.rank else None, leave=False)


def warn(problem: GaussNewton, shortfall: str) -> None:
    message = (
        f"after max_iterations={problem.options.max_iterations}, {shortfall}. Raise max_iterations. "
        "If the loader augments its data at random, pass list(loader)."
    )
    warnings.warn(message, ConvergenceWarning, stacklevel=2)

"""What a solver is given, and what it gives."""

import math
import warnings
from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import Any, ClassVar, NamedTuple

from tqdm.auto import tqdm

from uqkernels.curvature.evidence import Evidence, Hyperparameters
from uqkernels.curvature.gauss_newton import GaussNewton
from uqkernels.curvature.options import ConvergenceWarning
from uqkernels.curvature.sizes import Sizes
from uqkernels.forms.base import Form


class Settings(NamedTuple):
    """As in `LinearizedPosterior.fit`. `per_sweep` cotangents share a sweep, and G has so many `rows`."""

    per_sweep: int
    num_samples: int
    seed: int
    probes: int = 0
    max_iterations: int = 0
    tolerance: float | None = None
    rows: float = math.inf


class Solution(NamedTuple):
    hyperparameters: Hyperparameters
    form: Form
    residual: float | None = None
    iterations: int = 0


class Solver(ABC):
    """From H to a form for s(H + τ)⁻¹. Making one reads no data. `name` is the user's word for it."""

    name: ClassVar[str]

    def __init__(self, operator: GaussNewton, settings: Settings) -> None:
        self.operator, self.settings = operator, settings

    @abstractmethod
    def solve(self, evidence: Evidence) -> Solution: ...

    def choose(self, evidence: Evidence) -> Hyperparameters:
        return self.solve(evidence).hyperparameters

    @abstractmethod
    def memory(self, sizes: Sizes, evidence: Evidence) -> float:
        """The bytes that it allocates at its peak, beyond the model and its ordinary pass."""

    def progress(self, description: str, items: Iterable[Any] | None = None) -> Any:
        """A bar over `items`, or over the iterations. It shows on a terminal, on the first rank."""
        items = range(1, self.settings.max_iterations + 1) if items is None else items
        return tqdm(items, desc=description, disable=True if self.operator.rank else None, leave=False)

    def warn(self, shortfall: str) -> None:
        message = (
            f"after max_iterations={self.settings.max_iterations}, {shortfall}. Raise max_iterations. "
            "If the loader augments its data at random, pass list(loader)."
        )
        warnings.warn(message, ConvergenceWarning, stacklevel=2)

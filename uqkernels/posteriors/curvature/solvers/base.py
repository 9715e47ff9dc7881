"""What a solver is given, and what it gives."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import Any, ClassVar, NamedTuple

from tqdm.auto import tqdm

from uqkernels.posteriors.curvature.evidence import Evidence, Hyperparameters
from uqkernels.posteriors.curvature.gauss_newton import GaussNewton
from uqkernels.posteriors.curvature.sizes import Sizes
from uqkernels.posteriors.forms.base import Form


class Settings(NamedTuple):
    """Those without a comment are arguments of `LinearizedPosterior.fit`."""

    per_sweep: int  # The cotangents that share a backward pass.
    num_samples: int
    seed: int
    probes: int = 0
    max_iterations: int = 0
    tolerance: float | None = None
    rows: float = math.inf  # Of G.
    columns: int | None = None  # The random columns that may stand for all of Λ^½ in Kronecker factors.
    earlier: Any = None  # The form of an earlier fit, whose curvature is added.


class Solution(NamedTuple):
    hyperparameters: Hyperparameters
    form: Form
    residual: float | None = None
    iterations: int = 0


class Solver(ABC):
    """From H to a form for s(H + τ)⁻¹. Making a solver reads no data.

    It keeps the curvature that it has formed, so a second solve under another prior is cheap.

    Attributes:
        name: its value of the argument `solver`.
        rounding: the relative error that it adds to H, in units of the model's machine epsilon. None for a
            solver in which nothing cancels.
        shortfalls: the ways in which the last solve has not converged, for a warning.
    """

    name: ClassVar[str]
    rounding: ClassVar[float | None] = 0.0

    def __init__(self, operator: GaussNewton, settings: Settings) -> None:
        self.operator, self.settings = operator, settings
        self.shortfalls: list[str] = []

    @abstractmethod
    def solve(self, evidence: Evidence) -> Solution: ...

    @abstractmethod
    def choose(self, evidence: Evidence) -> Hyperparameters:
        """The prior precision and the noise alone, without a form."""

    def stand_in(self) -> "Solver":
        """The solver by whose error bars on the training data this one's prior is judged."""
        return self

    @abstractmethod
    def memory(self, sizes: Sizes, evidence: Evidence) -> float:
        """The bytes that it allocates at its peak, beyond the model and its ordinary pass."""

    def progress(self, description: str, items: Iterable[Any] | None = None) -> Any:
        """A bar over `items`, or over the iterations. It shows on a terminal, on the first rank."""
        items = range(1, self.settings.max_iterations + 1) if items is None else items
        return tqdm(items, desc=description, disable=True if self.operator.rank else None, leave=False)

"""What a solver is given, and what it gives."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import Any, ClassVar, NamedTuple

from tqdm.auto import tqdm

from uqkernels.curvature.evidence import Evidence, Hyperparameters
from uqkernels.curvature.gauss_newton import GaussNewton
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
    """From H to a form for s(H + τ)⁻¹. Making one reads no data, and it keeps what serves another prior.

    Attributes:
        name: the user's word for it.
        rounding: the error that it adds to H, in last digits of the model's precision. None for a solver in
            which nothing cancels.
        shortfalls: what the last solve has to warn of.
    """

    name: ClassVar[str]
    rounding: ClassVar[float | None] = 0.0

    def __init__(self, operator: GaussNewton, settings: Settings) -> None:
        self.operator, self.settings, self.shortfalls = operator, settings, list[str]()

    @abstractmethod
    def solve(self, evidence: Evidence) -> Solution: ...

    @abstractmethod
    def choose(self, evidence: Evidence) -> Hyperparameters: ...

    def stand_in(self) -> "Solver":
        """The solver whose forms show, on the training data, what this one's do elsewhere."""
        return self

    @abstractmethod
    def memory(self, sizes: Sizes, evidence: Evidence) -> float:
        """The bytes that it allocates at its peak, beyond the model and its ordinary pass."""

    def progress(self, description: str, items: Iterable[Any] | None = None) -> Any:
        """A bar over `items`, or over the iterations. It shows on a terminal, on the first rank."""
        items = range(1, self.settings.max_iterations + 1) if items is None else items
        return tqdm(items, desc=description, disable=True if self.operator.rank else None, leave=False)

"""The Bayesian free energy, as users receive it."""

import math
from dataclasses import dataclass
from typing import NamedTuple


class FreeEnergy(NamedTuple):
    """The negative log marginal likelihood, in nats. Lower is better.

    Attributes:
        error: for a stochastic estimate, its standard error together with the bound on its quadrature's
            error. For the exact form, also its rounding. Otherwise 0.
    """

    value: float
    error: float = 0.0

    def __str__(self) -> str:
        return f"{self.value:,.1f}" + (f" ± {self.error:,.1f}" if self.error >= 0.05 else "")


@dataclass(frozen=True)
class Comparison:
    """The free energies of a model that is linearized in its last layer, and in all its weights."""

    last_layer: FreeEnergy
    all: FreeEnergy

    @property
    def preferred(self) -> str | None:
        """The `subset` with the lower free energy. None if they are within 1 nat plus twice their error."""
        gap = self.last_layer.value - self.all.value
        if abs(gap) <= 1 + 2 * math.hypot(self.last_layer.error, self.all.error):
            return None
        return "all" if gap > 0 else "last_layer"

    def __str__(self) -> str:
        verdict = f'prefer subset="{self.preferred}"' if self.preferred else "cannot tell them apart"
        return f"free energy {self.last_layer} (last layer), {self.all} (all weights): the data {verdict}"

"""Split conformal prediction (Vovk et al., 2005; Lei et al., 2018): how large a score a true target may have.

With N held-out scores, at most M of them from one example, the ⌈level·(N + M)⌉-th smallest covers at that
level. M = 1 gives the usual rank. A larger M allows for a whole new example whose decisions all miss together
(conformal risk control: Angelopoulos et al., 2024).
"""

import math
import warnings
from dataclasses import dataclass

from torch import Tensor

from uqkernels._core import torch_internals
from uqkernels.prediction.risks import thinned

_MOST_SCORES = 4096


@dataclass(frozen=True, eq=False)
class Quantiles:
    """Held-out scores in rising order, and the level at which each covers."""

    scores: Tensor
    levels: Tensor

    @classmethod
    def fit(cls, scores: Tensor, most_per_example: int = 1) -> "Quantiles":
        scores = scores.detach().cpu().double().flatten().sort().values
        # The highest scores are all kept, as they serve the levels that matter most.
        ranks = (len(scores) - thinned(len(scores), _MOST_SCORES)).flip(0)
        return cls(scores[ranks - 1], ranks.double() / (len(scores) + most_per_example))

    def at(self, level: float) -> float:
        """The lowest score that covers at this level."""
        covering = self.scores[self.levels >= level - 1e-12]
        if len(covering):
            return float(covering[0])
        warnings.warn(
            f"a level of {level:g} takes at least {math.ceil(level / (1 - level) - 1e-9):,} held-out "
            "examples, which the calibration did not have. No target is ruled out, and no input flagged.",
            stacklevel=4,
        )
        return math.inf


# So that an exported program can return it.
torch_internals.register_container(Quantiles, "uqkernels.Quantiles")

"""The places at which calibration scales a variance: the input of each activation and each norm."""

import sys
import traceback
from collections import Counter
from collections.abc import Callable, Sequence

from torch import Tensor, nn

from uqkernels.tracing.errors import paths_in

Scale = Tensor | float | None

# From a site's name to its scale, or to None for no scale.
Scales = Callable[[str], Scale]


class Fitted(dict[str, Tensor]):
    """Scales that are being fitted, and so need gradients."""

    def __call__(self, site: str) -> Scale:
        return self.get(site)


class Sites:
    """Names the sites of one pass by the path of the module that reaches them.

    A module's second site in the pass is "path#2". So a branch that only some inputs take does not shift
    the names of other modules' sites.
    """

    def __init__(self, scales: Scales, models: Sequence[nn.Module]) -> None:
        self._scales = scales
        self._models = models  # The trace adds its replica to this list when the pass starts.
        self._listed = 0
        self._paths: dict[int, str] = {}
        self._visits: Counter[str] = Counter()

    def next_scale(self) -> Scale:
        path = self._path()
        self._visits[path] += 1
        visit = self._visits[path]
        return self._scales(path if visit == 1 and path else f"{path}#{visit}")

    def _path(self) -> str:
        """The path of the innermost module that is running, found on the call stack."""
        for frame, _ in traceback.walk_stack(sys._getframe(2)):
            if isinstance(owner := frame.f_locals.get("self"), nn.Module):
                # List the replica's modules first. The model's own run only where a closure reaches them.
                while id(owner) not in self._paths and self._listed < len(self._models):
                    self._listed += 1
                    self._paths |= paths_in(self._models[-self._listed])
                if id(owner) in self._paths:
                    return self._paths[id(owner)]
        return ""

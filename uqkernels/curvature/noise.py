"""The noise of each output of a regression, relative to the others'."""

from collections.abc import Callable

import torch
from torch import Tensor

from uqkernels.curvature.linear_model import LinearBatch


class Errors:
    """Sums of squared errors along the last dimension, by its length."""

    def __init__(self) -> None:
        self._sums: dict[int, Tensor] = {}

    def add(self, batch: LinearBatch) -> None:
        errors = batch.targets.double() - batch.jacobian.mean
        sums = errors.square().reshape(-1, errors.shape[-1] if errors.dim() > 1 else 1).sum(0)
        self._sums[len(sums)] = self._sums.get(len(sums), 0) + sums

    @property
    def is_shared(self) -> bool:
        """Whether one noise serves: for one output, or a last dimension that varies, as a sequence's does."""
        return 1 in self._sums or len(self._sums) > 1

    def ratios(self, gathered: Callable) -> Tensor | None:
        """Each output's error over their mean, on all ranks together. None if they share one noise."""
        sums = [x for each in gathered([x.cpu() for x in self._sums.values()]) for x in each]
        if len({len(x) for x in sums}) != 1 or len(total := torch.stack(sums).sum(0)) == 1:
            return None
        return total / total.mean() if 0 < total.mean() < torch.inf else None


def positive(ratios: Tensor) -> Tensor:
    """An output that is fitted exactly, as a masked one is, gets the least noise of the others."""
    return ratios.clamp_min(ratios[ratios > 0].min())


def noise_variances(scale: float, assumed: Tensor | None, found: Tensor | None) -> Tensor:
    """From the `scale` chosen for the `assumed` ratios, and the ratios `found` on all the data."""
    if assumed is None:
        return torch.tensor(scale, dtype=torch.float64, device="cpu")
    assumed = assumed.cpu()
    return scale * assumed.mean() if found is None else scale * positive(found) / (found / assumed).mean()

"""The noise of each output of a regression, relative to the others'."""

from collections.abc import Callable

import torch
from torch import Tensor

from uqkernels.curvature.linear_model import LinearBatch


class Errors:
    """The sums of squared errors along the last dimension, and their counts, by its length."""

    def __init__(self) -> None:
        self._sums: dict[int, Tensor] = {}

    def add(self, batch: LinearBatch) -> None:
        errors = batch.errors()
        width = errors.shape[-1] if errors.dim() > 1 else 1
        sums = torch.stack([errors.square(), ~batch.targets.isnan()]).reshape(2, -1, width).sum(1)
        self._sums[width] = self._sums.get(width, 0) + sums

    @property
    def is_shared(self) -> bool:
        """Whether one noise serves: for one output, or a last dimension that varies, as a sequence's does."""
        return 1 in self._sums or len(self._sums) > 1

    def ratios(self, gathered: Callable) -> Tensor | None:
        """Each output's mean squared error over their mean, on all ranks. None if they share one noise."""
        sums = [x for each in gathered([x.cpu() for x in self._sums.values()]) for x in each]
        if len({x.shape for x in sums}) != 1 or sums[0].shape[1] == 1:
            return None
        squares, counts = torch.stack(sums).sum(0)
        mean = (squares / counts)[counts > 0].mean()
        # An output without any target gets the mean.
        return (squares / counts / mean).where(counts > 0, 1) if 0 < mean < torch.inf else None


def positive(ratios: Tensor) -> Tensor:
    """An output that is fitted exactly, as a masked one is, gets the least noise of the others."""
    return ratios.clamp_min(ratios[ratios > 0].min())


def noise_variances(scale: float, assumed: Tensor | None, found: Tensor | None) -> Tensor:
    """From the `scale` chosen for the `assumed` ratios, and the ratios `found` on all the data."""
    if assumed is None:
        return torch.tensor(scale, dtype=torch.float64, device="cpu")
    assumed = assumed.cpu()
    return scale * assumed.mean() if found is None else scale * positive(found) / (found / assumed).mean()

"""The noise of each output of a regression, relative to the others'."""

from collections.abc import Callable

import torch
from torch import Tensor

from uqkernels.posteriors.curvature.batches import LinearBatch


class SquaredErrors:
    """Sums each output's squared errors. The outputs are along the last dimension."""

    def __init__(self) -> None:
        # By the length of that dimension: [2, length], the sums and the numbers of their terms.
        self._sums: dict[int, Tensor] = {}

    def add(self, batch: LinearBatch) -> None:
        errors = batch.errors()
        width = errors.shape[-1] if errors.dim() > 1 else 1
        sums = torch.stack([errors.square(), ~batch.targets.isnan()]).reshape(2, -1, width).sum(1)
        self._sums[width] = self._sums.get(width, 0) + sums

    @property
    def is_noise_shared(self) -> bool:
        """It is if there is one output, or if their number varies, as the length of a sequence does."""
        return 1 in self._sums or len(self._sums) > 1

    def ratios(self, gathered: Callable) -> Tensor | None:
        """Each output's mean squared error over their mean, on all ranks. None if they share one noise."""
        sums = [x for of_rank in gathered([x.cpu() for x in self._sums.values()]) for x in of_rank]
        if len({x.shape for x in sums}) != 1 or sums[0].shape[1] == 1:
            return None
        squares, counts = torch.stack(sums).sum(0)
        mean = (squares / counts)[counts > 0].mean()
        # An output without any target gets the mean.
        return (squares / counts / mean).where(counts > 0, 1) if 0 < mean < torch.inf else None


def without_zeros(ratios: Tensor) -> Tensor:
    """An output that is fitted exactly, as a masked one is, gets the least noise of the others."""
    return ratios.clamp_min(ratios[ratios > 0].min())


def noise_variances(scale: float, assumed: Tensor | None, found: Tensor | None) -> Tensor:
    """`scale` was chosen for the first batches' `assumed` ratios. All data gave `found`."""
    if assumed is None:
        return torch.tensor(scale, dtype=torch.float64, device="cpu")
    assumed = assumed.cpu()
    if found is None:
        return scale * assumed.mean()
    return scale * without_zeros(found) / (found / assumed).mean()

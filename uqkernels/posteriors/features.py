"""The mean and the covariance of a last layer's features, and an input's distance from them.

The features are scaled to unit length first (Müller and Hein, 2025), so their size does not count.
"""

from dataclasses import dataclass, field

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from uqkernels._core.arguments import tensors_of
from uqkernels._core.data import Batch, Data
from uqkernels._core.memory import parts
from uqkernels._core.precision import float64_device, in_float64, widened, without_autocast
from uqkernels._core.torch_internals import without_modes
from uqkernels.posteriors.columns import ColumnCounts, is_among
from uqkernels.structure.features import Features, Layer

# More features are summed into this many, which bounds the time and the size of a file.
_MOST_FEATURES = 1024
# This share of the mean variance is added to each. The floor is for features that never turn.
_RIDGE, _LEAST_RIDGE = 1e-4, 1e-9
# The covariance of fewer rows could give them back, so only its diagonal is kept.
_FEWEST_ROWS = 32


@dataclass(frozen=True, eq=False)
class FeatureStatistics:
    """Of `count` rows of unit length, which a `Layer` of these `sizes` has read. Files hold these fields."""

    sizes: Tensor
    count: Tensor
    mean: Tensor
    cov: Tensor
    _placed: dict[torch.device, tuple[Tensor, Tensor]] = field(default_factory=dict, init=False, repr=False)

    def __reduce__(self) -> tuple:
        return FeatureStatistics, tuple(self.state().values())

    def state(self) -> dict[str, Tensor]:
        return {"sizes": self.sizes, "count": self.count, "mean": self.mean, "cov": self.cov}

    @property
    def layer(self) -> Layer:
        with without_modes():
            features, outputs = self.sizes.tolist()
        return features, outputs

    def distance(self, features: Features) -> Tensor:
        """The squared Mahalanobis distance per feature, in a shape that expands to the output."""
        rows = features.rows
        with without_autocast(rows.device):
            mean, whitener = self._whitening(rows.device)
            whitened = (_unit(_folded(rows)) - mean) @ whitener
            return whitened.square().mean(1)[features.sources]

    def _whitening(self, device: torch.device) -> tuple[Tensor, Tensor]:
        if device not in self._placed:
            # These outlive any trace, and any inference mode.
            with without_modes(), torch.inference_mode(False):
                cov = self.cov.to("cpu", torch.float64)
                eye = torch.eye(len(cov), dtype=cov.dtype, device="cpu")
                root = torch.linalg.cholesky(cov + (_RIDGE * cov.diagonal().mean() + _LEAST_RIDGE) * eye)
                whitener = torch.linalg.solve_triangular(root, eye, upper=False).T.float().contiguous()
                self._placed[device] = self.mean.float().to(device), whitener.to(device)
        return self._placed[device]


class FeatureSums:
    """Gathers `FeatureStatistics` from this rank's batches.

    Attributes:
        layer: that of the first features, which all later ones must come from.
    """

    def __init__(self, model: nn.Module, earlier: FeatureStatistics | None = None) -> None:
        self.layer = earlier.layer if earlier else None
        self._earlier = earlier
        # Whether the features hold the inputs themselves, as those of a linear model do.
        self._are_inputs = sum(x.dim() > 1 for x in model.parameters()) == 1
        self._columns: ColumnCounts | None = None
        self._sums: Tensor | None = None  # Σ uuᵀ, for each row u with a 1 appended.

    @torch.no_grad()
    def add(self, features: Features | None, is_counted: Tensor, batch: Batch) -> None:
        """Adds the rows behind the decisions that `is_counted` marks, which leaves out any padding."""
        if features is None or self.layer not in (None, features.layer):
            return
        self.layer = features.layer
        if self._sums is None and len(features.rows):
            inputs = (x for x in tensors_of(batch[:2]) if x.numel())
            self._are_inputs |= any(is_among(x, widened(features.rows)[:, None]) for x in inputs)
        used = _used_rows(features, is_counted.to(features.sources.device))
        for part in parts(len(used), features.layer[0]) if len(used) else ():
            rows = _folded(features.rows[used[part]])
            counts = ColumnCounts(rows)
            if self._columns:
                counts.merge(self._columns)
            self._columns = counts
            units = in_float64(F.pad(_unit(rows), (0, 1), value=1))
            if self._sums is None:
                self._sums = units.new_zeros(units.shape[1], units.shape[1])
            self._sums.addmm_(units.T, units)

    def statistics(self, data: Data) -> FeatureStatistics | None:
        """Those of all ranks, without what could give back an example. All ranks must call this."""
        everyone = [x for x in data.gathered((self.layer, self._columns, self._are_inputs)) if x[1]]
        if len({layer for layer, _, _ in everyone}) != 1:
            return self._earlier
        layer, columns, _ = everyone[0]
        assert columns is not None
        for _, others, _ in everyone[1:]:
            columns.merge(others)  # type: ignore[arg-type]
        sums, size = self._sums, len(columns.least) + 1
        if sums is None:
            sums = torch.zeros(
                size, size, dtype=torch.float64, device=float64_device(data.device or torch.device("cpu"))
            )
        sums = data.total(sums).cpu()

        is_rare = columns.rare()
        is_few = columns.rows + (int(self._earlier.count) if self._earlier else 0) < _FEWEST_ROWS
        if is_few or (any(are_inputs for _, _, are_inputs in everyone) and columns.are_sparse()):
            count, mean, cov = _moments(sums)
            sums = _sums_of(count, mean, cov.diagonal().diag())
        if self._earlier:
            is_rare &= self._earlier.mean == 0
            sums += _sums_of(
                *(x.double() for x in (self._earlier.count, self._earlier.mean, self._earlier.cov))
            )
        # The column of a feature that few examples have is those examples. It is stored as never seen.
        count, mean, cov = _moments(sums)
        mean, cov = mean.masked_fill(is_rare, 0), cov.masked_fill(is_rare | is_rare[:, None], 0)
        # A standardized one is not zero in the other examples either, so it gets an ordinary variance.
        cov += (cov.diagonal().mean() * (is_rare & (columns.least != 0))).diag()
        if is_rare.all() or not cov.isfinite().all():
            return None
        return FeatureStatistics(torch.tensor(layer, device="cpu"), count.long(), mean.float(), cov.float())


def _used_rows(features: Features, is_counted: Tensor) -> Tensor:
    """The numbers of the rows from which a counted decision comes."""
    index = features.sources
    if is_counted.dim() < index.dim():
        is_counted = is_counted[..., None]
    elif index.dim() and index.shape[-1] != is_counted.shape[-1]:
        is_counted = is_counted.any(-1, keepdim=True)
    index, is_counted = torch.broadcast_tensors(index, is_counted)
    return index[is_counted].unique()


def _folded(rows: Tensor) -> Tensor:
    """At most `_MOST_FEATURES` sums of the features. Their signs look random, and must never change."""
    rows, size = rows.float(), rows.shape[1]
    if size <= _MOST_FEATURES:
        return rows
    numbers = torch.arange(size, device=rows.device) % 1_000_003
    signs = 1 - 2 * (numbers * numbers * numbers % 1_000_003 % 2)
    return F.pad(rows * signs, (0, -size % _MOST_FEATURES)).unflatten(1, (-1, _MOST_FEATURES)).sum(1)


def _unit(rows: Tensor) -> Tensor:
    return rows * rows.square().sum(1, keepdim=True).clamp_min(1e-30).rsqrt()


def _moments(sums: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    count = sums[-1, -1]
    mean = sums[-1, :-1] / count
    return count, mean, sums[:-1, :-1] / count - mean.outer(mean)


def _sums_of(count: Tensor, mean: Tensor, cov: Tensor) -> Tensor:
    """The inverse of `_moments`."""
    extended = F.pad(mean, (0, 1), value=1)
    return count * (F.pad(cov, (0, 1, 0, 1)) + extended.outer(extended))

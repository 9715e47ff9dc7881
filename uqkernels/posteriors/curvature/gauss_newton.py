"""H = Σ JᵀΛJ = GᵀG, the Gauss-Newton matrix of a whole data set. It is all that a solver knows of a fit.

A noise variance s that is still to be chosen is taken as 1, so with the ridge τ = λs the posterior's
covariance is s(H + τ)⁻¹.
"""

import torch
from torch import Tensor

from uqkernels._core.locks import cached_property
from uqkernels._core.precision import in_float64
from uqkernels.engines.tangents.dual import SAMPLES_PER_PASS
from uqkernels.posteriors.curvature.batches import LinearBatch
from uqkernels.posteriors.curvature.training_set import TrainingSet


class GaussNewton:
    """Each rank has some terms of the sum, which `batches()` yields. `total` adds up the ranks' results."""

    def __init__(self, training: TrainingSet) -> None:
        model, data = training.model, training.data
        self.training, self.batches = training, training.batches
        self.likelihood = model.likelihood
        self.subspace, self.parameters = model.subspace, model.parameters
        self._scales = model.scales
        self.device, self.dtype = model.device, model.dtype
        self.rank, self.ranks = data.rank, data.ranks
        self.total, self.gathered = data.total, data.gathered

    def zeros(self, count: int) -> Tensor:
        return torch.zeros(count, self.subspace.size, dtype=self.dtype, device=self.device)

    @cached_property
    def squared_norm(self) -> float:
        """‖θ‖²."""
        total = 0.0
        for name, x in self.parameters.items():
            squares = sum(float(in_float64(chunk).square().sum()) for chunk in x.flatten().split(1 << 20))
            total += squares / self._scales.get(name, 1) ** 2
        return total

    @property
    def real_outputs(self) -> int:
        """N: the outputs that have a real target. A model that predicts its noise has two for each."""
        return self.training.loss.decisions * (1 if self.likelihood.has_noise else 2)

    def add_product(self, batch: LinearBatch, vectors: Tensor, out: Tensor) -> None:
        """Adds this batch's JᵀΛJ times each vector to `out`."""
        for part, sums in zip(vectors.split(SAMPLES_PER_PASS), out.split(SAMPLES_PER_PASS), strict=True):
            _, tangents = batch.jacobian.push(part)
            batch.jacobian.pull(batch.root.apply(batch.root.transpose(tangents)), sums)

    def product(self, vectors: Tensor, ridge: float = 0.0) -> Tensor:
        """(H + ridge) times each vector."""
        out = torch.zeros_like(vectors)
        for batch in self.batches():
            self.add_product(batch, vectors, out)
        return finite(self.total(out)).add_(vectors, alpha=ridge)

    def whitened_targets(self, batch: LinearBatch) -> Tensor:
        """z = Λ^½(y − f + Jθ), [1, *output.shape]: the targets of a regression that is linear in θ itself."""
        weights = self.zeros(1)
        for name, x in self.subspace.by_parameter(weights).items():
            x.copy_(self.parameters[name]).div_(self._scales.get(name, 1))
        _, fitted = batch.jacobian.push(weights)
        return batch.root.transpose(batch.errors().to(fitted) + fitted)

    @cached_property
    def normal_equations(self) -> tuple[float, Tensor]:
        """‖z‖², and the right side Gᵀz of the normal equations (H + τ)θ = Gᵀz."""
        right_side = self.zeros(1)
        squares = right_side.new_zeros(1, dtype=torch.float64)
        for batch in self.batches():
            z = self.whitened_targets(batch)
            squares += z.double().square().sum()
            batch.jacobian.pull(batch.root.apply(z), right_side)
        return float(self.total(squares)), self.total(right_side)


def finite(x: Tensor) -> Tensor:
    if not x.sum().isfinite():
        raise ValueError("the model's output, or its gradient, is not finite on some of the data")
    return x

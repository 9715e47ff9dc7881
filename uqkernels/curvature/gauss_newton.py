"""H = Σ JᵀΛJ = GᵀG, the Gauss-Newton matrix of a whole data set. It is all that a solver knows of a fit.

A noise variance s that is still to be chosen is taken as 1, so with the ridge τ = λs the posterior's
covariance is s(H + τ)⁻¹.
"""

import functools

import torch
from torch import Tensor

from uqkernels._core.locks import cached_property
from uqkernels._core.precision import in_float64
from uqkernels.curvature.linear_model import LinearBatch
from uqkernels.curvature.passes import Passes
from uqkernels.engines.tangents.dual import SAMPLES_PER_PASS


class GaussNewton:
    """Each rank has some terms of the sum, which `batches()` yields. `total` adds up the ranks' results."""

    def __init__(self, passes: Passes) -> None:
        model, data = passes.model, passes.data
        self.batches, self.likelihood, self.root = passes, model.likelihood, model.root
        self.subspace, self.parameters, self.device = model.subspace, model.parameters, model.device
        self.rank, self.ranks, self.total, self.gathered = data.rank, data.ranks, data.total, data.gathered
        self.dtype = functools.reduce(
            torch.promote_types, (x.dtype for x in self.parameters.values()), torch.float32
        )

    def zeros(self, count: int) -> Tensor:
        return torch.zeros(count, self.subspace.size, dtype=self.dtype, device=self.device)

    @cached_property
    def squared_norm(self) -> float:
        chunks = (chunk for x in self.parameters.values() for chunk in x.flatten().split(1 << 20))
        return sum(float(in_float64(chunk).square().sum()) for chunk in chunks)

    @property
    def real_outputs(self) -> int:
        """N: the outputs that have a real target. A model that predicts its noise has two for each."""
        return self.batches.loss.decisions * (1 if self.likelihood.has_noise else 2)

    def add_product(self, batch: LinearBatch, vectors: Tensor, out: Tensor) -> None:
        """Adds this batch's JᵀΛJ times each vector to `out`."""
        jacobian, root = batch.jacobian, batch.root
        for part, sums in zip(vectors.split(SAMPLES_PER_PASS), out.split(SAMPLES_PER_PASS), strict=True):
            jacobian.pull(root.apply(root.transpose(jacobian.push(part)[1])), sums)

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
            x.copy_(self.parameters[name])
        fit = batch.jacobian.push(weights)[1]
        return batch.root.transpose(batch.errors().to(fit) + fit)

    @cached_property
    def refit(self) -> tuple[float, Tensor]:
        """‖z‖² and Gᵀz."""
        out = self.zeros(1)
        squares = out.new_zeros(1, dtype=torch.float64)
        for batch in self.batches():
            z = self.whitened_targets(batch)
            squares += z.double().square().sum()
            batch.jacobian.pull(batch.root.apply(z), out)
        return float(self.total(squares)), self.total(out)


def finite(x: Tensor) -> Tensor:
    if not x.sum().isfinite():
        raise ValueError("the model's output, or its gradient, is not finite on some of the data")
    return x

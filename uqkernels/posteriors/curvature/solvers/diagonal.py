"""The diagonal Laplace approximation: a variance of 1 / (λ + the Gauss-Newton diagonal)."""

from torch import Tensor

from uqkernels._core.locks import cached_property
from uqkernels._core.precision import variance_dtype
from uqkernels.engines.adjoint.squares import add_squares
from uqkernels.posteriors.curvature.evidence import Evidence, Hyperparameters, Spectrum
from uqkernels.posteriors.curvature.sizes import Sizes
from uqkernels.posteriors.curvature.solvers.base import Solution, Solver
from uqkernels.posteriors.forms.diagonal import Diagonal

# A backward pass has a fixed cost, so it takes more columns while a layer's gradients stay within this size.
_SMALL_SWEEP = 1 << 23


class DiagonalSolver(Solver):
    name = "diagonal"
    rounding = None

    def memory(self, sizes: Sizes, evidence: Evidence) -> float:
        return 2 * sizes.subspace.size * sizes.itemsize + sizes.pass_bytes()

    def choose(self, evidence: Evidence) -> Hyperparameters:
        return evidence.choose(self._spectrum)

    def solve(self, evidence: Evidence) -> Solution:
        chosen = self.choose(evidence)
        variances, earlier = {}, self.settings.earlier
        for name, x in self._diagonal.items():
            # In an update, the earlier posterior is the prior.
            prior = chosen.precision if earlier is None else 1 / earlier.variances[name].to(x)
            variances[name] = (x / chosen.scale).add_(prior).reciprocal_()
        return Solution(chosen, Diagonal.of(dict(variances)))

    @cached_property
    def _spectrum(self) -> Spectrum:
        return Spectrum.binned(self._diagonal.values())

    @cached_property
    def _diagonal(self) -> dict[str, Tensor]:
        settings = self.settings
        sums = {k: x.new_zeros(x.shape, dtype=variance_dtype(x)) for k, x in self.operator.parameters.items()}
        for batch in self.operator.batches("Laplace"):
            remaining = min(batch.root.rank, settings.num_samples)
            per_sweep = max(settings.per_sweep, _SMALL_SWEEP // max(batch.jacobian.widest, 1))
            if remaining == batch.root.rank:
                sweeps = batch.columns(per_sweep)
            else:
                sweeps = batch.random_columns(per_sweep, remaining, batch.keys(settings.seed))
            for columns in sweeps:
                remaining -= len(columns)
                jacobian = batch.jacobian.releasing(remaining == 0)
                for name, gradients, _, examples in jacobian.gradients(columns):
                    add_squares(sums[name], gradients, examples)
        for name, x in sums.items():
            x.copy_(self.operator.total(x)).clamp_min_(0)
            if not x.isfinite().all():
                raise ValueError(
                    f"the curvature of {name!r} is not finite. Look for NaN or overflow in the inputs, the "
                    "weights and the output."
                )
        return sums

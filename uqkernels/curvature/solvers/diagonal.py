"""The diagonal Laplace approximation: a variance of 1 / (λ + the Gauss-Newton diagonal)."""

from torch import Tensor

from uqkernels._core.locks import cached_property
from uqkernels._core.precision import variance_dtype
from uqkernels.curvature.evidence import Evidence, Hyperparameters, Measure
from uqkernels.curvature.sizes import Sizes
from uqkernels.curvature.solvers.base import Solution, Solver
from uqkernels.engines.adjoint.squares import add_squares
from uqkernels.forms.diagonal import Diagonal

# A sweep has costs that do not grow with its columns. It takes more while a layer's stay within this size.
_SMALL_SWEEP = 1 << 23


class DiagonalSolver(Solver):
    name, rounding = "diagonal", None

    def memory(self, sizes: Sizes, evidence: Evidence) -> float:
        return 2 * sizes.subspace.size * sizes.item + sizes.recorded()

    def choose(self, evidence: Evidence) -> Hyperparameters:
        return evidence.choose(self._eigenvalues)

    def solve(self, evidence: Evidence) -> Solution:
        chosen = self.choose(evidence)
        variances = {
            k: (x / chosen.scale).add_(chosen.precision).reciprocal_() for k, x in self._diagonal.items()
        }
        return Solution(chosen, Diagonal.of(dict(variances)))

    @cached_property
    def _eigenvalues(self) -> Measure:
        return Measure.binning(self._diagonal.values())

    @cached_property
    def _diagonal(self) -> dict[str, Tensor]:
        fewest, most, seed, *_ = self.settings
        sums = {k: x.new_zeros(x.shape, dtype=variance_dtype(x)) for k, x in self.operator.parameters.items()}
        for batch in self.operator.batches("Laplace"):
            left = min(batch.root.rank, most)
            per_sweep = max(fewest, _SMALL_SWEEP // max(batch.jacobian.widest, 1))
            is_exact = left == batch.root.rank
            random = batch.random_columns(self.operator.likelihood, per_sweep, most, seed)
            for columns in batch.columns(per_sweep) if is_exact else random:
                left -= len(columns)
                for name, gradients, _, examples in batch.jacobian.releasing(not left).gradients(columns):
                    add_squares(sums[name], gradients, examples)
        for name, x in sums.items():
            if not x.copy_(self.operator.total(x)).clamp_min_(0).isfinite().all():
                raise ValueError(
                    f"the curvature of {name!r} is not finite. Look for NaN or overflow in the inputs, the "
                    "weights and the output."
                )
        return sums

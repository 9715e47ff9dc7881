"""The prior precision and the noise that make the linear model's free energy least.

With the ridge τ = λs, the eigenvalues e of H, and N regression targets, that is

    F = c + Q(τ)/2s + (N/2) log s + ½ Σ log(1 + e/τ)

where c is the NLL at s = 1 without its squared errors, and Q is those errors plus τ‖θ‖². Laplace's form takes
Q at the model's own weights, and the exact form at the linear model's best. At Laplace's least,
λ‖θ‖² is γ = Σ e/(e + τ), the number of parameters that the data determine (MacKay, 1992).
"""

import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from uqkernels.curvature.free_energy import FreeEnergy
from uqkernels.curvature.gauss_newton import GaussNewton

# Of very many eigenvalues, those that share their float32 exponent and first 7 bits count as their mean. That
# moves γ by under 1e-5 of itself, and the search then costs the same for any number of parameters.
_DROPPED_BITS = 16


class Measure(NamedTuple):
    """Eigenvalues of H in float64, each with a weight."""

    nodes: Tensor
    weights: Tensor

    @classmethod
    def counting(cls, eigenvalues: Tensor) -> "Measure":
        nodes = eigenvalues.flatten().cpu().clamp_min(0)
        return cls(nodes, torch.ones_like(nodes))

    @classmethod
    def binning(cls, eigenvalues: Iterable[Tensor]) -> "Measure":
        sums, counts = torch.zeros(2, 1 << (31 - _DROPPED_BITS), dtype=torch.float64, device="cpu")
        for chunk in (chunk.cpu() for x in eigenvalues for chunk in x.flatten().split(1 << 20)):
            bins = chunk.float().abs().view(torch.int32) >> _DROPPED_BITS
            sums += bins.bincount(chunk.double(), len(sums))
            counts += bins.bincount(minlength=len(sums))
        return cls((sums / counts)[counts > 0], counts[counts > 0])

    def inverse(self, ridges: Tensor) -> Tensor:
        return (self.weights / (self.nodes + ridges[:, None])).sum(1)

    def determined(self, ridges: Tensor) -> Tensor:
        """γ."""
        return Measure(self.nodes, self.nodes * self.weights).inverse(ridges)

    def log_determinant(self, ridges: Tensor) -> Tensor:
        return (self.weights * (self.nodes / ridges[:, None]).log1p()).sum(1)


class Refit(NamedTuple):
    """For the exact form: ‖z‖², the squares of Gᵀz along the eigenvectors, and the dtype of that vector."""

    squares: float
    projections: Measure
    dtype: torch.dtype

    def least(self, ridges: Tensor) -> tuple[Tensor, Tensor]:
        """Q, and about how far rounding may have moved it. It is a difference that cancels as τ falls."""
        nodes, weights = self.projections
        solution = (weights / (nodes + ridges[:, None]).square()).sum(1)
        rounding = 4 * torch.finfo(self.dtype).eps * (self.squares + (weights.sum() * solution).sqrt())
        return (self.squares - self.projections.inverse(ridges)).clamp_min(0), rounding


class Hyperparameters(NamedTuple):
    """λ, the factor s on the noise with which H was formed, and the free energy there.

    If they were chosen from a `spectrum`, that serves to choose again under another prior.
    """

    precision: float
    scale: float
    energy: FreeEnergy | None = None
    spectrum: tuple[Measure, Refit | None] | None = None

    @property
    def ridge(self) -> float:
        return self.precision * self.scale

    @property
    def determined(self) -> float:
        """γ, or 0 if the eigenvalues are not known."""
        if self.spectrum is None:
            return 0.0
        eigenvalues, _ = self.spectrum
        return float(eigenvalues.determined(eigenvalues.nodes.new_tensor([self.ridge])))


class Evidence(NamedTuple):
    """Chooses λ unless a `precision` is given, and s if it `fits_noise`, at the least free energy."""

    operator: GaussNewton
    precision: float | None
    fits_noise: bool
    is_exact: bool

    @property
    def given(self) -> Hyperparameters | None:
        """The user's own λ and noise, if nothing is left to choose."""
        return None if self.precision is None or self.fits_noise else Hyperparameters(self.precision, 1.0)

    def choose(self, eigenvalues: Measure, refit: Refit | None = None) -> Hyperparameters:
        chosen = (self.given or self._search(eigenvalues, refit))._replace(spectrum=(eigenvalues, refit))
        ridge = torch.tensor([chosen.ridge], dtype=torch.float64, device="cpu")
        return self.at(chosen, float(eigenvalues.log_determinant(ridge)), refit and refit.least(ridge))

    def at(self, chosen: Hyperparameters, log_determinant: float, least: Any = None) -> Hyperparameters:
        """`chosen` with its free energy. `least` is the exact form's Q with its rounding."""
        (nll, squares, count), scale = self.operator.batches.loss, chosen.scale
        q, error = map(float, least or (squares + chosen.ridge * self.operator.squared_norm, 0))
        value = nll + (q / scale - squares + count * math.log(scale) + log_determinant) / 2
        return chosen._replace(energy=FreeEnergy(value, error / scale / 2))

    def _search(self, eigenvalues: Measure, refit: Refit | None) -> Hyperparameters:
        """On ever finer grids, as the exact form may have several minima in τ."""
        (_, squares, count), norm = self.operator.batches.loss, self.operator.squared_norm
        precision, largest = self.precision, float(eigenvalues.nodes.max())
        if not largest > 0 and (refit or precision is None):
            raise ValueError(
                "the output does not depend on the parameters. Pass prior_precision, and any noise_var."
            )
        if not (refit or precision or norm > 0):
            raise ValueError(
                "the parameters cannot decide their prior, as they are all zero. Pass prior_precision."
            )
        if self.fits_noise and not (refit or squares):
            raise ValueError("the model fits every target exactly, so the noise is unknown. Pass noise_var.")
        # With a given λ, τ‖θ‖²/s is a constant, beside which the rest could round away.
        norm *= precision is None
        low, high = (math.log(largest * 1e-12), math.log(largest * 1e6)) if refit else (-200, 200)
        while high - low > 2e-5:
            logs = torch.linspace(low, high, 65, dtype=torch.float64, device="cpu")
            ridges = logs.exp()
            # Counted against it, rounding cannot pass for a perfect fit.
            q = torch.add(*refit.least(ridges)) if refit else squares * self.fits_noise + ridges * norm
            scales = ridges / precision if precision else q / count if self.fits_noise else torch.ones_like(q)
            best = int((q / scales + count * scales.log() + eigenvalues.log_determinant(ridges)).argmin())
            low, high = float(logs[max(best - 1, 0)]), float(logs[min(best + 1, 64)])
        return Hyperparameters(precision or float(ridges[best] / scales[best]), float(scales[best]))

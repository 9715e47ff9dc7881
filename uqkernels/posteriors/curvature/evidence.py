"""The prior precision and the noise that make the linear model's free energy least.

With the ridge τ = λs, the eigenvalues e of H, and N regression targets, the free energy is

    F = c + Q(τ)/2s + (N/2) log s + ½ Σ log(1 + e/τ)

where c is the NLL at s = 1 without its squared errors, and Q is those errors plus τ‖θ‖². Laplace's form takes
Q at the model's own weights, and the exact form at the ridge regression's solution. Where Laplace's form is
least, λ‖θ‖² is γ = Σ e/(e + τ), the effective number of parameters (MacKay, 1992).
"""

import math
from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from uqkernels.posteriors.curvature.free_energy import FreeEnergy
from uqkernels.posteriors.curvature.gauss_newton import GaussNewton

# Eigenvalues that share their float32 exponent and first 7 bits fall in one bin, and count as its mean. That
# moves γ by under 1e-5 of itself, and the search then costs the same for any number of parameters.
_DROPPED_BITS = 16
# The search narrows a grid of this many values of log τ, until it spans no more than _RESOLUTION.
_GRID = 65
_RESOLUTION = 2e-5


class Spectrum(NamedTuple):
    """Eigenvalues e of H in float64, each with a weight w. The methods give one sum for each ridge τ."""

    values: Tensor
    weights: Tensor

    @classmethod
    def of(cls, eigenvalues: Tensor) -> "Spectrum":
        values = eigenvalues.flatten().cpu().clamp_min(0)
        return cls(values, torch.ones_like(values))

    @classmethod
    def binned(cls, eigenvalues: Iterable[Tensor]) -> "Spectrum":
        """A histogram of very many eigenvalues."""
        sums, counts = torch.zeros(2, 1 << (31 - _DROPPED_BITS), dtype=torch.float64, device="cpu")
        for chunk in (chunk.cpu() for x in eigenvalues for chunk in x.flatten().split(1 << 20)):
            bins = chunk.float().abs().view(torch.int32) >> _DROPPED_BITS
            sums += bins.bincount(chunk.double(), len(sums))
            counts += bins.bincount(minlength=len(sums))
        return cls((sums / counts)[counts > 0], counts[counts > 0])

    def effective_parameters(self, ridges: Tensor) -> Tensor:
        """γ = Σ w e/(e + τ)."""
        return (self.values * self.weights / (self.values + ridges[:, None])).sum(1)

    def log_determinant(self, ridges: Tensor) -> Tensor:
        """Σ w log(1 + e/τ)."""
        return (self.weights * (self.values / ridges[:, None]).log1p()).sum(1)


class RidgeRegression(NamedTuple):
    """The problem of the exact form: the least ‖z − Gθ‖² + τ‖θ‖² over θ."""

    squares: float  # ‖z‖²
    projections: Spectrum  # Each weight is the square of Gᵀz along that eigenvector.
    dtype: torch.dtype  # The one in which Gᵀz was summed.

    def minimum(self, ridges: Tensor) -> tuple[Tensor, Tensor]:
        """Q for each τ, and about how far rounding may have moved it. Q cancels as τ falls."""
        values, weights = self.projections
        explained = (weights / (values + ridges[:, None])).sum(1)
        squared_norm = (weights / (values + ridges[:, None]).square()).sum(1)
        rounding = 4 * torch.finfo(self.dtype).eps * (self.squares + (weights.sum() * squared_norm).sqrt())
        return (self.squares - explained).clamp_min(0), rounding


class Hyperparameters(NamedTuple):
    """λ, the factor s on the noise with which H was formed, and the free energy there.

    `spectrum` and `regression` are what they were chosen from, and serve to choose again under another prior.
    """

    precision: float
    scale: float
    energy: FreeEnergy | None = None
    spectrum: Spectrum | None = None
    regression: RidgeRegression | None = None

    @property
    def ridge(self) -> float:
        return self.precision * self.scale

    @property
    def effective_parameters(self) -> float:
        """γ, or 0 if the eigenvalues are not known."""
        if self.spectrum is None:
            return 0.0
        return float(self.spectrum.effective_parameters(self.spectrum.values.new_tensor([self.ridge])))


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

    def choose(self, spectrum: Spectrum, regression: RidgeRegression | None = None) -> Hyperparameters:
        """With a `regression` by the exact form, and otherwise by Laplace's."""
        chosen = self.given or self._search(spectrum, regression)
        chosen = chosen._replace(spectrum=spectrum, regression=regression)
        log_determinant = spectrum.log_determinant(spectrum.values.new_tensor([chosen.ridge]).double())
        return self.with_energy(chosen, float(log_determinant))

    def with_energy(self, chosen: Hyperparameters, log_determinant: float) -> Hyperparameters:
        nll, squares, count = self.operator.training.loss
        if chosen.regression is None:
            q, rounding = squares + chosen.ridge * self.operator.squared_norm, 0.0
        else:
            ridges = torch.tensor([chosen.ridge], dtype=torch.float64, device="cpu")
            q, rounding = map(float, chosen.regression.minimum(ridges))
        value = nll + (q / chosen.scale - squares + count * math.log(chosen.scale) + log_determinant) / 2
        return chosen._replace(energy=FreeEnergy(value, rounding / chosen.scale / 2))

    def _search(self, spectrum: Spectrum, regression: RidgeRegression | None) -> Hyperparameters:
        """On ever finer grids of τ, as the exact form may have several minima."""
        _, squares, count = self.operator.training.loss
        largest = float(spectrum.values.max())
        self._check_decidable(largest, is_exact=regression is not None)
        # Terms of Q/s that are constant are left out, as the rest could round away beside them.
        squares = squares if self.fits_noise else 0.0
        squared_norm = self.operator.squared_norm if self.precision is None else 0.0
        low, high = (math.log(largest * 1e-12), math.log(largest * 1e6)) if regression else (-200, 200)
        while high - low > _RESOLUTION:
            logs = torch.linspace(low, high, _GRID, dtype=torch.float64, device="cpu")
            ridges = logs.exp()
            # The exact form adds its rounding bound, so that cancellation cannot look like zero error.
            q = torch.add(*regression.minimum(ridges)) if regression else squares + ridges * squared_norm
            if self.precision:
                scales = ridges / self.precision
            else:
                scales = q / count if self.fits_noise else torch.ones_like(q)
            best = int((q / scales + count * scales.log() + spectrum.log_determinant(ridges)).argmin())
            low, high = float(logs[max(best - 1, 0)]), float(logs[min(best + 1, _GRID - 1)])
        return Hyperparameters(self.precision or float(ridges[best] / scales[best]), float(scales[best]))

    def _check_decidable(self, largest_eigenvalue: float, is_exact: bool) -> None:
        if not largest_eigenvalue > 0 and (is_exact or self.precision is None):
            raise ValueError(
                "the output does not depend on the parameters. Pass prior_precision, and any noise_var."
            )
        if not is_exact and self.precision is None and not self.operator.squared_norm > 0:
            raise ValueError(
                "the parameters cannot decide their prior, as they are all zero. Pass prior_precision."
            )
        if not is_exact and self.fits_noise and self.operator.training.loss.squares == 0:
            raise ValueError("the model fits every target exactly, so the noise is unknown. Pass noise_var.")

"""The Bayesian free energy of the linear model, and the prior precision and noise that make it least.

With the ridge τ = λs, the eigenvalues e of H, and N regression targets, it is

    F = c + Q(τ)/2s + (N/2) log s + ½ Σ log(1 + e/τ)

where c is the NLL at s = 1 without its squared errors, and Q is those errors plus τ‖θ‖². Laplace's form takes
Q at the model's own weights, and the exact form at the linear model's best.
"""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from uqkernels.curvature.evidence import maximize_evidence
from uqkernels.curvature.gauss_newton import GaussNewton


class FreeEnergy(NamedTuple):
    """The negative log marginal likelihood, in nats. Lower is better.

    Attributes:
        error: for a stochastic estimate, its standard error together with the bound on its quadrature's
            error. For the exact form, also its rounding. Otherwise 0.
    """

    value: float
    error: float = 0.0

    def __str__(self) -> str:
        return f"{self.value:,.1f}" + (f" ± {self.error:,.1f}" if self.error >= 0.05 else "")


@dataclass(frozen=True)
class Comparison:
    """The free energies of a model that is linearized in its last layer, and in all its weights."""

    last_layer: FreeEnergy
    all: FreeEnergy

    @property
    def preferred(self) -> str | None:
        """The `subset` with the lower free energy. None if they are within 1 nat plus twice their error."""
        gap = self.last_layer.value - self.all.value
        if abs(gap) <= 1 + 2 * math.hypot(self.last_layer.error, self.all.error):
            return None
        return "all" if gap > 0 else "last_layer"

    def __str__(self) -> str:
        verdict = f'prefer subset="{self.preferred}"' if self.preferred else "cannot tell them apart"
        return f"free energy {self.last_layer} (last layer), {self.all} (all weights): the data {verdict}"


class Measure(NamedTuple):
    """Eigenvalues of H in float64, each with a weight."""

    nodes: Tensor
    weights: Tensor

    def inverse(self, ridges: Tensor) -> Tensor:
        return (self.weights / (self.nodes + ridges[:, None])).sum(1)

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


class Spectrum(NamedTuple):
    """The eigenvalues of H, weighted by their number. If there are very many, a function yields them."""

    eigenvalues: Measure | Callable[[], Iterable[Tensor]]
    refit: Refit | None = None


class Hyperparameters(NamedTuple):
    """λ, the factor s on the noise with which H was formed, and the free energy there."""

    precision: float
    scale: float
    energy: FreeEnergy | None

    @property
    def ridge(self) -> float:
        return self.precision * self.scale


def counted(eigenvalues: Tensor) -> Measure:
    nodes = eigenvalues.flatten().cpu().clamp_min(0)
    return Measure(nodes, torch.ones_like(nodes))


def given(problem: GaussNewton) -> Hyperparameters | None:
    """The user's own λ and noise, if nothing is left to choose."""
    precision = problem.options.prior_precision
    return None if precision is None or _fits_noise(problem) else Hyperparameters(precision, 1.0, None)


def free_energy(
    problem: GaussNewton,
    choice: Hyperparameters,
    log_determinant: float,
    least: Iterable[Tensor] | None = None,
) -> Hyperparameters:
    """`choice` with its free energy. `least` is the exact form's Q with its rounding."""
    nll, squares, count = problem.misfit
    q, error = (squares + choice.ridge * problem.squared_norm, 0.0) if least is None else map(float, least)
    value = nll + (q / choice.scale - squares + count * math.log(choice.scale) + log_determinant) / 2
    return choice._replace(energy=FreeEnergy(value, error / choice.scale / 2))


def choose(problem: GaussNewton, spectrum: Spectrum) -> Hyperparameters:
    """Whichever of λ and s were not given, at the least free energy."""
    eigenvalues, refit = spectrum
    choice = given(problem) or (_laplace if refit is None else _exact)(problem, spectrum)
    ridge = torch.tensor([choice.ridge], dtype=torch.float64, device="cpu")
    if isinstance(eigenvalues, Measure):
        log_determinant = float(eigenvalues.log_determinant(ridge))
    else:
        log_determinant = sum(float((x / choice.ridge).log1p_().sum()) for x in eigenvalues())
    return free_energy(problem, choice, log_determinant, refit and refit.least(ridge))


def _fits_noise(problem: GaussNewton) -> bool:
    return problem.options.likelihood == "regression" and problem.options.noise_var is None


def _laplace(problem: GaussNewton, spectrum: Spectrum) -> Hyperparameters:
    x = spectrum.eigenvalues
    precision, scale = maximize_evidence(
        [x.nodes] if isinstance(x, Measure) else x(),
        problem.squared_norm,
        counts=x.weights if isinstance(x, Measure) else None,
        prior_precision=problem.options.prior_precision,
        errors=problem.misfit[1:] if _fits_noise(problem) else None,
    )
    return Hyperparameters(precision, scale, None)


def _exact(problem: GaussNewton, spectrum: Spectrum) -> Hyperparameters:
    """This form may have several minima in τ, so it is searched on ever finer grids."""
    (eigenvalues, refit), count = spectrum, problem.misfit.targets
    precision = problem.options.prior_precision
    assert isinstance(eigenvalues, Measure)
    assert refit is not None
    if not (largest := float(eigenvalues.nodes.max())) > 0:
        raise ValueError("the output does not depend on the parameters. Pass prior_precision and noise_var.")
    low, high = math.log(largest * 1e-12), math.log(largest * 1e6)
    for _ in range(6):
        logs = torch.linspace(low, high, 65, dtype=torch.float64, device="cpu")
        ridges = logs.exp()
        # Counted against it, rounding cannot pass for a perfect fit.
        q = torch.add(*refit.least(ridges))
        scales = (
            ridges / precision if precision else q / count if _fits_noise(problem) else torch.ones_like(q)
        )
        best = int((q / scales + count * scales.log() + eigenvalues.log_determinant(ridges)).argmin())
        low, high = float(logs[max(best - 1, 0)]), float(logs[min(best + 1, 64)])
    return Hyperparameters(precision or float(ridges[best] / scales[best]), float(scales[best]), None)

"""The settings of a fit, checked."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from uqkernels._core import checks
from uqkernels._core.data import Distributed
from uqkernels.engines.jacobians.subsets import Subset
from uqkernels.posteriors.features import FeatureStatistics
from uqkernels.posteriors.forms.base import Form
from uqkernels.prediction.likelihoods import likelihood_named
from uqkernels.structure.readout import Facts
from uqkernels.tracing.call import Output

ITERATIVE = ("cg", "sgd", "noise_free")
SOLVERS = ("direct", "kronecker", *ITERATIVE)


class ConvergenceWarning(UserWarning):
    """An iterative solver stopped at `max_iterations`, short of its tolerance."""


# One precision, or one for each of some modules and parameters.
Prior = float | Mapping[str, float] | None


class Earlier(NamedTuple):
    """The fit to which `update` adds: its form in units of the prior, and parts of its record."""

    form: Form
    facts: Facts
    features: FeatureStatistics | None


@dataclass
class Options:
    """The keyword arguments of `LinearizedPosterior.fit`, of which the diagonal fit has some."""

    likelihood: str
    output: Output = None
    subset: Subset = "last_layer"
    num_samples: int = 32
    prior_precision: Any = None
    noise_var: Any = None
    solver: str = "auto"
    last_layer: str | None = None
    free_energy: str = "laplace"
    tolerance: float | None = None
    max_iterations: int = 200
    probes: int = 8
    memory_limit: float | None = None
    seed: int = 0
    distributed: Distributed = True
    class_dim: int | None = None
    is_comparison: bool = False  # For `compare`. Kronecker factors would overstate a network's free energy.
    has_missing_targets: bool = False  # Then a regression's outputs do not share one curvature.
    earlier: Earlier | None = None

    def __post_init__(self) -> None:
        for name, allowed in ("solver", ("auto", *SOLVERS)), ("free_energy", ("laplace", "exact")):
            value = getattr(self, name)
            if value not in allowed:
                raise ValueError(f"{name} must be one of {', '.join(map(repr, allowed))}, got {value!r}")
        for name, least in ("num_samples", 1), ("max_iterations", 1), ("probes", 0), ("seed", 0):
            value = checks.count(name, getattr(self, name))
            if value < least:
                raise ValueError(f"{name} must be at least {least}, got {value}")
            setattr(self, name, value)
        if self.probes == 1:
            raise ValueError("probes must be 0, or at least 2 to show their error")
        for name in "tolerance", "memory_limit":
            setattr(self, name, checks.positive(name, getattr(self, name)))
        self._check_prior()
        self._check_subset()
        self._check_regression()

    @property
    def is_last_layer(self) -> bool:
        return isinstance(self.subset, str) and self.subset == "last_layer"

    @property
    def fits_noise(self) -> bool:
        return likelihood_named(self.likelihood).has_noise and self.noise_var is None

    @property
    def layer_priors(self) -> Mapping[str, float] | None:
        return self.prior_precision if isinstance(self.prior_precision, Mapping) else None

    @property
    def precision(self) -> float | None:
        """The λ that a solver sees. With a prior for each layer, the weights are in units of theirs."""
        return 1.0 if self.layer_priors else self.prior_precision

    def _check_prior(self) -> None:
        priors = self.layer_priors
        if priors is None:
            self.prior_precision = checks.positive("prior_precision", self.prior_precision)
            return
        if not priors or not all(isinstance(name, str) and x is not None for name, x in priors.items()):
            raise ValueError(f"prior_precision must map names to numbers, got {dict(priors)!r}")
        self.prior_precision = {
            name: checks.positive(f"prior_precision[{name!r}]", x) for name, x in priors.items()
        }

    def _check_subset(self) -> None:
        if isinstance(self.subset, str) and self.subset not in ("last_layer", "all", "trainable"):
            raise ValueError(
                f'subset must be "last_layer", "all", "trainable" or a list of names, got {self.subset!r}'
            )
        if self.last_layer is not None and not isinstance(self.last_layer, str):
            raise TypeError(f"last_layer must be a module's name, got a {type(self.last_layer).__name__}")
        if self.last_layer is not None and not self.is_last_layer:
            raise ValueError('last_layer is for subset="last_layer"')

    def _check_regression(self) -> None:
        has_noise = likelihood_named(self.likelihood).has_noise
        if not has_noise and self.noise_var is not None:
            raise ValueError(f'noise_var is for likelihood="regression", not {self.likelihood!r}')
        if self.noise_var is not None:
            self.noise_var = torch.as_tensor(self.noise_var, dtype=torch.float64).detach().cpu().clone()
            if not (self.noise_var.isfinite() & (self.noise_var > 0)).all():
                raise ValueError(f"noise_var must be positive and finite, got {self.noise_var.tolist()}")
        if self.free_energy == "exact":
            if not has_noise:
                raise ValueError('free_energy="exact" is for likelihood="regression": no other has one')
            if self.solver in ("kronecker", "noise_free") or not self.probes:
                raise ValueError('free_energy="exact" needs solver="direct", or "cg" or "sgd" with probes')

"""The Gaussian posterior of a model that is taken as linear in some of its parameters."""

import dataclasses
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from uqkernels._core import checks
from uqkernels._core.data import Distributed
from uqkernels._core.precision import without_autocast
from uqkernels.engines.jacobians.subsets import Subset
from uqkernels.engines.jacobians.subspace import Subspace
from uqkernels.engines.linearization import differentiating
from uqkernels.posteriors.base import FitRecord, Posterior, record_fit, record_update, update_options
from uqkernels.posteriors.curvature.fit import fit_linearized, least_free_energy
from uqkernels.posteriors.curvature.free_energy import Comparison, FreeEnergy
from uqkernels.posteriors.curvature.options import Options, Prior
from uqkernels.posteriors.forms.base import Form
from uqkernels.posteriors.forms.dense import Dense
from uqkernels.posteriors.forms.drawn import Drawn
from uqkernels.posteriors.forms.kernel import Kernel
from uqkernels.posteriors.forms.kronecker import Kronecker
from uqkernels.posteriors.forms.rescaled import Rescaled, rescaled
from uqkernels.prediction.likelihoods import Classification, likelihood_named
from uqkernels.tracing.call import Output

_FORMS: dict[str, Any] = {form.name: form for form in (Dense, Kernel, Kronecker, Drawn)}


@dataclasses.dataclass(eq=False, repr=False)
class LinearizedPosterior(Posterior):
    """N(θ, (JᵀΛJ + λI)⁻¹), where J is the Jacobian on the training data. Make one with `fit` or `load`.

    Attributes:
        prior_precision: λ. With one for each layer, it is a dict by parameter.
        free_energy: the negative log marginal likelihood and its error, or None if it was not estimated.
        solver: the solver that ran.
        residual: for "direct", the relative residual of a solve. For the iterative solvers, what `tolerance`
            bounds. None where a Kronecker product stands for the curvature.
        iterations: those of an iterative solver.
        num_samples: the number of draws that a Predictor takes by default.
    """

    form: dataclasses.InitVar[Form]
    prior_precision: float | Mapping[str, float]
    free_energy: FreeEnergy | None
    solver: str
    residual: float | None
    iterations: int
    num_samples: int

    def __post_init__(self, form: Form) -> None:
        super().__init__(form)

    @classmethod
    def fit(
        cls,
        model: nn.Module,
        loader: Iterable[Any],
        *,
        likelihood: str,
        output: Output = None,
        subset: Subset = "last_layer",
        num_samples: int = 32,
        prior_precision: Prior = None,
        noise_var: float | Tensor | None = None,
        solver: str = "auto",
        last_layer: str | None = None,
        free_energy: str = "laplace",
        tolerance: float | None = None,
        max_iterations: int = 200,
        probes: int = 8,
        memory_limit: float | None = None,
        seed: int = 0,
        distributed: Distributed = True,
        class_dim: int | None = None,
    ) -> "LinearizedPosterior":
        """Fits the posterior of a trained model, which is in evaluation mode and is not changed.

        An iterative solver that stops short of `tolerance` warns. If you chose neither the solver nor
        `max_iterations`, it raises instead. Its draws depend on the order of the batches.

        On the fast path, a head that is tied to an embedding is uncertain as the head alone.

        Args:
            loader: the training data, as `(inputs, targets)` pairs or mappings with `labels`. It may shuffle.
            likelihood: "classification", "multilabel", "regression" or "heteroscedastic".
            output: maps the model's result to a tensor. The default is the result itself, or its `.logits`.
            subset: "last_layer", "all", "trainable", or a list of names of parameters and modules.
            num_samples: the draws that an iterative solver stores. The others store the covariance.
            prior_precision: λ. None takes that of the least free energy, raised if it spoils predictions.
                A dict gives one for each module or parameter by name, as `{"encoder": 10.0, "head": 1.0}`.
                The most specific name counts, and "" is the whole model. `calibrate` then fits one factor
                on all of them.
            noise_var: for regression, a number or one for each output. With None, each output's is chosen.
                If the model overfits, what rests on a chosen noise raises until `calibrate`.
            solver: one of these, or "auto" to choose by the fit's size and the memory. "auto" may also take
                the shortcuts of docs/reference/linearized.md, each of which is tested on the data.

                - "direct": exact, in parameter space or data space, whichever is smaller.
                - "kronecker": one pass, for a Kronecker product in place of each layer's curvature.
                - "cg": conjugate gradients, with that product as the preconditioner.
                - "sgd": minibatch steps with momentum, corrected by a full pass after each epoch.
                - "noise_free": the prior's draws, moved down ‖Jδ‖². Calibrate their scale afterwards.
            last_layer: the name of the module to take as the last layer. By default it is found.
            free_energy: "laplace" takes it at the model's own weights. "exact", for regression, is that of
                the linear model with its weights fitted anew.
            tolerance: where an iterative solver stops. The default is 0.1 posterior standard deviations, and
                for "noise_free" 0.01 of the first ‖Jδ‖.
            max_iterations: the most for an iterative solver, and again for its free energy.
            probes: the random vectors with which "cg" and "sgd" estimate the free energy. With 0 there is
                none, and what is not given is chosen by the Kronecker product.
            memory_limit: in bytes. The default is half of what the process may still take, or 80% on a GPU.
            seed: decides the draws and the probes.
            distributed: in a process group, True deals the batches of one loader out among the ranks,
                "sharded" says that each rank has its own, and False fits alone.
            class_dim: the output's dimension of classes. By default the last layer and the targets show it.

        Raises:
            MemoryError: after one batch, if the fit would pass `memory_limit`. It names settings that fit.
        """
        options = Options(
            likelihood=likelihood,
            output=output,
            subset=subset,
            num_samples=num_samples,
            prior_precision=prior_precision,
            noise_var=noise_var,
            solver=solver,
            last_layer=last_layer,
            free_energy=free_energy,
            tolerance=tolerance,
            max_iterations=max_iterations,
            probes=probes,
            memory_limit=memory_limit,
            seed=seed,
            distributed=distributed,
            class_dim=class_dim,
        )
        fit = fit_linearized(model, loader, options)
        chosen, form, residual, iterations = fit.solution
        posterior = cls(
            form, fit.prior_precision, chosen.energy, fit.solver, residual, iterations, options.num_samples
        )
        record_fit(posterior, fit, model, likelihood, options.num_samples)
        return posterior

    def update(
        self,
        model: nn.Module,
        loader: Iterable[Any],
        *,
        output: Output = None,
        memory_limit: float | None = None,
        seed: int = 0,
        distributed: Distributed = True,
        check_weights: bool = True,
    ) -> "LinearizedPosterior":
        """A new posterior that has also seen these data, after a "direct" or a "kronecker" fit.

        It keeps the prior and the noise, so at the same weights a "direct" result is that of one fit on all
        the data under them. It has no `free_energy`, which would take the old data. Give it to a new
        Predictor, and calibrate that. Whoever has the files from before and after can compute the new data's
        curvature, which gives back a few examples' features.

        Args:
            loader: the new data alone.
            output, memory_limit, seed, distributed: as for `fit`. `output` must be that fit's.
            check_weights: with False, the model may have trained on. The old curvature is kept as it is.
        """
        if not self.form.has_covariance:
            raise ValueError(
                f'solver="{self.solver}" stores only draws, to which no data can be added. Fit again on all '
                'the data, or with solver="direct" or "kronecker".'
            )
        options = update_options(
            self,
            model,
            check_weights,
            subset="last_layer" if self.form.subspace.is_head else self.names,
            solver=self.solver,
            output=output,
            memory_limit=memory_limit,
            seed=seed,
            distributed=distributed,
        )
        fit = fit_linearized(model, loader, options)
        _, form, residual, _ = fit.solution
        posterior = type(self)(form, self.prior_precision, None, fit.solver, residual, 0, self.num_samples)
        record_update(posterior, fit, model, self)
        return posterior

    @staticmethod
    def compare(model: nn.Module, loader: Iterable[Any], *, likelihood: str, **options: Any) -> Comparison:
        """Is the last layer sufficient? The least free energy with it alone, and with all weights.

        It takes the keyword arguments of `fit`, except `subset`. For regression `free_energy` is "exact" by
        default, which also serves a model that is not trained. Give it data that the model was not trained
        on: features that have seen the targets make the last layer look too good.
        """
        if options.get("solver") == "noise_free" or options.get("probes") == 0:
            raise ValueError('solver="noise_free" and probes=0 give no free energy to compare')
        if likelihood_named(likelihood).has_noise and options.get("solver") != "kronecker":
            options.setdefault("free_energy", "exact")
        last = Options(likelihood, subset="last_layer", **options)
        whole = dataclasses.replace(last, subset="all", last_layer=None, num_samples=1)
        loader = list(loader) if isinstance(loader, Iterator) else loader
        return Comparison(*(least_free_energy(model, loader, each) for each in (last, whole)))

    @property
    def names(self) -> tuple[str, ...]:
        """The names of the uncertain parameters."""
        return tuple(self.form.subspace.shapes)

    @property
    def holds_examples(self) -> bool:
        form = self.form.inner if isinstance(self.form, Rescaled) else self.form
        if isinstance(form, Dense) and form.span is not None:
            # Each pair of outputs has its own Σ w φφᵀ. With so few examples, two such sums determine their
            # features φ. A softmax over two classes has only one.
            ((outputs, _),) = self.form.subspace.blocks.values()
            if outputs > (2 if self.likelihood == Classification.name else 1):
                return True
        return super().holds_examples

    def sample(self, num_samples: int | None = None, *, seed: int = 0) -> dict[str, Tensor]:
        """Draws of the parameters' deviations from the model's own, [S, *shape] by name.

        After an iterative solver these are the stored draws, or the first `num_samples` of them.
        """
        checks.check_count("num_samples", num_samples)
        seed = checks.count("seed", seed)
        count = num_samples or self.num_samples
        step = self.form.subspace.draws_at_once
        with differentiating(), without_autocast(self.form.tensors()[0].device):
            draws = [self.form.draw(seed, first, min(step, count - first)) for first in range(0, count, step)]
            return self.form.subspace.by_parameter(torch.cat(draws))

    def __repr__(self) -> str:
        names = self.names
        where = ", ".join(names) if len(names) <= 2 else f"{len(names)} parameters"
        facts = [f"{self.form.subspace.size:,} weights in {where}", f'solver="{self.solver}"']
        if isinstance(self.prior_precision, Mapping):
            priors = self.prior_precision.values()
            facts.append(f"prior_precision={min(priors):.3g} to {max(priors):.3g}")
        else:
            facts.append(f"prior_precision={self.prior_precision:.3g}")
        if self.residual is not None:
            facts.append(f"residual={self.residual:.2g}")
        if self.free_energy is not None:
            facts.append(f"free_energy={self.free_energy}")
        return f"LinearizedPosterior({', '.join(facts)})"

    def _pack(self) -> dict[str, Any]:
        form, scales = self.form, None
        if isinstance(self.form, Rescaled):
            form, scales = self.form.inner, self.form.scales
        return {
            "scope": dataclasses.asdict(self.form.subspace),
            "form": form.name,
            "state": form.state(),
            "scales": scales,
            "prior_precision": self.prior_precision,
            "free_energy": self.free_energy,
            "solver": self.solver,
            "residual": self.residual,
            "iterations": self.iterations,
            "num_samples": self.num_samples,
        }

    @classmethod
    def _unpack(cls, contents: dict[str, Any]) -> "LinearizedPosterior":
        scope = contents["scope"] | {
            "shapes": {name: tuple(x) for name, x in contents["scope"]["shapes"].items()}
        }
        posterior = cls(
            rescaled(_FORMS[contents["form"]](Subspace(**scope), **contents["state"]), contents["scales"]),
            contents["prior_precision"],
            contents["free_energy"] and FreeEnergy(*contents["free_energy"]),
            *(contents[name] for name in ("solver", "residual", "iterations", "num_samples")),
        )
        posterior.record = FitRecord(num_samples=posterior.num_samples)
        return posterior

"""A model and a posterior, called like the model, returning a mean and a variance."""

from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from uqkernels import state_dicts
from uqkernels._core import checks, storage
from uqkernels._core.checks import check_count
from uqkernels._core.data import Batch, Data, Distributed
from uqkernels._core.precision import variance_dtype
from uqkernels.calibration import Calibration, Problem, adjusted, as_tensors, calibrate, from_tensors
from uqkernels.engines.adjoint.engine import adjoint
from uqkernels.engines.moments.activations import Variant
from uqkernels.engines.moments.engine import MomentsEngine
from uqkernels.engines.moments.scales import Scales
from uqkernels.engines.monte_carlo import monte_carlo, ordinary_pass
from uqkernels.engines.spread import Estimate, examples_and_outputs
from uqkernels.engines.tangents.engine import sample_tangents
from uqkernels.likelihoods import likelihood_named
from uqkernels.methods import checked_method, correlated
from uqkernels.ops.variances import Variance
from uqkernels.posteriors.base import Posterior
from uqkernels.posteriors.diagonal import DiagonalPosterior, match
from uqkernels.posteriors.fingerprint import difference, fingerprint
from uqkernels.posteriors.sources.bayes import without_own_noise
from uqkernels.prediction import Prediction
from uqkernels.tracing.call import Call, check_model

_P = TypeVar("_P", bound="Predictor")

_DEFAULT_SAMPLES = 32


class Predictor(nn.Module):
    """Carries the uncertainty of parameters and inputs through a model, without changing the model.

    Call it with the model's own arguments, any of which may be `Moments`. Only "moments" builds an autograd
    graph, and only if an input requires gradients. Threads may share a Predictor.

    Args:
        model: a module in evaluation mode. For "mc", its dropout may be active.
        posterior: the uncertainty of its parameters. With None, only inputs are uncertain, and for "mc"
            the model's own noise.
        method: one of these.

            - "adjoint": the exact covariance of the linearized model, by a backward pass per output.
            - "tangents": `num_samples` draws through the linearized model.
            - "mc": `num_samples` ordinary passes with sampled parameters and inputs.
            - "moments": a mean and a variance per activation. It drops the correlations between them.
            - "auto": "adjoint" with `top_k`. Otherwise, with a posterior, "adjoint" for up to
              `num_samples` outputs per example and "tangents" for more. Without one, "mc" if the model
              has sampling layers or active dropout, and "moments" if not.
        likelihood: "classification", "multilabel", "regression" or "heteroscedastic". The default is that
            of a fitted posterior. Probabilities, intervals with noise and `calibrate` need one.
        output: maps the model's result to the tensor to describe, with the examples in its first
            dimension. The default is the result itself, or its `.logits`.
        num_samples: the number of draws for "tangents" and "mc". The default is 32, or all that the
            posterior stores.
        seed: decides those draws, and a `Prediction`'s. Every call makes the same ones.
        top_k: for "adjoint", describe only this many of the largest outputs along the last dimension.
    """

    _likelihood: str | None = None
    _calibration: Calibration | None = None
    # What the baselines vary.
    _variant, _knob, _per_layer = Variant(), "scale", True

    def __init__(
        self,
        model: nn.Module,
        posterior: Posterior | None = None,
        method: str = "auto",
        *,
        likelihood: str | None = None,
        output: Callable[[Any], Tensor] | None = None,
        num_samples: int | None = None,
        seed: int = 0,
        top_k: int | None = None,
    ) -> None:
        super().__init__()
        check_model(model, output)
        if posterior is not None and not isinstance(posterior, Posterior):
            raise TypeError(
                "posterior must be a DiagonalPosterior, a LinearizedPosterior or None, "
                f"got {type(posterior).__name__}"
            )
        check_count("num_samples", num_samples)
        check_count("top_k", top_k)
        num_samples, top_k = (None if x is None else int(x) for x in (num_samples, top_k))
        seed = int(checks.count("seed", seed))
        self._settings: dict[str, Any] = {
            "method": method,
            "likelihood": likelihood,
            "num_samples": num_samples,
            "seed": seed,
            "top_k": top_k,
        }
        self._method = checked_method(method, model, posterior, num_samples, top_k)
        if posterior is not None:
            posterior._check(model)
            if likelihood is not None and posterior.likelihood not in (None, likelihood):
                raise ValueError(
                    f"likelihood is {likelihood!r}, but the posterior was fitted for {posterior.likelihood!r}"
                )
            likelihood = posterior.likelihood if likelihood is None else likelihood
        self._likelihood = None if likelihood is None else likelihood_named(likelihood).name
        self.model = model
        self.training = model.training
        self._posterior, self._output = posterior, output
        self._num_samples, self._seed, self._top_k = num_samples, seed, top_k
        self._moments = MomentsEngine()
        self._placed: dict[tuple, Variance] = {}
        state_dicts.register(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        # `torch.load` may have moved the placed variances off the devices that their keys name.
        super().__setstate__(state | {"_placed": {}})

    @property
    def posterior(self) -> Posterior | None:
        return self._posterior

    @property
    def method(self) -> str:
        """The method that calls use. A choice by the number of outputs stays "auto" until the first call."""
        return self._method

    @property
    def likelihood(self) -> str | None:
        return self._likelihood

    @property
    def calibration(self) -> Calibration | None:
        """What `calibrate` found, or None before it."""
        return self._calibration

    def forward(self, *args: Any, **kwargs: Any) -> Prediction:
        if torch.compiler.is_compiling():
            from uqkernels import compiling

            return compiling.predict(self, args, kwargs)
        return self._eagerly(args, kwargs)

    def calibrate(
        self: _P, loader: Iterable[Any], *, max_steps: int = 20, distributed: Distributed = True
    ) -> _P:
        """Fits scales on the variance, regression noise and an abstention rule to held-out data, by NLL.

        The model is not changed. An earlier calibration is replaced, and only once the new one is whole.

        Args:
            loader: yields `(inputs, targets)` pairs, or mappings with a `labels` key.
            max_steps: for "moments", the most passes through the model and back that the per-layer scales
                may take. With 0, and for other methods, one scale is fitted from one pass.
            distributed: under `torch.distributed`, every rank makes this call and takes a share of the
                batches. Pass "sharded" if each rank's loader is its share already, or False to work alone.
        """
        if self._likelihood is None:
            raise ValueError("calibrate needs a likelihood: give the Predictor one, or a fitted posterior")
        if checks.count("max_steps", max_steps) < 0:
            raise ValueError(f"max_steps must not be negative, got {max_steps}")
        method = self._method
        per_layer = self._per_layer and method == "moments" and max_steps > 0
        data = Data(loader, self.model, repeats=per_layer, distributed=distributed)

        def estimate(batch: Batch, scales: Scales | None) -> Estimate:
            nonlocal method
            call = self._bind(batch.args, batch.kwargs)
            method = self._chosen_method(call) if method == "auto" else method
            return self._estimate(call, method, scales)

        found = calibrate(
            Problem(estimate, self._likelihood, self._seed, self._knob, per_layer), data, max_steps
        )
        # A rank that got no batch has not chosen.
        chosen = set(data.gathered(method)) - {"auto"}
        if len(chosen) > 1:
            raise ValueError(f'"auto" chose differently on the ranks: name one of {sorted(chosen)} as method')
        self._method, self._calibration = chosen.pop(), found
        return self

    def save(self, path: storage.PathLike) -> None:
        """Writes the posterior, the settings and the calibration, but not the model or `output`.

        The file is safetensors. If writing is interrupted, a file already at `path` stays whole.
        """
        posterior = self._posterior
        state = {
            "settings": self._settings,
            "method": self._method,
            "has_output": self._output is not None,
            "model": fingerprint(self.model),
            "posterior": None if posterior is None else posterior._state(),
            "calibration": None if self._calibration is None else as_tensors(self._calibration),
        }
        storage.write(path, type(self).__name__, state)

    @classmethod
    def load(
        cls: type[_P],
        path: storage.PathLike,
        model: nn.Module,
        *,
        output: Callable[[Any], Tensor] | None = None,
        check_weights: bool = True,
    ) -> _P:
        """The Predictor that `save` wrote, around the same model, on any device and in any precision.

        Args:
            output: as when it was saved. A function cannot be stored.
            check_weights: with False, the model's tensors need only have the same names and shapes.
        """
        state = storage.read(path, cls.__name__)
        if state["has_output"] and output is None:
            raise ValueError(f"{path} was saved with an output function: pass the same one as output=")
        model = nn.ModuleList(model) if isinstance(model, (list, tuple)) else model
        check_model(model, output)
        if reason := difference(state["model"], model, check_weights=check_weights):
            raise ValueError(f"{path} was saved for a different model: {reason}")
        settings = state["settings"]
        if state["posterior"] is not None:
            settings["posterior"] = Posterior._from_state(state["posterior"])
        predictor = cls(model, output=output, **settings)
        predictor._method = state["method"]
        predictor._calibration = None if state["calibration"] is None else from_tensors(state["calibration"])
        return predictor

    def refresh(self) -> None:
        """Forget what was derived from the weights. Call it after a write that torch does not count.

        Such writes go through `.data` or a NumPy view. Other changes are noticed on the next call.
        """
        self._moments.refresh()
        self._placed = {}

    def _apply(self, fn: Callable, recurse: bool = True) -> "Predictor":
        # `.to()` ends here. Refreshing releases the memory of the old device at once.
        self.refresh()
        return super()._apply(fn, recurse)

    def _bind(self, args: tuple, kwargs: dict[str, Any]) -> Call:
        """The call, with each variance on its parameter's device. Variances are moved there once."""
        placed, variances = {}, {}
        posterior = self._posterior
        for name, parameter, var in (
            match(posterior, self.model) if isinstance(posterior, DiagonalPosterior) else ()
        ):
            key = name, parameter.device, variance_dtype(parameter)
            if (moved := self._placed.get(key)) is None:
                # Tensors made in inference mode could not serve a later call that wants gradients.
                with torch.inference_mode(False):
                    moved = var.to(*key[1:])
            placed[key] = variances[id(parameter)] = moved
        self._placed = placed
        return Call(without_own_noise(self.model, variances), args, kwargs, self._output, variances)

    def _chosen_method(self, call: Call) -> str:
        if self._method != "auto":
            return self._method
        # An output costs the adjoint what a sample costs the tangents, and it has no sampling noise.
        with ordinary_pass(call) as run:
            _, outputs = examples_and_outputs(run())
        return "adjoint" if outputs <= (self._num_samples or _DEFAULT_SAMPLES) else "tangents"

    def _eagerly(self, args: tuple, kwargs: dict[str, Any]) -> Prediction:
        call = self._bind(args, kwargs)
        prediction = self._predict(call, method := self._chosen_method(call))
        # Only now, so that a call which fails decides nothing for "auto".
        self._method = method
        if self._posterior is not None and self._calibration is None:
            self._posterior._check_noise(has_output=self._output is not None)
        return prediction

    def _predict(self, call: Call, method: str) -> Prediction:
        found = self._calibration or Calibration()
        estimate = self._estimate(call, method, found.layer_scales.get if found.layer_scales else None)
        return self._prediction(adjusted(estimate, found.scale, found.temperature))

    def _prediction(self, estimate: Estimate) -> Prediction:
        posterior = self._posterior
        found = self._calibration or Calibration(noise_var=None if posterior is None else posterior.noise_var)
        return Prediction(
            **estimate._asdict(),
            likelihood=self._likelihood,
            noise_var=found.noise_var,
            seed=self._seed,
            risks=found.risks,
        )

    def _estimate(self, call: Call, method: str, scales: Scales | None = None) -> Estimate:
        """Before the output's calibration. Draws are kept only where a likelihood can use them."""
        keep = self._likelihood is not None
        if (posterior := correlated(self._posterior)) is not None:
            return posterior._estimate(call, method, self._num_samples, self._seed, self._top_k, keep)
        if method == "moments":
            return self._moments.run(call, self._variant, scales)
        if method == "adjoint":
            return adjoint(call, self._top_k)
        sample = sample_tangents if method == "tangents" else monte_carlo
        return sample(call, self._num_samples or _DEFAULT_SAMPLES, self._seed, keep)

    def _monte_carlo(self, call: Call, num_samples: int, seed: int) -> Estimate:
        """What an audit compares with."""
        if (posterior := correlated(self._posterior)) is not None:
            return posterior._estimate(call, "mc", num_samples, seed, None, False)
        return monte_carlo(call, num_samples, seed)

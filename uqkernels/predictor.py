"""A model and a posterior, called like the model, returning a mean and a variance."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from uqkernels._core import checks, migrations, storage
from uqkernels._core.checks import check_count
from uqkernels._core.data import Data, Distributed, arguments_of, inputs_of_pair
from uqkernels.calibration.fit import calibrate
from uqkernels.calibration.novelty import calibrate_novelty
from uqkernels.calibration.result import Calibration, as_tensors, from_tensors
from uqkernels.calibration.watch import model_fingerprint
from uqkernels.estimators.auto import estimator_for
from uqkernels.estimators.base import Estimator
from uqkernels.estimators.pipeline import Derived, Pipeline
from uqkernels.ops.cache import weight_cache
from uqkernels.posteriors.base import Posterior, packed, unpacked
from uqkernels.posteriors.fingerprint import check_fitted_weights, difference, weights_fingerprint
from uqkernels.posteriors.forms.diagonal import Diagonal
from uqkernels.prediction.likelihoods import likelihood_named
from uqkernels.prediction.prediction import Prediction
from uqkernels.serving.registry import register
from uqkernels.structure.readout import NoOutputError, Readout
from uqkernels.tracing.call import check_model

_P = TypeVar("_P", bound="Predictor")


class Predictor(nn.Module):
    """Carries the uncertainty of parameters and inputs through a model, without changing the model.

    Call it with the model's own arguments, any of which may be `Moments`, or with one batch from a loader.
    If an input requires gradients, the prediction has them, except by "tangents" and "mc", for which a
    backward pass raises. Threads may share one Predictor.

    `Moments` may stand inside tuples, lists, dicts and objects, and are never written to. A linearized
    posterior refuses them. An option that the method cannot use raises.

    "mc" runs a half-precision model in float32, as small noise would round away, unless it is given a
    key-value cache. Tangents and gradients have the model's dtype, so in float16 they lose digits below 6e-5.

    Args:
        model: a module in evaluation mode. For "mc", its dropout may be active.
        posterior: the uncertainty of its parameters. With None, only inputs are uncertain, and for "mc"
            the model's own noise.
        method: one of these.

            - "margin": for one decision among classes, the linearized model's covariance as a backward
              pass along the margin estimates it. The cost does not grow with the classes.
            - "adjoint": the exact covariance of the linearized model, by a backward pass per output.
            - "tangents": `num_samples` draws through the linearized model.
            - "mc": `num_samples` ordinary passes with sampled parameters and inputs.
            - "moments": a mean and a variance per activation. It drops the correlations between them.
            - "auto": "adjoint" for a last layer or with `top_k`. Otherwise "margin" for one decision among
              classes, "adjoint" for up to `num_samples` other outputs, and "tangents" for more. "mc" for a
              call whose input noise is too large to linearize, and without a posterior for a noisy model.
        likelihood: "classification", "multilabel", "regression" or "heteroscedastic". The default is that
            of a fitted posterior. Probabilities, intervals with noise and `calibrate` need one.
        output: maps the model's result to the tensor to describe, with the examples in its first
            dimension. The default is the result itself, or its `.logits`. For classes and labels, an ending
            in a softmax or a sigmoid is left off, so that the logits are described.
        num_samples: the number of draws for "tangents" and "mc". The default is 32, or all that the
            posterior stores.
        seed: decides those draws, and a `Prediction`'s. Every call makes the same ones.
        top_k: for "adjoint", describe only this many of the largest outputs along `class_dim`.
        directions: for "margin", the backward passes. For five or more classes the default is 3, and 1
            after `calibrate`. Fewer classes get enough for exact probabilities.
        precision: "full" is the arithmetic as written, and "fast" allows shortcuts of bounded error. The
            default is "full" for "adjoint" and "mc", and "fast" for the methods that are estimates anyway.
        class_dim: the output's dimension of classes. By default the last layer and the targets show it.
        check_weights: with False, a posterior that was fitted at other weights than the model's is accepted.
    """

    _latest: str | None = None  # The latest call's method. It is only reported, and decides nothing.

    def __init__(
        self,
        model: nn.Module,
        posterior: Posterior | None = None,
        method: str | Estimator = "auto",
        *,
        likelihood: str | None = None,
        output: Callable[[Any], Tensor] | None = None,
        num_samples: int | None = None,
        seed: int = 0,
        top_k: int | None = None,
        directions: int | None = None,
        precision: str | None = None,
        class_dim: int | None = None,
        check_weights: bool = True,
    ) -> None:
        super().__init__()
        register(self)
        check_model(model, output)
        if posterior is not None and not isinstance(posterior, Posterior):
            raise TypeError(
                "posterior must be a DiagonalPosterior, a LinearizedPosterior or None, "
                f"got {type(posterior).__name__}"
            )
        options = {"num_samples": num_samples, "top_k": top_k, "directions": directions}
        for name, x in options.items():
            check_count(name, x)
            options[name] = None if x is None else int(x)
        options["seed"] = int(checks.count("seed", seed))
        self._settings: dict[str, Any] = {"method": method, "likelihood": likelihood, **options}
        self._posterior, posterior = posterior, posterior or Posterior(Diagonal.of({}))
        form, record = posterior.form, posterior.record
        self._requested = estimator_for(
            method, form, precision, default_samples=record.num_samples, **options
        )
        form.subspace.parameters(model)
        check_fitted_weights(record.weights if check_weights else {}, model)
        if likelihood is not None and posterior.likelihood not in (None, likelihood):
            raise ValueError(
                f"likelihood is {likelihood!r}, but the posterior was fitted for {posterior.likelihood!r}"
            )
        likelihood = posterior.likelihood if likelihood is None else likelihood_named(likelihood).name
        self.model = model
        self.training = model.training
        estimator = self._requested.for_model(model, form)
        self.pipeline = Pipeline(posterior, estimator, Readout(output, likelihood, class_dim, record.readout))
        self.register_state_dict_post_hook(_add_calibration)
        self.register_load_state_dict_pre_hook(_take_calibration)
        self.register_load_state_dict_post_hook(_finish_loading)

    @property
    def posterior(self) -> Posterior | None:
        return self._posterior

    @property
    def method(self) -> str:
        """The method that calls use. Where "auto" depends on the call, it is that of the latest one."""
        return self._latest or self.pipeline.estimator.name

    @property
    def likelihood(self) -> str | None:
        return self.pipeline.likelihood

    @property
    def calibration(self) -> Calibration | None:
        """What `calibrate` found, or None before it."""
        return self.pipeline.calibration

    def forward(self, *args: Any, **kwargs: Any) -> Prediction:
        if torch.compiler.is_compiling():
            from uqkernels.serving import compiling

            return compiling.compiled_call(self, self._eagerly, args, kwargs)
        try:
            return self._eagerly(args, kwargs)
        except (TypeError, AttributeError) as error:
            # A pair is the model's own argument if the model can take it, and otherwise a batch.
            if isinstance(error, NoOutputError) or not (inputs := inputs_of_pair(self.model, args, kwargs)):
                raise
            return self._eagerly(inputs, {})

    def calibrate(
        self: _P,
        loader: Iterable[Any],
        *,
        max_steps: int = 20,
        distributed: Distributed = True,
        labelled: bool = True,
    ) -> _P:
        """Fits the prior precision, a scale, and a temperature or the noise to held-out data, by NLL.

        It also measures what `abstain`, `interval`, `prediction_set` and `unfamiliar` need for their
        guarantees. The model is not changed. An earlier calibration is replaced once the new one is whole.

        Missing targets are left out, but each output of a regression needs at least one. Returns this
        Predictor.

        Args:
            loader: yields `(inputs, targets)` pairs, or mappings with a `labels` key.
            max_steps: for "moments", the most passes through the model and back that the per-layer scales
                may take. With 0, and for other methods, the model runs once.
            distributed: under `torch.distributed`, every rank makes this call and takes a share of the
                batches. Pass "sharded" if each rank's loader is its share already, or False to work alone.
            labelled: with False, the loader needs no targets. Only the threshold of `unfamiliar` is then set,
                and the rest of an earlier calibration stays. An `attention_mask` marks any padding.
        """
        if self.likelihood is None:
            raise ValueError("calibrate needs a likelihood: give the Predictor one, or a fitted posterior")
        if checks.count("max_steps", max_steps) < 0:
            raise ValueError(f"max_steps must not be negative, got {max_steps}")
        if not labelled:
            data = Data(loader, self.model, labelled=False, distributed=distributed)
            self.pipeline = calibrate_novelty(self.pipeline, self.model, data)
            return self
        pipeline = replace(self.pipeline, readout=self.pipeline.readout.afresh())
        if pipeline.estimator.is_chosen:  # An earlier calibration's choice does not bind this one.
            estimator = self._requested.for_model(self.model, pipeline.posterior.form)
            pipeline = replace(pipeline, estimator=estimator)
        layer_steps = max_steps * pipeline.estimator.has_layer_scales
        data = Data(loader, self.model, repeats=layer_steps > 0, distributed=distributed)
        self.pipeline, self._latest = calibrate(pipeline, self.model, data, layer_steps), None
        return self

    def freeze(
        self,
        risk: float | None = None,
        level: float | None = None,
        false_alarm: float | None = None,
        *,
        tolerance: float | None = None,
        portable: bool = False,
    ) -> nn.Module:
        """A module that answers as this Predictor does now, with a dict of plain tensors, for serving.

        It owns a copy of the model, so later changes never reach it. It compiles with `fullgraph=True`, and
        exports with any batch and length. For classes and labels its keys are `decision`, `probs`, `entropy`
        and `mutual_information`, and otherwise `mean` and `var`.

        `output_names` lists those keys in order. Its results have no gradient, and threads may share it. It
        takes `.to()`, `deepcopy` and `pickle`, but its `state_dict` is empty. Classes and globals are not
        copied. `risk` and `level` need a calibration of the model as it is.

        If `forward` fills in place a buffer that tells the model's ending, call the Predictor once first.

        Args:
            risk, tolerance: add `abstain`, as `Prediction.abstain` gives it.
            level: adds `prediction_set`, or for real targets the `low` and `high` ends of `interval`.
            false_alarm: adds `novelty` and `unfamiliar`.
            portable: use only torch's own ops, so that it runs in ONNX Runtime, or as an AOTInductor
                package, where uqkernels is not installed.
        """
        from uqkernels.serving.frozen import FrozenPredictor  # It loads the compiler.

        return FrozenPredictor(self.model, self.pipeline, risk, level, false_alarm, tolerance, portable)

    def save(self, path: storage.PathLike, *, include_data: bool = False) -> None:
        """Writes the posterior, the settings and the calibration, but not the model or `output`.

        The file is safetensors. If writing is interrupted, a file already at `path` stays whole.
        A posterior that holds its training examples is refused, unless `include_data` is True.
        """
        posterior = self._posterior
        state = {
            "settings": self._settings,
            "method": self.pipeline.estimator.name,
            "precision": self.pipeline.estimator.precision,
            "has_output": self.pipeline.readout.output is not None,
            "class_dim": self.pipeline.readout.class_dim,
            "model": weights_fingerprint(self.model),
            "posterior": None if posterior is None else packed(posterior, include_data),
            "calibration": _calibration_state(self) or None,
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
            check_weights: with False, the model need only have the uncertain parameters. If it is not the one
                that was calibrated, all that has a guarantee raises until `calibrate`.
        """
        state = migrations.predictor(storage.read(path, cls.__name__))
        if state["has_output"] and output is None:
            raise ValueError(f"{path} was saved with an output function: pass the same one as output=")
        model = nn.ModuleList(model) if isinstance(model, (list, tuple)) else model
        check_model(model, output)
        if check_weights and (reason := difference(state["model"], model)):
            raise ValueError(
                f"{path} was saved for a different model: {reason}. Pass check_weights=False if that is "
                "intended"
            )
        settings = state["settings"]
        if state["posterior"] is not None:
            # The model was checked as it was saved, and may have trained on since the fit.
            settings |= {"posterior": unpacked(state["posterior"]), "check_weights": False}
        predictor = cls(model, output=output, class_dim=state["class_dim"], **settings)
        predictor._requested = replace(predictor._requested, precision=state["precision"])
        predictor._load(state["method"], state["calibration"])
        _finish_loading(predictor, weights=None if check_weights else state["model"])
        return predictor

    def refresh(self) -> None:
        """Free what is kept between calls. Changes to the weights are noticed without it.

        Until this or its next call, a Predictor holds on to a tensor that was replaced in the model.
        """
        form = self.pipeline.placed_form(self.model)
        weight_cache.forget([*self.model.parameters(), form, *form.tensors()])
        self.pipeline = replace(self.pipeline, derived=Derived(watch=self.pipeline.derived.watch))

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        register(self)

    def _apply(self, fn: Callable, recurse: bool = True) -> "Predictor":
        # `.to()` ends here. Refreshing releases the memory of the old device at once.
        self.refresh()
        return super()._apply(fn, recurse)

    def _eagerly(self, args: tuple, kwargs: dict[str, Any]) -> Prediction:
        pipeline, model = self.pipeline, self.model
        call = pipeline.replayed(model, *arguments_of(model, args, kwargs))
        if call.method != self._latest:  # Setting an attribute of a module is slow.
            self._latest = call.method
        return pipeline.prediction(call.estimate, call.reading, pipeline.is_stale(call.tree))

    def _load(self, method: str, flat: dict[str, Tensor] | None) -> None:
        if (estimator := self._requested.restored(method)) is None:
            raise ValueError(f'the state was calibrated for method="{method}", not "{self.method}"')
        flat = migrations.calibration(flat) if flat else None
        if flat and bool(flat["is_fast"]) != estimator.takes_shortcuts(self.pipeline.posterior.form):
            precision = "fast" if flat["is_fast"] else "full"
            if estimator.precision is not None:
                raise ValueError(
                    f'the state was calibrated with precision="{precision}", not "{estimator.precision}". '
                    "Leave precision out, and the Predictor takes that of the state."
                )
            estimator = replace(estimator, precision=precision)
        pipeline = replace(self.pipeline, estimator=estimator)
        if flat:
            pipeline = replace(
                pipeline, calibration=from_tensors(flat), readout=pipeline.readout.restored(flat)
            )
        self.pipeline, self._latest = pipeline, None


def _calibration_state(predictor: Predictor) -> dict[str, Tensor]:
    if (pipeline := predictor.pipeline).calibration is None:
        return {}
    is_fast = torch.tensor(pipeline.estimator.takes_shortcuts(pipeline.posterior.form), device="cpu")
    return as_tensors(pipeline.calibration) | pipeline.readout.state() | {"is_fast": is_fast}


# The calibration is not held in buffers, which `.half()` would round. Its keys name the method.
def _add_calibration(predictor: Predictor, state: dict[str, Any], prefix: str, _: Any) -> None:
    flat = _calibration_state(predictor)
    state.update(
        {f"{prefix}calibration.{predictor.pipeline.estimator.name}.{key}": x for key, x in flat.items()}
    )


def _take_calibration(predictor: Predictor, state: dict[str, Any], prefix: str, *rest: Any) -> None:
    start, flat, missing = f"{prefix}calibration.", {}, rest[2]
    for key in [key for key in state if key.startswith(start)]:
        method, name = key.removeprefix(start).split(".", 1)
        flat[name] = state.pop(key)
    if flat:
        predictor._load(method, flat)
    elif predictor.calibration is not None:
        # Otherwise the present calibration would pass for that of the loaded weights.
        missing.append(start + predictor.pipeline.estimator.name)


def _finish_loading(predictor: Predictor, *_: Any, weights: dict[str, Any] | None = None) -> None:
    """Compares the model with a calibration that was just loaded, so that no call has to.

    Args:
        weights: the fingerprint of the weights that were stored with it, unless those are the model's own.
    """
    pipeline, model = predictor.pipeline, predictor.model
    if pipeline.calibration is not None and pipeline.calibration.fingerprint is None:
        members = None
        if pipeline.estimator.name == "ensemble" and not likelihood_named(pipeline.likelihood).has_logits:
            members = len(list(model.children()))
        found = migrations.calibration_for(pipeline.calibration, model_fingerprint(model, weights), members)
        predictor.pipeline = replace(pipeline, calibration=found)
    predictor.pipeline.is_stale(model)

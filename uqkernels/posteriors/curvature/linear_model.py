"""A model as linear in some of its parameters, one batch at a time."""

import functools
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from uqkernels._core.data import Batch
from uqkernels._core.precision import float64_device
from uqkernels.engines.jacobians.hosted import with_float64
from uqkernels.engines.jacobians.jacobian import Head, jacobian_at
from uqkernels.engines.jacobians.subsets import by_parameter
from uqkernels.engines.jacobians.subspace import Subspace
from uqkernels.posteriors.curvature.batches import HeadBatch, LinearBatch
from uqkernels.posteriors.features import FeatureSums
from uqkernels.prediction.likelihoods import Likelihood
from uqkernels.structure.features import FeatureTap
from uqkernels.structure.readout import Readout
from uqkernels.tracing.call import Call


class _RepeatableCall(Call):
    """Every pass gets its own copy of the arguments, and the autocast under which the fit was called."""

    def __init__(self, model: nn.Module, batch: Batch, readout: Readout, autocast: torch.autocast) -> None:
        super().__init__(model, batch.args, batch.kwargs, readout, targets=batch.targets)
        if self.inputs:
            raise TypeError("a model is linearized at one point: the loader cannot yield Moments")
        self._autocast = autocast

    def run(self, replica: nn.Module, inputs: Mapping[int, Tensor], **_: Any) -> Tensor:
        with self._autocast:
            return super().run(replica, inputs, repeats=True)


class LinearModel:
    """The only part of a fit that runs the model. `vary` says which parameters it is linear in.

    The algebra runs on `device`: the model's own if that has float64, and otherwise the host.
    `noise_ratios` are set by a fit that chooses a noise for each of several outputs.
    With a prior for each layer, it is linear in each parameter over its entry in `scales`.
    While it has `feature_sums`, its calls take the last layer's features.
    """

    def __init__(
        self, model: nn.Module, readout: Readout, likelihood: Likelihood, noise: Tensor | None, device: Any
    ) -> None:
        self.module, self.readout, self.likelihood = model, readout, likelihood
        self._own_device: torch.device = device or torch.device("cpu")
        self.device = float64_device(self._own_device)
        self._noise = self._given_noise = None if noise is None else noise.to(self.device)
        self.noise_ratios: Tensor | None = None
        self.feature_sums: FeatureSums | None = None
        kind = self._own_device.type
        self._autocast = torch.autocast(kind, enabled=torch.is_autocast_enabled(kind))

    def vary(self, subspace: Subspace, priors: Mapping[str, float] | None = None) -> None:
        """`priors` are precisions, by the names of modules and parameters."""
        self.subspace = subspace
        self.priors = priors and by_parameter(self.module, priors, subspace.shapes)
        self.scales = {name: x**-0.5 for name, x in (self.priors or {}).items()}
        self.parameters = subspace.parameters(self.module)
        dtypes = (x.dtype for x in self.parameters.values())
        self.dtype = functools.reduce(torch.promote_types, dtypes, torch.float32)

    def call(self, batch: Batch) -> Call:
        batch = batch if self.device == self._own_device else batch.copied(self._own_device)
        call = _RepeatableCall(self.module, batch, self.readout, self._autocast)
        call.tap = FeatureTap(self.feature_sums.layer) if self.feature_sums else None
        return call

    def linearize(
        self, batch: Batch, number: int, call: Call | None = None, head: Head | None = None
    ) -> LinearBatch:
        """`head` is the batch's Jacobian, if it is known from a pass of `call`."""
        call = call or self.call(batch)
        call.parameters = self.parameters
        jacobian = head or jacobian_at(self.subspace, call)
        jacobian = with_float64(jacobian.scaled(self.scales) if self.scales else jacobian)
        if jacobian.mean.dim() == 0:
            raise ValueError(
                "the output needs a first dimension for the examples. Does the model squeeze it?"
            )
        targets = self.likelihood.targets(jacobian.mean, call.targets(batch.targets).to(self.device))
        self._noise = call.reading.noise_with_classes_last(self._given_noise)
        kind = HeadBatch if isinstance(jacobian, Head) else LinearBatch
        return kind(jacobian, targets, self.likelihood, self.noise(jacobian.mean), batch, number, call.tap)

    def noise(self, output: Tensor) -> Tensor | None:
        """The given noise, or else the `noise_ratios`. The noise variance is s times that."""
        if self.noise_ratios is None:
            return self._noise
        has_same_outputs = output.dim() > 1 and output.shape[-1] == len(self.noise_ratios)
        return self.noise_ratios if has_same_outputs else self.noise_ratios.mean()

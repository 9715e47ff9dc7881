"""Diagonal SWAG (Maddox et al., 2019): the mean and the variance of the weights during training."""

import copy
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from uqkernels._core.precision import variance_dtype
from uqkernels.engines.jacobians.subsets import Subset, chosen_parameters, within
from uqkernels.tracing.call import named_parameters


class SWAG:
    """Running moments of the parameters that `model` trains. They take three float32 copies of those.

    Attributes:
        count: the number of snapshots so far.
    """

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._names = list(chosen_parameters(model, "trainable"))
        self.count = 0
        # By name, stacked: the first snapshot, the mean offset from it, and the sum of squared deviations.
        # A running mean of the weights themselves would round away steps below `count` of their last digits.
        self._moments: dict[str, Tensor] = {}

    @torch.inference_mode(False)
    @torch.no_grad()
    def update(self) -> None:
        """Takes a snapshot of the model's parameters as they are now."""
        parameters = named_parameters(self._model, self._names, "SWAG")
        for name, x in parameters.items():
            if not x.isfinite().all():
                raise ValueError(f"{name!r} has values that are not finite. The snapshot was not taken.")
        self.count += 1
        for name, x in parameters.items():
            if self.count == 1:
                self._moments[name] = x.new_zeros(3, *x.shape, dtype=variance_dtype(x))
                self._moments[name][0] = x
            self._moments[name] = self._moments[name].to(x.device)
            first, offset, squares = self._moments[name]
            # Welford's update.
            deviation = (x - first).sub_(offset)
            offset.add_(deviation, alpha=1 / self.count)
            squares.addcmul_(deviation, deviation, value=1 - 1 / self.count)

    @torch.no_grad()
    def averaged(self) -> nn.Module:
        """A copy of the model with the averaged weights, in evaluation mode.

        BatchNorm keeps the statistics of the last weights. `torch.optim.swa_utils.update_bn` renews them.
        """
        if self.count == 0:
            raise ValueError("there is no snapshot to average. Call update() during training.")
        model = copy.deepcopy(self._model).eval()
        for name, x in named_parameters(model, self._names, "SWAG").items():
            x.copy_(self._mean(name))
        return model

    def state_dict(self) -> dict[str, Any]:
        """For a training checkpoint. As with a module's, the tensors are not copies."""
        return {"count": self.count, "moments": dict(self._moments)}

    @torch.inference_mode(False)
    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        parameters = named_parameters(self._model, self._names, "SWAG")
        shapes = {name: x.shape[1:] for name, x in state["moments"].items()}
        if state["count"]:
            for name in (*parameters, *shapes):
                if name not in parameters or shapes.get(name) != parameters[name].shape:
                    raise ValueError(f"the state is that of another model: they differ in {name!r}")
        self.count = state["count"]
        self._moments = {name: x.clone() for name, x in state["moments"].items()}

    def _mean(self, name: str) -> Tensor:
        return self._moments[name][:2].sum(0)


def swag_variances(model: nn.Module, swag: SWAG, subset: Subset) -> dict[str, Tensor]:
    if not isinstance(swag, SWAG):
        raise TypeError(f"swag must be a SWAG, got {type(swag).__name__}")
    if swag.count < 2:
        raise ValueError(f"a variance needs at least 2 snapshots, and swag has {swag.count}")
    for name, x in named_parameters(model, swag._moments, "swag").items():
        if not torch.equal(x, swag._mean(name).to(x)):
            raise ValueError(
                f"{name!r} does not hold the averaged weights, which are the posterior's mean. "
                "Pass the model that swag.averaged() returns."
            )
    names = within(chosen_parameters(model, subset), swag._moments, "swag")
    return {name: swag._moments[name][2] / swag.count for name in names}

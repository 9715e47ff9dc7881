"""What the moments engine keeps about a model's parameters from one call to the next."""

import functools
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import Optimizer, register_optimizer_step_post_hook

from uqkernels._core import torch_internals
from uqkernels._core.precision import variance_dtype
from uqkernels.backends.reference.linear import second_moment
from uqkernels.engines.moments import lineage
from uqkernels.engines.moments.gaussian import Gaussian
from uqkernels.ops.variances import RankOne, Variance, as_matrix, expanded
from uqkernels.tracing.shapes import Move
from uqkernels.tracing.tables import getters, spellings

_TRANSPOSES = frozenset(getters("T mT") + spellings("t"))


class Weight:
    """One state of a parameter: its variance S as it is stored, and W² + S once a layer has asked for it."""

    def __init__(self, parameter: Tensor, var: Variance | None) -> None:
        # Tensors made in inference mode could not serve a later call that wants gradients.
        with torch.inference_mode(False):
            # Holding the storage keeps its address from being given to the parameter's next one.
            self._mean = parameter.detach()
        self.stored = var
        self._state = _state(parameter)
        self._second_moment: Tensor | None = None

    def describes(self, parameter: Tensor, var: Variance | None) -> bool:
        return var is self.stored and _state(parameter) == self._state

    def second_moment(self) -> Tensor:
        # Threads may race to fill this in. They compute the same tensor.
        if self._second_moment is None:
            with torch.inference_mode(False):
                self._second_moment = squares_of(self._mean, self.stored)
        return self._second_moment


class Parameter(Gaussian):
    """An uncertain parameter, or its transpose. Products and embeddings read its variance as it is `stored`.

    One of rank one is expanded only if some other rule reads `var`, and then only for that call.
    """

    def __init__(
        self, mean: Tensor, weight: Weight, links: lineage.Lineage | None = None, *, transposed: bool = False
    ) -> None:
        assert weight.stored is not None
        self.weight, self.transposed = weight, transposed
        self.stored = as_matrix(weight.stored, transposed=True) if transposed else weight.stored
        links = lineage.fresh(mean, is_parameter=True) if links is None else links
        if isinstance(self.stored, RankOne):
            super().__init__(mean, self.stored.rows.new_empty(()), links)
            del self.var
        else:
            super().__init__(mean, self.stored, links)

    @functools.cached_property
    def var(self) -> Tensor:  # type: ignore[override]
        return expanded(self.stored)

    def moved(self, move: Move) -> "Parameter | None":
        """The result of `move` if it is this matrix's transpose, as in x @ W.T."""
        if move.func not in _TRANSPOSES or self.mean.dim() != 2:
            return None
        links = lineage.moved(move, [self.lineage], [self.mean.shape])
        return Parameter(self.mean.T, self.weight, links, transposed=not self.transposed)


def squares_of(mean: Tensor, var: Variance | None) -> Tensor:
    """W² + S, without a second tensor of that size."""
    mean = mean.to(variance_dtype(mean))
    if not isinstance(var, RankOne):
        return second_moment(mean, var)
    rows = var.rows.view(-1, *[1] * (mean.dim() - 1))
    return mean.square().addcmul_(rows, var.columns.reshape(mean.shape[1:]))


class _FusedSteps:
    """Marks the latest step of a fused optimizer, which writes weights without raising their version."""

    def __init__(self) -> None:
        self.latest = object()
        register_optimizer_step_post_hook(self._note)

    def _note(self, optimizer: Optimizer, *_: Any) -> None:
        if any(group.get("fused") for group in optimizer.param_groups):
            self.latest = object()


@functools.cache
def _fused_steps() -> _FusedSteps:
    return _FusedSteps()


def _state(x: Tensor) -> tuple:
    if torch_internals.is_fake(x):
        return (object(),)
    # An inference tensor counts no writes, so its state equals no earlier one.
    version = object() if x.is_inference() else torch_internals.writes_to(x)
    return version, _fused_steps().latest, x.device, x.data_ptr(), x.dtype, x.shape, x.stride()

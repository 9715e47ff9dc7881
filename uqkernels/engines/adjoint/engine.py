"""Recording a model's forward pass, and taking gradients back through it."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from uqkernels._core.precision import variance_dtype, without_autocast
from uqkernels._core.trees import find
from uqkernels.engines.adjoint import autograd, products, views, zeros
from uqkernels.engines.adjoint.covariance import covariance
from uqkernels.engines.adjoint.gradients import Gradient, Split, total
from uqkernels.engines.adjoint.grams import InputGrams
from uqkernels.engines.adjoint.graph import Node, Recorded, record, sweep
from uqkernels.engines.linearization import LinearizedTrace, differentiating
from uqkernels.engines.spread import MAX_JOINT_OUTPUTS, Estimate, examples_and_outputs
from uqkernels.ops.variances import Variance
from uqkernels.tracing.call import Call
from uqkernels.tracing.composites import norm_then_affine
from uqkernels.tracing.shapes import Move
from uqkernels.tracing.tables import CASTS
from uqkernels.tracing.trace import Traced, cast_rule, mean_of

# Where there is no covariance to form, this many outputs share a sweep.
_OUTPUTS_PER_SWEEP = 16

RULES = products.RULES | zeros.RULES
# The sweep gives each gradient the dtype and device of its tensor.
RULES |= {func: cast_rule(func, lambda x, mean: record(mean, (x, lambda g: g))) for func in CASTS}


class AdjointTrace(LinearizedTrace):
    def dispatch(self, func: Callable, args: tuple, kwargs: dict[str, Any]) -> Any:
        # A fused backward would sum the gradients of a norm's parameters over the batch.
        if func in (F.layer_norm, F.rms_norm, F.group_norm) and find(Traced, (args[1:], kwargs)):
            return norm_then_affine(func, *args, **kwargs)
        return super().dispatch(func, args, kwargs)

    def move(self, move: Move, operands: Sequence[Any]) -> Any:
        result = views.view(move, operands[0]) if len(operands) == 1 else NotImplemented
        return autograd.differentiate(move, tuple(operands), {}) if result is NotImplemented else result

    def without_rule(self, func: Callable, args: tuple, kwargs: dict[str, Any]) -> Any:
        return autograd.differentiate(func, args, kwargs)


def adjoint(call: Call, top_k: int | None) -> Estimate:
    """The model's output, and the exact covariance of its linearization within each example."""
    with differentiating():
        parameters = {key: Recorded(x.mean) for key, x in call.parameters.items()}
        inputs = {key: Recorded(x.mean) for key, x in call.inputs.items()}
        sources = call.parameters | call.inputs
        variances = {x.node: sources[key].var for key, x in (parameters | inputs).items()}
        result = AdjointTrace(call.model, parameters, RULES).run(call, inputs)

        mean = mean_of(result).clone()
        indices, chosen = _chosen(mean, top_k)
        is_joint = top_k is not None or chosen.shape[1] <= MAX_JOINT_OUTPUTS
        parts = (chosen,) if is_joint else chosen.split(_OUTPUTS_PER_SWEEP, 1)
        var = mean.new_full(examples_and_outputs(mean), torch.nan, dtype=variance_dtype(mean))
        for part in parts:
            cov = var.new_zeros(*part.shape, part.shape[1])
            if isinstance(result, Recorded) and cov.numel():
                _accumulate(cov, result.node, part, variances, release=part is parts[-1])
            # Gram matrices and tied weights bring terms of both signs, which can round to below zero.
            var.scatter_(1, part, cov.diagonal(dim1=1, dim2=2).clamp_min_(0))
        return Estimate(mean, var.view(mean.shape), cov if is_joint else None, indices)


def _chosen(mean: Tensor, top_k: int | None) -> tuple[Tensor | None, Tensor]:
    """The indices of the `top_k` along the last dimension, and their [B, K] positions within an example."""
    examples, outputs = examples_and_outputs(mean)
    positions = torch.arange(outputs, device=mean.device).expand(examples, -1)
    if top_k is None:
        return None, positions
    if mean.dim() < 2:
        raise ValueError(f"top_k needs an output of shape [B, ..., classes], got {tuple(mean.shape)}")
    indices = mean.topk(min(top_k, mean.shape[-1])).indices
    return indices, positions.view(mean.shape).gather(-1, indices).flatten(1)


def _accumulate(
    cov: Tensor, root: Node, chosen: Tensor, variances: Mapping[Node, Variance], *, release: bool
) -> None:
    examples, count = chosen.shape
    outputs = root.shape.numel() // examples
    seeds = cov.new_zeros(count, examples, outputs, dtype=root.dtype).scatter_(2, chosen.T.unsqueeze(2), 1)
    start = Split(seeds.view(count, *root.shape), examples, outputs, is_sparse=True)
    grams = InputGrams()
    with without_autocast(root.device):
        for leaf, gradients, first, size in sweep({root: [start]}, examples, release=release):
            cov[first : first + size] += covariance(gradients, variances[leaf], size, grams).to(cov)


class Recording:
    """A forward pass, through which gradients can be taken back to some `parameters`, again and again."""

    def __init__(self, call: Call, parameters: Mapping[str, Tensor]) -> None:
        with differentiating():
            leaves = {id(x): Recorded(x) for x in parameters.values()}
            result = AdjointTrace(call.model, leaves, RULES).run(call, {})
            self.mean: Tensor = mean_of(result).clone()
        self._names = {leaves[id(x)].node: name for name, x in parameters.items()}
        self._root = result.node if isinstance(result, Recorded) and self.mean.numel() else None

    def gradients(
        self, cotangents: Tensor, *, release: bool, apart: bool = True
    ) -> Iterator[tuple[str, list[Gradient], int, int]]:
        """Jᵀ times `cotangents`, [K, *mean.shape], kept `apart` by example or else as for a single one.

        Yields a parameter's name, the gradients from each of its uses, and the first and the number of the
        examples that they cover. A parameter that the output does not depend on is left out. With `release`
        this is the last sweep, which frees the record as it goes.
        """
        if self._root is None:
            return
        owners = examples_and_outputs(self.mean) if apart else (1, self.mean.numel())
        start = Split(cotangents, *owners, is_sparse=True)
        steps = sweep({self._root: [start]}, start.examples, release=release)
        while True:
            # Between steps the caller runs, in its own modes.
            with differentiating(), without_autocast(self.mean.device):
                if (done := next(steps, None)) is None:
                    return
            yield self._names[done.leaf], done.gradients, done.first, done.examples


def pull_back(
    call: Call, parameters: Mapping[str, Tensor], cotangents: Tensor, chunk_size: int
) -> tuple[Tensor, dict[str, Tensor]]:
    """The call's output, and Jᵀ times each of the `cotangents`, summed over the batch."""
    recording = Recording(call, parameters)
    mean, count = recording.mean, len(cotangents)
    if cotangents.shape[1:] != mean.shape or cotangents.device != mean.device:
        raise ValueError(
            f"cotangents must have shape [S, *{tuple(mean.shape)}] on {mean.device}, "
            f"got {tuple(cotangents.shape)} on {cotangents.device}"
        )
    with differentiating(), without_autocast(mean.device):
        grads = {name: x.new_zeros(count, *x.shape) for name, x in parameters.items()}
        for first in range(0, count, chunk_size):
            part = slice(first, first + chunk_size)
            release = part.stop >= count
            for name, gradients, *_ in recording.gradients(cotangents[part], release=release, apart=False):
                grads[name][part] = total(gradients, 0)
    return mean, grads

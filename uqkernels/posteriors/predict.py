"""The distribution of a model's output under a form."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from uqkernels._core.precision import widened, without_autocast
from uqkernels.curvature.gauss_newton import SAMPLES_PER_PASS
from uqkernels.engines.adjoint.engine import _chosen
from uqkernels.engines.monte_carlo import _sampled_pass, _seeded
from uqkernels.engines.spread import MAX_JOINT_OUTPUTS, Estimate, Spread, examples_and_outputs, sample_moments
from uqkernels.forms.base import Closed
from uqkernels.jacobians.jacobian import Head, Jacobian
from uqkernels.jacobians.subspace import Subspace
from uqkernels.tracing.call import Call


def exact(form: Closed, jacobian: Jacobian, top_k: int | None) -> Estimate:
    """The output, and the covariance of its linearization within each example."""
    mean = jacobian.mean
    indices, chosen = _chosen(mean, top_k)
    var = torch.full_like(widened(mean), torch.nan).reshape(examples_and_outputs(mean))
    is_joint = top_k is not None or chosen.shape[1] <= MAX_JOINT_OUTPUTS
    cov = var.new_zeros(*chosen.shape, chosen.shape[1]) if is_joint else None
    if not mean.numel():
        return Estimate(mean, var.view(mean.shape), cov, indices)

    def covariance(part: Tensor) -> Tensor:
        units = var.new_zeros(part.shape[1], *var.shape).scatter_(2, part.T[..., None], 1)
        return form.covariance(jacobian, units.view(-1, *mean.shape))

    with without_autocast(mean.device):
        found = form.of_head(jacobian, chosen if is_joint else None) if isinstance(jacobian, Head) else None
        if is_joint:
            cov = (covariance(chosen) if found is None else found).to(var.dtype)
            var.scatter_(1, chosen, cov.diagonal(dim1=1, dim2=2).clamp_min_(0))
        else:
            if found is None:
                chunks = map(covariance, chosen.split(SAMPLES_PER_PASS, 1))
                found = torch.cat([x.diagonal(dim1=1, dim2=2) for x in chunks], 1).clamp_min_(0)
            var = found.to(var.dtype)
    return Estimate(mean, var.reshape(mean.shape), cov, indices)


def tangents(jacobian: Jacobian, draws: Iterable[Tensor], keep_samples: bool) -> Estimate:
    """The spread of Jδ over chunks of draws. Its mean is known to be zero."""
    samples, count = [], 0
    for chunk in draws:
        mean, pushed = jacobian.push(chunk)
        if not count:
            spread = Spread(mean)
        spread.add(pushed)
        count += len(chunk)
        if keep_samples and examples_and_outputs(mean)[1] > MAX_JOINT_OUTPUTS:
            samples.append(widened(mean) + pushed)
    return spread.estimate(mean, count)._replace(samples=torch.cat(samples) if samples else None)


def monte_carlo(
    call: Call,
    subspace: Subspace,
    parameters: Mapping[str, Tensor],
    draws: Iterable[Tensor],
    seed: int,
    keep: bool,
) -> Estimate:
    """Ordinary passes, each with one draw added to the parameters."""

    def passes() -> Iterator[Tensor]:
        for draw in (draw for chunk in draws for draw in chunk.split(1)):
            deltas = subspace.by_parameter(draw)
            sampled = {
                id(x): (x + deltas[name][0].to(x.device)).to(x.dtype) for name, x in parameters.items()
            }
            tied = next(iter(parameters.values()))
            with _Untied(tied, sampled.pop(id(tied))) if subspace.is_tied else nullcontext():
                output = _sampled_pass(call, sampled, {})
            yield output

    with _seeded(call.model, seed):
        return sample_moments(passes(), keep)


class _Untied(TorchFunctionMode):
    """Swaps a weight in its linear layer, and leaves it as it is in its embedding."""

    def __init__(self, weight: Tensor, sampled: Tensor) -> None:
        super().__init__()
        self._swap = lambda x: sampled if x is weight else x

    def __torch_function__(self, func: Callable, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is F.linear:
            return func(*map(self._swap, args), **{name: self._swap(x) for name, x in (kwargs or {}).items()})
        return func(*args, **(kwargs or {}))

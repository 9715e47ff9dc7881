"""The exact covariance of the linearized model, by back-propagation or in a last layer's closed form."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from uqkernels._core.precision import widened, without_autocast
from uqkernels.engines.linearization import differentiating
from uqkernels.engines.tangents.dual import SAMPLES_PER_PASS
from uqkernels.estimators.base import Estimator, Request
from uqkernels.estimators.tangents import Tangents
from uqkernels.forms.base import Form
from uqkernels.jacobians.jacobian import Head, jacobian_at
from uqkernels.prediction.estimate import MAX_JOINT_OUTPUTS, Estimate, examples_and_outputs


class Adjoint(Estimator):
    name = "adjoint"

    def serves(self, form: Form) -> bool:
        return form.has_covariance

    def cost(self, form: Form, outputs: float) -> float:
        return 1 if form.subspace.is_head else 1 + 2 * outputs

    def for_generation(self, form: Form) -> Estimator:
        if form.subspace.is_head:
            return replace(self, top_k=None)
        if not self.is_chosen:
            raise ValueError(
                'method="adjoint" would take a backward pass through the whole sequence for each word of the '
                'vocabulary, at every step. Use method="tangents", which estimates the same variance.'
            )
        return Tangents(self.num_samples, None, self.seed, self.default_samples)

    @differentiating()
    def estimate(self, request: Request) -> Estimate:
        form, jacobian = request.form, jacobian_at(request.form.subspace, request.call)
        mean = jacobian.mean
        indices, chosen = _chosen(mean, self.top_k)
        var = torch.full_like(widened(mean), math.nan).reshape(examples_and_outputs(mean))
        is_joint = self.top_k is not None or chosen.shape[1] <= MAX_JOINT_OUTPUTS
        parts = (chosen,) if is_joint else chosen.split(SAMPLES_PER_PASS, 1)
        with without_autocast(mean.device):
            cov = var.new_zeros(*chosen.shape, chosen.shape[1] * is_joint) if not mean.numel() else None
            if cov is None and isinstance(jacobian, Head):
                cov = form.of_head(jacobian, chosen if is_joint else None)
                if cov is not None and not is_joint:
                    return Estimate(mean, cov.to(var).reshape(mean.shape))
            is_known = cov is not None
            for part in parts if mean.numel() else ():
                if not is_known:
                    jacobian.is_last_sweep = part is parts[-1]
                    units = var.new_zeros(part.shape[1], *var.shape).scatter_(2, part.T[..., None], 1)
                    cov = form.covariance(jacobian, units.view(len(units), len(var), *mean.shape[1:]))
                assert cov is not None
                cov = cov.to(var)
                # Gram matrices and tied weights bring terms of both signs, which can round to below zero.
                var.scatter_(1, part, cov.diagonal(dim1=1, dim2=2).clamp_min_(0))
        return Estimate(mean, var.reshape(mean.shape), cov if is_joint else None, indices)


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

"""The exact covariance of the linearized model, by back-propagation or in a last layer's closed form."""

import math
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from uqkernels._core.memory import require
from uqkernels._core.precision import widened, without_autocast
from uqkernels._core.sizes import surely
from uqkernels.engines.jacobians.jacobian import Jacobian
from uqkernels.engines.tangents.dual import SAMPLES_PER_PASS
from uqkernels.estimators.base import EstimatesByPrior, Request
from uqkernels.estimators.reverse_mode import ReverseMode
from uqkernels.estimators.tangents import Tangents
from uqkernels.posteriors.forms.base import Form
from uqkernels.prediction.covariances import Blocks, Covariance
from uqkernels.prediction.estimate import MAX_JOINT_OUTPUTS, Estimate, examples_and_outputs
from uqkernels.prediction.likelihoods import Likelihood

# All outputs of a decision must share one backward pass. It may have this many elements in a layer.
_LARGEST_SWEEP = 1 << 27
# Beyond that, the variances stay exact, and this many tangents give the correlations.
_TANGENTS = 128


class Adjoint(ReverseMode):
    name = "adjoint"

    def takes_shortcuts(self, form: Form) -> bool:
        """If "auto" chose it, it takes the form's approximation by default, and no other shortcut."""
        return self.is_fast or (self.precision is None and self.is_chosen and form.has_approximation)

    def from_jacobian(self, request: Request, jacobian: Jacobian) -> Estimate:
        mean = jacobian.mean
        if request.form.has_approximation and self.takes_shortcuts(request.form):
            request = replace(request, form=request.form.approximation())
        with without_autocast(mean.device):
            if self.top_k is not None:
                return _largest(request.form, jacobian, request.applied, self.top_k)
            if request.is_joint(mean):
                cov = _covariance(request.form, jacobian.releasing())
                return _joint(mean, cov)._replace(factors=_factors_of_tokens(request, jacobian))
            if not mean.numel():
                return Estimate(mean, torch.zeros_like(widened(mean)))
            return self._by_decision(request, jacobian)

    def from_jacobian_by_prior(
        self, request: Request, jacobian: Jacobian, priors: Sequence[float]
    ) -> EstimatesByPrior:
        form, mean = request.form, jacobian.mean
        if priors and self.top_k is None and mean.numel():
            closed_form = form.closed_form(jacobian.by_decision())
            if closed_form:
                return EstimatesByPrior(
                    mean,
                    lambda rows, chosen: closed_form.by_prior(rows, chosen, priors),
                    lambda _, calibrated: self.from_jacobian(
                        replace(request, form=calibrated.form), jacobian
                    ),
                    mean.numel() + closed_form.head.features.numel(),
                )
            if request.is_joint(mean):
                with without_autocast(mean.device):
                    each = form.covariances(jacobian, _units(mean, _positions(mean)), priors)
                if each is not None:
                    return EstimatesByPrior.of([_joint(mean, cov) for cov in each])
        return EstimatesByPrior.of([self.from_jacobian(request, jacobian)])

    def _by_decision(self, request: Request, jacobian: Jacobian) -> Estimate:
        """For too many outputs to share one covariance. Each decision gets its own."""
        form, mean = request.form, jacobian.mean
        jacobian = jacobian.by_decision()
        positions = _positions(jacobian.mean)
        # The positions of each decision's outputs, [B, decisions, size].
        groups = positions[..., None]
        if request.applied is not None:
            groups = request.applied.decisions(positions.view(jacobian.mean.shape))
        size = groups.shape[-1]
        groups = groups.reshape(positions.shape[0], -1, size)

        closed_form = form.closed_form(jacobian)
        if closed_form is None:
            if size > MAX_JOINT_OUTPUTS and size * jacobian.widest > _LARGEST_SWEEP:
                var, _ = _of_groups(form, jacobian, positions[..., None])
                tangents = Tangents(_TANGENTS, seed=self.seed, precision="full")
                return tangents.estimate(request)._replace(var=var.view(mean.shape))
        elif size == 1:
            return Estimate(mean, closed_form.variances().to(widened(mean)).reshape(mean.shape))
        elif size == mean.shape[-1] and (factors := closed_form.factors()) is not None:
            return Estimate(mean, factors.variances().to(widened(mean)).reshape(mean.shape), factors=factors)
        var, blocks = _of_groups(form, jacobian, groups)
        return Estimate(mean, var.view(mean.shape), factors=blocks if size > 1 else None)


def _factors_of_tokens(request: Request, jacobian: Jacobian) -> Covariance | None:
    """Those that a longer sequence would get, so that the draws of a softmax do not depend on the length."""
    mean, likelihood = jacobian.mean, request.applied
    if mean.dim() < 3 or not mean.numel() or likelihood is None or not likelihood.couples_outputs:
        return None
    closed_form = request.form.closed_form(jacobian.by_decision())
    return closed_form.factors() if closed_form else None


def _of_groups(form: Form, jacobian: Jacobian, groups: Tensor) -> tuple[Tensor, Blocks]:
    """All variances, [B, outputs], and the covariance within each of the `groups`, [B, groups, size]."""
    mean, size = jacobian.mean, groups.shape[-1]
    require(mean.numel() * size * 8, mean.device, f"the covariances of an output {list(mean.shape)}")
    sweeps = groups.split(max(SAMPLES_PER_PASS // size, 1), 1)
    tables = []
    for some in sweeps:
        cov = _covariance(form, jacobian.releasing(some is sweeps[-1]), some.flatten(1))
        tables.append(Blocks.within(cov, size).table.unflatten(0, (cov.shape[0], -1)))
    blocks = Blocks(torch.cat(tables, 1).flatten(0, 1))
    positions = groups.flatten(1)
    var = blocks.variances().reshape(positions.shape)
    return torch.empty_like(var).scatter(1, positions, var), blocks


def _largest(form: Form, jacobian: Jacobian, likelihood: Likelihood | None, top_k: int) -> Estimate:
    """The `top_k` along the last dimension. A softmax gets their noise relative to that of all the others."""
    mean = jacobian.mean
    if mean.dim() < 2:
        raise ValueError(f"top_k needs an output of shape [B, ..., classes], got {tuple(mean.shape)}")
    count = min(top_k, mean.shape[-1])
    indices = mean.topk(count).indices
    chosen = _positions(mean).view(mean.shape).gather(-1, indices).flatten(1)
    cov, factors = None, None
    if likelihood and likelihood.couples_outputs and count < mean.shape[-1] and mean.numel():
        rows = jacobian.by_decision()
        anchored = _with_anchors(form, rows, indices.view(*rows.mean.shape[:-1], count))
        # The covariance of each decision's differences from its anchor.
        x = Blocks.within(anchored, count + 1).table
        factors = Blocks(x[:, :-1, :-1] - x[:, :-1, -1:] - x[:, -1:, :-1] + x[:, -1:, -1:])
        if surely(rows.mean.shape[0] == mean.shape[0]):
            kept = torch.arange(anchored.shape[1], device=mean.device).view(-1, count + 1)[:, :-1].flatten()
            cov = anchored[:, kept][:, :, kept]
    if cov is None:
        cov = _covariance(form, jacobian.releasing(), chosen)
    var = torch.full_like(widened(mean), math.nan).reshape(examples_and_outputs(mean))
    var = var.scatter(1, chosen, Blocks(cov).variances()).view(mean.shape)
    return Estimate(mean, var, cov, indices, factors=factors)


def _with_anchors(form: Form, jacobian: Jacobian, indices: Tensor) -> Tensor:
    """Each example's covariance of these outputs: for each decision its logits at `indices`, then its anchor.

    The anchor is the mean of the decision's other logits, weighted by their softmax.
    """
    mean = jacobian.mean
    chosen = _positions(mean).view(mean.shape).gather(-1, indices).flatten(1)
    units = _units(mean, chosen).flatten(2).unflatten(2, (-1, mean.shape[-1]))
    decisions = units.shape[2]
    logits = widened(mean)
    others = logits.scatter(-1, indices, logits.new_full(indices.shape, -math.inf))
    weights = others.softmax(-1).nan_to_num(0)
    eye = torch.eye(decisions, dtype=units.dtype, device=units.device)
    anchors = eye[:, None, :, None] * weights.reshape(units.shape[1:])
    cotangents = torch.cat([units.unflatten(0, (decisions, -1)), anchors[:, None]], 1)
    return form.covariance(jacobian.releasing(), cotangents.view(-1, *mean.shape)).to(units)


def _joint(mean: Tensor, cov: Tensor) -> Estimate:
    cov = cov.to(widened(mean).dtype)
    return Estimate(mean, Blocks(cov).variances().view(mean.shape), cov)


def _covariance(form: Form, jacobian: Jacobian, chosen: Tensor | None = None) -> Tensor:
    """[B, K, K], of the outputs at the `chosen` positions within each example. None stands for all."""
    like = widened(jacobian.mean)
    closed_form = form.closed_form(jacobian)
    if closed_form and like.numel():
        return (closed_form.joint() if chosen is None else closed_form.among(chosen)).to(like.dtype)
    if chosen is None:
        chosen = _positions(like)
    if not like.numel():
        return like.new_zeros(*chosen.shape, chosen.shape[1])
    return form.covariance(jacobian, _units(like, chosen)).to(like.dtype)


def _positions(mean: Tensor) -> Tensor:
    """[B, outputs]: the number of each output within its example."""
    examples, outputs = examples_and_outputs(mean)
    return torch.arange(outputs, device=mean.device).expand(examples, -1)


def _units(mean: Tensor, chosen: Tensor) -> Tensor:
    """[K, *mean.shape]: cotangents that pick the outputs at the `chosen` positions, [B, K]."""
    units = widened(mean).new_zeros(chosen.shape[1], *examples_and_outputs(mean))
    units.scatter_(2, chosen.T[..., None], 1)
    return units.view(*units.shape[:2], *mean.shape[1:])

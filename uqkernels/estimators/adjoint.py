"""The exact covariance of the linearized model, by back-propagation or in a last layer's closed form."""

import math
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from uqkernels._core.memory import require
from uqkernels._core.precision import widened, without_autocast
from uqkernels.covariances import Blocks, Covariance
from uqkernels.engines.adjoint.engine import Recording
from uqkernels.engines.linearization import differentiating
from uqkernels.engines.tangents.dual import SAMPLES_PER_PASS
from uqkernels.estimators.base import Estimator, Family, Request
from uqkernels.estimators.input_gradients import with_input_gradients
from uqkernels.estimators.tangents import Tangents
from uqkernels.forms.base import Form
from uqkernels.jacobians.jacobian import Head, Jacobian, Network, jacobian_at
from uqkernels.likelihoods import Likelihood
from uqkernels.prediction.estimate import MAX_JOINT_OUTPUTS, Estimate, examples_and_outputs

# All of a decision's outputs must share a sweep, whose gradients may have this many elements in one layer.
# Beyond it the variances stay exact, and so many tangents give the correlations.
_LARGEST_SWEEP, _TANGENTS = 1 << 27, 128


class Adjoint(Estimator):
    name, keeps_mean = "adjoint", True

    def serves(self, form: Form) -> bool:
        return form.has_covariance

    def has_gradients(self, form: Form) -> bool:
        return form.subspace.is_head and form.has_closed_form and self.top_k is None

    def for_generation(self, form: Form) -> Estimator:
        if form.subspace.is_head:
            return replace(self, top_k=None)
        if not self.is_chosen:
            raise ValueError(
                f'method="{self.name}" would take backward passes through the whole sequence at every step. '
                'Use method="tangents", which estimates the same variance.'
            )
        return Tangents(
            self.num_samples, None, self.seed, self.default_samples, precision=self.precision
        ).for_generation(form)

    def estimate(self, request: Request) -> Estimate:
        call, wants_grad = request.call, request.call.wants_grad()
        with differentiating(wants_grad and self.has_gradients(request.form)), self.rounding(request):
            jacobian = jacobian_at(request.form.subspace, call, request.recording)
            if torch.is_grad_enabled() and isinstance(jacobian, Head):
                return self._estimate(request, jacobian)
            with differentiating():
                estimate = self._estimate(request, jacobian)
        # Draws and their summaries are not computed by the adjoint.
        if wants_grad and estimate.samples is None and isinstance(estimate.factors, Covariance | None):
            bare = replace(request, recording=None)
            return with_input_gradients(estimate, call, lambda x: self._with_graph(replace(bare, call=x)))
        return estimate

    def _with_graph(self, request: Request) -> Estimate:
        subspace = request.form.subspace
        # Torch's fused attention has no second derivative.
        with differentiating(True), sdpa_kernel(SDPBackend.MATH):
            jacobian = jacobian_at(subspace, request.call)
            if not isinstance(jacobian, Head):
                jacobian = Network(
                    subspace, request.call, Recording(request.call, repeats=True, has_graph=True)
                )
            return self._estimate(request, jacobian)

    @differentiating()
    def by_prior(self, request: Request, priors: Sequence[float]) -> Family:
        with self.rounding(request):
            jacobian = jacobian_at(request.form.subspace, request.call, request.recording)
            return self._by_prior(request, jacobian, priors)

    def _by_prior(self, request: Request, jacobian: Jacobian, priors: Sequence[float]) -> Family:
        form, mean = request.form, jacobian.mean
        has_priors = bool(priors) and self.top_k is None and mean.numel()
        if has_priors and isinstance(jacobian, Head) and form.has_closed_form:
            head = jacobian.by_decision()
            return Family(
                mean,
                lambda rows, chosen: form.by_prior(head.of_rows(rows), chosen, priors),
                lambda _, calibrated: self._estimate(replace(request, form=calibrated.form), jacobian),
                mean.numel() + head.features.numel(),
            )
        chosen = _positions(mean)
        if has_priors and chosen.shape[1] <= MAX_JOINT_OUTPUTS:
            with without_autocast(mean.device):
                each = form.covariances(jacobian, _units(mean, chosen), priors)
            if each is not None:
                return Family.of([_joint(mean, cov) for cov in each])
        return Family.of([self._estimate(request, jacobian)])

    def _estimate(self, request: Request, jacobian: Jacobian) -> Estimate:
        mean, likelihood = jacobian.mean, request.applied
        with without_autocast(mean.device):
            if self.top_k is not None:
                return _largest(request.form, jacobian, likelihood, self.top_k)
            if examples_and_outputs(mean)[1] <= MAX_JOINT_OUTPUTS:
                return _joint(mean, _covariance(request.form, jacobian, _positions(mean), is_last=True))
            if not mean.numel():
                return Estimate(mean, torch.zeros_like(widened(mean)))
            return self._by_decision(request, jacobian)

    def _by_decision(self, request: Request, jacobian: Jacobian) -> Estimate:
        """Too many outputs for one covariance. Each decision keeps its own."""
        form, mean, likelihood = request.form, jacobian.mean, request.applied
        is_head = isinstance(jacobian, Head) and form.has_closed_form
        if isinstance(jacobian, Head):
            jacobian = jacobian.by_decision()
        positions = _positions(jacobian.mean)
        groups = (
            positions[..., None]
            if likelihood is None
            else likelihood.decisions(positions.view(jacobian.mean.shape))
        )
        groups = groups.reshape(positions.shape[0], -1, size := groups.shape[-1])
        if is_head and isinstance(jacobian, Head):
            if size == 1:
                return Estimate(mean, form.head_variances(jacobian).to(widened(mean)).reshape(mean.shape))
            if size == mean.shape[-1] and (factors := form.factors(jacobian)) is not None:
                return Estimate(
                    mean, factors.variances().to(widened(mean)).reshape(mean.shape), factors=factors
                )
        if is_drawn := not is_head and size > MAX_JOINT_OUTPUTS and size * jacobian.widest > _LARGEST_SWEEP:
            groups, size = positions[..., None], 1
        require(mean.numel() * size * 8, mean.device, f"the covariances of an output {list(mean.shape)}")
        parts = groups.split(max(SAMPLES_PER_PASS // size, 1), 1)
        each = (_covariance(form, jacobian, x.flatten(1), is_last=x is parts[-1]) for x in parts)
        blocks = Blocks(
            torch.cat([Blocks.within(x, size).table.unflatten(0, (x.shape[0], -1)) for x in each], 1).flatten(
                0, 1
            )
        )
        var = torch.empty_like(positions, dtype=blocks.table.dtype)
        var = var.scatter(1, groups.flatten(1), blocks.variances().view_as(var)).view(mean.shape)
        if is_drawn:
            return Tangents(_TANGENTS, seed=self.seed, precision="full").estimate(request)._replace(var=var)
        return Estimate(mean, var, factors=blocks if size > 1 else None)


def _largest(form: Form, jacobian: Jacobian, likelihood: Likelihood | None, top_k: int) -> Estimate:
    """The `top_k` along the last dimension. A softmax gets their noise relative to that of all the others."""
    mean = jacobian.mean
    if mean.dim() < 2:
        raise ValueError(f"top_k needs an output of shape [B, ..., classes], got {tuple(mean.shape)}")
    indices = mean.topk(count := min(top_k, mean.shape[-1])).indices
    chosen = _positions(mean).view(mean.shape).gather(-1, indices).flatten(1)
    factors: Covariance | None = None
    if not (likelihood and likelihood.couples_outputs and count < mean.shape[-1] and mean.numel()):
        cov = _covariance(form, jacobian, chosen, is_last=True)
    else:
        own = jacobian.by_decision() if isinstance(jacobian, Head) else jacobian
        others = widened(mean).scatter(-1, indices, -math.inf).softmax(-1).nan_to_num(0)
        tops = _positions(own.mean).view(own.mean.shape).gather(-1, indices.view(*own.mean.shape[:-1], count))
        units = _units(own.mean, tops.flatten(1)).flatten(2).unflatten(2, (-1, mean.shape[-1]))
        decisions = units.shape[2]
        # One more cotangent for each decision weighs the other logits as the softmax does.
        eye = torch.eye(decisions, dtype=units.dtype, device=units.device)
        anchors = eye[:, None, :, None] * others.reshape(units.shape[1:])
        cotangents = torch.cat([units.unflatten(0, (decisions, count)), anchors[:, None]], 1)
        own.is_last_sweep = True
        whole = form.covariance(own, cotangents.view(-1, *own.mean.shape)).to(units)
        x = Blocks.within(whole, count + 1).table
        factors = Blocks(x[:, :-1, :-1] - x[:, :-1, -1:] - x[:, -1:, :-1] + x[:, -1:, -1:])
        if own.mean.shape[0] == mean.shape[0]:
            kept = torch.arange(whole.shape[1], device=whole.device).view(decisions, -1)[:, :-1].flatten()
            cov = whole[:, kept][:, :, kept]
        else:
            cov = _covariance(form, jacobian, chosen, is_last=True)
    var = torch.full_like(widened(mean), math.nan).reshape(examples_and_outputs(mean))
    return Estimate(
        mean, var.scatter(1, chosen, Blocks(cov).variances()).view(mean.shape), cov, indices, factors=factors
    )


def _joint(mean: Tensor, cov: Tensor) -> Estimate:
    cov = cov.to(widened(mean).dtype)
    return Estimate(mean, Blocks(cov).variances().view(mean.shape), cov)


def _covariance(form: Form, jacobian: Jacobian, chosen: Tensor, *, is_last: bool) -> Tensor:
    """[B, K, K], of the outputs at the `chosen` positions within each example."""
    like = widened(jacobian.mean)
    if not like.numel():
        return like.new_zeros(*chosen.shape, chosen.shape[1])
    if isinstance(jacobian, Head) and form.has_closed_form:
        return form.of_head(jacobian, chosen).to(like.dtype)
    jacobian.is_last_sweep = is_last
    return form.covariance(jacobian, _units(like, chosen)).to(like.dtype)


def _positions(mean: Tensor) -> Tensor:
    examples, outputs = examples_and_outputs(mean)
    return torch.arange(outputs, device=mean.device).expand(examples, -1)


def _units(mean: Tensor, chosen: Tensor) -> Tensor:
    units = (
        widened(mean)
        .new_zeros(chosen.shape[1], *examples_and_outputs(mean))
        .scatter_(2, chosen.T[..., None], 1)
    )
    return units.view(*units.shape[:2], *mean.shape[1:])

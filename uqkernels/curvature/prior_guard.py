"""Raises a prior precision until the error bars no longer spoil the model's own predictions.

The marginal likelihood takes ‖θ‖² as a measure of what the data have taught. A pretrained network owes most
of that to other data, and the prior then comes out far too wide. The harm of a prior is the rise in NLL that
its error bars cause on new inputs, as a multiple of what is allowed. Rounding that passes for curvature
counts as harm too.
"""

import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from uqkernels._core.memory import parts
from uqkernels._core.precision import widened
from uqkernels.covariances import Blocks
from uqkernels.curvature.evidence import Evidence
from uqkernels.curvature.gauss_newton import GaussNewton
from uqkernels.curvature.sample import Sample, as_rows, wanted_rows
from uqkernels.curvature.solvers.base import Solution, Solver
from uqkernels.forms.base import Form
from uqkernels.jacobians.jacobian import Head, Jacobian
from uqkernels.likelihoods import Likelihood
from uqkernels.ops.noise import normals

# The NLL may rise by the larger of so many nats and this share. With the noise of a sample, that keeps it
# within 0.02 nats or 5% on new data.
_NATS, _SHARE = 0.017, 0.042
# The log-probability of the model's likeliest class may fall by this much.
_TOP_CLASS = 0.1
# A Gaussian whose variance is this many times its squared errors loses 0.02 nats.
_WIDENING = 1.35
# This stands for the optimism of a model that is too large to measure it.
_USUAL_OPTIMISM = 2.0
# Fewer examples than this say little of the errors on new ones, so γ/N may always be so large. The
# exception is a model that predicts its noise, as an uncertain log-variance widens intervals exponentially.
_FEW_EXAMPLES, _LEVERAGE_OF_FEW = 64, 0.75
# A row's variance, had it been left out of the curvature, is 1/(1 − leverage) times as large.
_MOST_LEVERAGE = 0.9
# Weights are drawn so often. An output with no more elements gets its exact covariance instead.
_DRAWS = 16
# The search ends once the log of the harm is within _SLACK below zero, or after so many priors.
_SLACK, _TRIALS = 0.3, 12


def guarded_solution(
    solver: Solver, evidence: Evidence, sample: Sample, optimism: Callable[[], float | None]
) -> Solution:
    """Under the marginal likelihood's prior, or else about the weakest tighter one that does no harm.

    Args:
        optimism: gives the model's squared error on new real targets, over that on its training data.
    """
    operator, tried = solver.operator, solver.stand_in()
    start, rounding = solver.choose(evidence), _rounding_share(solver, sample)
    solutions: dict[float, Solution] = {}

    def harm_by_eigenvalues(precision: float) -> float:
        assert start.spectrum is not None
        eigenvalues, refit = start.spectrum
        chosen = evidence._replace(precision=precision).choose(eigenvalues, refit)
        # Rounding adds its own trace over τ to γ, and may make up a quarter of γ.
        rounded = min(4 * rounding, 0.1) * float(eigenvalues.nodes @ eigenvalues.weights) / chosen.ridge
        harm = rounded / chosen.determined
        if operator.likelihood.has_logits:
            return harm
        return max(harm, _harm_to_real_targets(chosen.determined, operator, optimism()))

    def harm_on_sample(precision: float) -> float:
        solutions.clear()  # A form can be large.
        tried.shortfalls.clear()
        solutions[precision] = tried.solve(evidence._replace(precision=precision))
        return _harm_to_classes(solutions[precision].form, sample)

    precision = _least_harmless(start.precision, harm_by_eigenvalues)
    if operator.likelihood.has_logits:
        precision = _least_harmless(precision, harm_on_sample)
    if tried is solver and precision in solutions:
        return solutions[precision]
    solutions.clear()
    solver.shortfalls.clear()
    return solver.solve(evidence if precision == start.precision else evidence._replace(precision=precision))


def _least_harmless(start: float, harm: Callable[[float], float]) -> float:
    """`start`, or else about the least precision above it whose harm is at most 1."""

    def excess(precision: float) -> float:
        return math.log(max(harm(precision), 1e-3))

    low, low_excess = start, excess(start)
    if low_excess <= 0:
        return start
    high, high_excess, slope = math.inf, 0.0, 1.0
    for _ in range(_TRIALS):
        if high == math.inf:
            step = (low_excess + _SLACK / 2) / slope
        else:
            fraction = (low_excess + _SLACK / 2) / (low_excess - high_excess)
            step = math.log(high / low) * min(max(fraction, 0.2), 0.8)
        precision = low * math.exp(step)
        if (found := excess(precision)) > 0:
            # No variance falls faster than 1/λ, and those that the data determine fall slower.
            slope = min(max((low_excess - found) / step, slope / 3), 1)
            low, low_excess = precision, found
        elif found >= -_SLACK:
            return precision
        else:
            high, high_excess = precision, found
    return high if high < math.inf else low


def _rounding_share(solver: Solver, sample: Sample) -> float:
    """About ‖δG‖²/‖G‖² for the rounding δG, which grows where a large input cancels against a bias."""
    if solver.rounding is None:
        return 0.0
    eps = torch.finfo(solver.operator.dtype).eps
    shares = [solver.rounding * eps, 16 * eps**2]
    for x in [] if solver.operator.subspace.is_head else sample.inputs():
        if x.is_floating_point() and x.isfinite().all() and (spread := x.double().var(0).sum()) > 0:
            shares.append(torch.finfo(x.dtype).eps ** 2 * float(x.double().mean(0).square().sum() / spread))
    return sample.data.gathered(max(shares))[0]


def _harm_to_real_targets(determined: float, operator: GaussNewton, optimism: float | None) -> float:
    """The posterior expects new squared errors of 1/(1 − γ/N)² times the training errors.

    That is generalized cross-validation (Craven and Wahba, 1979). It is too much if the weights were never
    fitted so closely to these targets, or if an approximate curvature counts correlated weights many times.
    """
    optimism = optimism or _USUAL_OPTIMISM
    allowed = min(1 - (_WIDENING * optimism) ** -0.5, _MOST_LEVERAGE)
    if operator.likelihood.has_noise and operator.batches.examples < _FEW_EXAMPLES:
        allowed = max(allowed, _LEVERAGE_OF_FEW)
    return determined / operator.real_outputs / allowed


def _harm_to_classes(form: Form, sample: Sample) -> float:
    """The largest of three: to the labels, to the model's own probabilities, and to its likeliest classes."""
    likelihood, losses = sample.model.likelihood, []
    examples = sum(len(item.batch.targets) for item in sample.batches)
    for batch in sample:
        mean, targets = as_rows(widened(batch.jacobian.mean), likelihood.hard(batch.targets))
        rows = likelihood.counted(targets).reshape(len(mean), -1).any(1).nonzero()[:, 0]
        wanted = max(wanted_rows(mean.shape[1]) * len(batch.targets) // examples, 1)
        rows = rows[:: max(len(rows) // wanted, 1)]
        deviations = _deviations(form, batch.jacobian, mean, rows).to(mean).nan_to_num_()
        losses.append(_losses(likelihood, mean[rows], targets[rows], deviations))
    plain, uncertain = torch.cat(losses, 2).double().mean(2)
    allowed = _SHARE * plain
    allowed[2] = _TOP_CLASS
    allowed.clamp_(min=_NATS)
    # The first rank decides, so that rounding cannot set the ranks on different ways.
    return sample.data.gathered(float(((uncertain - plain) / allowed).max()))[0]


def _losses(likelihood: Likelihood, mean: Tensor, targets: Tensor, deviations: Tensor) -> Tensor:
    """[2, 3, decisions]: without and with the deviations, the three NLLs of each decision with a target."""

    def log_probs(logits: Tensor) -> Tensor:
        if likelihood.couples_outputs:
            return logits.log_softmax(-1)
        return F.logsigmoid(torch.stack([-logits, logits], -1))

    deviations *= (1 - _leverage(likelihood, mean, targets, deviations)).rsqrt()[:, None]
    sums = [
        log_probs(mean + sign * deviations[part]).logsumexp(0)
        for part in parts(len(deviations), mean.numel())
        for sign in (1, -1)
    ]
    plain = log_probs(mean)
    logs = torch.stack([plain, torch.stack(sums).logsumexp(0) - math.log(2 * len(deviations))])
    logs = logs.clamp_min(-1e30)
    of_labels = likelihood.log_prob(logs if likelihood.couples_outputs else logs.diff()[..., 0], targets)
    of_own = (plain.exp() * logs).sum(-1)
    of_top = logs.take_along_dim(plain.argmax(-1, keepdim=True)[None], -1)[..., 0]
    return -torch.stack([of_labels, of_own, of_top], 1)[:, :, likelihood.counted(targets)]


def _leverage(likelihood: Likelihood, mean: Tensor, targets: Tensor, deviations: Tensor) -> Tensor:
    """For each row, the eigenvalues of M = Λ^½ V Λ^½, averaged with themselves as weights: tr(M²)/tr(M)."""
    root, count = likelihood.root(mean, targets), len(deviations)
    whitened = torch.cat([root.transpose(deviations[x]) for x in parts(count, mean.numel())]).transpose(0, 1)
    gram = whitened @ whitened.mT
    squares = gram.diagonal(dim1=1, dim2=2)
    pairs = (gram.square().sum((1, 2)) - squares.square().sum(1)) / max(count - 1, 1)
    return (pairs / squares.sum(1)).nan_to_num().clamp(0, _MOST_LEVERAGE)


def _deviations(form: Form, jacobian: Jacobian, mean: Tensor, rows: Tensor) -> Tensor:
    """Draws of these rows' deviations, [S, rows, C]: from their covariance, or else from drawn weights."""
    shape, width, covariance = jacobian.mean.shape, mean.shape[1], None
    if isinstance(jacobian, Head):
        closed_form = form.closed_form(jacobian)
        covariance = closed_form.factors() if closed_form else None
    elif form.has_covariance and (outputs := shape[1:].numel()) <= _DRAWS:
        units = torch.eye(outputs, dtype=mean.dtype, device=mean.device)[:, None].repeat(1, shape[0], 1)
        covariance = Blocks.within(form.covariance(jacobian, units.view(outputs, *shape)), width)
    count = min(max((1 << 22) // mean.numel(), _DRAWS // 2), 4 * _DRAWS)
    if covariance is not None:
        root, noise = covariance.root()[rows], normals(mean[0], 0, 0, 0, count)
        return covariance.noise(root, (noise * noise.square().mean(0).rsqrt()).T.to(root)).permute(2, 0, 1)
    count = max(count, _DRAWS) if isinstance(jacobian, Head) else _DRAWS
    count = count if form.has_covariance else min(count, len(form.tensors()[0]))
    draws = (
        form.draw(0, x.start, min(x.stop, count) - x.start)
        for x in parts(count, max(mean.numel(), form.subspace.size))
    )
    return torch.cat([jacobian.push(x)[1].reshape(len(x), -1, width)[:, rows] for x in draws])

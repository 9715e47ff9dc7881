"""Raises a prior precision until the error bars no longer spoil the model's own predictions.

The marginal likelihood takes ‖θ‖² as a measure of what the data have taught. A pretrained network owes most
of that to other data, and the prior then comes out far too wide. So a prior must keep within some limits:
on the rise in NLL that its error bars cause on new inputs, and on the rounding that passes for curvature.
Each is measured as a ratio to its limit, and a prior is acceptable if no ratio is above 1.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from uqkernels._core.memory import parts
from uqkernels._core.precision import widened
from uqkernels.engines.jacobians.jacobian import Jacobian
from uqkernels.ops.noise import normals
from uqkernels.posteriors.curvature.evidence import Evidence
from uqkernels.posteriors.curvature.gauss_newton import GaussNewton
from uqkernels.posteriors.curvature.sample import TrainingSample, as_rows, wanted_rows
from uqkernels.posteriors.curvature.solvers.base import Solution, Solver
from uqkernels.posteriors.forms.base import Form
from uqkernels.prediction.covariances import Blocks
from uqkernels.prediction.likelihoods import Likelihood

# The NLL may rise by the larger of this many nats and this share. With the noise of a sample, that keeps it
# within 0.02 nats or 5% on new data.
_NATS, _SHARE = 0.017, 0.042
# The log-probability of the model's likeliest class may fall by this much.
_TOP_CLASS = 0.1
# A Gaussian whose variance is this many times its squared errors loses 0.02 nats.
_WIDENING = 1.35
# This stands for the optimism of a model that is too large to measure it.
_USUAL_OPTIMISM = 2.0
# Fewer examples than this say little of the errors on new ones, so γ/N may always reach this value. The
# exception is a model that predicts its noise, as an uncertain log-variance widens intervals exponentially.
_FEW_EXAMPLES, _LEVERAGE_OF_FEW = 64, 0.75
# A row's variance, had it been left out of the curvature, is 1/(1 − leverage) times as large.
_MOST_LEVERAGE = 0.9
# The number of draws of the weights. An output with no more elements than this gets its exact covariance.
_DRAWS = 16
# The search ends once the log of the ratio is between −_SLACK and 0, or after _TRIALS priors.
_SLACK = 0.3
_TRIALS = 12


def solve_with_guard(
    solver: Solver, evidence: Evidence, sample: TrainingSample, optimism: Callable[[], float | None]
) -> Solution:
    """Under the marginal likelihood's prior if that is acceptable, or else about the widest prior that is.

    Args:
        optimism: gives the model's squared error on new real targets, over that on its training data.
    """
    operator = solver.operator
    start = solver.choose(evidence)
    rounding = _rounding_share(solver, sample)
    most_parameters = math.inf
    if not operator.likelihood.has_logits:
        most_parameters = _most_effective_parameters(operator, 1.0)
        if start.effective_parameters > most_parameters:  # Only then can the optimism change the result.
            most_parameters = _most_effective_parameters(operator, optimism() or _USUAL_OPTIMISM)

    def ratio_from_spectrum(precision: float) -> float:
        spectrum = start.spectrum
        assert spectrum is not None
        chosen = evidence._replace(precision=precision).choose(spectrum, start.regression)
        # Rounding adds its own trace over τ to γ, and may make up a quarter of γ.
        rounded = min(4 * rounding, 0.1) * float(spectrum.values @ spectrum.weights) / chosen.ridge
        return max(rounded / chosen.effective_parameters, chosen.effective_parameters / most_parameters)

    stand_in = solver.stand_in()
    last_tried: dict[float, Solution] = {}  # It holds one solution at most, as a form can be large.

    def ratio_on_sample(precision: float) -> float:
        last_tried.clear()
        stand_in.shortfalls.clear()
        last_tried[precision] = stand_in.solve(evidence._replace(precision=precision))
        return _nll_ratio(last_tried[precision].form, sample)

    precision = _least_acceptable(start.precision, ratio_from_spectrum)
    if operator.likelihood.has_logits:
        precision = _least_acceptable(precision, ratio_on_sample)
    if stand_in is solver and precision in last_tried:
        return last_tried[precision]
    last_tried.clear()
    solver.shortfalls.clear()
    return solver.solve(evidence if precision == start.precision else evidence._replace(precision=precision))


def _least_acceptable(start: float, ratio: Callable[[float], float]) -> float:
    """`start`, or else about the least precision above it whose ratio is at most 1.

    This is a secant search on the logarithms of both. `low` is always too wide a prior, and `high` is not.
    """

    def excess(precision: float) -> float:
        return math.log(max(ratio(precision), 1e-3))

    low, low_excess = start, excess(start)
    if low_excess <= 0:
        return start
    high, high_excess = math.inf, 0.0
    slope = 1.0
    for _ in range(_TRIALS):
        to_remove = low_excess + _SLACK / 2
        if high == math.inf:
            step = to_remove / slope
        else:
            fraction = to_remove / (low_excess - high_excess)
            step = math.log(high / low) * min(max(fraction, 0.2), 0.8)
        precision = low * math.exp(step)
        found = excess(precision)
        if found > 0:
            # No variance falls faster than 1/λ, and those that the data determine fall slower.
            slope = min(max((low_excess - found) / step, slope / 3), 1)
            low, low_excess = precision, found
        elif found >= -_SLACK:
            return precision
        else:
            high, high_excess = precision, found
    return high if high < math.inf else low


def _rounding_share(solver: Solver, sample: TrainingSample) -> float:
    """About ‖δG‖²/‖G‖² for the rounding δG, which grows where a large input cancels against a bias."""
    if solver.rounding is None:
        return 0.0
    eps = torch.finfo(solver.operator.dtype).eps
    shares = [solver.rounding * eps, 16 * eps**2]
    if not solver.operator.subspace.is_head:
        for x in sample.inputs():
            if x.is_floating_point() and x.isfinite().all():
                offset, spread = x.double().mean(0).square().sum(), x.double().var(0).sum()
                shares.append(torch.finfo(x.dtype).eps ** 2 * float(offset / spread) if spread > 0 else 0.0)
    return sample.data.gathered(max(shares))[0]


def _most_effective_parameters(operator: GaussNewton, optimism: float) -> float:
    """The limit on γ for real targets.

    The posterior expects new squared errors of 1/(1 − γ/N)² times the training errors, which is generalized
    cross-validation (Craven and Wahba, 1979). That is too much if the weights were never fitted so closely to
    these targets, or if an approximate curvature counts correlated weights many times.
    """
    leverage = min(1 - (_WIDENING * optimism) ** -0.5, _MOST_LEVERAGE)
    if operator.likelihood.has_noise and operator.training.totals.examples < _FEW_EXAMPLES:
        leverage = max(leverage, _LEVERAGE_OF_FEW)
    return leverage * operator.real_outputs


def _nll_ratio(form: Form, sample: TrainingSample) -> float:
    """For classes and labels: the largest rise in any of the three `_losses`, over its limit."""
    likelihood = sample.model.likelihood
    losses = []
    for batch in sample:
        mean, targets = as_rows(widened(batch.jacobian.mean), likelihood.hard(batch.targets))
        rows = likelihood.counted(targets).reshape(len(mean), -1).any(1).nonzero()[:, 0]
        wanted = max(wanted_rows(mean.shape[1]) * len(batch.targets) // sample.selection.size, 1)
        rows = rows[:: max(len(rows) // wanted, 1)]
        deviations = _deviations(form, batch.jacobian, mean, rows).to(mean).nan_to_num_()
        losses.append(_losses(likelihood, mean[rows], targets[rows], deviations))
    plain, uncertain = torch.cat(losses, 2).double().mean(2)
    limits = _SHARE * plain
    limits[2] = _TOP_CLASS
    limits.clamp_(min=_NATS)
    # The first rank decides, so that rounding cannot make the ranks try different priors.
    return sample.data.gathered(float(((uncertain - plain) / limits).max()))[0]


def _losses(likelihood: Likelihood, mean: Tensor, targets: Tensor, deviations: Tensor) -> Tensor:
    """[2, 3, decisions]: without and then with the deviations, three NLLs of each decision with a target.

    They are the NLLs of its label, of the model's own probabilities, and of the model's likeliest class.
    """

    def probs(logits: Tensor) -> Tensor:
        if likelihood.couples_outputs:
            return logits.softmax(-1)
        return torch.stack([-logits, logits], -1).sigmoid()

    scales = (1 - _leverage(likelihood, mean, targets, deviations)).rsqrt()[:, None]
    plain = probs(mean)
    averaged = torch.zeros_like(plain)
    for part in parts(len(deviations), mean.numel()):
        for sign in 1, -1:
            averaged += probs(mean.addcmul(deviations[part], scales, value=sign)).sum(0)
    averaged /= 2 * len(deviations)
    # A probability that underflows has a loss far past any limit, so its true size does not matter.
    logs = torch.stack([plain, averaged]).clamp_min_(torch.finfo(mean.dtype).tiny).log_()
    of_labels = likelihood.log_prob(logs if likelihood.couples_outputs else logs.diff()[..., 0], targets)
    of_own = (plain * logs).sum(-1)
    of_top = logs.take_along_dim(plain.argmax(-1, keepdim=True)[None], -1)[..., 0]
    return -torch.stack([of_labels, of_own, of_top], 1)[:, :, likelihood.counted(targets)]


def _leverage(likelihood: Likelihood, mean: Tensor, targets: Tensor, deviations: Tensor) -> Tensor:
    """For each row, the eigenvalues of M = Λ^½ V Λ^½, averaged with themselves as weights: tr(M²)/tr(M)."""
    count, by_row = len(deviations), deviations.transpose(0, 1)
    if likelihood.couples_outputs:  # This root of Λ takes fewer passes over a vocabulary.
        probs = mean.softmax(-1)[:, None]
        whitened = (by_row - by_row @ probs.mT).mul_(probs.sqrt())
    else:
        whitened = likelihood.root(mean, targets).transpose(deviations).transpose(0, 1)
    gram = whitened @ whitened.mT
    squares = gram.diagonal(dim1=1, dim2=2)
    # Products of different draws estimate tr(M²) without bias.
    pairs = (gram.square().sum((1, 2)) - squares.square().sum(1)) / max(count - 1, 1)
    return (pairs / squares.sum(1)).nan_to_num().clamp(0, _MOST_LEVERAGE)


def _deviations(form: Form, jacobian: Jacobian, mean: Tensor, rows: Tensor) -> Tensor:
    """Draws of these rows' deviations, [S, rows, C]: from their covariance, or else from drawn weights."""
    shape, width = jacobian.mean.shape, mean.shape[1]
    outputs = shape[1:].numel()
    covariance = None
    closed_form = form.closed_form(jacobian)
    if closed_form:
        covariance = closed_form.factors()
    elif form.has_covariance and outputs <= _DRAWS:
        units = torch.eye(outputs, dtype=mean.dtype, device=mean.device)[:, None].repeat(1, shape[0], 1)
        covariance = Blocks.within(form.covariance(jacobian, units.view(outputs, *shape)), width)
    count = min(max((1 << 22) // mean.numel(), _DRAWS // 2), 4 * _DRAWS)
    if covariance is not None:
        root = covariance.root()[rows]
        noise = normals(mean[0], 0, 0, 0, count)
        noise = noise * noise.square().mean(0).rsqrt()
        return covariance.noise(root, noise.T.to(root)).permute(2, 0, 1).contiguous()
    count = max(count, _DRAWS) if form.subspace.is_head else _DRAWS
    if not form.has_covariance:  # It has only its stored draws.
        count = min(count, len(form.tensors()[0]))
    deviations = []
    for part in parts(count, max(mean.numel(), form.subspace.size)):
        _, tangents = jacobian.push(form.draw(0, part.start, min(part.stop, count) - part.start))
        deviations.append(tangents.reshape(len(tangents), -1, width)[:, rows])
    return torch.cat(deviations)

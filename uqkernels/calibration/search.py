"""The prior precision, the scale, and the temperature or the noise, that make the held-out NLL least.

The unknowns are logarithms: first the scale's, and then the temperature's or each output's noise's. Each has
a Student's t prior about its starting value. That holds in place what the data cannot determine, and its
heavy tails let go where they can. The prior precision walks on a grid, as each value has its own covariances.
"""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from uqkernels.calibration import tails
from uqkernels.calibration.decisions import Decisions
from uqkernels.covariances import Blocks, Certain, Independent
from uqkernels.likelihoods import Likelihood
from uqkernels.prediction.class_draws import standard_normals
from uqkernels.prediction.estimate import Estimate
from uqkernels.prediction.predictives import Categorical, Predictive, predictive

# The factors on the prior precision that are tried, and the place of 1 among them.
PRIOR_FACTORS, START = [10 ** (n / 2) for n in range(-6, 7)], 6
# The widths of the priors on the logarithms.
PRIOR_WIDTH, SCALE_WIDTH, TEMPERATURE_WIDTH, FREE_WIDTH = 2.0, 0.75, 1.5, 10.0
# A variance that is far too small or too large has no gradient, so the scale is first tried on a grid.
_SCALES = range(-15, 16, 3)
_DRAWS, _STEPS, _LONGEST_STEP, _DIFFERENCE = 64, 30, 1.5, 0.01
# In nats, over all decisions.
_TOLERANCE = 1e-4


def penalty(logs: Tensor, widths: Tensor | float) -> Tensor:
    """Minus the log density of Student's t with three degrees of freedom, less its constant."""
    return 2 * ((logs / widths).square() / 3).log1p().sum()


class Optimum(NamedTuple):
    """Under one prior: the logarithms, the loss with its penalties, and its inverse Hessian."""

    logs: Tensor
    loss: float
    inverse: Tensor


class Search:
    """Without `has_variance` the outputs count as certain, which leaves a temperature or a constant noise.

    Args:
        columns: the number of a regression's noises.
        has_temperature: whether logits get one.
    """

    def __init__(
        self,
        groups: Sequence[tuple[Decisions, bool]],
        likelihood: Likelihood,
        seed: int,
        columns: int,
        has_variance: bool,
        has_temperature: bool,
    ) -> None:
        self._groups, self._likelihood, self._seed, self._has_variance = (
            groups,
            likelihood,
            seed,
            has_variance,
        )
        self._columns = [x.column if columns > 1 else torch.zeros_like(x.column) for x, _ in groups]
        self._priors = min(x.noise.shape[1] for x, _ in groups) if has_variance else 1
        has_second = likelihood.has_noise or (likelihood.has_logits and has_temperature)
        self._is_free = torch.tensor([has_variance, *[has_second] * columns], device="cpu")
        second = TEMPERATURE_WIDTH if likelihood.has_logits and has_variance else FREE_WIDTH
        self.widths = torch.tensor([SCALE_WIDTH, *[second] * columns], dtype=torch.float64, device="cpu")
        self._estimates = functools.lru_cache(1)(self._under)
        self._optima: dict[int, Optimum] = {}
        self._noise_unit = self._half_residual(columns) if likelihood.has_noise else None

    def run(self, start: Tensor | None = None) -> tuple[int | None, Tensor]:
        """The place of the prior precision's factor, if there is a choice, and the logarithms."""
        logs, place = torch.zeros_like(self.widths) if start is None else start, START * (self._priors > 1)
        if self._has_variance:
            trials = [logs, *(torch.cat([logs.new_tensor([x]), logs[1:]]) for x in _SCALES if x != logs[0])]
            logs = min(trials, key=lambda x: _finite(self._loss(x, place)))
        best = self._optima[place] = self._minimize(logs, place)
        for step in (1, -1) if self._priors > 1 else ():
            while 0 <= place + step < self._priors and place + step not in self._optima:
                trial = self._optima[place + step] = self._minimize(best.logs, place + step)
                if not trial.loss < best.loss:
                    break
                best, place = trial, place + step
        if not math.isfinite(best.loss):
            raise ValueError("the held-out log-likelihood is not finite, whatever the scale")
        self._place = place
        return place if self._priors > 1 else None, best.logs

    def noise_var(self, logs: Tensor) -> Tensor | None:
        unit = self._noise_unit
        return None if unit is None else (unit * logs[1:].exp().to(unit)).squeeze()

    def mean_nll(self, logs: Tensor) -> float:
        return float(torch.cat(self._nlls(self._by_decision(logs), 0)).double().mean())

    def optimism(self) -> tuple[Tensor, Tensor]:
        """The decisions' numbers, and the factor by which each one's nonconformity would be larger.

        A search favours its own data. Leaving an example out is approximated: it takes the prior that is best
        for the others, and one Newton step from that optimum (the infinitesimal jackknife: Giordano et al.,
        2019). No factor is below 1. New scores may tie with these exactly, and a score that was lowered would
        cease to cover all of them.
        """
        examples = torch.cat([x.example for x, _ in self._groups]).unique(return_inverse=True)[1]
        scores, losses = zip(*(self._left_out(examples, place) for place in self._optima), strict=True)
        best_prior = torch.stack(losses).argmin(0)[examples]
        left_out = torch.stack(scores).gather(0, best_prior[None])[0]
        own = self._nonconformity(self._by_decision(self._optima[self._place].logs), self._place)
        factors = (left_out / own).nan_to_num(1, posinf=1).clamp_min(1)
        return torch.cat([x.number for x, _ in self._groups]), factors

    def _left_out(self, examples: Tensor, place: int) -> tuple[Tensor, Tensor]:
        """Under one prior and without each example: its decisions' nonconformity, and the others' loss."""
        logs, loss, inverse = self._optima[place]
        owners = examples.split([len(x.mean) for x, _ in self._groups])
        nlls, slopes = self._slopes(logs, place)
        gradients = logs.new_zeros(int(examples.max()) + 1, len(logs))
        for owner, column, slope in zip(owners, self._columns, slopes, strict=True):
            gradients[:, 0].index_add_(0, owner, slope[0])
            gradients.index_put_((owner, 1 + column), slope[1], accumulate=True)
        steps = (gradients @ inverse).nan_to_num_().clamp_(-_LONGEST_STEP, _LONGEST_STEP)
        own_loss = logs.new_zeros(len(steps)).index_add_(0, examples, torch.cat(nlls).double())
        others_loss = (loss - own_loss - (gradients * steps).sum(1) / 2).nan_to_num(math.inf)
        if self._likelihood.has_noise:
            steps -= (steps @ self._variance_shares(logs, place))[:, None]
        moved = logs + steps
        by_decision = [
            torch.stack([moved[owner, 0], moved[owner, 1 + column]])
            for owner, column in zip(owners, self._columns, strict=True)
        ]
        return self._nonconformity(by_decision, place), others_loss

    def _variance_shares(self, logs: Tensor, place: int) -> Tensor:
        """Each unknown's mean share of a real target's variance. A factor on all of it changes no bound."""
        shares = torch.zeros_like(logs)
        for (x, _), column in zip(
            self._predictives(self._by_decision(logs), place), self._columns, strict=True
        ):
            epistemic = (x.epistemic() / -x.confidence()).flatten().double()
            shares[0] += epistemic.sum()
            shares.index_add_(0, 1 + column, 1 - epistemic)
        return shares / shares.sum()

    def _minimize(self, logs: Tensor, place: int) -> Optimum:
        """Newton's method. A decision has one of the later unknowns, so two differences give the Hessian."""
        is_free, identity = self._is_free, torch.eye(len(logs), dtype=logs.dtype, device="cpu")
        loss, gradient = self._loss_and_gradient(logs, place)
        inverse = 0 * identity
        for _ in range(_STEPS if is_free.any() and math.isfinite(loss) else 0):
            hessian = 0 * identity
            if is_free[1]:
                hessian = (
                    (self._loss_and_gradient(logs + _DIFFERENCE * (1 - identity[0]), place)[1] - gradient)
                    / _DIFFERENCE
                ).diag()
            if is_free[0]:
                hessian[0] = hessian[:, 0] = (
                    self._loss_and_gradient(logs + _DIFFERENCE * identity[0], place)[1] - gradient
                ) / _DIFFERENCE
            if not hessian.isfinite().all():
                break
            values, basis = torch.linalg.eigh(hessian)
            inverse = (basis / values.abs().clamp_min(1e-2)) @ basis.T * is_free * is_free[:, None]
            step = -inverse @ gradient
            if -float(step @ gradient) < _TOLERANCE:
                return Optimum(logs + step, loss, inverse)
            step *= (_LONGEST_STEP / step.abs().max()).clamp_max(1)
            for _ in range(6):
                if (trial := self._loss_and_gradient(logs + step, place))[0] < loss:
                    break
                step /= 3
            else:
                break
            logs, (loss, gradient) = logs + step, trial
        return Optimum(logs, loss, inverse)

    def _penalty(self, logs: Tensor, place: int) -> Tensor:
        shift = logs.new_tensor(math.log(PRIOR_FACTORS[place]) if self._priors > 1 else 0)
        return penalty(logs, self.widths) + penalty(shift, PRIOR_WIDTH)

    def _loss(self, logs: Tensor, place: int) -> float:
        nlls = self._nlls(self._by_decision(logs), place)
        return float(sum(x.sum(dtype=torch.float64) for x in nlls) + self._penalty(logs, place))

    def _loss_and_gradient(self, logs: Tensor, place: int) -> tuple[float, Tensor]:
        nlls, slopes = self._slopes(logs, place)
        with torch.enable_grad():
            loss = self._penalty(leaf := logs.clone().requires_grad_(), place)
        (gradient,), loss = torch.autograd.grad(loss, leaf), loss.detach()
        for column, slope in zip(self._columns, slopes, strict=True):
            gradient[0] += slope[0].sum()
            gradient.index_add_(0, 1 + column, slope[1])
        return float(sum(x.sum(dtype=torch.float64) for x in nlls) + loss), gradient * self._is_free

    @torch.enable_grad()
    def _slopes(self, logs: Tensor, place: int) -> tuple[list[Tensor], Sequence[Tensor]]:
        """Each decision's NLL, and its gradient in its own two unknowns."""
        leaves = [x.requires_grad_() for x in self._by_decision(logs)]
        nlls = self._nlls(leaves, place)
        total = sum(x.sum() for x in nlls) + 0 * leaves[0].sum()
        return [x.detach() for x in nlls], torch.autograd.grad(total, leaves, materialize_grads=True)

    def _by_decision(self, logs: Tensor) -> list[Tensor]:
        return [torch.stack([logs[0].expand(len(x)), logs[1 + x]]) for x in self._columns]

    def _nlls(self, logs: list[Tensor], place: int) -> list[Tensor]:
        return [-x.log_likelihood(y).flatten() for x, y in self._predictives(logs, place)]

    def _nonconformity(self, logs: list[Tensor], place: int) -> Tensor:
        return torch.cat([x.nonconformity(y).flatten() for x, y in self._predictives(logs, place)])

    def _predictives(self, logs: list[Tensor], place: int) -> list[tuple[Predictive, Tensor]]:
        results: list[tuple[Predictive, Tensor]] = []
        for (x, _), (estimate, deviations, tail_var), column, own in zip(
            self._groups, self._estimates(place), self._columns, logs, strict=True
        ):
            scale, second = own.exp().to(x.mean.dtype)[..., None].expand(2, len(x.mean), 1)
            estimate = estimate.scaled(scale) if self._has_variance else estimate
            estimate = estimate.tempered(second) if self._likelihood.has_logits else estimate
            if deviations is not None:  # They are most of the work, and so take both factors in one step.
                factor = scale.sqrt() / second if self._likelihood.has_logits else scale.sqrt()
                estimate = estimate._replace(samples=torch.addcmul(estimate.mean, deviations, factor))
            if x.tail.numel():
                rest = tails.tail_logit(x.mean, x.tail, tail_var * scale, second)
                draws = estimate.mean[None] if estimate.samples is None else estimate.samples
                parts = draws, rest.expand(len(draws), -1, -1)
                draws = torch.cat([x.movedim(0, -1) for x in parts], 1).movedim(-1, 0)
                with_rest = Estimate(draws[0], draws[0], samples=draws)
                results.append((Categorical(with_rest, None, self._seed), x.targets))
                continue
            noise = None if self._noise_unit is None else self._noise_unit[column, None].to(second) * second
            targets = x.targets if self._likelihood.couples_outputs else x.targets[:, None]
            results.append((predictive(self._likelihood.name, estimate, noise, self._seed), targets))
        return results

    def _under(self, place: int) -> list[tuple[Estimate, Tensor | None, Tensor | float]]:
        """Each group's estimate under that prior, any draws of its deviations, and its tail's variance."""
        results: list[tuple[Estimate, Tensor | None, Tensor | float]] = []
        for x, is_sampled in self._groups:
            size = tails.TOP if x.tail.numel() else x.mean.shape[1]
            mean, noise = x.mean[:, :size], x.noise[:, min(place, x.noise.shape[1] - 1)]
            tail_var: Tensor | float = 0.0
            if not self._has_variance:
                results.append(
                    (Estimate(mean, var := torch.zeros_like(mean), factors=Certain(var)), None, 0.0)
                )
                continue
            covariance, is_live = (Blocks if noise.dim() == 3 else Independent)(noise), x.mean > -math.inf
            if not is_sampled and size <= 2:
                results.append((Estimate(mean, covariance.variances(), factors=covariance), None, 0.0))
                continue
            if not is_sampled:
                normals = standard_normals(_DRAWS, x.mean.shape[1], self._seed).to(mean)
                noise = covariance.noise(covariance.where(is_live).root(), normals).mT
            noise = noise.transpose(0, 1)
            if x.tail.numel():
                noise, tail_var = tails.centred(x.mean, noise)
            noise = noise.movedim(0, -1).contiguous().movedim(-1, 0)  # Loops over the draws vectorize.
            results.append((Estimate(mean, noise.square().mean(0)), noise, tail_var))
        return results

    def _half_residual(self, columns: int) -> Tensor:
        """The noise to start from, which leaves the other half of the squared error to the posterior."""
        column = torch.cat(self._columns)
        if len(empty := (column.bincount(minlength=columns) == 0).nonzero()):
            raise ValueError(
                f"every held-out target of output {int(empty[0])} is NaN, so its noise is unknown"
            )
        squares = torch.cat([(x.mean[:, 0] - x.targets).square() for x, _ in self._groups])
        means = squares.new_zeros(columns).scatter_reduce_(0, column, squares, "mean", include_self=False)
        return (means / 2).clamp_min(torch.finfo(means.dtype).tiny ** 0.5)


def _finite(x: float) -> float:
    return x if math.isfinite(x) else math.inf

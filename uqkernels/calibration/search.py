"""The prior precision, the scale, and the temperature or the noise, that make the held-out NLL least.

The unknowns are logarithms: first that of the scale, and then that of the temperature or of each output's
noise. Each has a Student's t prior about zero. The prior holds an unknown that the data cannot determine, and
its heavy tails let the data move the others. The prior precision is tried on a grid, because each value has
its own covariances.
"""

import functools
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from uqkernels._core.precision import without_autocast
from uqkernels.calibration.decisions import Decisions
from uqkernels.calibration.objective import Unscaled
from uqkernels.calibration.optimizer import LONGEST_STEP, Evaluation, minimize
from uqkernels.prediction.likelihoods import Likelihood
from uqkernels.prediction.predictives.base import Predictive

# The factors on the prior precision that are tried.
PRIOR_FACTORS = [10 ** (n / 2) for n in range(-6, 7)]
# The widths of the priors on the logarithms.
PRIOR_WIDTH, SCALE_WIDTH, TEMPERATURE_WIDTH, FREE_WIDTH = 2.0, 0.75, 1.5, 10.0
# A variance that is far too small or too large has no gradient, so these logarithms of it are tried first.
_LOG_SCALES = range(-15, 16, 3)
_MOST_STEPS = 50
# The step of the finite differences that give the Hessian, and the least curvature that a direction gets.
_DIFFERENCE, _LEAST_CURVATURE = 0.01, 0.01
# In nats, over all decisions.
_TOLERANCE = 1e-4


def penalty(logs: Tensor, widths: Tensor | float) -> Tensor:
    """Minus the log density of Student's t with three degrees of freedom, less its constant."""
    return 2 * ((logs / widths).square() / 3).log1p().sum()


class Search:
    """Finds the optimum when it is made.

    Args:
        groups: the decisions, each group with whether its noise is sampled.
        noises: the number of a regression's noise variances.
        has_variance: with False the outputs count as certain, which leaves a temperature or a noise to fit.
        has_temperature: whether logits get one.
        start: the logarithms to start from.

    Attributes:
        logs: the best logarithms.
        has_priors: whether there are prior precisions to choose from.
        prior: the index of the best among the `PRIOR_FACTORS`, or 0 without a choice.
    """

    def __init__(
        self,
        groups: Sequence[tuple[Decisions, bool]],
        likelihood: Likelihood,
        seed: int,
        noises: int,
        has_variance: bool,
        has_temperature: bool,
        start: Tensor | None = None,
    ) -> None:
        self._groups = [x for x, _ in groups]
        self._likelihood = likelihood
        self._seed = seed
        # For each decision, which temperature or noise it takes.
        self._columns = [x.column if noises > 1 else torch.zeros_like(x.column) for x in self._groups]
        self._noise_unit = self._half_residual(noises) if likelihood.has_noise else None
        self.has_priors = has_variance and all(x.noise.shape[1] > 1 for x in self._groups)

        has_second = likelihood.has_noise or (likelihood.has_logits and has_temperature)
        self._is_free = torch.tensor([has_variance, *[has_second] * noises], device="cpu")
        second = TEMPERATURE_WIDTH if likelihood.has_logits and has_variance else FREE_WIDTH
        self.widths = torch.tensor([SCALE_WIDTH, *[second] * noises], dtype=torch.float64, device="cpu")

        @functools.lru_cache(1)
        def unscaled(prior: int) -> list[Unscaled]:
            with without_autocast(torch.device("cpu")):
                return [Unscaled.of(*group, prior if has_variance else None, seed) for group in groups]

        self._unscaled = unscaled
        # By the index of each prior that was tried: its optimum, and the inverse Hessian there.
        self._optima: dict[int, tuple[Evaluation, Tensor]] = {}
        self.prior, self.logs = self._run(torch.zeros_like(self.widths) if start is None else start)

    def noise_var(self, logs: Tensor) -> Tensor | None:
        unit = self._noise_unit
        return None if unit is None else (unit * logs[1:].exp().to(unit)).squeeze()

    def mean_nll(self, logs: Tensor) -> float:
        return float(torch.cat(self._nlls(self._by_decision(logs), self.prior)).double().mean())

    def optimism(self) -> tuple[Tensor, Tensor]:
        """The decisions' numbers, and for each the factor by which leaving it out would raise its score.

        A search favours its own data. Leaving an example out is approximated: it takes the prior that is best
        for the others, and one Newton step from that optimum (the infinitesimal jackknife: Giordano et al.,
        2019). No factor is below 1. New scores may tie with these exactly, and a score that was lowered would
        cease to cover all of them.
        """
        examples = torch.cat([x.example for x in self._groups]).unique(return_inverse=True)[1]
        scores, losses = zip(*(self._left_out(examples, prior) for prior in self._optima), strict=True)
        best_prior = torch.stack(losses).argmin(0)[examples]
        left_out = torch.stack(scores).gather(0, best_prior[None])[0]
        own = self._nonconformity(self._by_decision(self.logs), self.prior)
        factors = (left_out / own).nan_to_num(1, posinf=1).clamp_min(1)
        return torch.cat([x.number for x in self._groups]), factors

    def _run(self, logs: Tensor) -> tuple[int, Tensor]:
        """From the posterior's own prior, it walks along the grid while the optimum gets better."""
        prior = PRIOR_FACTORS.index(1) if self.has_priors else 0
        if self._is_free[0]:
            others = [torch.cat([logs.new_tensor([x]), logs[1:]]) for x in _LOG_SCALES if x != logs[0]]
            logs = min([logs, *others], key=lambda x: self._finite_loss(x, prior))
        best = self._optimum(logs, prior)
        priors = range(len(PRIOR_FACTORS) if self.has_priors else 1)
        for direction in 1, -1:
            while prior + direction in priors and prior + direction not in self._optima:
                trial = self._optimum(best.x, prior + direction)
                if not trial.loss < best.loss:
                    break
                best = trial
                prior += direction
        if not math.isfinite(best.loss):
            raise ValueError("the held-out log-likelihood is not finite, whatever the scale")
        return prior, best.x

    def _optimum(self, start: Tensor, prior: int) -> Evaluation:
        evaluate = functools.partial(self._evaluate, prior=prior)
        inverse_hessian = functools.partial(self._inverse_hessian, prior=prior)
        self._optima[prior] = minimize(evaluate, start, _MOST_STEPS, _TOLERANCE, inverse_hessian)
        return self._optima[prior][0]

    def _inverse_hessian(self, at: Evaluation, prior: int) -> Tensor:
        """A decision depends on the scale and on one other unknown, so two differences give the Hessian."""
        is_free = self._is_free
        is_scale = torch.arange(len(is_free), device="cpu") == 0

        def difference(direction: Tensor) -> Tensor:
            return (
                self._evaluate(at.x + _DIFFERENCE * direction.double(), prior).grad - at.grad
            ) / _DIFFERENCE

        hessian = (difference(~is_scale) if is_free[1] else torch.zeros_like(at.x)).diag()
        if is_free[0]:
            hessian[0] = hessian[:, 0] = difference(is_scale)
        if not hessian.isfinite().all():
            return torch.zeros_like(hessian)
        values, basis = torch.linalg.eigh(hessian)
        return (basis / values.abs().clamp_min(_LEAST_CURVATURE)) @ basis.T * is_free * is_free[:, None]

    def _left_out(self, examples: Tensor, prior: int) -> tuple[Tensor, Tensor]:
        """Under one prior and without each example: its decisions' nonconformity, and the others' loss."""
        optimum, inverse = self._optima[prior]
        logs = optimum.x
        examples_by_group = examples.split([len(x.mean) for x in self._groups])
        nlls, slopes = self._nlls_and_slopes(logs, prior)
        gradients = logs.new_zeros(int(examples.max()) + 1, len(logs))
        for example, column, slope in zip(examples_by_group, self._columns, slopes, strict=True):
            gradients[:, 0].index_add_(0, example, slope[0])
            gradients.index_put_((example, 1 + column), slope[1], accumulate=True)
        steps = (gradients @ inverse).nan_to_num_().clamp_(-LONGEST_STEP, LONGEST_STEP)
        own_loss = logs.new_zeros(len(steps)).index_add_(0, examples, torch.cat(nlls).double())
        others_loss = (optimum.loss - own_loss - (gradients * steps).sum(1) / 2).nan_to_num(math.inf)
        if self._likelihood.has_noise:
            # A factor on the whole variance changes no bound, so that part of each step is taken out.
            steps -= (steps @ self._variance_shares(logs, prior))[:, None]
        moved = logs + steps
        by_decision = [
            torch.stack([moved[example, 0], moved[example, 1 + column]])
            for example, column in zip(examples_by_group, self._columns, strict=True)
        ]
        return self._nonconformity(by_decision, prior), others_loss

    def _variance_shares(self, logs: Tensor, prior: int) -> Tensor:
        """The share of a real target's variance that each unknown scales, on average."""
        shares = torch.zeros_like(logs)
        predictives = self._predictives(self._by_decision(logs), prior)
        for (x, _), column in zip(predictives, self._columns, strict=True):
            epistemic = (x.epistemic() / (x.epistemic() + x.aleatoric())).flatten().double()
            shares[0] += epistemic.sum()
            shares.index_add_(0, 1 + column, 1 - epistemic)
        return shares / shares.sum()

    def _penalty(self, logs: Tensor, prior: int) -> Tensor:
        log_factor = logs.new_tensor(math.log(PRIOR_FACTORS[prior]) if self.has_priors else 0)
        return penalty(logs, self.widths) + penalty(log_factor, PRIOR_WIDTH)

    def _finite_loss(self, logs: Tensor, prior: int) -> float:
        """Without the gradient, and with infinity for NaN."""
        nlls = self._nlls(self._by_decision(logs), prior)
        loss = float(sum(x.sum(dtype=torch.float64) for x in nlls) + self._penalty(logs, prior))
        return loss if math.isfinite(loss) else math.inf

    def _evaluate(self, logs: Tensor, prior: int) -> Evaluation:
        nlls, slopes = self._nlls_and_slopes(logs, prior)
        with torch.enable_grad():
            leaf = logs.clone().requires_grad_()
            of_priors = self._penalty(leaf, prior)
        gradient = torch.autograd.grad(of_priors, leaf)[0]
        for column, slope in zip(self._columns, slopes, strict=True):
            gradient[0] += slope[0].sum()
            gradient.index_add_(0, 1 + column, slope[1])
        loss = float(sum(x.sum(dtype=torch.float64) for x in nlls) + of_priors.detach())
        return Evaluation(logs, loss, gradient * self._is_free)

    @torch.enable_grad()
    def _nlls_and_slopes(self, logs: Tensor, prior: int) -> tuple[list[Tensor], Sequence[Tensor]]:
        """Each decision's NLL, and its gradient in its own two unknowns."""
        leaves = [x.requires_grad_() for x in self._by_decision(logs)]
        nlls = self._nlls(leaves, prior)
        total = sum(x.sum() for x in nlls) + 0 * leaves[0].sum()  # The NLL may depend on no unknown.
        return [x.detach() for x in nlls], torch.autograd.grad(total, leaves, materialize_grads=True)

    def _by_decision(self, logs: Tensor) -> list[Tensor]:
        """For each group, [2, R]: each decision's log-scale, and its log-temperature or log-noise."""
        return [torch.stack([logs[0].expand(len(x)), logs[1 + x]]) for x in self._columns]

    def _nlls(self, by_decision: list[Tensor], prior: int) -> list[Tensor]:
        return [-x.log_likelihood(y).flatten() for x, y in self._predictives(by_decision, prior)]

    def _nonconformity(self, by_decision: list[Tensor], prior: int) -> Tensor:
        return torch.cat([x.nonconformity(y).flatten() for x, y in self._predictives(by_decision, prior)])

    def _predictives(self, by_decision: list[Tensor], prior: int) -> list[tuple[Predictive, Tensor]]:
        results = []
        for group, column, logs in zip(self._unscaled(prior), self._columns, by_decision, strict=True):
            scale, second = logs.exp().to(group.estimate.mean.dtype)[..., None]
            temperature = second if self._likelihood.has_logits else None
            noise = None if self._noise_unit is None else self._noise_unit[column, None].to(second) * second
            results.append(group.predictive(self._likelihood, scale, temperature, noise, self._seed))
        return results

    def _half_residual(self, noises: int) -> Tensor:
        """The noise to start from, which leaves the other half of the squared error to the posterior."""
        column = torch.cat(self._columns)
        empty = (column.bincount(minlength=noises) == 0).nonzero()
        if len(empty):
            raise ValueError(
                f"every held-out target of output {int(empty[0])} is NaN, so its noise is unknown"
            )
        squares = torch.cat([(x.mean[:, 0] - x.targets).square() for x in self._groups])
        means = squares.new_zeros(noises).scatter_reduce_(0, column, squares, "mean", include_self=False)
        return (means / 2).clamp_min(torch.finfo(means.dtype).tiny ** 0.5)
